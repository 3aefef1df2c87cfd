package errs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func TestChainKeepsEveryCodeAndCause(t *testing.T) {
	cause := &gpuring.DriverError{Call: "cuEventQuery", Status: 700, Name: "ILLEGAL"}
	err := New(gpuring.ErrDeviceLost, "device %d: %w", 1, New(gpuring.ErrDriver, "%w", cause))
	require.EqualError(t, err, "gpuring: device 1: cuEventQuery: ILLEGAL (700)")
	require.Equal(t, gpuring.ErrDeviceLost, gpuring.CodeOf(err))
	require.ErrorIs(t, err, gpuring.ErrDriver)
	require.NotErrorIs(t, err, gpuring.ErrClosed)
	found, _ := errors.AsType[*gpuring.DriverError](err)
	require.Same(t, cause, found)
}

func TestOnlyWrappedPrefixesAreDropped(t *testing.T) {
	require.EqualError(t, New(gpuring.ErrIO, "%w", errors.Join(gpuring.ErrClosed, gpuring.ErrLimit)), "gpuring: closed\nlimit")
	require.EqualError(t, New(gpuring.ErrIO, "%w", &fs.PathError{Op: "exec", Path: "/bin/gpuring", Err: fs.ErrNotExist}),
		"gpuring: exec /bin/gpuring: file does not exist")
}

func TestInterruptedMatchesItsContext(t *testing.T) {
	for cause, code := range map[error]gpuring.Code{context.Canceled: gpuring.ErrCancelled, context.DeadlineExceeded: gpuring.ErrTimeout} {
		err := Interrupted(fmt.Errorf("wrapped: %w", cause))
		require.ErrorIs(t, err, cause)
		require.Equal(t, code, gpuring.CodeOf(err))
		require.Zero(t, allocs.Warm(10, func() { _ = Interrupted(cause) }))
	}
}
