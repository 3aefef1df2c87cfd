package wait

import (
	"time"

	"github.com/gpuring/gpuring/internal/driver"
)

// A query takes microseconds. While one is this old, those that have promised to
// return keep out of the driver: the loop and the leaders have another goroutine look,
// and Poll says that the work is pending.
const (
	WaitDoubt = 5 * time.Millisecond
	pollDoubt = 250 * time.Millisecond
)

func (g *Group) seemsStuck(now int64, doubt time.Duration) bool {
	return g.Limiter.Oldest(QuerySlots, now) >= min(doubt, g.StuckAfter) || g.Limiter.Oldest(callSlots, now) >= g.StuckAfter
}

// query asks the driver about a mark's event, and returns whether that is done. The caller
// is inside the limiter, and its hold of Track.mu is let go meanwhile.
//
// The event may then be recycled for a later mark. That is safe: it happens only once
// the mark that it was read from has its result, or is opened again.
func (t *Track) query(seq uint64) bool {
	event := t.pending(seq).event
	t.mu.Unlock()
	defer t.mu.Lock()
	done, _ := t.Source.Done(event)
	return done
}

// WithEvent runs a driver call on the event of a pending mark, which is 0 if that is open,
// and otherwise returns the mark's result. If the mark ends meanwhile, its event does not
// come to stand for later work.
func (t *Track) WithEvent(seq uint64, call func(driver.Event) error) (pending bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.withEvent(seq, call)
}

func (t *Track) withEvent(seq uint64, call func(driver.Event) error) (pending bool, err error) {
	if ended, err := t.outcome(seq); ended {
		return false, err
	}
	event := t.pending(seq).event
	if t.inCalls == nil {
		t.inCalls = map[driver.Event]int{}
	}
	t.inCalls[event]++
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		if t.inCalls[event]--; t.inCalls[event] == 0 {
			delete(t.inCalls, event)
		}
	}()
	return true, call(event)
}

// Poll and Glance are for package loop.
func (t *Track) Poll(seq uint64) (ended bool, err error)   { return t.poll(seq, pollDoubt) }
func (t *Track) Glance(seq uint64) (ended bool, err error) { return t.poll(seq, WaitDoubt) }

func (t *Track) poll(seq uint64, doubt time.Duration) (ended bool, err error) {
	if ended, err = t.Known(seq); ended {
		return ended, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	g := t.group
	now := g.Loop.Now()
	switch ended, _ = t.outcome(seq); {
	case ended || g.seemsStuck(now, doubt):
	case t.pending(seq).event == 0: // as a wait with no time to wait
		seq := t.last
		t.captured = nil
		abandoned := t.pending(seq).abandoned
		if t.abandon(t.pending(seq), false); t.Kind == Event {
			t.ask(nil)
		} else {
			t.handOver(seq)
		}
		if abandoned {
			t.giveUp(seq)
		}
	default:
		t.peek(seq, now)
	}
	return t.outcome(seq)
}

// peek ends a mark if its event is done. It is called as query is, but from outside the limiter.
func (t *Track) peek(seq uint64, now int64) {
	if slot, ok := t.group.Limiter.Enter(QuerySlots, now); ok {
		defer t.group.Limiter.Leave(slot)
		if asOf := t.opens; t.query(seq) {
			t.end(seq, asOf, now, nil)
		}
	}
}

// CatchUp finishes the marks that are done, for a caller inside the limiter who does not
// trust the track's own looks.
func (t *Track) CatchUp(now int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.catchUp(now, nil); t.isOpen(t.last) && t.watched() {
		t.doubt()
	}
}

// catchUpBatch bounds the marks that end under one hold of a track's lock.
const catchUpBatch = 512

// catchUp finishes the marks that are done, up to a batch, whose end it finds by
// bisection. It is called as query is.
func (t *Track) catchUp(now int64, by *pollSet) {
	last, asOf := t.done.Load(), t.opens
	unknown := uint64(min(t.recorded(), catchUpBatch)) // marks after last
	for step := unknown; unknown > 0; step = (unknown + 1) / 2 {
		if ended, _ := t.Known(last + step); ended || t.pending(last+step).event == 0 {
			break
		}
		if t.query(last + step) {
			last, unknown = last+step, unknown-step
		} else {
			unknown = step - 1
		}
	}
	t.end(last, asOf, now, by)
}

// Alone runs fn inside the limiter, unless an earlier one is still there. So if the
// whole driver hangs, all who call this take one more thread.
func (g *Group) Alone(fn func(now int64)) {
	if g.alone.Swap(true) {
		return
	}
	defer g.alone.Store(false)
	now := g.Loop.Now()
	if slot, ok := g.Limiter.Enter(callSlots|QuestionSlots, now); ok {
		defer g.Limiter.Leave(slot)
		fn(now)
	}
}

// catchUp looks at every awaited track, for threads that keep out of the driver
// while another's query hangs.
func (g *Group) catchUp(now int64) {
	cursors := g.onLoop.all()
	for _, k := range g.allSeats() {
		cursors = append(cursors, k.all()...)
	}
	for _, c := range cursors {
		c.track.CatchUp(now)
	}
}
