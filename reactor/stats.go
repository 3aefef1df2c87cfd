package reactor

import (
	"math"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
)

// Stats is a snapshot of a reactor. All but Timers and PendingIO only grow. A
// device has statistics of its own.
type Stats struct {
	Backend   string
	Fallback  string // why another backend runs than was asked for, or ""
	Timers    int    // pending
	PendingIO int    // unfinished operations on descriptors

	Waits         Waits
	Turns         uint64
	Wakeups       uint64 // sleeps that have ended
	Callbacks     uint64
	SlowCallbacks uint64
	Panics        uint64

	Asleep   time.Duration // in sleeps that have ended
	Spinning time.Duration // awake and looking, with nothing to run
	Filled   time.Duration // running the tasks of package fill
	Lag      Histogram     // how long after its time the loop woke
}

// Waits counts the waits that have ended, by what they were for.
type Waits struct{ Marks, Timers, Words, Descriptors, Polled uint64 }

// Histogram counts durations.
type Histogram struct {
	Counts [26]uint64 // of those up to Bound(i), and above Bound(i-1)
	Sum    time.Duration
}

// Bound returns the upper bound of bucket i: 2^i µs, and for the last bucket
// the longest duration.
func (Histogram) Bound(i int) time.Duration {
	if i >= loop.Buckets-1 {
		return math.MaxInt64
	}
	return time.Microsecond << max(i, 0)
}

// Stats returns a snapshot. It does not wait for the loop, and works after Close.
func (r *Reactor) Stats() Stats {
	l := r.loop
	s := Stats{
		Backend:   r.Backend(),
		Timers:    l.Timers(),
		PendingIO: l.PendingIO(),
		Waits: Waits{
			Marks:       l.Waits[loop.MarkWait].Load(),
			Timers:      l.Waits[loop.TimerWait].Load(),
			Words:       l.Waits[loop.WordWait].Load(),
			Descriptors: l.Waits[loop.DescriptorWait].Load(),
			Polled:      l.Waits[loop.PolledWait].Load(),
		},
		Turns:         l.Turns.Load(),
		Wakeups:       l.Wakeups.Load(),
		Callbacks:     l.Callbacks.Load(),
		SlowCallbacks: l.Slow.Load(),
		Panics:        l.Panics.Load(),
		Asleep:        time.Duration(l.Asleep.Load()),
		Spinning:      time.Duration(l.Spinning.Load()),
		Filled:        time.Duration(l.Filled.Load()),
	}
	if warning := r.Fallback(); warning != nil {
		s.Fallback = warning.Error()
	}
	s.Lag.Counts, s.Lag.Sum = l.Lag.Read()
	return s
}
