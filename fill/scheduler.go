package fill

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/reactor"
)

const (
	// Woken tasks let one slice of filler pass once they have kept it waiting for
	// this long. Each of their slices counts for at least leastCharge, so that the
	// bound holds on a virtual clock too.
	mostStreak  = int64(time.Millisecond)
	leastCharge = int64(250 * time.Nanosecond)

	// mostGivenWay keeps an endless chain of callbacks from starving filler.
	mostGivenWay = 8

	// While filler is held back, the loop does not sleep this close to the horizon.
	// The sleep could end later than the slice would have.
	stayAwake = int64(300 * time.Microsecond)

	// mostTimeLeft bounds the lateness of what nobody predicts, such as a socket.
	mostTimeLeft = int64(time.Millisecond)

	// mostIgnored is how often a task may go on after it was told of Close.
	mostIgnored = 100

	// mailBatch bounds the time between two looks at completions in a burst of starts.
	mailBatch = 256
)

// scheduler is the part of an Executor that belongs to the loop, as its loop.Filler.
type scheduler struct {
	exec      *Executor
	loop      *loop.Loop
	aware     bool // of deadlines
	virtual   bool
	carrier   *carrier       // on a virtual loop, from the first slice on
	goroutine atomic.Uintptr // that runs the steps

	woken     queue
	fillers   fillers
	streak    int64 // for which woken tasks have kept filler waiting
	gaveWay   int   // turns in a row that were left to callbacks
	holdUntil int64 // when filler that is held back is next considered
	mail      []*Task
	nextMail  int
	closing   bool
	retired   bool

	// The slice that is running.
	current *Task
	began   int64
	askedAt int64 // when it first called TimeLeft, or 0

	slices, parks uint64 // not yet in the tally
}

// Next implements loop.Filler.
func (s *scheduler) Next() int64 {
	switch {
	case s.woken.head != nil || s.hasMail() || s.closing && s.drained():
		return 0
	case s.fillers.occupied != 0:
		return s.holdUntil
	}
	return sys.Never
}

// Fill implements loop.Filler.
func (s *scheduler) Fill(now int64) (ran bool) {
	// What this turn's completions and callbacks have ended wakes its tasks only in
	// the next one, and filler must not get in between.
	if s.woken.head == nil && s.gaveWay < mostGivenWay && s.loop.Owes() {
		s.gaveWay++
		return false
	}
	s.gaveWay = 0
	for {
		if s.hasMail() {
			s.readMail()
			now = s.loop.Now()
		}
		t, filler := s.pick(now)
		if t == nil {
			break
		}
		now, ran = s.run(t, filler, now), true
		if s.loop.Due(now) {
			break
		}
	}
	s.publish()
	if s.closing && !s.retired && s.drained() {
		s.retire()
	}
	return ran
}

// Stop implements loop.Filler. The tasks have been told by then.
func (s *scheduler) Stop() bool {
	s.Fill(s.loop.Now())
	return s.retired
}

func (s *scheduler) hasMail() bool { return len(s.mail) > 0 || s.exec.hasMail.Load() }

func (s *scheduler) readMail() {
	if e := s.exec; len(s.mail) == 0 {
		e.mu.Lock()
		s.mail, e.mail = e.mail, s.mail
		s.closing = e.refusal != nil
		e.hasMail.Store(false)
		e.mu.Unlock()
	}
	batch := s.mail[s.nextMail:min(s.nextMail+mailBatch, len(s.mail))]
	for _, t := range batch {
		if t.state == unseen {
			t.state = runnable
			s.fillers.push(t)
		} else if cause := t.interruption(); cause != nil && t.state == parked {
			// A result that is on its way already is not lost: the task gets that.
			if src, id := loop.Op(t.next.op).Source(); src.Unsubscribe(id, &t.waiter) {
				t.wake(cause)
			}
		}
	}
	clear(batch)
	if s.nextMail += len(batch); s.nextMail == len(s.mail) {
		s.mail, s.nextMail = s.mail[:0], 0
	}
	s.holdUntil = 0
}

// pick takes the next task out of its queue, or returns nil.
func (s *scheduler) pick(now int64) (t *Task, filler bool) {
	if s.fillers.occupied == 0 {
		s.streak = 0
	} else if s.woken.head == nil || s.streak >= mostStreak {
		horizon := int64(sys.Never)
		if s.aware && !s.closing && !s.fillers.allBrief() {
			horizon = s.loop.Horizon(now)
		}
		t, overdueAt := s.fillers.pop(now, horizon, &s.exec.tally)
		if t != nil {
			s.streak, s.holdUntil = 0, 0
			return t, true
		}
		s.holdUntil = min(overdueAt, horizon-stayAwake)
	}
	if s.woken.head == nil {
		return nil, false
	}
	s.holdUntil = 0
	return s.woken.pop(), false
}

// run runs one slice of a task, does what it asks, and returns the time.
func (s *scheduler) run(t *Task, filler bool, began int64) (now int64) {
	if filler && t.outcome == nil {
		t.outcome = t.Err()
	}
	s.slices++
	s.began, s.askedAt = began, 0
	if s.virtual && s.carrier == nil {
		s.carrier = newCarrier(s)
	}
	if s.carrier != nil {
		s.carrier.enter(t)
	} else {
		s.enter(t)
	}
	now = s.loop.Now()
	if filler {
		// What follows a call of TimeLeft is trusted to fit whatever room there is.
		t.lengths.learn(cmp.Or(s.askedAt, now) - began)
	} else {
		s.streak += max(now-began, leastCharge)
	}
	switch {
	case t.state == ended:
	case t.next.verb == finish:
		s.end(t, t.next.result)
	default:
		s.requeue(t)
	}
	return now
}

// requeue parks a task or makes it filler. A refused Await becomes filler too,
// so that a task which ignores errors cannot hold up the loop.
func (s *scheduler) requeue(t *Task) {
	told := s.closing && t.outcome != nil
	t.outcome = t.interruption()
	if told && t.outcome != nil {
		if t.ignored++; t.ignored >= mostIgnored && t.step != nil {
			s.end(t, t.outcome)
			return
		}
	}
	if t.next.verb == await {
		if t.outcome == nil {
			if t.outcome = s.park(t); t.outcome == nil {
				return
			}
		}
		t.next.op = reactor.Op{}
	}
	s.fillers.push(t)
}

var (
	errForeignOp  = errs.New(gpuring.ErrInvalid, "the Op belongs to another reactor than the task's")
	errDeadlocked = errs.New(gpuring.ErrDeadlocked, "deadlocked: the task awaits itself, or a task that awaits it")
)

func (s *scheduler) park(t *Task) error {
	src, id := awaitedIn(t.next.op)
	if l := src.Loop(); l != nil && l != s.loop {
		return errForeignOp
	}
	var other *Task
	if end, ok := src.(*ending); ok {
		if other = end.task; other.leadsTo(t) {
			return errDeadlocked
		}
	}
	if err := src.Subscribe(id, &t.waiter); err != nil {
		return err
	}
	if t.state, t.awaited = parked, other; other != nil {
		other.awaiters++
	}
	s.parks++
	return nil
}

// leadsTo reports whether t is last, or awaits it through any number of tasks.
// One that has been cancelled is about to stop waiting, and is no part of a cycle.
func (t *Task) leadsTo(last *Task) bool {
	if last.awaiters == 0 { // spares the walk while a long chain is built
		return t == last
	}
	for t != nil && t != last && t.interruption() == nil {
		t = t.awaited
	}
	return t == last
}

// end lets go of all that a task holds, and gives its handle the result.
func (s *scheduler) end(t *Task, result error) {
	t.state, t.next, t.outcome = ended, Next{}, nil
	t.step, t.body, t.resume, t.suspend = nil, nil, nil, nil
	s.publish()
	e := s.exec
	e.mu.Lock()
	defer e.mu.Unlock()
	n := len(e.tasks) - 1
	last := e.tasks[n]
	e.tasks[t.index], last.index = last, t.index
	e.tasks[n], e.tasks = nil, e.tasks[:n]
	t.ending.End(result)
}

func (s *scheduler) drained() bool {
	s.exec.mu.Lock()
	defer s.exec.mu.Unlock()
	return len(s.exec.tasks) == 0
}

// retire takes a closed executor off the loop.
func (s *scheduler) retire() {
	s.retired = true
	if s.carrier != nil {
		close(s.carrier.tasks)
	}
	s.goroutine.Store(0)
	s.loop.RemoveFiller(s)
	s.loop.Detach((*part)(s.exec))
	close(s.exec.done)
}

func (s *scheduler) timeLeft() int64 {
	now := s.loop.Now()
	s.askedAt = cmp.Or(s.askedAt, now)
	if s.woken.head != nil {
		return 0
	}
	return max(min(s.loop.Horizon(now), s.began+mostTimeLeft)-now, 0)
}
