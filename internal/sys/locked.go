package sys

import (
	"bytes"
	"runtime"
	"sync"
)

var trace struct {
	sync.Mutex
	start [160]byte
}

// LockedToThread reports whether the calling goroutine is locked to its thread, by
// runtime.LockOSThread or by a call from C. The first line of its stack trace says
// so. That takes microseconds, and allocates nothing.
func LockedToThread() bool {
	trace.Lock()
	defer trace.Unlock()
	first, _, _ := bytes.Cut(trace.start[:runtime.Stack(trace.start[:], false)], []byte("\n"))
	return bytes.Contains(first, []byte("locked to thread"))
}
