package loop

import (
	"runtime/debug"
	"slices"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
	"github.com/gpuring/gpuring/internal/sys"
)

// Filler is work that runs when the loop has nothing more urgent. Only the loop
// calls it.
type Filler interface {
	// Fill runs slices of work until Loop.Due says to stop, or none is ready.
	// It reports whether it ran any.
	Fill(now int64) (ran bool)
	// Next returns when Fill has work: a past time if it has some now, a later
	// one if it holds some back, and sys.Never if it has none.
	Next() int64
	// Stop is called at every turn once the loop is closing, until it reports
	// that all the work has ended.
	Stop() (ended bool)
}

type request struct {
	poller.Request // keeps the memory alive
	done           func(int32)
}

// turnState belongs to the thread that runs the turns.
type turnState struct {
	poller      poller.Poller // nil on a virtual loop
	requests    map[uint64]request
	lastToken   uint64
	completions []poller.Completion
	fillers     []Filler

	// Work taken for this turn. It lives here so that a panic loses none of it.
	batch      List
	spent      List
	spentCount int
	posted     []func()
	nextPost   int
	nextResult int

	markedAt  int64 // when the last callback ended, or the turn began
	untimed   int   // callbacks since then, apart from the current one
	peekAt    int64 // when a loop that does not sleep next asks the kernel
	eagerAt   int64 // when a loop that is filling next looks at all its parts
	begun     bool
	reporting bool // a Goexit, to a handler that may make one too
	stopSeen  bool
	draining  bool
	finished  bool
}

const (
	// peekEvery spaces the system calls and eager looks of a busy loop.
	peekEvery = int64(10 * time.Microsecond)
	// timersPerTurn keeps a burst of timers from holding up completions.
	timersPerTurn = 256
	// timedSingly is how many completions of a turn are timed one by one. The rest
	// are timed in groups of so many, as a clock reading costs more than one of them.
	timedSingly = 8
)

// run is the life of the loop's thread. It is called again after a Goexit.
func (l *Loop) run() {
	if l.begun {
		l.reportGoexit()
	}
	l.begun = true
	next, sleep := l.next, l.wait
	l.inTurn.Store(true)
	for now := sys.Now(); !l.finished; {
		ran := l.turn(now)
		until, began := l.next(), now
		if now = sys.Now(); ran {
			l.Worked(now)
		} else {
			l.Spinning.Add(now - began)
		}
		switch {
		case l.finished:
		case until > now:
			l.inTurn.Store(false)
			l.Sleep(now, until, next, sleep)
			l.inTurn.Store(true)
			if now = sys.Now(); now >= until {
				l.Lag.Observe(now - until)
			}
		case now >= l.peekAt && !l.poller.Quiet():
			l.peekAt = now + peekEvery
			l.wait(0, false)
		}
	}
}

func (l *Loop) reportGoexit() {
	l.due.Store(0) // the rest of the turn is owed, even if it is only to stop
	if !l.reporting {
		l.reporting = true
		l.Panics.Add(1)
		l.Warn(errs.New(gpuring.ErrPanic, "a callback called runtime.Goexit"))
	}
	l.reporting = false
}

func (l *Loop) wait(ns int64, handoff bool) {
	var err error
	if l.completions, err = l.poller.Wait(ns, handoff, l.completions); err != nil {
		err = errs.New(gpuring.ErrClosed, "the reactor closed itself, because its %s failed: %w", l.backend, err)
		l.beginClose(err)
		l.inTurn.Store(true) // OnWarning may call Close, which must not wait for this thread
		l.Warn(err)
		l.abandonRequests()
	}
}

// next returns when the loop next has work.
func (l *Loop) next() int64 {
	next := l.due.Load()
	for _, p := range l.Parts() {
		next = min(next, p.Next())
	}
	for _, f := range l.fillers {
		next = min(next, f.Next())
	}
	if l.nextResult < len(l.completions) || l.nextPost < len(l.posted) || !l.batch.Empty() {
		return 0
	}
	return next
}

// turn does what is due: completions first, then posts and timers, then filler.
// It reports whether any user's code ran.
func (l *Loop) turn(now int64) (ran bool) {
	defer func() {
		if cause := recover(); cause != nil {
			l.due.Store(0) // the rest of this turn is owed, even if it is only to stop
			l.reportPanic(cause)
			ran = true
		}
	}()
	l.Turns.Add(1)
	eager := l.eagerAt != 0 && now >= l.eagerAt
	for _, p := range l.Parts() {
		p.Look(now, eager)
	}
	if eager {
		l.eagerAt = 0
	}
	if l.due.Load() <= now || len(l.completions) > 0 || len(l.posted) > 0 || !l.batch.Empty() {
		ran = l.runCallbacks()
	}
	if l.stopSeen {
		l.windDown()
		return ran
	}
	for _, f := range l.fillers {
		if ran {
			now = l.Now()
		}
		if f.Next() > now && !ran {
			continue
		}
		if l.eagerAt == 0 {
			l.eagerAt = now + peekEvery
		}
		if f.Fill(now) {
			l.Filled.Add(l.Now() - now)
			ran = true
		}
	}
	return ran
}

func (l *Loop) runCallbacks() (ran bool) {
	l.mu.Lock()
	l.callers.put(&l.spent, l.spentCount)
	l.spentCount = 0
	l.batch.splice(&l.ready)
	if len(l.posted) == 0 {
		l.posted, l.posts = l.posts, l.posted
	}
	l.stopSeen = l.stopping
	l.renewDue()
	l.mu.Unlock()

	began := l.Now()
	l.markedAt = began
	for l.nextResult < len(l.completions) {
		c := l.completions[l.nextResult]
		l.nextResult++
		done := l.requests[c.Token].done
		delete(l.requests, c.Token)
		done(c.Result)
		ran = l.called()
	}
	l.completions, l.nextResult = l.completions[:0], 0
	for n := 1; !l.batch.Empty(); n++ {
		fn, err := l.take(l.batch.Pop())
		fn(err)
		if l.untimed++; n <= timedSingly || l.untimed == timedSingly || l.batch.Empty() {
			l.untimed--
			ran = l.called()
		}
	}
	for l.nextPost < len(l.posted) {
		fn := l.posted[l.nextPost]
		l.posted[l.nextPost] = nil
		l.nextPost++
		fn()
		ran = l.called()
	}
	l.posted, l.nextPost = l.posted[:0], 0
	for i := 0; i < timersPerTurn && l.due.Load() <= began && l.fireTimer(began); i++ {
		ran = l.called()
	}
	return ran
}

// take empties a waiter whose callback is about to run.
func (l *Loop) take(w *Waiter) (func(error), error) {
	fn, err := w.Fn, w.err
	w.err = nil
	if w.pooled {
		w.Fn = nil
		l.spent.Push(w)
		l.spentCount++
	}
	return fn, err
}

// called accounts for a callback that has returned.
func (l *Loop) called() bool {
	now := l.Now()
	l.Callbacks.Add(uint64(l.untimed + 1))
	l.untimed = 0
	if took := time.Duration(now - l.markedAt); took >= l.config.SlowCallback {
		// Warn at the first, second, fourth and so on, lest the log slow us more.
		if n := l.Slow.Add(1); n&(n-1) == 0 {
			l.config.Logger.Warn("gpuring: a callback held up the loop", "took", took, "count", n)
			now = l.Now()
		}
	}
	l.markedAt = now
	return true
}

// Guard runs a user's function, and reports its panic instead of passing it on.
func (l *Loop) Guard(fn func()) {
	defer func() {
		if cause := recover(); cause != nil {
			l.reportPanic(cause)
		}
	}()
	fn()
}

func (l *Loop) reportPanic(cause any) {
	l.Panics.Add(1)
	l.Warn(errs.New(gpuring.ErrPanic, "a callback panicked: %v\n%s", cause, debug.Stack()))
}

// AddFiller adds f until RemoveFiller. Only the loop may call either.
func (l *Loop) AddFiller(f Filler) { l.fillers = append(slices.Clip(l.fillers), f) }

// RemoveFiller undoes AddFiller.
func (l *Loop) RemoveFiller(f Filler) {
	l.fillers = slices.DeleteFunc(slices.Clone(l.fillers), func(g Filler) bool { return g == f })
}

// ActAs makes a locked thread count as the loop's, while the real one waits for
// it, and returns the thread that counted before. A Filler needs that on a
// virtual loop, which has no thread to keep coroutines on.
func (l *Loop) ActAs(thread int) (before int) { return int(l.thread.Swap(int64(thread))) }

// Due reports whether a Filler must return, to let the loop turn.
func (l *Loop) Due(now int64) bool {
	if now >= l.eagerAt || l.due.Load() <= now || l.poller == nil {
		return true
	}
	for _, p := range l.Parts() {
		if p.Next() <= now {
			return true
		}
	}
	return false
}

// Owes reports whether any result waits for its callback, in the next turn.
func (l *Loop) Owes() bool {
	if l.due.Load() != 0 {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return !l.ready.Empty()
}

// Horizon returns when the next timer is due or the next wait should end.
// Only the loop may call it.
func (l *Loop) Horizon(now int64) int64 {
	horizon := l.due.Load()
	for _, p := range l.Parts() {
		horizon = min(horizon, p.Expected(now))
	}
	return horizon
}

// windDown finishes a closing loop, once nothing is left to run or to drain.
func (l *Loop) windDown() {
	if !l.draining {
		l.draining = true
		for token := range l.requests {
			l.poller.Cancel(token)
		}
	}
	for _, f := range l.fillers {
		if f.Stop() {
			l.RemoveFiller(f)
		}
	}
	if len(l.fillers) == 0 && len(l.requests) == 0 {
		l.finish()
	}
}

func (l *Loop) finish() {
	l.mu.Lock()
	l.closed = l.ready.Empty() && len(l.posts) == 0
	l.finished = l.closed
	l.mu.Unlock()
	if !l.finished {
		return
	}
	if l.poller != nil {
		if err := l.poller.Close(); err != nil {
			l.Warn(err)
		}
		l.Waker.Close()
	}
	l.inTurn.Store(false)
	close(l.done)
}
