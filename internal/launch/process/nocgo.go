//go:build !cgo

package process

import (
	"syscall"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Supported says why this build cannot start a program.
func Supported() error {
	return errs.New(gpuring.ErrUnsupported, "run needs cgo, and this command was built without: install a C compiler, and build it again with CGO_ENABLED=1")
}

func catchSignals(int) {}

func raise(syscall.Signal) {}

func fork(string, []string, []string, int, int) (program, witness int, err error) {
	return 0, 0, Supported()
}
