package gpu

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

func init() {
	bridge.Rehearsal = func(s any) any { return s.(*Stream).rehearsal() }
	bridge.Room = func(s any) error { return s.(*Stream).room() }
	bridge.Function = func(k any) driver.Function { return k.(*Kernel).fn }
	bridge.Graph = func(g any) driver.Graph { return g.(*Graph).handle }
	bridge.NewEvent = func(d any, kind driver.EventKind) (e driver.Event, _ func() error, _ error) {
		r, err := d.(*Device).own(false, func(drv driver.Driver) (_ func(driver.Driver) error, err error) {
			e, err = drv.NewEvent(kind)
			return func(drv driver.Driver) error { return drv.DestroyEvent(e) }, err
		})
		return e, r.close, err
	}
}

// rehearsal is a stream that has failed from the start, so that its calls end
// after their checks. The device does not know of it.
func (s *Stream) rehearsal() *Stream {
	r := &Stream{dev: s.dev, point: s.point, submit: make(chan struct{}, 1)}
	r.submit <- struct{}{}
	r.failure.Store(&bridge.ErrRehearsed)
	return r
}

func (s *Stream) room() error {
	s.mu.Lock()
	done, last := s.done.Load(), s.last
	s.mu.Unlock()
	if last-done < uint64(s.dev.options.MaxMarks) {
		return nil
	}
	if ended, err := (Mark{s, done + 1}).Poll(); ended {
		return err
	}
	return errs.New(gpuring.ErrLimit, "%v has %d unfinished marks, which is the most: wait for one first", s, last-done)
}
