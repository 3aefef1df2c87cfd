package gpu

import (
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/timerwheel"
)

// The two kinds of poll set. A stream has a cursor for each, so that a callback
// never makes a Wait slower.
const (
	byLoop = iota
	bySeat
)

// streamCursor is a stream's entry in a poll set. It points at the oldest mark that
// is awaited through that set. Marks finish in order, so the others need no looks.
type streamCursor struct {
	stream *Stream

	// Under Stream.mu. With no waits the rest means nothing.
	waits   int
	set     *pollSet
	seq     uint64
	begun   bool // wait is about seq
	wait    predict.Wait
	step    predict.Step
	sleptAt int64 // the set's thread had slept so long when wait began
	sleptBy int64 // and at its last look

	// Under the mu of its set.
	timer    timerwheel.Timer[*streamCursor]
	member   int // its place in set.cursors, from 1; 0 if it has none
	from, to int64
}

// The methods down to look need Stream.mu.

// add counts one more wait on a pending mark, and reports whether the cursor has
// moved to it. The caller must then have it looked at.
func (c *streamCursor) add(seq uint64, set *pollSet, now int64) (moved bool) {
	c.stream.seek(seq, now).waits[set.kind]++
	if c.waits++; c.waits == 1 {
		c.set = set
	} else if reached(seq, c.seq) {
		return false
	}
	c.seq, c.begun, c.sleptBy = seq, false, c.set.alarm.Slept(now)
	return true
}

// cancel takes back one wait on a pending mark.
func (c *streamCursor) cancel(seq uint64) {
	c.stream.pending(seq).waits[c.set.kind]--
	c.stream.dev.tally.cancelled.Add(1)
	c.drop(1)
}

// drop notes that n waits have gone, and moves on to the next awaited mark.
func (c *streamCursor) drop(n int) {
	s := c.stream
	if c.waits -= n; c.waits == 0 {
		c.set.remove(c)
		return
	}
	seq := c.seq
	if done := s.done.Load(); reached(done, seq) {
		seq = done + 1
	}
	for s.pending(seq).waits[c.set.kind] == 0 {
		seq++
	}
	if seq != c.seq {
		c.seq, c.begun = seq, false
		c.lookSoon()
	}
}

func (c *streamCursor) lookSoon() {
	if c.waits > 0 {
		c.set.schedule(c, 0)
	}
}

func (c *streamCursor) begin(now int64) {
	s := c.stream
	t := s.pending(c.seq)
	park := t.estimator.band.Park
	means := predict.Means{
		Word: park == plan.Flag && s.word.host != nil,
		Bell: s.dev.info.Bells && (park == plan.Bell || s.mayRing()),
	}
	work := predict.Work{
		Start: max(t.recordedAt, s.lastEnd), Returned: s.returned, Rested: s.rested, Awaited: t.awaitedAt,
		Expect: max(t.told, 0), Rows: int(max(-t.told, 0)),
	}
	if s.kind == adoptedEvent { // programs take turns among events, in any order, so the point's last wait counts
		work.Returned, work.Rested = 0, 0
	}
	if t.launchedAt != 0 {
		work.Launched = max(t.launchedAt, s.lastEnd)
	}
	t.estimator.mu.Lock()
	c.wait.Begin(now, work, &t.estimator.band, &t.estimator.estimate, means)
	t.estimator.mu.Unlock()
	c.begun, c.step, c.sleptAt = true, predict.Step{}, c.set.alarm.Slept(now)
}

// done learns from the wait, whose mark was seen done at now, and reports on it.
func (c *streamCursor) done(now int64, callbacks *loop.List) {
	s := c.stream
	m := s.pending(c.seq)
	r := report{estimator: m.estimator}
	e := m.estimator
	e.mu.Lock()
	r.Report, s.lastEnd = c.wait.Done(now, &e.estimate)
	unmet, isUnmet := e.estimate.Review(&e.band)
	e.mu.Unlock()
	if s.returned = now; r.Outcome != plan.Immediate {
		s.rested = now
	}
	// A thread that was awake, and has other things to do, was doing those.
	asleep := time.Duration(c.set.alarm.Slept(now) - c.sleptBy)
	if r.Cause == plan.LateWakeup && asleep < r.Lateness/2 && (c.set.kind == byLoop || c.set.count.Load() > 1) {
		r.Cause = plan.BusyLoop
	}
	if e.tally.count(&r.Report); isUnmet {
		s.dev.warnUnmet(e, unmet)
	}
	if s.dev.options.OnReport != nil {
		// Between two looks the thread may have run callbacks instead of sleeping.
		r.Slept = min(r.Slept, time.Duration(max(c.set.alarm.Slept(now)-c.sleptAt, 0)))
		s.dev.owe(m, r, callbacks)
	}
}

// look takes one step of the cursor's wait. The caller is inside the limiter and
// holds no lock. It is the thread of by, or else the caller of a Wait that has just
// begun; two may overlap, at the cost of a query.
func (c *streamCursor) look(now int64, by *pollSet, rang bool) {
	s := c.stream
	s.mu.Lock()
	if c.waits == 0 || by != nil && by != c.set {
		s.mu.Unlock()
		return
	}
	first := !c.begun
	if first {
		c.begin(now)
	}
	seq, event := c.seq, s.pending(c.seq).event
	current := func() bool { return c.waits > 0 && c.begun && c.seq == seq }

	if c.step.Arm {
		c.step.Arm = false
		armed, queue := s.ring(seq, c.set)
		if c.wait.Armed(armed); queue {
			s.mu.Unlock()
			s.dev.elsewhere(s.bell.queueFn)
			if s.mu.Lock(); !current() {
				s.mu.Unlock()
				return
			}
		}
	}
	signalled := rang
	if word := s.word.host; word != nil {
		seen := atomic.LoadUint64(word)
		if until := c.step.At; c.step.Watch && !reached(seen, seq) && s.dev.options.HardwarePark && by != nil && by.mayPark() {
			s.mu.Unlock()
			hwpark.Wait(word, seen, until-now)
			now, seen = s.dev.loop.Now(), atomic.LoadUint64(word)
			if s.mu.Lock(); !current() {
				s.mu.Unlock()
				return
			}
		}
		signalled = signalled || reached(seen, seq)
	}

	if c.wait.Wake(now, signalled) {
		backlog := first && seq != s.last
		s.mu.Unlock()
		if s.query(event) {
			s.finish(seq, now, by)
			if backlog { // it was done before anybody looked, so more may be
				s.catchUp(now, by)
			}
			return
		}
		s.mu.Lock()
	}
	if current() {
		c.step = c.wait.Pending(now, c.set.conditions(seq != s.last))
		c.sleptBy = c.set.alarm.Slept(now)
		if c.step.Watch {
			c.set.schedule(c, 0)
		} else {
			c.set.schedule(c, c.step.At)
		}
	}
	s.mu.Unlock()
}
