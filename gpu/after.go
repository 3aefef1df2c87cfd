package gpu

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// After makes the work that is queued on s from now on wait for m, on the device:
// the caller does not wait. The mark may be of any stream of the same device, and
// closing that stream later changes nothing.
//
// If m has already failed, so does After, with that error. It fails with
// gpuring.ErrCapturing, leaving the capture whole, while s captures a graph.
func (s *Stream) After(m Mark) error {
	if m.stream == nil || m.stream.dev != s.dev {
		return errs.New(gpuring.ErrInvalid, "the mark is the zero value, or belongs to another device than %v", s.dev)
	}
	if _, err := s.check(); err != nil {
		return err
	}
	return s.enqueue(m.precede)
}

// precede is After, for a caller with the right to submit to the other stream.
func (m Mark) precede(drv driver.Driver, other driver.Stream) error {
	pending, err := m.stream.withEvent(m.seq, func(event driver.Event) error { return drv.After(other, event) })
	if !pending && err == nil {
		return drv.Uncaptured(other)
	}
	return err
}

// withEvent runs a driver call on the event of a pending mark, and otherwise returns the
// mark's result. If the mark ends meanwhile, its event does not come to stand for later work.
func (s *Stream) withEvent(seq uint64, call func(driver.Event) error) (pending bool, err error) {
	s.mu.Lock()
	if ended, err := s.result(seq); ended {
		s.mu.Unlock()
		return false, err
	}
	event := s.pending(seq).event
	if s.preceding == nil {
		s.preceding = map[driver.Event]int{}
	}
	s.preceding[event]++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.preceding[event]--; s.preceding[event] == 0 {
			delete(s.preceding, event)
		}
	}()
	return true, call(event)
}

// inCall reports whether a driver call depends on e's last record. It needs Stream.mu.
func (s *Stream) inCall(e driver.Event) bool { return s.blocking[e] > 0 || s.preceding[e] > 0 }
