package wait

import (
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/timerwheel"
)

// The two kinds of poll set. A track has a cursor for each, so that a callback
// never makes a Wait slower.
const (
	byLoop = iota
	bySeat
)

// cursor is a track's entry in a poll set. It points at the oldest mark that
// is awaited through that set. Marks finish in order, so the others need no looks.
type cursor struct {
	track *Track

	// Under Track.mu. With no waits the rest means nothing.
	waits   int
	set     *pollSet
	seq     uint64
	begun   bool // wait is about seq
	wait    predict.Wait
	step    predict.Step
	sleptAt int64 // the set's thread had slept so long when wait began
	sleptBy int64 // and at its last look
	doubtAt int64
	aside   *loop.Alarm // of the helper that makes its looks, if one does

	// Under the mu of its set.
	timer    timerwheel.Timer[*cursor]
	member   int // its place in set.cursors, from 1; 0 if it has none
	from, to int64
}

// The methods down to look need Track.mu.

// add counts one more wait on a pending mark, and reports whether the cursor has
// moved to it. The caller must then have it looked at.
func (c *cursor) add(seq uint64, set *pollSet, now int64) (moved bool) {
	c.track.seek(seq, now).waits[set.kind]++
	if c.waits++; c.waits == 1 {
		c.set = set
	} else if reached(seq, c.seq) {
		return false
	}
	c.seq, c.begun, c.sleptBy = seq, false, c.set.alarm.Slept(now)
	return true
}

// cancel takes back one wait on a pending mark.
func (c *cursor) cancel(seq uint64) {
	c.track.pending(seq).waits[c.set.kind]--
	c.track.group.Tally.Cancelled.Add(1)
	c.drop(1)
}

// drop notes that n waits have gone, and moves on to the next awaited mark.
func (c *cursor) drop(n int) {
	t := c.track
	if c.waits -= n; c.waits == 0 {
		c.set.remove(c)
		return
	}
	seq := c.seq
	if done := t.done.Load(); reached(done, seq) {
		seq = done + 1
	}
	for t.pending(seq).waits[c.set.kind] == 0 {
		seq++
	}
	if seq != c.seq {
		c.seq, c.begun = seq, false
		c.lookSoon()
	}
}

func (c *cursor) lookSoon() {
	if c.waits > 0 {
		c.set.schedule(c, 0)
	}
}

// An event says "done" sooner than a stream does, and never blocks. So the stream is
// asked as well only about a wait that is doubted: one that has outlasted every
// foretold end by a little, or has lasted long. It is doubted again when half as much
// time has passed again, and at each look while the stream's events lag.
const (
	soonestDoubted = int64(2 * time.Millisecond)
	surelyDoubted  = int64(20 * time.Millisecond)
)

func (c *cursor) begin(now int64) {
	t := c.track
	m := t.pending(c.seq)
	park := m.Band.Park
	means := predict.Means{
		Word: !t.synced(m) && park == plan.Flag && t.word != nil,
		Bell: !t.synced(m) && t.Ringer != nil && (park == plan.Bell || t.Ringer.MayRing()),
	}
	work := predict.Work{
		Start: max(m.recordedAt, t.lastEnd), Returned: t.returned, Rested: t.rested, Awaited: m.awaitedAt,
		Expect: max(m.Told, 0), Rows: int(max(-m.Told, 0)),
	}
	if t.Kind == Event { // programs take turns among events, in any order, so the point's last wait counts
		work.Returned, work.Rested = 0, 0
	}
	if m.LaunchedAt != 0 {
		work.Launched = max(m.LaunchedAt, t.lastEnd)
	}
	m.mu.Lock()
	c.wait.Begin(now, work, &m.Band, &m.estimate, means)
	m.mu.Unlock()
	c.begun, c.step, c.aside, c.sleptAt = true, predict.Step{}, nil, c.set.alarm.Slept(now)
	since := max(m.awaitedAt, t.lastEnd)
	c.doubtAt = min(max(c.wait.Latest(), since)+soonestDoubted, since+surelyDoubted)
	if t.syncAt != 0 && c.seq == t.last {
		t.syncAt = min(t.syncAt, c.doubtAt)
	}
}

// doubted reports whether to ask the stream now, and brings the next look forward to
// when it will be.
func (c *cursor) doubted(now int64) bool {
	t := c.track
	m := t.pending(c.seq)
	if t.Kind == Event || m.abandoned {
		return false
	}
	due := now >= c.doubtAt
	if due {
		c.doubtAt = now + max(soonestDoubted, (now-max(m.awaitedAt, t.lastEnd))/2)
	}
	if m.Band.Park == plan.Auto && t.Kind != Context {
		c.step.At = min(c.step.At, c.doubtAt)
	}
	return due || t.lags && !t.synced(m) || m.event == 0 && !t.direct && (t.Syncer == nil || t.threadFree())
}

// done learns from the wait, whose mark was seen done at now, and reports on it.
func (c *cursor) done(now int64, callbacks *loop.List) {
	t := c.track
	m := t.pending(c.seq)
	r := report{estimator: m.Estimator}
	e := m.Estimator
	e.mu.Lock()
	r.Report, t.lastEnd = c.wait.Done(now, &e.estimate)
	unmet, isUnmet := e.estimate.Review(&e.Band)
	e.mu.Unlock()
	if t.returned = now; r.Outcome != plan.Immediate {
		t.rested = now
	}
	// A thread that was awake, and has other things to do, was doing those.
	asleep := time.Duration(c.set.alarm.Slept(now) - c.sleptBy)
	if r.Cause == plan.LateWakeup && asleep < r.Lateness/2 && (c.set.kind == byLoop || c.set.count.Load() > 1) {
		r.Cause = plan.BusyLoop
	}
	if e.Tally.count(&r.Report); isUnmet {
		t.group.warnUnmet(e, unmet)
	}
	if t.group.OnReport != nil {
		// Between two looks the thread may have run callbacks instead of sleeping.
		r.Slept = min(r.Slept, time.Duration(max(c.set.alarm.Slept(now)-c.sleptAt, 0)))
		t.group.owe(m, r, callbacks)
	}
}

// look takes one step of the cursor's wait. The caller is inside the limiter and
// holds no lock. It is the thread of by, or else the caller of a Wait that has just
// begun; two may overlap, at the cost of a query.
func (c *cursor) look(now int64, by *pollSet, rang bool) {
	t := c.track
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.waits == 0 || by != nil && by != c.set {
		return
	}
	first := !c.begun
	if first {
		c.begin(now)
	}
	if c.goesAside(now) {
		c.watch(now, by)
		return
	}
	c.aside = nil
	seq := c.seq
	current := func() bool { return c.waits > 0 && c.begun && c.seq == seq }

	if c.step.Arm {
		c.step.Arm = false
		armed, queue := t.ring(seq, c.set)
		if c.wait.Armed(armed); queue {
			t.mu.Unlock()
			t.group.Elsewhere(t.bell.queueFn)
			if t.mu.Lock(); !current() {
				return
			}
		}
	}
	signalled := rang
	if word := t.word; word != nil {
		seen := atomic.LoadUint64(word)
		if until := c.step.At; c.step.Watch && !reached(seen, seq) && t.group.HardwarePark && by != nil && by.mayPark() {
			t.mu.Unlock()
			hwpark.Wait(word, seen, until-now)
			now, seen = t.group.Loop.Now(), atomic.LoadUint64(word)
			if t.mu.Lock(); !current() {
				return
			}
		}
		signalled = signalled || reached(seen, seq)
	}

	looks := c.wait.Wake(now, signalled)
	switch backlog, asOf := first && seq != t.last, t.opens; {
	case !looks:
	case t.pending(seq).event == 0:
		if t.direct && (t.Kind == Event || by == nil || by.mayBlock(t)) {
			t.ask(by)
		} else if t.direct {
			c.doubtAt = now
		} else if t.putOff() {
			t.catchUp(now, by)
		}
	case t.query(seq) && t.end(seq, asOf, now, by):
		if t.lags = false; backlog { // it was done before anybody looked, so more may be
			t.catchUp(now, by)
		}
	}
	if !current() {
		return
	}
	c.step = c.wait.Pending(now, c.set.conditions(seq != t.last))
	c.sleptBy = c.set.alarm.Slept(now)
	doubted := looks && c.doubted(now)
	if c.step.Watch {
		c.set.schedule(c, 0)
	} else {
		c.set.schedule(c, c.step.At)
	}
	if doubted {
		t.doubt()
	}
}
