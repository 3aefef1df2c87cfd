package gpu

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// gate counts the driver calls in flight. It bounds the threads that a driver
// can hold, shows a call that does not return, and tells Close when none is left.
// Each call holds one slot, which is a bit of busy.
type gate struct {
	busy     atomic.Uint64
	since    [63]atomic.Int64 // when each slot was taken; 0 if it is free
	blockers atomic.Int32     // blocking waits, which take as long as the work does
	queued   atomic.Int32     // callers that wait for a slot
	freed    chan struct{}
	left     chan struct{} // a call has left the closed gate
}

// Queries have slots of their own, so that launches which block on a full
// queue never keep completions from being seen.
const (
	gateClosed = uint64(1) << 63
	callSlots  = uint64(1)<<8 - 1
	querySlots = ^(callSlots | gateClosed)
)

func (g *gate) init() { g.freed, g.left = make(chan struct{}, 1), make(chan struct{}, 1) }

// enter takes one of the slots, if the gate is open and one is free.
func (g *gate) enter(slots uint64, now int64) (slot int, ok bool) {
	for {
		busy := g.busy.Load()
		if busy&gateClosed != 0 || slots&^busy == 0 {
			return 0, false
		}
		slot = bits.TrailingZeros64(slots &^ busy)
		if g.busy.CompareAndSwap(busy, busy|1<<slot) {
			g.since[slot].Store(now)
			return slot, true
		}
	}
}

func (g *gate) leave(slot int) {
	g.since[slot].Store(0)
	if g.busy.And(^(uint64(1)<<slot))&gateClosed != 0 {
		signal(g.left)
	} else if g.queued.Load() > 0 {
		signal(g.freed)
	}
}

// enterBlocker admits a blocking wait, if the gate is open.
func (g *gate) enterBlocker() bool {
	g.blockers.Add(1)
	if g.busy.Load()&gateClosed != 0 {
		g.leaveBlocker()
		return false
	}
	return true
}

func (g *gate) leaveBlocker() {
	g.blockers.Add(-1)
	signal(g.left)
}

// oldest returns the age of the oldest call in those slots, or 0.
func (g *gate) oldest(slots uint64, now int64) time.Duration {
	var age int64
	for busy := g.busy.Load() & slots; busy != 0; busy &= busy - 1 {
		if since := g.since[bits.TrailingZeros64(busy)].Load(); since != 0 {
			age = max(age, now-since)
		}
	}
	return time.Duration(age)
}

// close admits no more calls, and returns when the last has left.
func (g *gate) close() {
	g.busy.Or(gateClosed)
	for g.busy.Load() != gateClosed || g.blockers.Load() > 0 {
		<-g.left
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
