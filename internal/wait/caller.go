package wait

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// blockedCaller is one call of Wait. Track.beginWait, step and leave never block,
// so the simulation runs them just as await does.
type blockedCaller struct {
	track    *Track
	seq      uint64
	done     <-chan struct{} // of its context
	deadline int64
	seat     *seat // nil if the loop looks for it
	began    int64
	led      bool

	wake  chan struct{} // only a hint to take another step
	timer *time.Timer   // gives that hint at a deadline which no context keeps
	ended atomic.Bool   // its mark has its result

	// Under Track.mu.
	next, prev *blockedCaller // of the same mark
	report     report
	err        error // the result, once it has ended

	place int // in seat.callers, under the seat's mu

	// Method values, made once.
	dueAtFn func() int64
	sleepFn func(int64, bool)
}

func newBlockedCaller(t *Track) *blockedCaller {
	c := &blockedCaller{track: t, wake: make(chan struct{}, 1)}
	c.dueAtFn = c.dueAt
	c.sleepFn = func(ns int64, handoff bool) { c.seat.alarm.Waker.Sleep(ns, handoff) }
	return c
}

// action is what a blocked caller does before its next step.
type action int

const (
	leave action = iota
	park         // until it is woken, or its context ends
	sleep        // on its thread, until dueAt or its seat's alarm
	yield        // to the callers that it has just woken
)

// Wait blocks until a mark or ctx ends.
func (t *Track) Wait(ctx context.Context, seq uint64) error {
	if ended, err := t.Known(seq); ended {
		return err
	}
	if refusal := t.group.Loop.MayBlock(); refusal != nil {
		if ended, err := t.Poll(seq); ended {
			return err
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.giveUp(seq)
		return refusal
	}
	deadline := int64(sys.Never)
	if at, ok := ctx.Deadline(); ok {
		deadline = sys.At(at)
	}
	ended, owed, err := t.await(seq, ctx.Done(), deadline, false)
	if t.group.tell(&owed); !ended {
		return errs.Interrupted(cmp.Or(ctx.Err(), context.DeadlineExceeded))
	}
	return err
}

// WaitUntil is Wait for a caller that has no context, and is not the loop. It
// reports whether the mark ended before done closed or the deadline came.
func (t *Track) WaitUntil(seq uint64, done <-chan struct{}, deadline int64) (ended bool, err error) {
	ended, owed, err := t.await(seq, done, deadline, deadline != sys.Never)
	t.group.tell(&owed)
	return ended, err
}

// await runs a blocked caller in real time. With timed, done does not close at the deadline.
func (t *Track) await(seq uint64, done <-chan struct{}, deadline int64, timed bool) (ended bool, owed report, err error) {
	g := t.group
	now := g.Loop.Now()
	c, looks, err := t.beginWait(seq, done, deadline, now)
	if errors.Is(err, errBlocks) {
		owed, err = t.block(seq, now)
	}
	if c == nil {
		return true, owed, err
	}
	defer func() { ended, owed, err = c.leave() }() // even if the driver ends the goroutine
	if looks {
		c.firstLook(now)
	}
	for {
		switch now = g.Loop.Now(); c.step(now) {
		case leave:
			return
		case park:
			c.park(timed, now)
		case sleep:
			c.sleep(now)
		case yield:
			c.seat.alarm.Yield(now)
		}
	}
}

// beginWait begins a wait, and reports whether its caller owes it firstLook. It
// returns no caller if the wait has ended already, with err.
func (t *Track) beginWait(seq uint64, done <-chan struct{}, deadline, now int64) (c *blockedCaller, looks bool, err error) {
	g := t.group
	hangs := g.seemsStuck(now, WaitDoubt)
	t.mu.Lock()
	defer t.mu.Unlock()
	if ended, err := t.outcome(seq); ended {
		return nil, false, err
	} else if m := t.pending(seq); m.event != 0 && m.kind == driver.BlockingEvent {
		t.seek(seq, now).blocked++
		t.blocked++
		return nil, false, errBlocks
	}
	if c, _ = Pop(&t.spareCallers); c == nil {
		c = newBlockedCaller(t)
	}
	c.seq, c.done, c.deadline, c.began, c.led, c.seat, c.err = seq, done, deadline, now, false, nil, nil
	c.ended.Store(false)
	t.habits.arrive(now)

	set := &g.onLoop
	if g.Seats > 0 && (!hangs || g.Loop.Naive()) {
		if c.seat, err = t.seatFor(c, now); err == nil {
			set = &c.seat.pollSet
		} else if g.Loop.Naive() {
			return nil, false, err
		}
	}
	t.pending(seq).add(c)
	if cursor := &t.cursors[set.kind]; cursor.add(seq, set, now) {
		// Looking at once saves waking the set's thread, but no earlier wait may depend on it.
		if looks = !hangs && cursor.waits == 1; !looks {
			set.schedule(cursor, 0)
		}
	}
	return c, looks, nil
}

func (c *blockedCaller) cursor() *cursor {
	if c.seat == nil {
		return &c.track.cursors[byLoop]
	}
	return &c.track.cursors[bySeat]
}

// firstLook looks, or else leaves that to the thread of the cursor's set.
func (c *blockedCaller) firstLook(now int64) {
	t, cursor, looked := c.track, c.cursor(), false
	defer func() {
		if !looked {
			t.mu.Lock()
			defer t.mu.Unlock()
			cursor.lookSoon()
		}
	}()
	if slot, ok := t.group.Limiter.Enter(QuerySlots, now); ok {
		defer t.group.Limiter.Leave(slot)
		cursor.look(now, nil, false)
		looked = true
	}
}

// step does what is due, and returns what the caller is to do next.
func (c *blockedCaller) step(now int64) action {
	k := c.seat
	switch leads := k != nil && k.leader.Load() == c; {
	case c.ended.Load() || !leads && (now >= c.deadline || c.cancelled()):
		return leave
	case !leads:
		return park
	case !c.led:
		c.led = true
		k.alarm.Worked(now)
	}
	k.round(now, false)
	ended := c.ended.Load()
	switch {
	case !ended && (now >= c.deadline || c.cancelled()):
		return leave
	case k.borrower != nil && ended == (k.borrower == c) && k.lend():
		return c.step(now)
	case ended:
		return leave
	case k.served > 0:
		return yield
	}
	k.putOffRecall(now, c.dueAt())
	return sleep
}

func (c *blockedCaller) park(timed bool, now int64) {
	if timed {
		if c.timer == nil {
			c.timer = time.AfterFunc(time.Hour, func() { signal(c.wake) })
		}
		c.timer.Reset(time.Duration(c.deadline - now))
		defer c.timer.Stop()
	}
	select {
	case <-c.wake:
	case <-c.done:
	}
}

func (c *blockedCaller) cancelled() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// dueAt returns when a leader's next step is due.
func (c *blockedCaller) dueAt() int64 {
	if c.ended.Load() || c.cancelled() {
		return 0
	}
	return min(c.seat.dueAt(), c.deadline)
}

func (c *blockedCaller) sleep(now int64) {
	k, until := c.seat, c.dueAt()
	if c.done != nil && until-now > cancelEvery && !k.listener.hears(c.done, k.alarm, now) {
		until = now + cancelEvery
	}
	if until > now {
		k.alarm.Crowded = float64(Seated()) >= c.track.group.cpus
		k.alarm.Sleep(sys.Now(), until, c.dueAtFn, c.sleepFn)
	}
}

// rouse has c take a step, whether it is parked or asleep.
func (c *blockedCaller) rouse() {
	signal(c.wake)
	if k := c.seat; k != nil && k.leader.Load() == c {
		k.alarm.RingBy(0)
	}
}

// keptCallers bounds the memory that a burst of waits leaves on a stream.
const keptCallers = 1024

// leave ends the call. If the mark has not ended, the wait is given up.
func (c *blockedCaller) leave() (ended bool, owed report, err error) {
	t := c.track
	t.mu.Lock()
	defer t.mu.Unlock()
	seq := c.seq
	if ended, err = c.ended.Load(), c.err; !ended {
		t.pending(c.seq).remove(c)
		c.cursor().cancel(c.seq)
	}
	if c.seat != nil {
		c.seat.leave(c)
		t.habits.leftAt = t.group.Loop.Now()
	}
	select {
	case <-c.wake:
	default:
	}
	owed, c.report, c.done = c.report, report{}, nil
	if len(t.spareCallers) < keptCallers {
		t.spareCallers = append(t.spareCallers, c)
	}
	if !ended {
		t.giveUp(seq)
	}
	return ended, owed, err
}
