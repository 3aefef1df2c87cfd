package wait

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

// Limiter counts the driver calls in flight. It bounds the threads that a driver
// can hold, shows a call that does not return, and tells Close when none is left.
// Each call holds one slot, which is a bit of busy.
type Limiter struct {
	busy    atomic.Uint64
	since   [63]atomic.Int64 // when each slot was taken; 0 if it is free
	untimed atomic.Int32     // calls with no slot: they cannot block, or block as long as the work lasts
	queued  atomic.Int32     // callers that wait for a slot
	freed   chan struct{}
	left    chan struct{} // a call has left the closed limiter
}

// Each kind of call has slots of its own, so that those which block on a full queue or
// beside a free never keep completions, or idle streams, from being seen.
const (
	limiterClosed = uint64(1) << 63
	callSlots     = uint64(1)<<8 - 1                       // may block
	QuestionSlots = (uint64(1)<<16 - 1) << 8               // about a stream; they seldom block
	QuerySlots    = allSlots &^ callSlots &^ QuestionSlots // block only in a driver that hangs
	allSlots      = ^limiterClosed
)

func (l *Limiter) init() { l.freed, l.left = make(chan struct{}, 1), make(chan struct{}, 1) }

// Enter takes one of the slots, if the limiter is open and one is free.
func (l *Limiter) Enter(slots uint64, now int64) (slot int, ok bool) {
	for {
		busy := l.busy.Load()
		if busy&limiterClosed != 0 || slots&^busy == 0 {
			return 0, false
		}
		slot = bits.TrailingZeros64(slots &^ busy)
		if l.busy.CompareAndSwap(busy, busy|1<<slot) {
			l.since[slot].Store(now)
			return slot, true
		}
	}
}

// Leave gives a slot back.
func (l *Limiter) Leave(slot int) {
	l.since[slot].Store(0)
	if l.busy.And(^(uint64(1)<<slot))&limiterClosed != 0 {
		signal(l.left)
	} else if l.queued.Load() > 0 {
		signal(l.freed)
	}
}

// EnterUntimed admits a call with no slot, if the limiter is open.
func (l *Limiter) EnterUntimed() bool {
	l.untimed.Add(1)
	if l.busy.Load()&limiterClosed != 0 {
		l.LeaveUntimed()
		return false
	}
	return true
}

// LeaveUntimed follows EnterUntimed.
func (l *Limiter) LeaveUntimed() {
	if l.untimed.Add(-1); l.busy.Load()&limiterClosed != 0 {
		signal(l.left)
	}
}

// Oldest returns the age of the oldest call in those slots, or 0.
func (l *Limiter) Oldest(slots uint64, now int64) time.Duration {
	var age int64
	for busy := l.busy.Load() & slots; busy != 0; busy &= busy - 1 {
		if since := l.since[bits.TrailingZeros64(busy)].Load(); since != 0 {
			age = max(age, now-since)
		}
	}
	return time.Duration(age)
}

var tickers = sync.Pool{New: func() any { return time.NewTicker(time.Hour) }}

// Enter takes a slot for a call that is not a query, and waits for one unless the driver is
// stuck or dead closes. A question about a stream passes calls that are blocked.
func (g *Group) Enter(question bool, dead <-chan struct{}, now int64) (slot int, ok bool, stuck error) {
	l := &g.Limiter
	if question {
		slot, ok = l.Enter(QuestionSlots, now)
	}
	if !ok {
		slot, ok = l.Enter(callSlots, now)
	}
	if ok {
		return slot, true, nil
	}
	l.queued.Add(1)
	defer signal(l.freed) // several slots may have come free with one signal
	defer l.queued.Add(-1)
	recheck := tickers.Get().(*time.Ticker)
	recheck.Reset(100 * time.Millisecond)
	defer tickers.Put(recheck)
	defer recheck.Stop()
	for ; ; now = g.Loop.Now() {
		if slot, ok = l.Enter(callSlots, now); ok {
			return slot, true, nil
		} else if stuck = g.Stuck(now); stuck != nil {
			return 0, false, stuck
		}
		select {
		case <-l.freed:
		case <-recheck.C:
		case <-dead:
			return 0, false, nil
		}
	}
}

// close admits no more calls, and returns when the last has left.
func (l *Limiter) close() {
	l.busy.Or(limiterClosed)
	for l.busy.Load() != limiterClosed || l.untimed.Load() > 0 {
		<-l.left
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
