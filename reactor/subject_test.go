package reactor_test

import (
	"context"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/reactor"
)

// giveUpAfter bounds waits that take microseconds unless something is broken.
const giveUpAfter = 30 * time.Second

// subject is a reactor under test. It must leave no goroutine or descriptor.
type subject struct {
	*reactor.Reactor
	t        *testing.T
	warnings chan error
}

func overLoops(t *testing.T, o reactor.Options, test func(*testing.T, *subject)) {
	overBackends(t, o, test, "io-uring", "epoll", "virtual")
}

func overThreads(t *testing.T, o reactor.Options, test func(*testing.T, *subject)) {
	overBackends(t, o, test, "io-uring", "epoll")
}

func overBackends(t *testing.T, o reactor.Options, test func(*testing.T, *subject), backends ...string) {
	for _, o.Backend = range backends {
		t.Run(o.Backend, func(t *testing.T) {
			if o.Backend == "io-uring" {
				nouringtest.NeedURing(t)
			}
			s := newSubject(t, o)
			require.Equal(t, o.Backend, s.Backend())
			test(t, s)
		})
	}
}

func newSubject(t *testing.T, o reactor.Options) *subject {
	forbidLeaks(t)
	s := &subject{t: t, warnings: make(chan error, 1000)}
	if o.Logger == nil {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	if o.OnWarning == nil {
		o.OnWarning = func(err error) { s.warnings <- err }
	}
	start := reactor.New
	if o.Backend == "virtual" {
		start = reactor.NewVirtual
	}
	var err error
	s.Reactor, err = start(o)
	require.NoError(t, err)
	t.Cleanup(func() {
		s.close()
		require.Empty(t, s.warnings, "a warning that the test did not expect")
	})
	return s
}

func forbidLeaks(t *testing.T) {
	count := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(open)
	}
	count() // the runtime opens its own poller at the first file
	goroutines, descriptors := goleak.IgnoreCurrent(), count()
	t.Cleanup(func() {
		goleak.VerifyNone(t, goroutines)
		require.LessOrEqual(t, count(), descriptors, "descriptors are left open")
	})
}

func (s *subject) ctx() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), giveUpAfter)
	s.t.Cleanup(cancel)
	return ctx
}

func (s *subject) close() {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), giveUpAfter)
	defer cancel()
	require.NoError(s.t, s.Close(ctx))
}

// until lets time pass, real or virtual, until the condition holds.
func (s *subject) until(holds func() bool) {
	s.t.Helper()
	for began := time.Now(); !holds(); runtime.Gosched() {
		require.Less(s.t, time.Since(began), giveUpAfter, "the condition never held")
		if s.Backend() == "virtual" {
			require.NoError(s.t, s.Advance(100*time.Microsecond))
		} else {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// next returns the next result from c.
func (s *subject) next(c <-chan error) error {
	s.t.Helper()
	s.until(func() bool { return len(c) > 0 })
	return <-c
}

// blocking runs fn on a goroutine, and returns the channel of its result.
func (s *subject) blocking(fn func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- fn() }()
	return result
}

// onLoop runs fn on the loop, after all that was posted, and returns its result.
func (s *subject) onLoop(fn func() error) error {
	s.t.Helper()
	result := make(chan error, 1)
	require.NoError(s.t, s.Post(func() { result <- fn() }))
	return s.next(result)
}

func (s *subject) settle() { _ = s.onLoop(func() error { return nil }) }

// jam keeps the loop inside a callback until release is called.
func (s *subject) jam() (release func()) {
	entered, gate := make(chan struct{}), make(chan struct{})
	require.NoError(s.t, s.Post(func() { close(entered); <-gate }))
	if s.Backend() == "virtual" {
		go func() { _ = s.Advance(0) }()
	}
	<-entered
	release = sync.OnceFunc(func() { close(gate) })
	s.t.Cleanup(release)
	return release
}

func (s *subject) wantCode(code gpuring.Code, err error) {
	s.t.Helper()
	require.Equal(s.t, code.Name(), gpuring.CodeOf(err).Name(), "the error is: %v", err)
}

// inbox collects the results of callbacks, with room for ones that are too many.
type inbox chan error

func newInbox() inbox { return make(inbox, 1<<12) }

func (in inbox) put(err error) { in <- err }
