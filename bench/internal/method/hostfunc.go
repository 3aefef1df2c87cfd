package method

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// hostFunc has a host callback wake the goroutine. Its channel is an eventfd
// in Go's own poller, on which the goroutine parks as on a chan. That is the
// shortest sound route: the driver's thread never enters Go, and the one thread
// that wakes runs the waiter itself.
//
// A callback holds up the kernels behind it, so in a pipeline it goes on a side
// stream, behind an event.
type hostFunc struct {
	s        *rawStream
	side     driver.Stream
	bells    [load.MaxDepth]driver.Bell
	channels [load.MaxDepth]*os.File
	count    [8]byte
}

func newHostFunc(s *rawStream) (waiter, error) {
	w := &hostFunc{s: s}
	for slot := range s.depth {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if err != nil {
			return nil, errs.New(gpuring.ErrIO, "hostfunc cannot make an eventfd: %w", err)
		}
		w.channels[slot] = os.NewFile(uintptr(fd), "eventfd")
		s.later(w.channels[slot].Close)
		if w.bells[slot], err = s.driver.NewBell(fd); err != nil {
			return nil, err
		}
		s.later(func() error { w.bells[slot].Close(); return nil })
	}
	if s.depth == 1 {
		return w, nil
	}
	var err error
	if w.side, err = s.newStream(); err != nil {
		return nil, err
	}
	return w, s.makeEvents(driver.PlainEvent)
}

func (w *hostFunc) mark(slot int) error {
	s := w.s
	if s.depth == 1 {
		return s.driver.Ring(s.handle, 0, w.bells[slot])
	}
	if err := s.driver.Record(s.handle, s.events[slot], 0, 0); err != nil {
		return err
	}
	return s.driver.Ring(w.side, s.events[slot], w.bells[slot])
}

func (w *hostFunc) wait(slot int) error {
	_, err := w.channels[slot].Read(w.count[:])
	w.bells[slot].Take() // or the next ring would merge with this one
	return err
}
