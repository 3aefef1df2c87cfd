package wait

import (
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/plan"
)

// Ringer is a Source that has bells.
type Ringer interface {
	// MayRing reports, without blocking, whether the plan "auto" may use one.
	MayRing() bool
	// Ring has b rung once e is done. Asked says that the plan names a bell.
	Ring(e driver.Event, b driver.Bell, asked bool) error
}

// bellState is the last bell of a track. It is under Track.mu.
type bellState struct {
	seq      uint64
	on       *pollSet // nil before the first, and if the last could not be queued
	rings    int      // queued for seq
	asked    bool
	queueing bool
	queueFn  func()
}

// ring has a bell wake a poll set once a mark is done. It reports whether there will
// be one, and whether the caller must now have queueBell run. It needs Track.mu.
func (t *Track) ring(seq uint64, on *pollSet) (armed, queue bool) {
	// The side stream runs in order, so a bell behind a later mark would be late.
	// Allowing one mark at a time also keeps cancelled waits from filling it.
	b := &t.bell
	if b.queueing || b.on != nil && !reached(t.done.Load(), b.seq) {
		if b.seq != seq || b.on == on || b.rings >= 4 || b.queueing {
			return b.seq == seq && b.on == on, false
		}
	} else {
		b.rings = 0
	}
	if b.asked = t.pending(seq).Band.Park == plan.Bell; !b.asked && !t.Ringer.MayRing() { // streams may have come since the wait began
		return false, false
	}
	b.seq, b.on, b.queueing = seq, on, true
	b.rings++
	return true, true
}

// queueBell can block in the driver, as Mark can, so no wait's thread runs it. If it
// fails, the wait goes on without a bell.
func (t *Track) queueBell() {
	t.mu.Lock()
	defer t.mu.Unlock()
	seq, on, asked := t.bell.seq, t.bell.on, t.bell.asked
	on.belled.Store(true)
	queued := false
	_, _ = t.withEvent(seq, func(event driver.Event) error {
		queued = event != 0 && t.Ringer.Ring(event, on.bell, asked) == nil
		return nil
	})
	if t.bell.queueing = false; queued {
		return
	}
	t.bell.on = nil
	if c := &t.cursors[on.kind]; c.waits > 0 && c.begun && c.seq == seq {
		c.wait.Armed(false)
		c.lookSoon()
	}
}
