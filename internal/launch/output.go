package launch

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// output is a file that a flag names. It is opened before the program starts, so that
// a bad name costs no run, but an old file is emptied only once the program runs.
// A nil output is a flag that was not given.
type output struct {
	*os.File
	flag              string
	created, standard bool
}

func openOutput(flag, path string) (*output, error) {
	if path == "" {
		return nil, nil
	}
	o := &output{flag: flag}
	info, err := os.Stat(path)
	_, linkErr := os.Lstat(path)
	o.created = errors.Is(linkErr, fs.ErrNotExist)
	for _, stream := range []*os.File{os.Stdout, os.Stderr} {
		// Opened anew, /dev/stdout would write over what the program has printed.
		if own, _ := stream.Stat(); path == "-" || err == nil && os.SameFile(info, own) {
			fd, err := unix.FcntlInt(stream.Fd(), unix.F_DUPFD_CLOEXEC, 3)
			return &output{File: os.NewFile(uintptr(fd), path), flag: flag, standard: true}, o.failure(err)
		}
	}
	if o.File, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666); err != nil {
		return nil, o.failure(err)
	}
	return o, nil
}

func (o *output) failure(cause error) error {
	if cause == nil {
		return nil
	}
	return errs.New(gpuring.ErrIO, "cannot write the -%s file: %w", o.flag, cause)
}

// is reports whether o is the regular file that path leads to.
func (o *output) is(path string) bool {
	if o == nil || o.standard {
		return false
	}
	own, _ := o.Stat()
	other, err := os.Stat(path)
	return err == nil && other.Mode().IsRegular() && os.SameFile(own, other)
}

// begin empties the file.
func (o *output) begin() {
	if o != nil && !o.standard {
		_ = o.Truncate(0) // a pipe or a device has nothing to empty
		o.created = false
	}
}

// abandon closes the file, and removes one that was made for a run that never began.
func (o *output) abandon() {
	if o == nil {
		return
	}
	_ = o.Close()
	if o.created {
		_ = os.Remove(o.Name())
	}
}
