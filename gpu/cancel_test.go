package gpu_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

// cancelled begins a wait, cancels it, and checks its result.
func (c *scene) cancelled(m gpu.Mark) {
	c.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	result := c.await(ctx, m)
	cancel()
	err := rig.Receive(c.t, result)
	requireCode(c.t, gpuring.ErrCancelled, err)
	require.ErrorIs(c.t, err, context.Canceled)
	require.ErrorContains(c.t, err, "the work may still run")
}

func TestCancelledWaitReturnsAndTheMarkGoesOn(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsContext()
		s, open := c.gated()
		var marks []gpu.Mark
		for _, text := range unblockedPlans {
			m := c.Mark(s, c.point(text))
			c.cancelled(m)
			requirePending(t, m)
			marks = append(marks, m)
		}
		require.EqualValues(t, len(marks), c.Device.Stats().Cancelled)
		open()
		require.NoError(t, gpu.WaitAll(rig.Context(t), marks...))
	}))
}

// A seat listens to the first context, looks at the second between naps, and has
// changed over to the third by the time that it ends.
func TestCancelWakesALongSleep(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		for _, age := range []time.Duration{5 * time.Millisecond, 5 * time.Millisecond, 120 * time.Millisecond} {
			s, _ := c.gated()
			ctx, cancel := context.WithCancel(context.Background())
			result := c.await(ctx, c.Mark(s, c.point("bell:backstop_us=1000000")))
			rig.Eventually(t, "the wait was old", func() bool { return c.Device.Stats().OldestWait > age })
			cancel()
			requireCode(t, gpuring.ErrCancelled, rig.Receive(t, result))
		}
	})
}

type brokenContext struct {
	context.Context
	method string
}

func (c brokenContext) Deadline() (time.Time, bool) {
	if c.method == "Deadline" {
		panic("a test")
	}
	return c.Context.Deadline()
}

func (c brokenContext) Done() <-chan struct{} {
	if c.method == "Done" {
		panic("a test")
	}
	return c.Context.Done()
}

func (c brokenContext) Err() error { panic("a test") }

func TestAContextThatPanicsTakesNothingWithIt(t *testing.T) {
	eachScene(t, gpu.Options{Seats: 1}, func(t *testing.T, c *scene) {
		cancelled, cancel := context.WithCancel(context.Background())
		cancel()
		for _, method := range []string{"Deadline", "Done", "Err"} {
			s, open := c.gated()
			m := c.Mark(s)
			require.Panics(t, func() { _ = m.Wait(brokenContext{cancelled, method}) })
			require.Zero(t, c.Device.Stats().PendingWaits)
			open()
			require.NoError(t, m.Wait(rig.Context(t)))
		}
	})
}

func TestCancelledHolderPassesTheSeatOn(t *testing.T) {
	eachScene(t, gpu.Options{Seats: 1, StallAfter: time.Hour}, func(t *testing.T, c *scene) {
		held, _ := c.gated()
		s, open := c.gated()
		ctx, cancel := context.WithCancel(context.Background())
		holder := c.await(ctx, c.Mark(held))
		rig.Eventually(t, "a caller took the seat", func() bool { return gpu.Seated() == 1 })
		m := c.Mark(s)
		parked := c.await(context.Background(), m)
		cancel()
		requireCode(t, gpuring.ErrCancelled, rig.Receive(t, holder))
		rig.Eventually(t, "the parked caller took the seat", func() bool { return gpu.Seated() == 1 || gpu.Looped(m) })
		open()
		require.NoError(t, rig.Receive(t, parked))
	})
}

func TestCancelLeavesOtherWaitsOfTheStream(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsContext()
		s, open := c.gated()
		first, second := c.Mark(s), c.Mark(s)
		later := c.await(rig.Context(t), second)
		c.cancelled(first)
		c.cancelled(second)
		open()
		require.NoError(t, rig.Receive(t, later))
	}))
}

func TestEndedContextStillGetsAKnownResult(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		s, open := c.gated()
		m := c.Mark(s)
		requireCode(t, gpuring.ErrCancelled, m.Wait(ctx))
		requireCode(t, gpuring.ErrCancelled, s.Sync(ctx))
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
		require.NoError(t, m.Wait(ctx))
	})
}

func TestReleaseHookWaitsForTheGPU(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		out, word := c.Words(1)
		s, open := c.gated()
		require.NoError(t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(time.Millisecond), out.Addr(), 7))
		m, seen := c.Mark(s), make(chan []any, 2)
		require.NoError(t, m.OnRelease(func(err error) { seen <- []any{err, word[0].Load()} }))
		c.cancelled(m)
		c.onLoop(func() {})
		require.Empty(t, seen)
		open()
		require.Equal(t, []any{nil, kernels.Mix(7)}, rig.Receive(t, seen))
		require.NoError(t, c.Reactor.Close(rig.Context(t)))
		require.Empty(t, seen)
	}))
}

func TestReleaseHookSaysDoNotReuse(t *testing.T) {
	ends := map[string]func(context.Context, *gpu.Stream) error{
		"poison": func(_ context.Context, s *gpu.Stream) error { s.Device().Poison(errors.New("given up")); return nil },
	}
	for name, closeIt := range closers {
		ends["close "+name] = closeIt
	}
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
				s, _ := c.gated()
				m, results := c.Mark(s), make(chan error, 4)
				require.NoError(t, m.OnRelease(func(err error) { results <- err }))
				require.NoError(t, end(rig.Context(t), s))
				require.NoError(t, m.OnRelease(func(err error) { results <- err }))
				for range 2 {
					err := rig.Receive(t, results)
					requireCode(t, gpuring.ErrDoNotReuse, err)
					require.ErrorIs(t, err, m.Wait(rig.Context(t)))
				}
				require.NoError(t, c.Reactor.Close(rig.Context(t)))
				require.Empty(t, results)
			}))
		})
	}
}

// The cancelled wait's word and bell come while a newer mark is watched.
func TestLateSignalCompletesNoNewerMark(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsContext()
		out, word := c.Words(1)
		s := c.Stream()
		for i, text := range []string{"flag", "bell:backstop_us=2000"} {
			point, open := c.point(text), c.Gate(s)
			c.cancelled(c.Mark(s, point))
			require.NoError(t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(3*time.Millisecond), out.Addr(), uint64(i+1)))
			result := c.await(rig.Context(t), c.Mark(s, point))
			open()
			require.NoError(t, rig.Receive(t, result))
			require.Equal(t, kernels.Mix(uint64(i+1)), word[0].Load(), text)
		}
	}))
}

// Each signal comes in the middle of the next mark's wait, which has its event.
func TestDelayedSignalsEndNothingEarly(t *testing.T) {
	for _, text := range []string{"flag:backstop_us=100", "bell:backstop_us=100"} {
		v := newVirtualScene(t, gpu.Options{})
		require.NoError(t, sim.Signals(v.Device, func(bool) (time.Duration, bool) { return 500 * time.Microsecond, false }))
		s, point := got(v.NewStream()), v.Point("").WithPlan(plan.MustParse(text))
		for range 30 {
			result := v.work(s, time.Millisecond, point).Chan()
			v.advance(time.Millisecond - time.Microsecond)
			require.Empty(t, result, text)
			v.advance(110 * time.Microsecond)
			require.Len(t, result, 1, text)
		}
	}
}
