// Package reactor is the event loop: one thread that waits for timers,
// descriptors, counters in memory ([Word]) and the marks of package gpu, and runs
// their callbacks.
//
// Each of those is awaited as an [Op], and each wait gets exactly one result.
// Callbacks run on the loop's thread, one at a time, never inside the call that
// registers them. They must not block: a wait on their own loop fails with
// gpuring.ErrSelfWait. A callback that panics is reported as a warning, and the
// loop goes on.
//
// Any goroutine may call anything here, callbacks included, unless its comment
// says otherwise. Once Close has begun, what would add work fails with
// gpuring.ErrClosed. On the naive backend it fails with gpuring.ErrNoLoop.
package reactor

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// Options configure a Reactor. The zero value is the best general setting.
type Options struct {
	// Backend is "io-uring" (the default), "epoll" or "naive". Where io_uring
	// cannot start, epoll runs instead, with a warning. Naive has no loop: Sync
	// and Wait on marks run on their callers, and nothing else is served.
	Backend string
	// Strict makes New fail instead of falling back.
	Strict bool

	// Logger gets the warnings. The default is slog.Default().
	Logger *slog.Logger
	// OnWarning also gets them, as coded errors, on any goroutine: a fallback,
	// a callback's panic, a stalled or lost device. It must not block, except to
	// close a device that it is told is lost, or that device's reactor.
	OnWarning func(error)

	// MaxTimers is the most pending timers. The default is 4,194,304.
	MaxTimers int
	// MaxPosts is the most posts that may wait for the loop's next turn. The
	// default is 1,048,576.
	MaxPosts int
	// MaxPerDescriptor is the most unfinished operations on one descriptor, so that
	// a client that does not read cannot take all 65,536 of the reactor's. The
	// default is 4,096.
	MaxPerDescriptor int
	// SlowCallback is the time from which a callback counts as slow. The default
	// is 10 ms.
	SlowCallback time.Duration
}

func (o Options) config() (loop.Config, error) {
	if o.MaxTimers < 0 || o.MaxPosts < 0 || o.MaxPerDescriptor < 0 || o.SlowCallback < 0 {
		return loop.Config{}, errs.New(gpuring.ErrInvalid, "MaxTimers (%d), MaxPosts (%d), MaxPerDescriptor (%d) and SlowCallback (%v) cannot be negative",
			o.MaxTimers, o.MaxPosts, o.MaxPerDescriptor, o.SlowCallback)
	}
	return loop.Config{
		Backend:      o.Backend,
		Strict:       o.Strict,
		Logger:       cmp.Or(o.Logger, slog.Default()),
		OnWarning:    o.OnWarning,
		MaxTimers:    cmp.Or(o.MaxTimers, 1<<22),
		MaxPosts:     cmp.Or(o.MaxPosts, 1<<20),
		SlowCallback: cmp.Or(o.SlowCallback, 10*time.Millisecond),

		MaxPerDescriptor: cmp.Or(o.MaxPerDescriptor, 1<<12),
	}, nil
}

// Reactor is one event loop. A process may have several.
type Reactor struct {
	holder
	loop *loop.Loop
}

type holder = loop.Holder

func reactorOn(l *loop.Loop) *Reactor { return &Reactor{loop.Hold(l), l} }

// New starts a reactor. It fails with gpuring.ErrInvalid for a bad option, and
// with gpuring.ErrBackend, the reason and the remedy if no backend can start.
// Inside a testing/synctest bubble it fails with gpuring.ErrUnsupported: use
// [NewVirtual] there.
func New(o Options) (*Reactor, error) {
	c, err := o.config()
	if err != nil {
		return nil, err
	}
	l, err := loop.New(c)
	if err != nil {
		return nil, err
	}
	return reactorOn(l), nil
}

// NewVirtual returns a reactor for tests. It has no thread, and nothing happens
// on it until [Reactor.Advance] is called. A simulated device opened on it keeps
// its time. It ignores Backend and Strict, and serves no descriptors.
// Since it never sleeps or spins, Wakeups, Asleep, Spinning and Lag in its Stats stay zero.
func NewVirtual(o Options) (*Reactor, error) {
	c, err := o.config()
	if err != nil {
		return nil, err
	}
	return reactorOn(loop.NewVirtual(c)), nil
}

// Advance moves a virtual reactor's clock by d, and runs on the caller all that
// falls due, each at its own time. Called by a callback or a task it only moves
// the clock, as if that had taken so long. A wait that another goroutine begins
// meanwhile may need a further call, for which 0 will do. It fails with
// gpuring.ErrInvalid on a real reactor, or for a negative d.
func (r *Reactor) Advance(d time.Duration) error { return r.loop.Advance(d) }

// Now returns the time on the reactor's clock, which is monotonic.
func (r *Reactor) Now() time.Time { return sys.Time(r.loop.Now()) }

// Backend returns what runs: "io-uring", "epoll", "naive" or "virtual".
func (r *Reactor) Backend() string {
	name, _ := r.loop.Backend()
	return name
}

// Fallback returns nil if the backend that was asked for runs. Otherwise it
// returns the warning, with the code gpuring.ErrFallback, that says why not.
func (r *Reactor) Fallback() error {
	_, warning := r.loop.Backend()
	return warning
}

// Post runs fn on the loop, after what was posted before it. What Post accepts
// is run, even if Close follows. Past MaxPosts it fails with gpuring.ErrLimit.
func (r *Reactor) Post(fn func()) error { return r.loop.Post(fn) }

// Close closes the reactor and its devices. Every pending wait ends with
// gpuring.ErrClosed. Close then waits until the last callback has run and all
// is released, but not for the GPU's work. If ctx ends first it fails with
// gpuring.ErrTimeout or gpuring.ErrCancelled, and the release goes on.
//
// It may be called again. From a callback it returns at once.
func (r *Reactor) Close(ctx context.Context) error { return r.loop.Close(ctx) }
