package sys

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Timer calls a function when its time comes. Unlike a timer of the runtime it is
// precise to microseconds, and putting it off wakes no thread. It costs one blocked
// thread. One goroutine may use it at a time.
type Timer struct {
	fd     int
	ticks  uint64 // on the heap, as Block requires
	closed atomic.Bool
	ended  chan struct{}
}

// NewTimer returns a timer that is not set. fn may also be called for a time that
// has just been put off.
func NewTimer(fn func()) (*Timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	t := &Timer{fd: fd, ended: make(chan struct{})}
	go func() {
		defer close(t.ended)
		for {
			_, _, _ = Block(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&t.ticks)), 8, 0, 0, 0)
			if t.closed.Load() {
				return
			}
			fn()
		}
	}()
	return t, nil
}

// Set replaces the timer's time with one on the scale of Now.
func (t *Timer) Set(at int64) error { return t.set(max(at-Now(), 1)) }

// Stop keeps the timer from firing, and reports whether that worked.
func (t *Timer) Stop() bool { return t.set(0) == nil }

func (t *Timer) set(ns int64) error {
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(ns)}
	if _, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(t.fd), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// Close returns once the function will not be called again. No call may follow.
func (t *Timer) Close() {
	t.closed.Store(true)
	_ = t.set(1)
	<-t.ended
	_ = unix.Close(t.fd)
}
