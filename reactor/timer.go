package reactor

import (
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// After returns the Op that ends d from now, to the microsecond and never
// early. It counts against MaxTimers only while it is awaited.
func (r *Reactor) After(d time.Duration) Op { return Op(r.loop.After(d)) }

// Timeout is After that ends with gpuring.ErrTimeout, which also matches
// context.DeadlineExceeded. It is the case that bounds a [Reactor.Select], whose
// result is then nil only if what it waited for has happened.
func (r *Reactor) Timeout(d time.Duration) Op { return Op(r.loop.Timeout(d)) }

// At is After for a time on the reactor's clock.
func (r *Reactor) At(t time.Time) Op { return Op(r.loop.At(sys.At(t))) }

// Timer is a callback that can be stopped and set again.
type Timer loop.Timer

// AfterFunc runs fn on the loop d from now, with nil, or with gpuring.ErrClosed
// if the reactor closes first. Past MaxTimers it fails with gpuring.ErrLimit.
func (r *Reactor) AfterFunc(d time.Duration, fn func(error)) (*Timer, error) {
	t := r.loop.NewTimer(fn)
	if err := t.After(d); err != nil {
		return nil, err
	}
	return (*Timer)(t), nil
}

// Stop reports whether it kept the timer from running.
func (t *Timer) Stop() bool { return (*loop.Timer)(t).Stop() }

// Reset makes the timer due d from now, whether it is pending, stopped or
// spent. It fails as AfterFunc does.
func (t *Timer) Reset(d time.Duration) error { return (*loop.Timer)(t).After(d) }
