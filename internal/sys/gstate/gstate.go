// Package gstate reads two facts that the Go runtime does not export: which
// goroutine is running, and how often its thread is locked. A coroutine that
// switches with either of them wrong is a fatal error, which no recover catches.
// Nothing here writes to the runtime's memory.
package gstate

import (
	"runtime"
	"unsafe"
)

func getg() unsafe.Pointer

// Goroutine identifies the caller's goroutine. It is never 0, and may be given
// to another once that one has ended.
func Goroutine() uintptr { return uintptr(getg()) }

// depth is how often Lock locks a thread, and the count that Pin restores: so
// often that a stray UnlockOSThread does not release it.
const depth = 64

// Lock locks the caller to its thread for good. It comes before any user's code,
// since a coroutine dies if the count differs from when it was made.
func Lock() {
	for range depth {
		runtime.LockOSThread()
	}
}

// locksAt is the offset of the count of LockOSThread calls in the runtime's
// record of a thread, or 0 if it is not known. The count of the runtime's own
// locks, which a callback from C holds, follows it.
var locksAt = findLocks()

// Known reports whether Pinned can tell, on this release of Go.
func Known() bool { return locksAt != 0 }

//go:nocheckptr
//go:norace
func counts(at uintptr) [2]uint32 {
	thread := *(*unsafe.Pointer)(unsafe.Add(getg(), threadAt))
	return *(*[2]uint32)(unsafe.Add(thread, at))
}

// findLocks looks for the one word that follows a run of locks and unlocks.
func findLocks() uintptr {
	if threadAt == 0 {
		return 0
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for at := uintptr(4); at < 1024; at += 4 {
		before := counts(at)[0]
		runtime.LockOSThread()
		runtime.LockOSThread()
		twice := counts(at)[0]
		runtime.UnlockOSThread()
		once := counts(at)[0]
		runtime.UnlockOSThread()
		if twice == before+2 && once == before+1 && counts(at)[0] == before {
			return at
		}
	}
	return 0
}

// Pinned reports whether the thread is locked exactly as Pin left it, and not
// inside a callback from C. Where that is not known, it says yes.
func Pinned() bool { return locksAt == 0 || counts(locksAt) == [2]uint32{depth, 0} }

// Pin brings the locks of a thread that stays locked for good to one fixed count.
func Pin() {
	if locksAt == 0 {
		return
	}
	for counts(locksAt)[0] < depth {
		runtime.LockOSThread()
	}
	for counts(locksAt)[0] > depth {
		runtime.UnlockOSThread()
	}
}
