package process

import (
	"debug/elf"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// StartError is a program that could not be started.
type StartError struct {
	error
	// Status is the shell's: 127 for a program that is not there, else 126.
	Status int
}

func (e *StartError) Unwrap() error { return e.error }

// Find returns the file that a shell would run for name.
func Find(name string) (string, error) {
	if _, set := os.LookupEnv("PATH"); !set {
		_ = os.Setenv("PATH", "/usr/local/bin:/usr/bin:/bin")
		defer func() { _ = os.Unsetenv("PATH") }() // the program's environment stays as it was
	}
	path, err := exec.LookPath(name)
	switch {
	case err == nil || errors.Is(err, exec.ErrDot): // the user put "." on the PATH
		if !strings.Contains(path, "/") {
			path = "./" + path
		}
		return path, nil
	case errors.Is(err, exec.ErrNotFound):
		hint := ""
		if _, err := os.Stat(name); err == nil {
			hint = ": for the one in this folder, write ./" + name
		} else if first, _, several := strings.Cut(name, " "); strings.Contains(first, "=") {
			hint = ": set variables before gpuring, or start the program with env"
		} else if several {
			hint = ": give the program and its arguments as separate words, with no quotes around them all"
		}
		return "", &StartError{errs.New(gpuring.ErrIO, "program %q is not found on the PATH%s", name, hint), 127}
	}
	var errno unix.Errno
	if errors.As(err, &errno) {
		err = errno
	}
	return "", refusal(name, err)
}

func refusal(path string, cause error) error {
	if !errors.Is(cause, fs.ErrNotExist) {
		return &StartError{errs.New(gpuring.ErrIO, "cannot run %q: %w", path, cause), 126}
	}
	if _, err := os.Stat(path); err == nil {
		return &StartError{errs.New(gpuring.ErrIO, "cannot run %q: the interpreter or loader that it names is not found (a script may have Windows line endings)", path), 127}
	}
	return &StartError{errs.New(gpuring.ErrIO, "program %q is not found: %w", path, cause), 127}
}

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// Obstacle says why the loader will not preload a library into the program at path,
// as the end of a sentence about the program. It is "" if no reason is known. The
// library is foreign to a program in which trying would cause complaints or a failure.
func Obstacle(path string) (reason string, foreign bool) {
	f, err := elf.Open(path)
	if err != nil {
		return "", false // a script, whose mode bits count for nothing
	}
	defer func() { _ = f.Close() }()
	var stat unix.Stat_t
	_ = unix.Stat(path, &stat)
	const ignored = ", so the loader ignores LD_PRELOAD"
	capabilities, _ := unix.Getxattr(path, "security.capability", nil)
	libraries, _ := f.ImportedLibraries()
	switch soname, _ := f.DynString(elf.DT_SONAME); {
	case stat.Mode&unix.S_ISUID != 0 && int(stat.Uid) != os.Getuid():
		return "is setuid" + ignored, false
	case stat.Mode&unix.S_ISGID != 0 && int(stat.Gid) != os.Getgid():
		return "is setgid" + ignored, false
	case capabilities > 0 && os.Getuid() != 0:
		return "has file capabilities" + ignored, false
	case f.Machine != machines[runtime.GOARCH] || f.Class != elf.ELFCLASS64:
		return "is built for another processor (" + f.Machine.String() + ")", true
	case slices.ContainsFunc(libraries, func(name string) bool {
		return name == "libc.so" || strings.HasPrefix(filepath.Base(name), "libc.musl")
	}):
		return "is linked against musl, not glibc", false
	case len(soname) == 0 && !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }):
		return "is statically linked, so no library can be preloaded", false // the loader itself has a soname
	}
	return "", false
}
