package gpu

import (
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
)

// A query takes microseconds. While one is this old, those that have promised to
// return keep out of the driver: the loop and the leaders have another goroutine look,
// as Sync has one mark, and Poll says that the work is pending.
const (
	waitDoubt = 5 * time.Millisecond
	pollDoubt = 250 * time.Millisecond
)

func (d *Device) seemsStuck(now int64, doubt time.Duration) bool {
	return d.limiter.oldest(querySlots, now) >= min(doubt, d.options.StuckAfter) || d.limiter.oldest(callSlots, now) >= d.options.StuckAfter
}

// enterQuery takes a slot of the limiter for a query, unless the driver seems stuck.
func (d *Device) enterQuery(now int64, doubt time.Duration) (slot int, ok bool) {
	if d.seemsStuck(now, doubt) {
		return 0, false
	}
	return d.limiter.enter(querySlots, now)
}

// query asks the driver about an event. The caller is inside the limiter and
// holds no lock.
//
// The event may meanwhile have been recycled for a later mark. That is safe: it
// happens only once the mark that it was read from has its result.
func (s *Stream) query(e driver.Event) (done bool) {
	done, err := s.dev.driver.Query(e)
	if err != nil {
		s.unanswered(err)
	}
	return done && err == nil
}

// unanswered takes the error of a query or sync of one of the stream's events.
func (s *Stream) unanswered(err error) {
	switch gpuring.CodeOf(err) {
	case gpuring.ErrCapturing: // HIP refuses until the capture ends
	case gpuring.ErrForeignStream, gpuring.ErrClosed: // its context is destroyed, or it is closed
		s.fail(err)
	default: // the mark's state cannot be known, so its memory is never safe
		s.dev.lose(err)
	}
}

// queryMark is query for a mark. One that has ended is not asked about, nor done.
func (s *Stream) queryMark(seq uint64) (done, asked bool) {
	s.mu.Lock()
	if ended, _ := s.result(seq); ended {
		s.mu.Unlock()
		return false, false
	}
	event := s.pending(seq).event
	s.mu.Unlock()
	return s.query(event), true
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
	if s.inCalls == nil {
		s.inCalls = map[driver.Event]int{}
	}
	s.inCalls[event]++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.inCalls[event]--; s.inCalls[event] == 0 {
			delete(s.inCalls, event)
		}
	}()
	return true, call(event)
}

func (s *Stream) poll(seq uint64) (ended bool, err error) { return s.glance(seq, pollDoubt) }

func (s *Stream) glance(seq uint64, doubt time.Duration) (ended bool, err error) {
	if ended, err = s.result(seq); ended {
		return ended, err
	}
	d := s.dev
	now := d.loop.Now()
	if slot, ok := d.enterQuery(now, doubt); ok {
		defer d.limiter.leave(slot)
		if done, _ := s.queryMark(seq); done {
			s.finish(seq, now, nil)
		}
	}
	return s.result(seq)
}

// catchUpBatch bounds the marks that end under one hold of a stream's lock.
const catchUpBatch = 512

// catchUp finishes the marks that are done, up to a batch, whose end it finds by
// bisection. The caller is inside the limiter and holds no lock.
func (s *Stream) catchUp(now int64, by *pollSet) {
	s.mu.Lock()
	last := s.done.Load()
	open := min(s.last-last, catchUpBatch) // marks after last whose state is unknown
	s.mu.Unlock()
	for step := open; open > 0; step = (open + 1) / 2 {
		done, asked := s.queryMark(last + step)
		if !asked {
			break
		}
		if done {
			last, open = last+step, open-step
		} else {
			open = step - 1
		}
	}
	s.finish(last, now, by)
}
