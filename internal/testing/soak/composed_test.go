package soak

import (
	"errors"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver"
	gpuwait "github.com/gpuring/gpuring/internal/wait"
)

// This file has the marks that stand for other streams' work: those of a program's
// event, of a whole device, and behind After.

// programsEvent is an event, and the stream that its owner records it on.
type programsEvent struct {
	raw driver.Event
	on  *gpu.Stream
}

func newEvent(d *gpu.Device, on *gpu.Stream) (e *programsEvent, adopted *gpu.Stream, err error) {
	e = &programsEvent{on: on}
	if e.raw, err = core.Driver(d).NewEvent(driver.PlainEvent); err != nil {
		return nil, nil, err
	}
	if adopted, err = d.AdoptEvent(uintptr(e.raw)); err != nil {
		e.destroy()
	}
	return e, adopted, err
}

// destroy works on a lost device too, whatever it returns.
func (e *programsEvent) destroy() { _ = core.Driver(e.on.Device()).DestroyEvent(e.raw) }

func (e *programsEvent) record() error {
	return core.Submit(e.on, func(drv driver.Driver, s driver.Stream) error { return drv.Record(s, e.raw, 0, 0) })
}

// open makes s a stream of any kind.
func (w *world) open(s *stream) (err error) {
	if s.whole = w.composes && w.oneIn(5); s.whole {
		s.Stream, err = s.dev.AllStreams()
		return err
	}
	if s.Stream, err = s.dev.NewStream(); err != nil || !w.composes || !w.oneIn(4) {
		return err
	}
	if e, adopted, err := newEvent(s.dev.Device, s.Stream); err == nil {
		s.event, s.Stream = e, adopted
		s.dev.events++
	}
	return nil
}

// worker returns the stream that takes the work of s.
func (s *stream) worker() *gpu.Stream {
	if s.event != nil {
		return s.event.on
	}
	return s.Stream
}

// close destroys an event as soon as its owner may.
func (s *stream) close() error {
	err := s.Close()
	if e := s.event; e != nil && e.raw != 0 {
		e.destroy()
		e.raw, s.dev.events = 0, s.dev.events-1
		err = errors.Join(err, e.on.Close())
	}
	return err
}

// due returns by when m is done. An event's pending marks follow its new records.
func (m *mark) due() int64 {
	if m.stream.event != nil {
		return m.stream.covered
	}
	return m.end
}

// cover settles what the next mark of s stands for, and reports whether it can be made.
func (w *world) cover(s *stream) bool {
	switch s.dev.end = max(s.dev.end, s.end); {
	case s.whole:
		w.seen[wholeMarks]++
		s.covered = s.dev.end
	case s.event == nil:
		s.covered = s.end
	case w.oneIn(3): // the last record serves
	case w.accepted(s, s.event.record()):
		w.seen[eventMarks]++
		s.covered = s.end
	default:
		return false
	}
	return true
}

// follow makes s wait, on the device, for a mark of some stream.
func (w *world) follow(s *stream) {
	other := pick(w, w.streams...)
	if other.dev != s.dev || len(other.marks) == 0 {
		return
	}
	m := pick(w, other.marks...)
	ended := false
	if other.event != nil { // only a pending one follows the event
		ended, _ = m.Poll()
	}
	switch err := s.worker().After(m.Mark); {
	case errors.Is(err, gpuring.ErrClosed) && s.closedAt <= w.now(): // its own end comes first
	case err != nil && other.over() <= w.now() && !errors.Is(err, errRefused):
		w.justify(other, err)
	case w.accepted(s, err) && !ended:
		w.seen[followed]++
		s.end = max(s.end, m.due())
	}
}

// mark marks the work that is queued on s, in one of five ways. The race calls
// leave once its waits have ended.
func (r *racer) mark(s *gpu.Stream) (m gpu.Mark, leave func(), err error) {
	switch leave = func() {}; r.rand.IntN(10) {
	case 0:
		s = r.all
	case 1:
		e, adopted, err := newEvent(r.dev, s)
		if err != nil {
			return m, leave, err
		}
		s, leave = adopted, func() {
			if err := adopted.Close(); err != nil {
				r.judge(nil, false, err)
			}
			e.destroy()
		}
		if err = e.record(); err != nil {
			return m, leave, err
		}
	case 3, 4:
		m, err = core.BeginSync(s, nil, gpuwait.Manner(r.rand.IntN(3)))
		return m, leave, err
	case 2:
		if m, err = s.Mark(); err == nil {
			s = r.streams[r.rand.IntN(len(r.streams))]
			err = s.After(m)
		}
	}
	if err == nil {
		m, err = s.Mark()
	}
	return m, leave, err
}
