// Package loop is the event loop behind package reactor, with the hooks that
// packages gpu and fill need and users do not.
//
// A loop is open, then closing, then closed.
//
//	open     It accepts posts, timers, parts and subscriptions.
//	closing  It refuses them. Close has given each pending wait its result, and
//	         the loop's thread runs the callbacks and drains the kernel's requests.
//	closed   The thread is gone.
//
// No callback runs under a lock, or inside the call that registers it. A
// source may hold its own lock when it calls Run, Deliver or RingBy.
package loop

import (
	"context"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/timerwheel"
)

// Config is reactor.Options with its defaults filled in.
type Config struct {
	Backend      string
	Strict       bool
	Logger       *slog.Logger
	OnWarning    func(error)
	MaxTimers    int
	MaxPosts     int
	SlowCallback time.Duration

	MaxPerDescriptor int
}

// Part is something that the loop looks after on a schedule.
type Part interface {
	// Next returns when Look is next due. It is called at every turn, so it is
	// no more than an atomic load. A part that moves it earlier calls RingBy.
	Next() int64
	// Look runs on the loop at every turn, and does what is due. With eager it
	// is asked to look at its work whether that is due or not.
	Look(now int64, eager bool)
	// Expected returns when the first of its waits should end, or sys.Never.
	Expected(now int64) int64
	// Shut gives every pending wait its result and refuses new ones, without
	// blocking. The channel, which may be nil, closes when all is released.
	Shut() <-chan struct{}
}

// Loop is one event loop.
type Loop struct {
	Alarm
	Counters

	config   Config
	backend  string
	fallback error
	futexes  bool
	clock    atomic.Int64 // of a virtual loop; 0 on a real one
	thread   atomic.Int64 // the id of the thread that runs the turns
	inTurn   atomic.Bool  // that thread may be in a user's code
	due      atomic.Int64 // when there is next work under mu; may be early
	parts    atomic.Pointer[[]Part]
	done     chan struct{}
	shut     sync.Once
	released []<-chan struct{} // written under shut
	advance  sync.Mutex        // held by the goroutine that runs a virtual loop

	gathering atomic.Pointer[gathering] // spare

	mu       sync.Mutex
	refusal  error // why no new work is accepted
	stopping bool  // all results are in, and the thread may finish
	closed   bool
	ready    List
	posts    []func()
	wheel    timerwheel.Wheel[*Timer]
	callers  pool
	blockers pool

	turnState
}

var (
	errClosed = errs.New(gpuring.ErrClosed, "the reactor is closed")
	errNoLoop = errs.New(gpuring.ErrNoLoop, "the naive backend has no loop: use Sync, Wait or Poll on a mark, or another backend")
)

func newLoop(c Config) *Loop {
	l := &Loop{config: c, done: make(chan struct{})}
	l.due.Store(sys.Never)
	l.parts.Store(new([]Part))
	return l
}

// Now returns the time on the loop's clock, in nanoseconds. It is never 0.
func (l *Loop) Now() int64 {
	if now := l.clock.Load(); now != 0 {
		return now
	}
	return sys.Now()
}

// Backend returns the name of what runs, and the warning if that is a fallback.
func (l *Loop) Backend() (name string, fallback error) { return l.backend, l.fallback }

// Virtual reports whether the clock moves only by Advance.
func (l *Loop) Virtual() bool { return l.backend == Virtual }

// Naive reports whether there is no loop at all.
func (l *Loop) Naive() bool { return l.backend == Naive }

// Futexes reports whether Submit serves poller.FutexWait.
func (l *Loop) Futexes() bool { return l.futexes }

// OnLoop reports whether the caller is a callback or a task of l.
func (l *Loop) OnLoop() bool {
	if here := l.turnsHere(); !here || !l.Virtual() {
		return here
	}
	// Advance only borrows its thread, and the caller may have moved onto or off
	// that one while it asked.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return l.turnsHere()
}

func (l *Loop) turnsHere() bool {
	return l.inTurn.Load() && l.thread.Load() == int64(unix.Gettid())
}

// MayBlock returns why the caller cannot block until l has done something, or nil.
func (l *Loop) MayBlock() error {
	if l.OnLoop() {
		return ErrSelfWait
	}
	return l.checkClock()
}

// ErrFakeClock refuses a real loop to a goroutine of a synctest bubble. A bubble's
// clock begins in 2000, before the process did, which is how it is told.
var ErrFakeClock = errs.New(gpuring.ErrUnsupported,
	"a real reactor sleeps in the kernel, and cannot keep the time of a testing/synctest bubble: use reactor.NewVirtual")

func (l *Loop) checkClock() error {
	if l.Now() < 0 {
		return ErrFakeClock
	}
	return nil
}

// Refusal returns why l accepts no callbacks, or nil.
func (l *Loop) Refusal() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.refusal
}

// Warn reports a fault that has no caller to be returned to.
func (l *Loop) Warn(err error) {
	defer func() { _ = recover() }() // a handler that panics has nowhere to be reported
	l.config.Logger.Warn(err.Error(), "code", gpuring.CodeOf(err).Name())
	if l.config.OnWarning != nil {
		l.config.OnWarning(err)
	}
}

// Post runs fn on the loop, after what was posted before it.
func (l *Loop) Post(fn func()) error { return l.post(fn, l.config.MaxPosts) }

// Send is Post without the limit, for work that is bounded in another way.
func (l *Loop) Send(fn func()) error { return l.post(fn, int(^uint(0)>>1)) }

func (l *Loop) post(fn func(), limit int) error {
	if fn == nil {
		return errNilFunc
	}
	l.mu.Lock()
	err := l.refusal
	if err == nil && len(l.posts) >= limit {
		err = errs.New(gpuring.ErrLimit, "%d posts are waiting for the loop, which is Options.MaxPosts", limit)
	}
	if err == nil {
		l.posts = append(l.posts, fn)
		l.due.Store(0)
	}
	l.mu.Unlock()
	l.RingBy(0)
	return err
}

// Run takes the callbacks that were settled into q, and runs them in order.
func (l *Loop) Run(q *List) {
	if q.Empty() {
		return
	}
	l.mu.Lock()
	closed := l.closed
	if !closed {
		if l.ready.splice(q); l.due.Load() != 0 { // a store costs ten loads
			l.due.Store(0)
		}
	}
	l.mu.Unlock()
	l.RingBy(0)
	if closed {
		// A result that raced with Close is still owed.
		late := *q
		*q = List{}
		go func() {
			defer l.Run(&late) // what a Goexit leaves
			for w := late.Pop(); w != nil; w = late.Pop() {
				l.Guard(func() { w.Fn(w.err) })
			}
		}()
	}
}

// Deliver gives one waiter its result.
func (l *Loop) Deliver(w *Waiter, err error) {
	var q List
	q.Settle(w, err)
	l.Run(&q)
}

// Attach adds a part. It is refused once Close has begun.
func (l *Loop) Attach(p Part) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal != nil && gpuring.CodeOf(l.refusal) != gpuring.ErrNoLoop {
		return l.refusal
	}
	parts := append(slices.Clone(*l.parts.Load()), p)
	l.parts.Store(&parts)
	return nil
}

// Detach removes a part. A Look that has begun may still be running.
func (l *Loop) Detach(p Part) {
	l.mu.Lock()
	defer l.mu.Unlock()
	parts := slices.DeleteFunc(slices.Clone(*l.parts.Load()), func(q Part) bool { return q == p })
	l.parts.Store(&parts)
}

// Parts returns the parts, in a slice that must not be changed.
func (l *Loop) Parts() []Part { return *l.parts.Load() }

// beginClose gives every pending wait its result. It needs nothing of the
// loop's thread, which may be stuck.
func (l *Loop) beginClose(cause error) {
	l.shut.Do(func() {
		l.mu.Lock()
		l.refusal = cause
		l.failTimers(cause)
		l.mu.Unlock()
		for _, p := range l.Parts() {
			if released := p.Shut(); released != nil {
				l.released = append(l.released, released)
			}
		}
		l.released = append(l.released, l.done)
		l.mu.Lock()
		l.stopping = true
		l.due.Store(0)
		l.mu.Unlock()
		l.RingBy(0)
		if l.Naive() {
			l.finish()
		}
	})
}

// Close ends every wait, and waits until all is released or ctx ends. On the
// loop itself it only begins that.
func (l *Loop) Close(ctx context.Context) error {
	if ctx == nil {
		return ErrNilContext
	}
	l.beginClose(errClosed)
	if l.OnLoop() {
		return nil
	}
	if l.Virtual() {
		go func() { _ = l.Advance(0) }() // the last callbacks may outlast ctx
	}
	for _, released := range l.released {
		if err := AwaitRelease(ctx, released, "reactor"); err != nil {
			return err
		}
	}
	return nil
}

// AwaitRelease waits for the end of a Close that has begun.
func AwaitRelease(ctx context.Context, released <-chan struct{}, what string) error {
	select {
	case <-released:
	case <-ctx.Done():
	}
	select {
	case <-released:
		return nil
	default:
		return errs.New(gpuring.CodeOf(errs.Interrupted(ctx.Err())),
			"the %s is closed, but a callback or a driver call has not returned, so its release goes on in the background: %w", what, ctx.Err())
	}
}

// Submit hands a request to the kernel, and done gets its one result on the
// loop. Only the loop may call it. It fails on a virtual loop, and once Close
// has cancelled the requests in flight.
func (l *Loop) Submit(r poller.Request, done func(result int32)) (token uint64, err error) {
	switch {
	case l.poller == nil:
		return 0, errs.New(gpuring.ErrUnsupported, "a reactor on a virtual clock makes no system calls")
	case l.draining:
		return 0, l.Refusal()
	}
	l.lastToken++
	l.requests[l.lastToken] = request{r, done}
	l.poller.Submit(l.lastToken, r)
	return l.lastToken, nil
}

// Cancel asks that a request end early. Only the loop may call it.
func (l *Loop) Cancel(token uint64) {
	if _, ok := l.requests[token]; ok {
		l.poller.Cancel(token)
	}
}

// Holder is embedded in reactor.Reactor, under an unexported alias, so that Of can
// find its loop and users cannot.
type Holder struct{ l *Loop }

// Hold returns a Holder of l.
func Hold(l *Loop) Holder { return Holder{l} }

func (h Holder) held() *Loop { return h.l }

// Of returns the loop of a *reactor.Reactor, or nil for a nil one.
func Of[R interface {
	comparable
	held() *Loop
}](r R) *Loop {
	var none R
	if r == none {
		return nil
	}
	return r.held()
}
