package gpu_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// way is one way to wait for a mark.
type way struct{ form, backend string }

var everyWay = []way{
	{"seated", "io-uring"}, // Wait, on its caller's thread
	{"parked", "epoll"},    // Wait, behind another caller that holds the seat
	{"seated", "naive"},
	{"looped", "io-uring"}, // Wait, served by the loop
	{"looped", "epoll"},
	{"ondone", "io-uring"},
	{"ondone", "epoll"},
	{"chan", "io-uring"},
	{"chan", "epoll"},
}

// unblockedPlans are the plans whose waits can be ended from outside.
var unblockedPlans = []string{"auto", "poll", "poll+predict", "flag", "flag+predict", "bell", "bell+predict"}

// scene is a rig that waits in one way, and keeps its warnings.
type scene struct {
	*rig.Rig
	way
	t *testing.T

	mu       sync.Mutex
	warnings []error
	results  []chan error
}

var keepContext sync.Once

// newScene also checks, once all is closed, that no wait had a second result
// and that the driver was not misused.
func newScene(t *testing.T, kind rig.Kind, w way, o gpu.Options) *scene {
	t.Helper()
	if kind.Real() {
		// Making the context anew for each test would take most of the time.
		keepContext.Do(func() { got(native.Open(kind.Vendor(), "", 0)) })
	}
	c := &scene{way: w, t: t}
	t.Cleanup(func() {
		for _, result := range c.results {
			assert.Empty(t, result, "a wait had a result that the test did not expect")
		}
		if c.Rig != nil && c.Control != nil {
			assert.Empty(t, c.Control.Violations())
		}
	})
	if w.form == "looped" {
		o.Seats = -1
	}
	c.Rig = rig.New(t, kind, rig.Config{Device: o, Reactor: reactor.Options{Backend: w.backend, OnWarning: func(err error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.warnings = append(c.warnings, err)
	}}})
	return c
}

// eachScene runs fn on each kind of device, waiting from a seat.
func eachScene(t *testing.T, o gpu.Options, fn func(*testing.T, *scene)) {
	t.Helper()
	rig.Each(t, func(t *testing.T, kind rig.Kind) { fn(t, newScene(t, kind, everyWay[0], o)) })
}

// inEveryWay gives rig.Each a function that runs fn in every way.
func inEveryWay(o gpu.Options, fn func(*testing.T, *scene)) func(*testing.T, rig.Kind) {
	return inWays(everyWay, o, fn)
}

// onBothLoops gives rig.Each a function that runs fn on io-uring and epoll.
func onBothLoops(o gpu.Options, fn func(*testing.T, *scene)) func(*testing.T, rig.Kind) {
	return inWays([]way{{"seated", "io-uring"}, {"seated", "epoll"}}, o, fn)
}

func inWays(ways []way, o gpu.Options, fn func(*testing.T, *scene)) func(*testing.T, rig.Kind) {
	return func(t *testing.T, kind rig.Kind) {
		for _, w := range ways {
			t.Run(w.form+","+w.backend, func(t *testing.T) { fn(t, newScene(t, kind, w, o)) })
		}
	}
}

// await begins a wait in the scene's way, and returns once that is pending or
// has ended. The test must take the result. Chan ignores ctx.
func (c *scene) await(ctx context.Context, m gpu.Mark) <-chan error {
	c.t.Helper()
	result := make(chan error, 2)
	c.results = append(c.results, result)
	switch c.form {
	case "chan":
		return m.Chan()
	case "ondone":
		require.NoError(c.t, m.Op().OnDoneContext(ctx, func(err error) { result <- err }))
		return result
	case "parked":
		ahead := make(chan error, 1)
		c.goWait(context.Background(), m, ahead)
		rig.Eventually(c.t, "a caller took the seat", func() bool {
			blocks := slices.ContainsFunc(c.Device.Pending(), func(p gpu.Pending) bool { return p.Point == "block" })
			return blocks || gpu.Seated() > 0 || gpu.Looped(m) || len(ahead) > 0
		})
	}
	c.goWait(ctx, m, result)
	return result
}

func (c *scene) goWait(ctx context.Context, m gpu.Mark, result chan error) {
	c.t.Helper()
	begun := func() uint64 {
		s := c.Device.Stats()
		return uint64(s.PendingWaits) + s.ServedByLoop + s.ServedByCallers + s.Cancelled + s.Failed
	}
	before := begun()
	go func() { result <- m.Wait(ctx) }()
	rig.Eventually(c.t, "the wait began", func() bool { return begun() > before || len(result) > 0 })
}

// markAndWait is Sync that makes a mark even if the stream is idle.
func (c *scene) markAndWait(s *gpu.Stream, options ...gpu.MarkOption) error {
	return c.Mark(s, options...).Wait(rig.Context(c.t))
}

// needsContext skips a test of what Chan does not have.
func (c *scene) needsContext() {
	if c.form == "chan" {
		c.t.Skip("Chan takes no context")
	}
}

// point returns a new point that waits by that plan.
func (c *scene) point(text string) *gpu.Point {
	return c.Device.Point(text).WithPlan(plan.MustParse(text))
}

// gated returns a new stream whose work lasts until open is called.
func (c *scene) gated() (s *gpu.Stream, open func()) {
	s = c.Stream()
	return s, c.Gate(s)
}

// warned returns the warnings so far that have that code.
func (c *scene) warned(code gpuring.Code) (found []error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, err := range c.warnings {
		if gpuring.CodeOf(err) == code {
			found = append(found, err)
		}
	}
	return found
}

// onLoop runs fn as a callback, and waits for it.
func (c *scene) onLoop(fn func()) {
	c.t.Helper()
	ran := make(chan struct{})
	require.NoError(c.t, c.Reactor.Post(func() { defer close(ran); fn() }))
	rig.Receive(c.t, ran)
}

// got is for calls whose failure would mean that the test itself is wrong.
func got[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errOf[T any](_ T, err error) error { return err }

// inBackground runs fn on a goroutine.
func inBackground(fn func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- fn() }()
	return result
}

// briefly ends after a few milliseconds.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func requireCode(t *testing.T, code gpuring.Code, err error, about ...any) {
	t.Helper()
	require.Equal(t, code.Name(), gpuring.CodeOf(err).Name(), "%v %v", err, about)
}

func requireStatus(t *testing.T, status int, err error) {
	t.Helper()
	cause, ok := errors.AsType[*gpuring.DriverError](err)
	require.True(t, ok, "no driver error in: %v", err)
	require.Equal(t, status, cause.Status)
}

func requirePending(t *testing.T, m gpu.Mark) {
	t.Helper()
	done, err := m.Poll()
	require.NoError(t, err)
	require.False(t, done, "the mark ended before its work")
}

// virtualScene is a simulated device on a virtual clock.
type virtualScene struct {
	*gpu.Device
	t       *testing.T
	reports []plan.Report
	queries atomic.Int64
	signals atomic.Int64 // words and bells that were queued
}

func newVirtualScene(t *testing.T, o gpu.Options) *virtualScene {
	v := &virtualScene{t: t}
	r := got(reactor.NewVirtual(reactor.Options{Logger: rig.Quiet}))
	t.Cleanup(func() { require.NoError(t, r.Close(rig.Context(t))) })
	o.OnReport = func(_ string, r plan.Report) { v.reports = append(v.reports, r) }
	v.Device = got(sim.OpenWith(r, 0, o))
	require.NoError(t, sim.Intercept(v.Device, func(call string) error {
		if call == "Query" {
			v.queries.Add(1)
		}
		return nil
	}))
	require.NoError(t, sim.Signals(v.Device, func(bool) (time.Duration, bool) { v.signals.Add(1); return 0, false }))
	return v
}

func (v *virtualScene) advance(d time.Duration) { require.NoError(v.t, v.Reactor().Advance(d)) }

// work queues work of that length, and marks it.
func (v *virtualScene) work(s *gpu.Stream, d time.Duration, options ...gpu.MarkOption) gpu.Mark {
	require.NoError(v.t, sim.Work(s, d))
	return got(s.Mark(options...))
}
