package gpu

import (
	"context"

	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
)

func init() {
	bridge.Rehearsal = func(s any) any { return s.(*Stream).rehearsal() }
	bridge.Batch = bridge.BatchFunc[*Stream, MarkOption, Mark]((*Stream).batch)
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
	r := &Stream{dev: s.dev, point: s.point}
	r.failure.Store(&bridge.ErrRehearsed)
	return r
}

func (s *Stream) batch(options []MarkOption, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	site, err := s.siteFor(options)
	if err != nil {
		return Mark{}, err
	}
	return s.markAfter(context.Background(), site, work)
}

// runUncaptured needs the right to submit.
func (s *Stream) runUncaptured(work func(driver.Driver, driver.Stream) error) error {
	if err := s.dev.driver.Uncaptured(s.handle); err != nil {
		return err
	}
	s.unmarked = true
	return work(s.dev.driver, s.handle)
}
