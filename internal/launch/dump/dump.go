// Package dump has CUDA's driver write core dumps of the GPU, and names the kernels in one.
package dump

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Folder holds the dumps of one run. Only the user can enter it, since a dump can hold their data.
type Folder string

// New makes a folder inside parent, which is made too if need be.
func New(parent string) (Folder, error) {
	parent, err := filepath.Abs(parent)
	if strings.ContainsAny(parent, "%|") {
		return "", errs.New(gpuring.ErrInvalid, "-dump %q: the driver gives %% and | a meaning in a path, so choose one without", parent)
	}
	if err == nil {
		err = os.MkdirAll(parent, 0o700)
	}
	var path string
	if err == nil {
		path, err = os.MkdirTemp(parent, "gpuring-")
	}
	if err != nil {
		return "", errs.New(gpuring.ErrIO, "cannot write in the -dump folder: %w", err)
	}
	return Folder(path), nil
}

// Env returns the variables that switch dumps on. They replace the user's own flags, of which
// skip_abort must never be set: with it, a synchronisation succeeds after a fault.
func (f Folder) Env() []string {
	return []string{
		"CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1", "CUDA_ENABLE_USER_TRIGGERED_COREDUMP=1",
		"CUDA_COREDUMP_GENERATION_FLAGS=skip_global_memory,skip_shared_memory,skip_local_memory,skip_constbank_memory",
		"CUDA_COREDUMP_FILE=" + string(f) + "/%p.cudacore", "CUDA_COREDUMP_PIPE=" + string(f) + "/%p.pipe",
	}
}

// Path returns where a process's dump is written.
func (f Folder) Path(pid int) string { return fmt.Sprintf("%s/%d.cudacore", f, pid) }

// Has reports whether the driver has begun a dump of a process.
func (f Folder) Has(pid int) bool {
	if f == "" {
		return false
	}
	_, err := os.Lstat(f.Path(pid))
	return err == nil
}

// Trigger asks a process's driver for a dump, which ends its use of the GPU.
func (f Folder) Trigger(pid int) error {
	pipe, err := os.OpenFile(fmt.Sprintf("%s/%d.pipe", f, pid), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	_, err = pipe.WriteString("\n")
	return errors.Join(err, pipe.Close())
}

// Tidy removes all but the dumps, and the folder if there is none.
func (f Folder) Tidy() {
	entries, _ := os.ReadDir(string(f)) // none, for no folder
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			_ = os.Remove(filepath.Join(string(f), entry.Name()))
		}
	}
	_ = os.Remove(string(f))
}
