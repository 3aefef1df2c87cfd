package gpu_test

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

// firstReport returns options whose first report calls fn, with one seat for all callers.
func firstReport(text string, fn func()) gpu.Options {
	var called atomic.Bool
	return gpu.Options{Seats: 1, Plan: plan.MustParse(text), OnReport: func(string, plan.Report) {
		if !called.Swap(true) {
			fn()
		}
	}}
}

// Whoever leads sees both ends, but must run only its own report.
func TestAReportThatNeverReturnsTakesOnlyItsOwnCaller(t *testing.T) {
	for name, stay := range map[string]func(<-chan struct{}){
		"Goexit": func(<-chan struct{}) { runtime.Goexit() },
		"blocks": func(until <-chan struct{}) { <-until },
	} {
		for _, w := range []way{{"seated", "io-uring"}, {"seated", "naive"}, {"looped", "epoll"}} {
			for ended := range 2 {
				t.Run(name+","+w.form+","+w.backend, func(t *testing.T) {
					entered, over := make(chan struct{}), make(chan struct{})
					defer close(over)
					c := newScene(t, rig.Sim, w, firstReport("auto", func() { close(entered); stay(over) }))
					var opens [2]func()
					var results [2]chan error
					for i := range 2 {
						var s *gpu.Stream
						s, opens[i] = c.gated()
						results[i] = make(chan error, 1)
						m := c.Mark(s)
						c.goWait(context.Background(), m, results[i])
						rig.Eventually(t, "the wait had its first look", func() bool { return gpu.LookedAt(m) })
					}
					opens[ended]()
					rig.Receive(t, entered)

					held, _ := c.gated()
					for range 3 {
						requireCode(t, gpuring.ErrTimeout, c.Mark(held).Wait(briefly(t)))
					}
					require.Empty(t, results[1-ended])
					opens[1-ended]()
					require.NoError(t, rig.Receive(t, results[1-ended]))
					require.Empty(t, results[ended])
					require.Zero(t, c.Device.Stats().PendingWaits)
				})
			}
		}
	}
}

func TestABlockedCallersReportMayWaitAndClose(t *testing.T) {
	for _, text := range []string{"auto", "block"} {
		var c *scene
		var waited, closed error = gpuring.ErrInternal, gpuring.ErrInternal
		c = newScene(t, rig.Sim, everyWay[0], firstReport(text, func() {
			side := c.Stream()
			c.Busy(side, time.Millisecond)
			waited, closed = side.Sync(rig.Context(t)), c.Device.Close(rig.Context(t))
		}))
		require.NoError(t, c.Mark(c.Stream()).Wait(rig.Context(t)))
		require.NoError(t, waited)
		require.NoError(t, closed)
	}
}

func TestALeaderThatEndsInsideTheDriverPassesItsSeatOn(t *testing.T) {
	c := newScene(t, rig.Sim, everyWay[0], gpu.Options{Seats: 1, StallAfter: time.Hour, Plan: plan.MustParse("poll")})
	var marks [2]gpu.Mark
	var opens [2]func()
	results := make(chan error, 2)
	for i := range marks {
		var s *gpu.Stream
		s, opens[i] = c.gated()
		marks[i] = c.Mark(s)
		c.goWait(context.Background(), marks[i], results)
	}
	var exited atomic.Bool
	require.NoError(t, sim.Intercept(c.Device, func(string) error {
		if gpu.InBlockedCaller() && !exited.Swap(true) {
			runtime.Goexit()
		}
		return nil
	}))
	rig.Eventually(t, "the leader's wait was given up", func() bool { return c.Device.Stats().Cancelled == 1 })
	for i, m := range marks {
		requireCode(t, gpuring.ErrTimeout, m.Wait(briefly(t)))
		opens[i]()
	}
	require.NoError(t, rig.Receive(t, results))
}

func TestSleptLeavesOutTimeInCallbacks(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	v.work(got(v.NewStream()), 10*time.Millisecond).Chan()
	v.advance(time.Millisecond)
	require.NoError(t, v.Reactor().Post(func() { v.advance(6 * time.Millisecond) }))
	v.advance(20 * time.Millisecond)
	require.Len(t, v.reports, 1)
	busy := v.reports[0].Waited - v.reports[0].Slept
	require.GreaterOrEqual(t, busy, 6*time.Millisecond)
	require.Less(t, busy, 7*time.Millisecond)
}
