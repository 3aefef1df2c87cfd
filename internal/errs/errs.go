// Package errs builds the coded errors that every other package returns.
package errs

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/gpuring/gpuring"
)

const prefix = "gpuring: "

type coded struct {
	code   gpuring.Code
	detail error
}

// inner drops the prefix of a wrapped error, which follows a space or starts a
// line, and spares a path that ends in the project's name.
var inner = strings.NewReplacer(" "+prefix, " ", "\n"+prefix, "\n")

func (e *coded) Error() string {
	return prefix + inner.Replace(strings.TrimPrefix(e.detail.Error(), prefix))
}

func (e *coded) Unwrap() []error { return []error{e.code, e.detail} }

// New returns an error with the given code. The format may wrap a cause with %w.
func New(code gpuring.Code, format string, args ...any) error {
	return &coded{code, fmt.Errorf(format, args...)}
}

// Interrupted is the result of a wait that its context ended with ctxErr.
func Interrupted(ctxErr error) error {
	if errors.Is(ctxErr, context.DeadlineExceeded) {
		return errTimeout
	}
	return errCancelled
}

var (
	errTimeout   = New(gpuring.ErrTimeout, "wait timed out, and the work may still run: %w", context.DeadlineExceeded)
	errCancelled = New(gpuring.ErrCancelled, "wait cancelled, and the work may still run: %w", context.Canceled)
)
