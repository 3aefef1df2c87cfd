package gpu

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// callLimiter counts the driver calls in flight. It bounds the threads that a driver
// can hold, shows a call that does not return, and tells Close when none is left.
// Each call holds one slot, which is a bit of busy.
type callLimiter struct {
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
	questionSlots = (uint64(1)<<16 - 1) << 8               // about a stream; they seldom block
	querySlots    = allSlots &^ callSlots &^ questionSlots // block only in a driver that hangs
	allSlots      = ^limiterClosed
)

func (l *callLimiter) init() { l.freed, l.left = make(chan struct{}, 1), make(chan struct{}, 1) }

// enter takes one of the slots, if the limiter is open and one is free.
func (l *callLimiter) enter(slots uint64, now int64) (slot int, ok bool) {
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

func (l *callLimiter) leave(slot int) {
	l.since[slot].Store(0)
	if l.busy.And(^(uint64(1)<<slot))&limiterClosed != 0 {
		signal(l.left)
	} else if l.queued.Load() > 0 {
		signal(l.freed)
	}
}

// enterUntimed admits a call with no slot, if the limiter is open.
func (l *callLimiter) enterUntimed() bool {
	l.untimed.Add(1)
	if l.busy.Load()&limiterClosed != 0 {
		l.leaveUntimed()
		return false
	}
	return true
}

func (l *callLimiter) leaveUntimed() {
	if l.untimed.Add(-1); l.busy.Load()&limiterClosed != 0 {
		signal(l.left)
	}
}

// oldest returns the age of the oldest call in those slots, or 0.
func (l *callLimiter) oldest(slots uint64, now int64) time.Duration {
	var age int64
	for busy := l.busy.Load() & slots; busy != 0; busy &= busy - 1 {
		if since := l.since[bits.TrailingZeros64(busy)].Load(); since != 0 {
			age = max(age, now-since)
		}
	}
	return time.Duration(age)
}

// close admits no more calls, and returns when the last has left.
func (l *callLimiter) close() {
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
