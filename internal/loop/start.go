package loop

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/sys/gstate"
	"github.com/gpuring/gpuring/internal/typed"
)

// The backends that have no poller.
const (
	Naive   = "naive"
	Virtual = "virtual"
)

// backendNamed reads a backend's name as people type it.
func backendNamed(text string) (string, error) {
	switch typed.Word(text) {
	case "", "auto", "iouring", "uring":
		return poller.IOUring, nil
	case "epoll", "gpureactor":
		return poller.Epoll, nil
	case Naive:
		return Naive, nil
	}
	return "", errs.New(gpuring.ErrInvalid, "there is no backend %q: use io-uring, epoll or naive", text)
}

// New starts a loop on a thread of its own, unless the backend is naive.
func New(c Config) (*Loop, error) {
	asked, err := backendNamed(c.Backend)
	if err != nil {
		return nil, err
	}
	if sys.Now() < 0 {
		return nil, ErrFakeClock
	}
	l := newLoop(c)
	if asked == Naive {
		l.backend, l.refusal = Naive, errNoLoop
		return l, nil
	}
	if l.Waker, err = sys.NewWaker(); err != nil {
		return nil, errs.New(gpuring.ErrBackend, "the loop's eventfd cannot be made: %w", err)
	}
	started := make(chan error)
	go func() {
		// Never unlocked: the thread ends with the loop, and its settings with it.
		gstate.Lock()
		sys.SetTimerSlack(1)
		l.thread.Store(int64(unix.Gettid()))
		err := l.open(asked)
		started <- err
		if err == nil {
			Persist(l.run)
		}
	}()
	if err := <-started; err != nil {
		l.Waker.Close()
		return nil, err
	}
	if l.fallback != nil {
		l.Warn(l.fallback)
	}
	return l, nil
}

// open walks the chain of backends.
func (l *Loop) open(asked string) error {
	p, err := poller.Open(asked, l.Waker.FD())
	l.backend = asked
	if err != nil && asked == poller.IOUring {
		if l.config.Strict {
			return errs.New(gpuring.ErrBackend, "%s was asked for, and strict mode allows no fallback: %w", asked, err)
		}
		why := err
		if p, err = poller.Open(poller.Epoll, l.Waker.FD()); err != nil {
			return errs.New(gpuring.ErrBackend, "no backend can start: %w; %w", why, err)
		}
		l.backend = poller.Epoll
		l.fallback = errs.New(gpuring.ErrFallback, "%s was asked for, and %s runs instead: %w", asked, l.backend, why)
	}
	if err == nil {
		l.poller, l.futexes, l.requests = p, p.Futexes(), map[uint64]request{}
	}
	return err
}

// NewVirtual returns a loop that has no thread, and whose clock stands still
// until Advance is called.
func NewVirtual(c Config) *Loop {
	l := newLoop(c)
	l.backend = Virtual
	l.clock.Store(int64(time.Second))
	return l
}

// virtualSpin is the time that a turn takes on a virtual clock when the loop
// would not sleep after it.
const virtualSpin = int64(time.Microsecond)

// Advance runs a virtual loop on the caller for d. Called by a callback or a
// task, it only moves the clock, as if that had taken so long.
func (l *Loop) Advance(d time.Duration) error {
	switch {
	case !l.Virtual():
		return errs.New(gpuring.ErrInvalid, "only a reactor from NewVirtual can be advanced")
	case d < 0:
		return errs.New(gpuring.ErrInvalid, "the clock cannot go back by %v", -d)
	case l.OnLoop():
		l.clock.Store(min(sys.Add(l.Now(), d), sys.Never-1))
		return nil
	}
	l.advance.Lock()
	defer l.advance.Unlock()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	l.thread.Store(int64(unix.Gettid()))
	l.inTurn.Store(true)
	defer l.inTurn.Store(false)

	end := min(sys.Add(l.Now(), d), sys.Never-1)
	// Turns at one instant are bounded, so that work without end lets time pass.
	for instant := 0; !l.finished; instant++ {
		ran := l.turn(l.Now())
		now, next := l.Now(), l.next()
		// Filler that takes time stops at the end, once what fell due by then has run.
		if (ran && (now <= end || l.due.Load() <= end) || l.stopSeen) && instant < 1000 {
			continue
		}
		if next <= now {
			next = now + virtualSpin
		}
		if next > end && !l.stopSeen {
			l.sleepUntil(max(now, end))
			break
		}
		instant = 0
		l.sleepUntil(max(now, min(next, end)))
	}
	return nil
}

// sleepUntil moves a virtual clock on while the loop has nothing to run.
func (l *Loop) sleepUntil(at int64) { l.slept.Add(2 * (at - l.clock.Swap(at))) }
