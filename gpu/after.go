package gpu

import (
	"cmp"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// After makes the work that is queued on s from now on wait for m, on the device:
// the caller does not wait. The mark may be of any stream of the same device, and
// closing that stream later changes nothing. An adopted event must live until After
// has returned.
//
// If m has already failed, so does After, with that error. It fails with
// gpuring.ErrCapturing, leaving the capture whole, while s captures a graph.
func (s *Stream) After(m Mark) error {
	if m.stream == nil || m.stream.dev != s.dev {
		return errs.New(gpuring.ErrInvalid, "the mark is the zero value, or belongs to another device than %v", s.dev)
	}
	if err := s.check(); err != nil {
		return err
	}
	return s.enqueue(m.precede)
}

// precede is After, for a caller with the right to submit to the other stream.
func (m Mark) precede(drv driver.Driver, other driver.Stream) error {
	pending, err := m.stream.track.WithEvent(m.seq, func(event driver.Event) error { return drv.After(other, cmp.Or(event, m.stream.event)) })
	if !pending && err == nil {
		return drv.Uncaptured(other)
	}
	return err
}
