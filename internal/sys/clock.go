// Package sys holds what gpuring needs to know about, and ask of, the
// operating system and the Go scheduler.
package sys

import (
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Never is the time that does not come.
const Never = math.MaxInt64

var epoch = time.Now()

// Now returns monotonic nanoseconds since the process began. It is never 0.
func Now() int64 { return int64(time.Since(epoch)) + 1 }

// ThreadCPU returns the calling thread's CPU time in nanoseconds, or 0.
func ThreadCPU() int64 {
	var t unix.Timespec
	_, _, _ = unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_THREAD_CPUTIME_ID, uintptr(unsafe.Pointer(&t)), 0)
	return t.Nano()
}

// At converts t to the scale of Now.
func At(t time.Time) int64 { return Add(1, t.Sub(epoch)) }

// Time converts a reading of Now to a time.Time.
func Time(ns int64) time.Time { return epoch.Add(time.Duration(ns - 1)) }

// Add returns ns + d, or Never where that overflows.
func Add(ns int64, d time.Duration) int64 {
	if d > 0 && ns > Never-int64(d) {
		return Never
	}
	return ns + int64(d)
}
