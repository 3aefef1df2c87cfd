package gpu

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

// blockedCaller is one call of Wait. Stream.beginWait, step and leave never block,
// so the simulation runs them just as await does.
type blockedCaller struct {
	stream   *Stream
	seq      uint64
	done     <-chan struct{} // of its context
	deadline int64
	seat     *seat // nil if the loop looks for it
	began    int64
	led      bool

	wake  chan struct{} // only a hint to take another step
	ended atomic.Bool   // its mark has its result

	// Under Stream.mu.
	next, prev *blockedCaller // of the same mark
	report     report

	place int // in seat.callers, under the seat's mu

	// Method values, made once.
	dueAtFn func() int64
	sleepFn func(int64, bool)
}

func newBlockedCaller(s *Stream) *blockedCaller {
	c := &blockedCaller{stream: s, wake: make(chan struct{}, 1)}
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

func (s *Stream) wait(ctx context.Context, seq uint64) error {
	if ended, err := s.result(seq); ended {
		return err
	}
	if refusal := s.dev.loop.MayBlock(); refusal != nil {
		if ended, err := s.poll(seq); ended {
			return err
		}
		return refusal
	}
	deadline := int64(sys.Never)
	if t, ok := ctx.Deadline(); ok {
		deadline = sys.At(t)
	}
	ended, owed, err := s.await(seq, ctx.Done(), deadline)
	if s.dev.tell(&owed); !ended {
		return errs.Interrupted(cmp.Or(ctx.Err(), context.DeadlineExceeded))
	}
	return err
}

// await runs a blocked caller in real time.
func (s *Stream) await(seq uint64, done <-chan struct{}, deadline int64) (ended bool, owed report, err error) {
	d := s.dev
	now := d.loop.Now()
	c, looks, err := s.beginWait(seq, done, deadline, now)
	if errors.Is(err, errBlocks) {
		owed, err = s.block(seq, now)
	}
	if c == nil {
		return true, owed, err
	}
	defer func() { ended, owed, err = c.leave() }() // even if the driver ends the goroutine
	if looks {
		c.firstLook(now)
	}
	for {
		switch now = d.loop.Now(); c.step(now) {
		case leave:
			return
		case park:
			select {
			case <-c.wake:
			case <-done:
			}
		case sleep:
			c.sleep(now)
		case yield:
			c.seat.alarm.Yield(now)
		}
	}
}

// beginWait begins a wait, and reports whether its caller owes it firstLook. It
// returns no caller if the wait has ended already, with err.
func (s *Stream) beginWait(seq uint64, done <-chan struct{}, deadline, now int64) (c *blockedCaller, looks bool, err error) {
	d := s.dev
	hangs := d.seemsStuck(now, waitDoubt)
	s.mu.Lock()
	defer s.mu.Unlock()
	if ended, err := s.result(seq); ended {
		return nil, false, err
	} else if s.pending(seq).estimator.band.Park == plan.Block {
		return nil, false, errBlocks
	}
	if c, _ = pop(&s.spareCallers); c == nil {
		c = newBlockedCaller(s)
	}
	c.seq, c.done, c.deadline, c.began, c.led, c.seat = seq, done, deadline, now, false, nil
	c.ended.Store(false)
	s.habits.arrive(now)

	set := &d.onLoop
	if d.options.Seats > 0 && (!hangs || d.loop.Naive()) {
		if c.seat, err = s.seatFor(c, now); err == nil {
			set = &c.seat.pollSet
		} else if d.loop.Naive() {
			return nil, false, err
		}
	}
	s.pending(seq).add(c)
	if cursor := &s.cursors[set.kind]; cursor.add(seq, set, now) {
		// Looking at once saves waking the set's thread, but no earlier wait may depend on it.
		if looks = !hangs && cursor.waits == 1; !looks {
			set.schedule(cursor, 0)
		}
	}
	return c, looks, nil
}

func (c *blockedCaller) cursor() *streamCursor {
	if c.seat == nil {
		return &c.stream.cursors[byLoop]
	}
	return &c.stream.cursors[bySeat]
}

// firstLook looks, or else leaves that to the thread of the cursor's set.
func (c *blockedCaller) firstLook(now int64) {
	s, cursor, looked := c.stream, c.cursor(), false
	defer func() {
		if !looked {
			s.mu.Lock()
			defer s.mu.Unlock()
			cursor.lookSoon()
		}
	}()
	if slot, ok := s.dev.limiter.enter(querySlots, now); ok {
		defer s.dev.limiter.leave(slot)
		cursor.look(now, nil, false)
		looked = true
	}
}

// step does what is due, and returns what the caller is to do next.
func (c *blockedCaller) step(now int64) action {
	k := c.seat
	switch leads := k != nil && k.leader.Load() == c; {
	case c.ended.Load() || !leads && c.cancelled():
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
		k.alarm.Crowded = float64(occupiedSeats.Load()) >= c.stream.dev.cpus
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
	s := c.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if ended, err = s.result(c.seq); !ended {
		s.pending(c.seq).remove(c)
		c.cursor().cancel(c.seq)
	}
	if c.seat != nil {
		c.seat.leave(c)
		s.habits.leftAt = s.dev.loop.Now()
	}
	select {
	case <-c.wake:
	default:
	}
	owed, c.report, c.done = c.report, report{}, nil
	if len(s.spareCallers) < keptCallers {
		s.spareCallers = append(s.spareCallers, c)
	}
	return ended, owed, err
}
