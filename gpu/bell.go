package gpu

import (
	"errors"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/plan"
)

// bellState is the last bell of a stream. It is under Stream.mu.
type bellState struct {
	seq      uint64
	on       *pollSet // nil before the first, and if the last could not be queued
	rings    int      // queued for seq
	asked    bool     // by the plan, so even if it takes a queue too many
	queueing bool
	sided    bool // one has been queued, so the side stream is counted
	queueFn  func()
}

// mayRing reports whether auto may use a bell. Its side stream would hold up
// any stream that shares a hardware queue with it.
func (s *Stream) mayRing() bool {
	d := s.dev
	streams := int(d.queued.Load()) + d.options.EngineStreams
	if !s.bell.sided {
		streams++
	}
	return streams <= d.info.Queues && (d.options.EngineStreams > 0 || d.adopted.Load() == 0)
}

var errNoQueue = errors.New("no hardware queue is left for a side stream")

// ring has a bell wake a poll set once a mark is done. It reports whether there will
// be one, and whether the caller must now have queueBell run. It needs Stream.mu.
func (s *Stream) ring(seq uint64, on *pollSet) (armed, queue bool) {
	// The side stream runs in order, so a bell behind a later mark would be late.
	// Allowing one mark at a time also keeps cancelled waits from filling it.
	b := &s.bell
	if b.queueing || b.on != nil && !reached(s.done.Load(), b.seq) {
		if b.seq != seq || b.on == on || b.rings >= 4 || b.queueing {
			return b.seq == seq && b.on == on, false
		}
	} else {
		b.rings = 0
	}
	if b.asked = s.pending(seq).estimator.band.Park == plan.Bell; !b.asked && !s.mayRing() { // streams may have come since the wait began
		return false, false
	}
	b.seq, b.on, b.queueing = seq, on, true
	b.rings++
	return true, true
}

// queueBell can block in the driver, as Mark can, so no wait's thread runs it. If it
// fails, the wait goes on without a bell.
func (s *Stream) queueBell() {
	s.mu.Lock()
	seq, on, asked := s.bell.seq, s.bell.on, s.bell.asked
	s.mu.Unlock()
	var pending bool
	err := s.dev.call(func(driver.Driver) (err error) {
		pending, err = s.withEvent(seq, func(event driver.Event) error { return s.ringAfter(event, on, asked) })
		return err
	})

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bell.queueing = false; pending && err == nil {
		s.bell.sided = true
		return
	}
	s.bell.on = nil
	if c := &s.cursors[on.kind]; c.waits > 0 && c.begun && c.seq == seq {
		c.wait.Armed(false)
		c.lookSoon()
	}
}

func (s *Stream) ringAfter(event driver.Event, on *pollSet, asked bool) error {
	s.sideMu.Lock()
	defer s.sideMu.Unlock()
	d := s.dev
	err := s.err()
	if err == nil && s.side == 0 {
		// Counted first, lest two streams both take the last queue.
		if err = errNoQueue; int(d.queued.Add(1))+d.options.EngineStreams <= d.info.Queues || asked {
			s.side, err = d.driver.NewStream()
		}
		if err != nil {
			d.queued.Add(-1)
		}
	}
	if err != nil {
		return err
	}
	on.belled.Store(true)
	return d.driver.Ring(s.side, event, on.bell)
}
