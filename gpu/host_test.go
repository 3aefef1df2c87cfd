package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

// These tests are of callbacks that misbehave, of limits, and of a hard host.

func TestLoopOutlivesACallbackThatPanicsOrExits(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{OnReport: func(string, plan.Report) { panic("in a report") }}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m, results := c.Mark(s), make(chan error, 1)
		require.NoError(t, errors.Join(
			m.OnDone(func(error) { panic("in a callback") }),
			m.OnRelease(func(error) { panic("in a hook") }),
			m.OnDone(func(error) { runtime.Goexit() }),
			m.OnDone(func(err error) { results <- err })))
		c.onLoop(func() {})
		open()
		require.NoError(t, rig.Receive(t, results))
		warnings := errors.Join(c.warned(gpuring.ErrPanic)...)
		for _, cause := range []string{"in a report", "in a callback", "in a hook", "Goexit"} {
			require.ErrorContains(t, warnings, cause)
		}
		require.EqualValues(t, 4, c.Reactor.Stats().Panics)
		c.compute(s)
	}))
}

func TestLongCallbackIsCountedAndHoldsUpNoSeatedWait(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		s, inside, leave := c.Stream(), make(chan struct{}), make(chan struct{})
		letGo := sync.OnceFunc(func() { close(leave) })
		defer letGo()
		require.NoError(t, c.Mark(s).OnDone(func(error) { close(inside); <-leave }))
		rig.Receive(t, inside)
		c.Busy(s, 12*time.Millisecond)
		require.NoError(t, s.Sync(rig.Context(t)))
		letGo()
		c.onLoop(func() {})
		require.Positive(t, c.Reactor.Stats().SlowCallbacks)
	}))
}

func TestWaitOnItsOwnLoopIsAnError(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		s, ctx := c.Stream(), context.Background()
		finished := c.Mark(s)
		require.NoError(t, finished.Wait(ctx))
		open := c.Gate(s)
		m, blocking := c.Mark(s), c.Mark(s, c.point("block"))
		var refused []error
		var allowed error
		c.onLoop(func() {
			refused = []error{m.Wait(ctx), blocking.Wait(ctx), s.Sync(ctx), gpu.WaitAll(ctx, finished, m), errOf(gpu.WaitAny(ctx, m, blocking))}
			allowed = errors.Join(finished.Wait(ctx), errOf(m.Poll()), errOf(gpu.WaitAny(ctx, m, finished)))
		})
		for i, err := range refused {
			requireCode(t, gpuring.ErrSelfWait, err, i)
		}
		require.NoError(t, allowed)
		require.Zero(t, c.Device.Stats().PendingWaits)
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
	}))
}

// On a GPU this also shows that so many marks and kernels fit the driver's queue.
func TestMarksPastTheLimitAreRefusedAndNoneIsLost(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		defaultLimit := 0
		if kind == rig.Sim {
			defaultLimit = 2000 // its own would take long
		}
		for _, limit := range []int{1, 5, defaultLimit} {
			c := newScene(t, kind, everyWay[0], gpu.Options{MaxMarks: limit, Plan: plan.MustParse("flag")})
			if limit == 0 {
				limit = c.Device.Info().MaxMarks
			}
			s := c.Stream()
			require.NoError(t, s.Sync(rig.Context(t)))
			open := c.Gate(s)
			var results []<-chan error
			for range limit {
				c.Busy(s, 0)
				results = append(results, c.Mark(s).Chan())
			}
			err := errOf(s.Mark())
			requireCode(t, gpuring.ErrLimit, err)
			require.ErrorContains(t, err, strconv.Itoa(limit))
			requireCode(t, gpuring.ErrLimit, s.Sync(rig.Context(t)))
			require.Equal(t, limit, c.Device.Stats().PendingMarks)
			open()
			for _, result := range results {
				require.NoError(t, rig.Receive(t, result))
			}
			require.NoError(t, s.Sync(rig.Context(t)))
		}
	})
}

func TestFinishedMarksDoNotCountAgainstTheLimit(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{MaxMarks: 3})
	s := got(v.NewStream())
	for range 100 {
		v.work(s, time.Millisecond)
		v.advance(time.Millisecond)
	}
	require.LessOrEqual(t, v.Stats().PendingMarks, 3)
}

func TestPointsAndStreamsPastTheirLimitsAreRefused(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		d, s := c.Device, c.Stream()
		first := d.Point(strings.Repeat("n", 256))
		for i := 1; i < 4096; i++ {
			require.NoError(t, d.Point(strconv.Itoa(i)).Err())
		}
		for _, refused := range []*gpu.Point{d.Point("one more"), d.Point(strings.Repeat("n", 257))} {
			requireCode(t, gpuring.ErrLimit, refused.Err())
			requireCode(t, gpuring.ErrLimit, errOf(s.Mark(refused)))
			requireCode(t, gpuring.ErrLimit, refused.WithPlan(plan.Plan{}).Err())
		}
		require.Same(t, first, d.Point(strings.Repeat("n", 256)))
		require.NoError(t, s.Sync(rig.Context(t), first))

		for range 4096 - 1 {
			got(d.Adopt(0))
		}
		before, _ := c.Live()
		requireCode(t, gpuring.ErrLimit, errOf(d.NewStream()))
		requireCode(t, gpuring.ErrLimit, errOf(d.Adopt(0)))
		after, _ := c.Live()
		require.Equal(t, before, after)
		require.NoError(t, s.Close())
		require.NoError(t, c.Stream().Sync(rig.Context(t)))
	})
}

func TestSpinningBacksOffOnOneProcessor(t *testing.T) {
	for _, processors := range []int{1, 2} {
		t.Run(fmt.Sprint(processors), func(t *testing.T) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(processors))
			backsOff := sys.CPUs() < 1.5
			reports := make(chan plan.Report, 16)
			o := gpu.Options{OnReport: func(_ string, r plan.Report) { reports <- r }}
			rig.Each(t, inWays([]way{everyWay[0], {"chan", "io-uring"}, {"chan", "epoll"}}, o, func(t *testing.T, c *scene) {
				s := c.Stream()
				for _, text := range []string{"poll", "flag"} {
					rig.Eventually(t, "a wait saw its work pending, and slept if it must", func() bool {
						// This goroutine must get to run, or the gate never opens.
						open := c.Gate(s)
						result := c.await(rig.Context(t), c.Mark(s, c.point(text)))
						time.AfterFunc(time.Millisecond, open)
						require.NoError(t, rig.Receive(t, result))
						r := rig.Receive(t, reports)
						if backsOff && r.Outcome != plan.Immediate {
							return r.Slept > 0 // a thread that is kept busy can find the end before it gets to sleep
						}
						require.Zero(t, r.Slept, "%+v", r)
						return r.Outcome != plan.Immediate
					})
				}
			}))
		})
	}
}

// A stream's numbers start 20 short of the wrap.
func TestSequenceNumbersWrapUnderPendingWaits(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, point := c.Stream(), c.point("flag")
		require.NoError(t, c.markAndWait(s, point))
		var marks []gpu.Mark
		var results []<-chan error
		var opens []func()
		for i := range 28 {
			if i%7 == 0 {
				opens = append(opens, c.Gate(s))
			}
			marks = append(marks, c.Mark(s, point))
		}
		for i := 6; i < len(marks); i += 7 {
			results = append(results, c.await(rig.Context(t), marks[i]))
		}
		for i, open := range opens {
			for _, m := range marks[7*i:] {
				requirePending(t, m)
			}
			open()
			require.NoError(t, rig.Receive(t, results[i]))
			require.NoError(t, gpu.WaitAll(briefly(t), marks[:7*i+7]...))
		}
	}))
}

func TestSignalsAndStopsMakeNothingEarlyOrLost(t *testing.T) {
	stopAndContinue := func(ctx context.Context, child *os.Process) {
		for ctx.Err() == nil {
			// Either fails only once the child has ended.
			_ = child.Signal(unix.SIGSTOP)
			time.Sleep(2 * time.Millisecond)
			_ = child.Signal(unix.SIGCONT)
			time.Sleep(10 * time.Millisecond)
		}
	}
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		if !child.Is(t, stopAndContinue) {
			return
		}
		var scenes []*scene
		for _, w := range everyWay {
			scenes = append(scenes, newScene(t, kind, w, gpu.Options{}))
		}
		continued := make(chan os.Signal, 16)
		signal.Notify(continued, unix.SIGCONT)
		var dry atomic.Bool
		defer dry.Store(true)
		go rainSignals(&dry)

		for rounds := 0; rounds < 2 || len(continued) < cap(continued); rounds++ {
			for _, c := range scenes {
				s := c.Stream()
				c.compute(s)
				require.NoError(t, s.Close())
			}
		}
	})
}

// rainSignals interrupts each thread of this process, again and again.
func rainSignals(dry *atomic.Bool) {
	for ; !dry.Load(); time.Sleep(200 * time.Microsecond) {
		for _, task := range got(os.ReadDir("/proc/self/task")) {
			_ = unix.Tgkill(os.Getpid(), got(strconv.Atoi(task.Name())), unix.SIGURG) // the thread may have ended
		}
	}
}
