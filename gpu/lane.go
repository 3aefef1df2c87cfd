package gpu

import (
	"errors"
	"sync/atomic"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/timerwheel"
)

// A stream has two lanes, so that a callback never makes a Wait slower.
const (
	loopLane = iota // watched by the loop
	deskLane        // watched by a caller of Wait
)

// lane watches the oldest mark of a stream that one of its waiters awaits.
// Marks finish in order, so the others need no watching.
type lane struct {
	stream *Stream
	index  int

	// Under Stream.mu. With no waiters the rest means nothing.
	waiters int
	watch   *watch
	seq     uint64
	begun   bool // wait is about seq
	wait    predict.Wait
	step    predict.Step

	// Under the mu of its watch.
	timer    timerwheel.Timer[*lane]
	member   int // its place in watch.lanes, from 1; 0 if it has none
	from, to int64
}

func (ln *lane) init(s *Stream, index int) {
	ln.stream, ln.index, ln.timer.Value = s, index, ln
}

// served is left for waiters that got their results, perhaps from a watch.
func (ln *lane) served(n int, by *watch) {
	k, s := ln.watch, ln.stream
	if k == by {
		k.served, k.lastServed = k.served+n, s
	} else if k.leading.Load() == s {
		k.poke()
	}
	switch {
	case k.desk == nil || s.berth.Load() == nil:
	case k == by && k.mayLend():
		k.unroused = s
	default:
		s.rouseGuest()
	}
	ln.left(n)
}

// left notes that n waiters have gone, and moves on to the next awaited mark.
func (ln *lane) left(n int) {
	s := ln.stream
	if ln.waiters -= n; ln.waiters == 0 {
		ln.watch.remove(ln)
		return
	}
	seq := ln.seq
	if done := s.done.Load(); reached(done, seq) {
		seq = done + 1
	}
	for s.slot(seq).byLane[ln.index] == 0 {
		seq++
	}
	if seq != ln.seq {
		ln.seq, ln.begun = seq, false
		ln.watch.schedule(ln, 0)
	}
}

func (ln *lane) begin(now int64) {
	s := ln.stream
	t := s.slot(ln.seq)
	park := t.site.band.Park
	means := predict.Means{
		Word: park == plan.Flag && s.word.host != nil,
		Bell: s.dev.info.Bells && (park == plan.Bell || s.mayRing()),
	}
	t.site.mu.Lock()
	ln.wait.Begin(now, max(t.recordedAt, s.lastEnd), &t.site.band, &t.site.estimate, means)
	t.site.mu.Unlock()
	ln.begun, ln.step = true, predict.Step{}
}

// look takes one step of the lane's wait. The caller is inside the gate and
// holds no lock. It is the watch by, or else the caller of a Wait that has just
// begun; two may overlap, at the cost of a query.
func (ln *lane) look(now int64, by *watch, rang bool) {
	s := ln.stream
	s.mu.Lock()
	if ln.waiters == 0 || by != nil && by != ln.watch {
		s.mu.Unlock()
		return
	}
	first := !ln.begun
	if first {
		ln.begin(now)
	}
	seq, event := ln.seq, s.slot(ln.seq).event
	current := func() bool { return ln.waiters > 0 && ln.begun && ln.seq == seq }

	if ln.step.Arm {
		ln.step.Arm = false
		armed := s.ring(seq, event, ln.watch)
		if !current() {
			s.mu.Unlock()
			return
		}
		ln.wait.Armed(armed)
	}
	signalled := rang
	if word := s.word.host; word != nil {
		seen := atomic.LoadUint64(word)
		if until := ln.step.At; ln.step.Watch && !reached(seen, seq) && s.dev.options.HardwarePark && by != nil && by.mayPark() {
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

	if ln.wait.Wake(now, signalled) {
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
		ln.step = ln.wait.Pending(now, ln.watch.conditions(seq != s.last))
		if ln.step.Watch {
			ln.watch.schedule(ln, 0)
		} else {
			ln.watch.schedule(ln, ln.step.At)
		}
	}
	s.mu.Unlock()
}

// bellState is the last bell queued for a stream. It is under Stream.mu.
type bellState struct {
	seq   uint64
	on    *watch // nil before the first
	rings int    // queued for seq
}

// mayRing reports whether auto may use a bell. Its side stream would hold up
// any stream that shares a hardware queue with it.
func (s *Stream) mayRing() bool {
	d := s.dev
	streams := int(d.queued.Load()) + d.options.EngineStreams
	if s.bell.on == nil {
		streams++
	}
	return streams <= d.info.Queues && (d.options.EngineStreams > 0 || d.adopted.Load() == 0)
}

var errNoQueue = errors.New("no hardware queue is left for a side stream")

// ring queues a bell that wakes a watch once a mark is done, and reports
// whether there is one. It is called with Stream.mu, and drops that meanwhile.
func (s *Stream) ring(seq uint64, event driver.Event, on *watch) bool {
	// The side stream runs in order, so a bell behind a later mark would be late.
	// Allowing one mark at a time also keeps cancelled waits from filling it.
	if b := s.bell; b.on != nil && !reached(s.done.Load(), b.seq) {
		if b.seq != seq || b.on == on || b.rings >= 4 {
			return b.seq == seq && b.on == on
		}
	} else {
		s.bell.rings = 0
	}
	asked := s.slot(seq).site.band.Park == plan.Bell
	if !asked && !s.mayRing() || !s.sideMu.TryLock() { // streams may have come since the wait began
		return false
	}
	s.mu.Unlock()
	d := s.dev
	err := s.err()
	if err == nil && s.side == 0 {
		// Counted first, lest two watches both take the last queue.
		if err = errNoQueue; int(d.queued.Add(1))+d.options.EngineStreams <= d.info.Queues || asked {
			s.side, err = d.driver.NewStream()
		}
		if err != nil {
			d.queued.Add(-1)
		}
	}
	if err == nil {
		on.belled.Store(true)
		err = d.driver.Ring(s.side, event, on.bell)
	}
	s.sideMu.Unlock()
	err = d.checked(err)
	s.mu.Lock()
	if err == nil {
		s.bell = bellState{seq, on, s.bell.rings + 1}
	}
	return err == nil
}

// seated counts the callers of Wait, over all devices, that hold a seat.
var seated atomic.Int32

func (k *watch) conditions(fed bool) predict.Conditions {
	d := k.dev
	c := predict.Conditions{Streams: max(int(k.count.Load()), 1), Fed: fed, MaySpin: true}
	if !d.loop.Virtual() {
		c.Lateness = &loop.Lateness
		c.MaySpin = d.cpus >= 1.5 && float64(seated.Load()) <= max(d.cpus/2, 1)
	}
	return c
}
