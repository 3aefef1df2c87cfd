package gpuring

import (
	"errors"
	"fmt"
)

// Code says what kind of failure an error is. The numbers are the same in Go,
// C and Python, and the list only ever grows. A Code is itself an error, so
// errors.Is(err, gpuring.ErrClosed) tests for one.
type Code int

// The error codes. Zero means success.
const (
	ErrInternal      Code = 1  // a failure that has no better code
	ErrInvalid       Code = 2  // a bad argument
	ErrPlan          Code = 3  // plan text that does not parse, or an objective that is out of reach
	ErrClosed        Code = 4  // the reactor, device or stream is closed
	ErrCancelled     Code = 5  // the wait was cancelled; the work may still run
	ErrTimeout       Code = 6  // the wait's deadline passed; the work may still run
	ErrLimit         Code = 7  // a stated limit is reached; nothing was accepted
	ErrUnsupported   Code = 8  // this build, kernel or device cannot do it
	ErrNoLoop        Code = 9  // the call needs a loop, and the naive backend has none
	ErrBackend       Code = 10 // the backend that was asked for cannot start
	ErrFallback      Code = 11 // warning: something else runs than was asked for
	ErrNoDriver      Code = 12 // the vendor's library cannot be loaded
	ErrNoDevice      Code = 13 // the driver has no such device
	ErrDriver        Code = 14 // a driver call failed
	ErrDeviceLost    Code = 15 // the device is poisoned, for good
	ErrStalled       Code = 16 // a stream has made no progress for the stall time
	ErrStuck         Code = 17 // a driver call does not return
	ErrCapturing     Code = 18 // the stream is capturing a graph
	ErrForeignStream Code = 19 // the stream belongs to a context or thread that cannot be served
	ErrSelfWait      Code = 20 // a blocking call was made on the loop that would have to end it
	ErrPanic         Code = 21 // a callback or task panicked or called runtime.Goexit
	ErrDoNotReuse    Code = 22 // the GPU may still touch the memory
	ErrDeadlocked    Code = 23 // tasks await each other in a cycle
	ErrIO            Code = 24 // a system call failed
	ErrBadHandle     Code = 25 // a null or stale handle in the C API
	ErrForked        Code = 26 // a call in a forked child
	ErrAbandoned     Code = 27 // the readback was abandoned
	ErrRefused       Code = 28 // a submission was refused before anything was queued
	ErrNotSubmitted  Code = 29 // the driver refused a submission's first command
	ErrIndeterminate Code = 30 // part of a submission may be running
	ErrSubmitted     Code = 31 // a submission failed after all of it was queued
	ErrNoEntry       Code = 32 // the registry has no such entry
	ErrNoCapability  Code = 33 // the entry lacks a capability
	ErrDriverChanged Code = 34 // the entry now has another kind of driver
)

var codeNames = [...]string{
	0:                "ok",
	ErrInternal:      "internal",
	ErrInvalid:       "invalid",
	ErrPlan:          "plan",
	ErrClosed:        "closed",
	ErrCancelled:     "cancelled",
	ErrTimeout:       "timeout",
	ErrLimit:         "limit",
	ErrUnsupported:   "unsupported",
	ErrNoLoop:        "no_loop",
	ErrBackend:       "backend",
	ErrFallback:      "fallback",
	ErrNoDriver:      "no_driver",
	ErrNoDevice:      "no_device",
	ErrDriver:        "driver",
	ErrDeviceLost:    "device_lost",
	ErrStalled:       "stalled",
	ErrStuck:         "stuck",
	ErrCapturing:     "capturing",
	ErrForeignStream: "foreign_stream",
	ErrSelfWait:      "self_wait",
	ErrPanic:         "panic",
	ErrDoNotReuse:    "do_not_reuse",
	ErrDeadlocked:    "deadlocked",
	ErrIO:            "io",
	ErrBadHandle:     "bad_handle",
	ErrForked:        "forked",
	ErrAbandoned:     "abandoned",
	ErrRefused:       "refused",
	ErrNotSubmitted:  "not_submitted",
	ErrIndeterminate: "indeterminate",
	ErrSubmitted:     "submitted",
	ErrNoEntry:       "no_entry",
	ErrNoCapability:  "no_capability",
	ErrDriverChanged: "driver_changed",
}

// Name returns the code's stable name, such as "device_lost", or "unknown".
func (c Code) Name() string {
	if c < 0 || int(c) >= len(codeNames) {
		return "unknown"
	}
	return codeNames[c]
}

// Error returns the code's name with the prefix "gpuring: ".
func (c Code) Error() string { return "gpuring: " + c.Name() }

// CodeOf returns the outermost code in err's chain: 0 for nil, and ErrInternal
// for an error that has none.
func CodeOf(err error) Code {
	if err == nil {
		return 0
	}
	if code, ok := errors.AsType[Code](err); ok {
		return code
	}
	return ErrInternal
}

// DriverError is a failed call into a GPU driver. Find it with errors.As.
type DriverError struct {
	Call   string // such as "cuEventQuery"
	Status int    // such as 700
	Name   string // such as "CUDA_ERROR_ILLEGAL_ADDRESS"
}

// Error names the call, the status and the status's name.
func (e *DriverError) Error() string {
	return fmt.Sprintf("%s: %s (%d)", e.Call, e.Name, e.Status)
}
