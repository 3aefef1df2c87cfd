package sys

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Fuse calls a function when its time runs out. Unlike a timer of the runtime it
// is precise to microseconds, and putting it off wakes no thread. It costs one
// blocked thread. Any goroutine may use it.
type Fuse struct {
	fd    int
	ticks uint64 // on the heap, as Block requires
	ended chan struct{}

	mu     sync.Mutex
	at     int64 // 0 when it is not lit
	closed bool
}

// NewFuse returns a fuse that is not lit. fn may also be called for a time that
// has just been put off.
func NewFuse(fn func()) (*Fuse, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	f := &Fuse{fd: fd, ended: make(chan struct{})}
	go func() {
		defer close(f.ended)
		for {
			_, _, _ = Block(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(&f.ticks)), 8, 0, 0, 0)
			f.mu.Lock()
			closed := f.closed
			f.mu.Unlock()
			if closed {
				return
			}
			fn()
		}
	}()
	return f, nil
}

// Within makes the fuse run out between two times to come, on the scale of Now.
// Where it will anyway, that costs no system call.
func (f *Fuse) Within(now, earliest, latest int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed && (f.at < earliest || f.at > latest) {
		f.at = latest
		f.set(latest - now)
	}
}

// PutOut keeps the fuse from running out.
func (f *Fuse) PutOut() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed && f.at != 0 {
		f.at = 0
		f.set(0)
	}
}

func (f *Fuse) set(ns int64) {
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(ns)}
	// It fails only for a bad descriptor or time.
	_, _, _ = unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(f.fd), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
}

// Close returns once the function will not be called again. It must be called
// only once.
func (f *Fuse) Close() {
	f.mu.Lock()
	f.closed = true
	f.set(1)
	f.mu.Unlock()
	<-f.ended
	_ = unix.Close(f.fd)
}
