package sys

import (
	"encoding/binary"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Waker is an eventfd that one thread sleeps on and any other may ring.
type Waker struct {
	mu sync.RWMutex // keeps Wake off a closed, perhaps reused, descriptor
	fd int

	// The sleeper's arguments live here, on the heap, as Block requires.
	poll    unix.PollFd
	timeout unix.Timespec
}

// NewWaker opens a non-blocking eventfd.
func NewWaker() (*Waker, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return &Waker{fd: fd}, nil
}

// FD returns the eventfd, which is valid until Close, and -1 afterwards.
func (w *Waker) FD() int {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.fd
}

// Wake ends the current or the next sleep. After Close it does nothing.
func (w *Waker) Wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	w.mu.RLock()
	if w.fd >= 0 {
		// The only failure is a full counter, which is a wake-up already.
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(w.fd), uintptr(unsafe.Pointer(&one)), 8)
	}
	w.mu.RUnlock()
}

// NewSleeper returns a Waker that only sleeps, and needs no Close.
func NewSleeper() *Waker { return &Waker{fd: -1} }

// Sleep blocks the calling thread for ns nanoseconds, or without end if ns is
// negative, and reports whether that time ran out. A Wake or a signal ends it
// early. The thread's timer slack is 1 ns meanwhile, and as before afterwards.
// With handoff the sleep goes through Block. One goroutine may sleep at a time,
// and not during Close.
func (w *Waker) Sleep(ns int64, handoff bool) (expired bool) {
	w.poll = unix.PollFd{Fd: int32(w.fd), Events: unix.POLLIN}
	var timeout uintptr
	if ns >= 0 {
		w.timeout = unix.NsecToTimespec(ns)
		timeout = uintptr(unsafe.Pointer(&w.timeout))
	}
	call := syscall.Syscall6
	if handoff {
		call = Block
	}

	runtime.LockOSThread()
	slack := SetTimerSlack(1)
	ready, _, errno := call(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&w.poll)), 1, timeout, 0, 0, 0)
	SetTimerSlack(slack)
	runtime.UnlockOSThread()

	if errno == 0 && ready > 0 {
		var count uint64
		_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(w.fd), uintptr(unsafe.Pointer(&count)), 8)
	}
	return errno == 0 && ready == 0
}

// Close closes the eventfd. A second Close does nothing.
func (w *Waker) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.fd >= 0 {
		_ = unix.Close(w.fd)
		w.fd = -1
	}
}

// SetTimerSlack sets the calling thread's timer slack and returns the old one.
// Where the kernel refuses, sleeps are merely later, which the callers measure.
func SetTimerSlack(ns uintptr) (old uintptr) {
	old, _, errno := unix.RawSyscall(unix.SYS_PRCTL, unix.PR_GET_TIMERSLACK, 0, 0)
	if errno != 0 {
		return ns
	}
	if old != ns {
		_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, ns, 0)
	}
	return old
}
