package native

// #include "native.h"
import "C"

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

var (
	errCapturing = errs.New(gpuring.ErrCapturing, "the stream is capturing a graph; nothing was queued and the capture is unharmed")
	errReset     = errs.New(gpuring.ErrDeviceLost, "%w", driver.ErrReset)
	errGone      = errs.New(gpuring.ErrForeignStream, "the stream's context has been destroyed")
	errForeign   = errs.New(gpuring.ErrForeignStream,
		"the stream belongs to another device, or to a context that is destroyed or that needs a driver for CUDA 12")
	errMoved = errs.New(gpuring.ErrForeignStream,
		"the handle was adopted under another context or on another thread, and means another stream here: adopt it again")
)

func (l *library) check(r C.gn_result) error {
	if r.status == C.GN_OK {
		return nil
	}
	return l.failure(r)
}

// finished is check for the two queries, to which "not ready" is an answer.
func (l *library) finished(r C.gn_result) (bool, error) {
	switch r.status {
	case C.GN_OK:
		return true, nil
	case C.GN_NOT_READY:
		return false, nil
	}
	return false, l.failure(r)
}

func (l *library) failure(r C.gn_result) error {
	switch r.status {
	case C.GN_CAPTURING:
		return errCapturing
	case C.GN_RESET:
		return errReset
	case C.GN_GONE:
		return errGone
	case C.GN_FOREIGN:
		return errForeign
	case C.GN_MOVED:
		return errMoved
	case C.GN_MISSING:
		return errs.New(gpuring.ErrUnsupported, "this %v driver has no %s", l.vendor, l.callName(C.int(r.call)))
	}
	cause := l.driverError(r)
	switch {
	case l.fatal(r):
		return errs.New(gpuring.ErrDeviceLost, "%w", cause)
	case refusedForCapture(r):
		return errs.New(gpuring.ErrCapturing, "refused because a graph is being captured: %w", cause)
	case r.status == C.GN_NOT_SUPPORTED:
		return errs.New(gpuring.ErrUnsupported, "%w", cause)
	}
	return errs.New(gpuring.ErrDriver, "%w", cause)
}

// fatal also counts an unknown error from a wait: whether the work ended can
// then never be learnt.
func (l *library) fatal(r C.gn_result) bool {
	return r.lost != 0 || C.gn_is_fatal(C.int(l.vendor), r.status) != 0 || r.status == C.GN_UNKNOWN && isWait(r.call)
}

// refusedForCapture takes any capture status from a wait, because some HIP
// runtimes give one for unrelated work while another thread captures. From other
// calls, most of them mean that the caller's own capture is broken.
func refusedForCapture(r C.gn_result) bool {
	switch r.status {
	case C.GN_CAPTURE_UNSUPPORTED, C.GN_CAPTURE_IMPLICIT, C.GN_CAPTURED_EVENT:
		return true
	}
	return isWait(r.call) && r.status >= C.GN_CAPTURE_UNSUPPORTED && r.status <= C.GN_CAPTURE_WRONG_THREAD
}

func isWait(call C.short) bool {
	switch call {
	case C.GN_CALL_event_query, C.GN_CALL_event_sync, C.GN_CALL_stream_query, C.GN_CALL_stream_sync:
		return true
	}
	return false
}

func (l *library) driverError(r C.gn_result) *gpuring.DriverError {
	name := C.GoString(C.gn_status_name(l.api, r.status))
	if name == "" {
		name = "unknown status"
	}
	return &gpuring.DriverError{Call: l.callName(C.int(r.call)), Status: int(r.status), Name: name}
}

func (l *library) callName(call C.int) string {
	return C.GoString(C.gn_call_name(C.int(l.vendor), call))
}
