package gpu

import (
	"errors"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/plan"
)

// bellState is the last bell queued for a stream. It is under Stream.mu.
type bellState struct {
	seq   uint64
	on    *pollSet // nil before the first
	rings int      // queued for seq
}

// mayRing reports whether auto may use a bell. Its side stream would hold up
// any stream that shares a hardware queue with it.
func (s *Stream) mayRing() bool {
	d := s.dev
	streams := int(d.queued.Load()) + d.options.EngineStreams
	if s.bell.on == nil {
		streams++
	}
	return streams <= d.info.Queues && (d.options.EngineStreams > 0 || d.adopted.Load() == 0)
}

var errNoQueue = errors.New("no hardware queue is left for a side stream")

// ring queues a bell that wakes a poll set once a mark is done, and reports
// whether there is one. It is called with Stream.mu, and drops that meanwhile.
func (s *Stream) ring(seq uint64, event driver.Event, on *pollSet) bool {
	// The side stream runs in order, so a bell behind a later mark would be late.
	// Allowing one mark at a time also keeps cancelled waits from filling it.
	if b := s.bell; b.on != nil && !reached(s.done.Load(), b.seq) {
		if b.seq != seq || b.on == on || b.rings >= 4 {
			return b.seq == seq && b.on == on
		}
	} else {
		s.bell.rings = 0
	}
	asked := s.pending(seq).estimator.band.Park == plan.Bell
	if !asked && !s.mayRing() || !s.sideMu.TryLock() { // streams may have come since the wait began
		return false
	}
	s.mu.Unlock()
	d := s.dev
	err := s.err()
	if err == nil && s.side == 0 {
		// Counted first, lest two sets both take the last queue.
		if err = errNoQueue; int(d.queued.Add(1))+d.options.EngineStreams <= d.info.Queues || asked {
			s.side, err = d.driver.NewStream()
		}
		if err != nil {
			d.queued.Add(-1)
		}
	}
	if err == nil {
		on.belled.Store(true)
		err = d.driver.Ring(s.side, event, on.bell)
	}
	s.sideMu.Unlock()
	err = d.checked(err)
	s.mu.Lock()
	if err == nil {
		s.bell = bellState{seq, on, s.bell.rings + 1}
	}
	return err == nil
}
