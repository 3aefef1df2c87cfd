package gpuring_test

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
)

// C and Python programs hold these numbers and names. Only append.
func TestCodesKeepTheirNumbersAndNames(t *testing.T) {
	pinned := []struct {
		code   gpuring.Code
		number int
		name   string
	}{
		{0, 0, "ok"},
		{gpuring.ErrInternal, 1, "internal"},
		{gpuring.ErrInvalid, 2, "invalid"},
		{gpuring.ErrPlan, 3, "plan"},
		{gpuring.ErrClosed, 4, "closed"},
		{gpuring.ErrCancelled, 5, "cancelled"},
		{gpuring.ErrTimeout, 6, "timeout"},
		{gpuring.ErrLimit, 7, "limit"},
		{gpuring.ErrUnsupported, 8, "unsupported"},
		{gpuring.ErrNoLoop, 9, "no_loop"},
		{gpuring.ErrBackend, 10, "backend"},
		{gpuring.ErrFallback, 11, "fallback"},
		{gpuring.ErrNoDriver, 12, "no_driver"},
		{gpuring.ErrNoDevice, 13, "no_device"},
		{gpuring.ErrDriver, 14, "driver"},
		{gpuring.ErrDeviceLost, 15, "device_lost"},
		{gpuring.ErrStalled, 16, "stalled"},
		{gpuring.ErrStuck, 17, "stuck"},
		{gpuring.ErrCapturing, 18, "capturing"},
		{gpuring.ErrForeignStream, 19, "foreign_stream"},
		{gpuring.ErrSelfWait, 20, "self_wait"},
		{gpuring.ErrPanic, 21, "panic"},
		{gpuring.ErrDoNotReuse, 22, "do_not_reuse"},
		{gpuring.ErrDeadlocked, 23, "deadlocked"},
		{gpuring.ErrIO, 24, "io"},
		{gpuring.ErrBadHandle, 25, "bad_handle"},
		{gpuring.ErrForked, 26, "forked"},
		{gpuring.ErrAbandoned, 27, "abandoned"},
		{gpuring.ErrRefused, 28, "refused"},
		{gpuring.ErrNotSubmitted, 29, "not_submitted"},
		{gpuring.ErrIndeterminate, 30, "indeterminate"},
		{gpuring.ErrSubmitted, 31, "submitted"},
		{gpuring.ErrNoEntry, 32, "no_entry"},
		{gpuring.ErrNoCapability, 33, "no_capability"},
		{gpuring.ErrDriverChanged, 34, "driver_changed"},
	}
	for i, p := range pinned {
		require.Equal(t, i, p.number)
		require.EqualValues(t, p.number, p.code, p.name)
		require.Equal(t, p.name, p.code.Name())
		require.EqualError(t, p.code, "gpuring: "+p.name)
	}
	require.Equal(t, "unknown", gpuring.Code(-1).Name())
	require.Equal(t, "unknown", gpuring.Code(len(pinned)).Name(), "a new code must be pinned here")
}

func TestCodeOfTakesTheOutermost(t *testing.T) {
	require.Zero(t, gpuring.CodeOf(nil))
	require.Equal(t, gpuring.ErrInternal, gpuring.CodeOf(io.EOF))
	require.Equal(t, gpuring.ErrClosed, gpuring.CodeOf(fmt.Errorf("step: %w", errors.Join(io.EOF, gpuring.ErrClosed, gpuring.ErrIO))))
}

func TestDriverErrorNamesCallAndStatus(t *testing.T) {
	require.EqualError(t, &gpuring.DriverError{Call: "cuEventQuery", Status: 700, Name: "CUDA_ERROR_ILLEGAL_ADDRESS"},
		"cuEventQuery: CUDA_ERROR_ILLEGAL_ADDRESS (700)")
}
