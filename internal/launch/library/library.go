// Package library provides the file that gpuring run preloads: the installed one, or
// else one compiled from the source that the command carries.
package library

import (
	"cmp"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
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

const (
	// Name is the library's file name.
	Name = "libgpuring-preload.so"
	// Env is the variable that names the file, wherever it is.
	Env = "GPURING_PRELOAD_LIBRARY"

	// separators split LD_PRELOAD, which has no way to quote them.
	separators = " :"
	// unsafeInPath would be split, or expanded by the loader or by what reads -print-env.
	unsafeInPath = separators + "$\t\n'\"\\"
)

// Find returns the library's absolute path, in a form that LD_PRELOAD can hold.
// source has the C files, in a folder "src".
func Find(source fs.FS) (string, error) {
	path, err := installed()
	switch {
	case err != nil:
		return "", err
	case path == "":
		return compiled(source)
	case !strings.ContainsAny(path, unsafeInPath):
		return path, nil
	}
	return copied(path, cacheFolders())
}

// ForEveryUser returns the library at a path that a child can still load once it has changed its user,
// as root's often do: otherwise its loader would complain. Failing that it returns the same path.
func ForEveryUser(path string) string {
	if os.Geteuid() != 0 || readableByAll(path) {
		return path
	}
	for _, base := range []string{os.TempDir(), "/tmp"} {
		folder := temporaryFolder(base)
		if !readableByAll(base) || private(folder) != nil || os.Chmod(folder, 0o755) != nil {
			continue
		}
		if public, err := copied(path, []string{folder}); err == nil && readableByAll(public) {
			// systemd-tmpfiles leaves a folder alone while it is locked, which is until this process ends.
			if fd, err := unix.Open(folder, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
				_ = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB)
			}
			return public
		}
	}
	return path
}

func readableByAll(path string) bool {
	info, err := os.Stat(path)
	if err != nil || info.IsDir() && info.Mode()&0o001 == 0 || !info.IsDir() && info.Mode()&0o004 == 0 {
		return false
	}
	target, _ := filepath.EvalSymlinks(path)
	return (path == filepath.Dir(path) || readableByAll(filepath.Dir(path))) && (target == path || readableByAll(target))
}

func copied(path string, folders []string) (string, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return "", errs.New(gpuring.ErrIO, "cannot read the preload library: %w", err)
	}
	return cached(folders, sha256.Sum256(content), func(file string) error { return os.WriteFile(file, content, 0o700) })
}

// Preload returns a value of LD_PRELOAD with the library in it, once. It comes last,
// since a sanitizer's runtime insists on being first.
func Preload(present, path string) string {
	others := strings.FieldsFunc(present, func(r rune) bool { return strings.ContainsRune(separators, r) })
	others = slices.DeleteFunc(others, func(other string) bool { return other == path || filepath.Base(other) == Name })
	return strings.Join(append(others, path), ":")
}

// installed returns "" if there is none.
func installed() (string, error) {
	if path := os.Getenv(Env); path != "" {
		if err := check(path); err != nil {
			return "", errs.New(gpuring.ErrIO, "%s names no usable library: %w", Env, err)
		}
		return filepath.Abs(path)
	}
	self, err := os.Executable()
	if err != nil {
		return "", errs.New(gpuring.ErrIO, "run needs /proc to be mounted: %w", err)
	}
	for _, folder := range []string{".", "../lib"} {
		path := filepath.Join(filepath.Dir(self), folder, Name)
		if err := check(path); err == nil {
			return path, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return "", errs.New(gpuring.ErrIO, "the preload library is not usable, so install gpuring again: %w", err)
		}
	}
	return "", nil
}

// check refuses what the loader would skip with a complaint, or crash on.
func check(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is no file", path)
	}
	f, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	defer func() { _ = f.Close() }()
	if f.Type != elf.ET_DYN {
		return fmt.Errorf("%s is no shared library", path)
	}
	return nil
}

// The compiler's arguments, before and after the files.
var (
	compileFlags = []string{"-shared", "-fPIC", "-O2"}
	linkFlags    = []string{"-Wl,--no-as-needed", "-l:libpthread.so.0"} // as in preload/preload.mk
)

func compiled(source fs.FS) (string, error) {
	// A home folder may be shared by hosts whose C libraries differ.
	system, _ := os.ReadFile("/etc/os-release")
	hash := sha256.New()
	_, _ = fmt.Fprintln(hash, runtime.GOARCH, string(system), compileFlags, linkFlags)
	names, _ := fs.Glob(source, "src/*")
	for _, name := range names {
		content, _ := fs.ReadFile(source, name)
		_, _ = fmt.Fprintf(hash, "%s %d %s", name, len(content), content)
	}
	return cached(cacheFolders(), [sha256.Size]byte(hash.Sum(nil)), func(file string) error {
		folder := filepath.Dir(file)
		if err := os.CopyFS(folder, source); err != nil {
			return err
		}
		cc := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CC")), "cc"))
		files, _ := fs.Glob(source, "src/*.c")
		cmd := exec.Command(cc[0], slices.Concat(cc[1:], compileFlags, []string{"-o", file}, files, linkFlags)...)
		cmd.Dir = folder
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("this command came without one, and compiling it failed: install a C compiler and the C library's headers "+
				"(or name one in CC), or install gpuring from its wheel or tarball: %w%s", err, strings.TrimRight("\n"+string(out), "\n"))
		}
		return nil
	})
}

// cached returns the library with this key, from the first folder that has it or can take it. There
// create writes it. Of several processes that do so at once, each moves a whole file into place.
func cached(folders []string, key [sha256.Size]byte, create func(file string) error) (string, error) {
	var reasons []string
	for _, folder := range folders {
		path := filepath.Join(folder, fmt.Sprintf("%x", key[:8]), Name)
		err := private(folder)
		if err == nil && check(path) == nil {
			return path, nil
		}
		if err == nil {
			err = makeIn(folder, path, create)
		}
		if err == nil {
			return path, nil
		}
		reasons = append(reasons, err.Error())
	}
	return "", errs.New(gpuring.ErrIO, "no preload library: %s. If it is the folders, set XDG_CACHE_HOME to a private one",
		strings.Join(slices.Compact(reasons), "; "))
}

func makeIn(folder, path string, create func(file string) error) error {
	scratch, err := os.MkdirTemp(folder, "new-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	file := filepath.Join(scratch, Name)
	if err := create(file); err != nil {
		return err
	}
	if err := cmp.Or(check(file), os.Chmod(file, 0o755), os.MkdirAll(filepath.Dir(path), 0o755), os.Chmod(filepath.Dir(path), 0o755)); err != nil {
		return err
	}
	return os.Rename(file, path)
}

// cacheFolders prefers the user's cache. A service often has no home to write to.
func cacheFolders() (folders []string) {
	if base, err := os.UserCacheDir(); err == nil {
		folders = append(folders, filepath.Join(base, "gpuring"))
	}
	return append(folders, temporaryFolder(os.TempDir()))
}

func temporaryFolder(base string) string {
	folder, _ := filepath.Abs(filepath.Join(base, fmt.Sprint("gpuring-", os.Geteuid())))
	return folder
}

// private makes a folder into which nobody else can put code.
func private(folder string) error {
	if strings.ContainsAny(folder, unsafeInPath) {
		return fmt.Errorf("LD_PRELOAD cannot hold the path %q", folder)
	}
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	var stat unix.Stat_t
	var mount unix.Statfs_t
	switch err := cmp.Or(unix.Lstat(folder, &stat), unix.Statfs(folder, &mount)); {
	case err != nil:
		return fmt.Errorf("%s: %w", folder, err)
	case stat.Mode&unix.S_IFMT != unix.S_IFDIR || int(stat.Uid) != os.Geteuid() || stat.Mode&0o022 != 0:
		return fmt.Errorf("%s is a link, or others can write to it", folder)
	case mount.Flags&unix.ST_NOEXEC != 0:
		return fmt.Errorf("%s is mounted noexec", folder)
	}
	return nil
}
