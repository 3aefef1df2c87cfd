package fill

import (
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
)

// Stats is a snapshot of an executor. All but Tasks only grow.
type Stats struct {
	Tasks   int // that have not ended
	Started uint64
	Panics  uint64 // tasks that ended in a panic or runtime.Goexit

	Slices uint64
	Parks  uint64 // times a task was parked on an Op
	Held   uint64 // slices that were held back for a deadline
	Forced uint64 // of those, the ones that ran without fitting, lest they starve

	// The reactor's thread since New, whoever it worked for.
	Sleeps   uint64        // that have ended
	Idle     time.Duration // in those sleeps
	Spinning time.Duration // awake and looking, with nothing to run
	Filled   time.Duration // running tasks
}

type tally struct{ panics, slices, parks, held, forced atomic.Uint64 }

// publish adds to the tally what is counted too often for an atomic each time.
func (s *scheduler) publish() {
	if s.slices > 0 {
		s.exec.tally.slices.Add(s.slices)
	}
	if s.parks > 0 {
		s.exec.tally.parks.Add(s.parks)
	}
	s.slices, s.parks = 0, 0
}

func loopStats(l *loop.Loop) Stats {
	return Stats{
		Sleeps:   l.Wakeups.Load(),
		Idle:     time.Duration(l.Asleep.Load()),
		Spinning: time.Duration(l.Spinning.Load()),
		Filled:   time.Duration(l.Filled.Load()),
	}
}

// Stats returns a snapshot. It does not wait for the loop, and works after Close.
func (e *Executor) Stats() Stats {
	if e == nil || e.loop == nil {
		return Stats{}
	}
	s := loopStats(e.loop)
	s.Sleeps -= e.origin.Sleeps
	s.Idle -= e.origin.Idle
	s.Spinning -= e.origin.Spinning
	s.Filled -= e.origin.Filled
	s.Panics, s.Slices, s.Parks = e.tally.panics.Load(), e.tally.slices.Load(), e.tally.parks.Load()
	s.Forced, s.Held = e.tally.forced.Load(), e.tally.held.Load()
	e.mu.Lock()
	defer e.mu.Unlock()
	s.Tasks, s.Started = len(e.tasks), e.started
	return s
}
