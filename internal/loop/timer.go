package loop

import (
	"context"
	"math"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/timerwheel"
)

const tickNs = int64(time.Microsecond)

// Tick returns the first tick of a timer wheel that is not before ns.
func Tick(ns int64) uint64 { return (uint64(max(ns, 0)) + uint64(tickNs) - 1) / uint64(tickNs) }

// TickPassed returns the last tick that is not after ns.
func TickPassed(ns int64) uint64 { return uint64(ns / tickNs) }

// NextOf returns when a wheel is next due, or sys.Never.
func NextOf[T any](w *timerwheel.Wheel[T]) int64 {
	tick, ok := w.Next()
	if !ok || tick > uint64(sys.Never/tickNs) {
		return sys.Never
	}
	return int64(tick) * tickNs
}

// Timer runs a function on the loop. Its state is under the loop's lock.
type Timer struct {
	entry  timerwheel.Timer[*Timer]
	loop   *Loop
	fn     func(error)
	waiter *Waiter // instead of fn
}

// NewTimer returns a timer that is not set.
func (l *Loop) NewTimer(fn func(error)) *Timer {
	t := &Timer{loop: l, fn: fn}
	t.entry.Value = t
	return t
}

// Set makes t due at a time on the loop's clock, whether or not it is pending.
// Its function then gets nil, or the error of a loop that closes first.
func (t *Timer) Set(at int64) error {
	l := t.loop
	if t.fn == nil && t.waiter == nil {
		return errNilFunc
	}
	tick := Tick(at)
	l.mu.Lock()
	err := l.refusal
	if err == nil && l.wheel.Len() >= l.config.MaxTimers && !t.entry.Pending() {
		err = errs.New(gpuring.ErrLimit, "%d timers are pending, which is Options.MaxTimers", l.config.MaxTimers)
	}
	sooner := err == nil && at < l.due.Load()
	if err == nil {
		l.wheel.Set(&t.entry, tick)
	}
	if sooner {
		l.renewDue()
	}
	l.mu.Unlock()
	if sooner {
		l.RingBy(max(at, 0))
	}
	return err
}

// After is Set for a time from now.
func (t *Timer) After(d time.Duration) error {
	now := t.loop.Now()
	if now < 0 {
		return ErrFakeClock
	}
	return t.Set(sys.Add(now, max(d, 0)))
}

// Stop reports whether it kept a pending timer from running.
func (t *Timer) Stop() bool {
	l := t.loop
	l.mu.Lock()
	stopped := l.wheel.Cancel(&t.entry)
	if stopped && l.wheel.Len() == 0 {
		l.renewDue()
	}
	l.mu.Unlock()
	return stopped
}

func (l *Loop) renewDue() {
	if l.ready.Empty() && len(l.posts) == 0 && l.stopping == l.stopSeen {
		l.due.Store(NextOf(&l.wheel))
	} else {
		l.due.Store(0)
	}
}

// fireTimer runs one timer that is due, and reports whether there was one.
// Taking them singly lets a callback stop a timer of the same turn.
func (l *Loop) fireTimer(now int64) bool {
	l.mu.Lock()
	entry := l.wheel.Pop(TickPassed(now))
	l.renewDue()
	if entry == nil {
		l.mu.Unlock()
		return false
	}
	t := entry.Value
	var result error
	fn := t.fn
	if w := t.waiter; w != nil && w.Ch != nil {
		w.Ch <- w.err
	} else if w != nil {
		fn, result = l.take(w)
	}
	l.mu.Unlock()
	l.Waits[TimerWait].Add(1)
	if fn != nil {
		fn(result)
	}
	return true
}

func (l *Loop) failTimers(cause error) {
	for entry := l.wheel.Pop(math.MaxUint64); entry != nil; entry = l.wheel.Pop(math.MaxUint64) {
		w := entry.Value.waiter
		if w == nil {
			w = &Waiter{Fn: entry.Value.fn}
		}
		l.Waits[TimerWait].Add(1)
		l.ready.Settle(w, cause)
	}
}

// Timers returns how many timers are pending.
func (l *Loop) Timers() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.wheel.Len()
}

// At returns the awaitable that ends at a time on the loop's clock. It costs
// nothing until it is awaited.
func (l *Loop) At(ns int64) Op { return Op{(*times)(l), uint64(max(ns, 0))} }

// After is At for a time from now.
func (l *Loop) After(d time.Duration) Op {
	now := l.Now()
	if now < 0 {
		return l.Failed(ErrFakeClock)
	}
	return l.At(sys.Add(now, max(d, 0)))
}

// Timeout is After with gpuring.ErrTimeout for a result.
func (l *Loop) Timeout(d time.Duration) Op {
	o := l.After(d)
	o.id |= timesOut
	return o
}

// times is the Source whose ids are times, with or without the bit timesOut.
type times Loop

const timesOut = 1 << 63

func resultAt(id uint64) error {
	if id&timesOut != 0 {
		return errs.Interrupted(context.DeadlineExceeded)
	}
	return nil
}

func (s *times) Loop() *Loop { return (*Loop)(s) }

func (s *times) Predict(id uint64) (int64, bool) { return int64(id &^ timesOut), true }

func (s *times) Poll(id uint64) (bool, error) {
	if s.Loop().Now() >= int64(id&^timesOut) {
		return true, resultAt(id)
	}
	if err := s.Loop().Refusal(); gpuring.CodeOf(err) == gpuring.ErrClosed {
		return true, err
	}
	return false, nil
}

func (s *times) Subscribe(id uint64, w *Waiter) error {
	if w.timer == nil || w.timer.loop != s.Loop() {
		w.timer = s.Loop().NewTimer(nil)
		w.timer.waiter = w
	}
	w.err = resultAt(id)
	return w.timer.Set(int64(id &^ timesOut))
}

func (s *times) Unsubscribe(_ uint64, w *Waiter) bool { return w.timer.Stop() }
