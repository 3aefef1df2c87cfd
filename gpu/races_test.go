package gpu_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

func TestWaitAllReportsAFaultBehindAMarkThatHangs(t *testing.T) {
	for _, backends := range [][2]string{{"io-uring", "epoll"}, {"naive", "epoll"}, {"epoll", "naive"}} {
		t.Run(backends[0]+" "+backends[1], func(t *testing.T) {
			a, b := newScene(t, rig.Sim, way{"seated", backends[0]}, gpu.Options{}), newScene(t, rig.Sim, way{"seated", backends[1]}, gpu.Options{})
			hung, _ := a.gated()
			doomed, _ := b.gated()
			marks := []gpu.Mark{a.Mark(hung), b.Mark(doomed)}
			requireCode(t, gpuring.ErrTimeout, gpu.WaitAll(briefly(t), marks...))
			waits := func(n int) func() bool {
				return func() bool { return a.Device.Stats().PendingWaits == n && b.Device.Stats().PendingWaits == n }
			}
			rig.Eventually(t, "the waits were taken back", waits(0))

			result := inBackground(func() error { return gpu.WaitAll(context.Background(), marks...) })
			rig.Eventually(t, "both marks were awaited", waits(1))
			require.NoError(t, sim.Fault(b.Device))
			requireCode(t, gpuring.ErrDeviceLost, rig.Receive(t, result))
			rig.Eventually(t, "the other wait was taken back", waits(0))
			requireCode(t, gpuring.ErrDeviceLost, gpu.WaitAll(rig.Context(t), marks...))
		})
	}
}

func TestWaitAllSucceedsOnlyWithTheLastDevice(t *testing.T) {
	for _, backend := range []string{"epoll", "naive"} {
		for last := range 2 {
			a := newScene(t, rig.Sim, way{"seated", backend}, gpu.Options{})
			var marks [2]gpu.Mark
			var open [2]func()
			for i, c := range []*scene{a, a.second()} {
				var s *gpu.Stream
				s, open[i] = c.gated()
				marks[i] = c.Mark(s)
			}
			result := inBackground(func() error { return gpu.WaitAll(rig.Context(t), marks[:]...) })
			rig.Eventually(t, "WaitAll began", func() bool { return a.Device.Stats().PendingWaits == 1 })
			open[1-last]()
			require.NoError(t, marks[1-last].Wait(rig.Context(t)))
			requireCode(t, gpuring.ErrTimeout, gpu.WaitAll(briefly(t), marks[:]...))
			require.Empty(t, result)
			open[last]()
			require.NoError(t, rig.Receive(t, result))
		}
	}
}

func TestWaitAllOnOneDeviceTakesASeat(t *testing.T) {
	c := newScene(t, rig.Sim, way{"seated", "epoll"}, gpu.Options{})
	a, b := c.Stream(), c.Stream()
	open := c.Gate(a, b)
	marks := []gpu.Mark{c.Mark(a), c.Mark(b)}
	result := inBackground(func() error { return gpu.WaitAll(rig.Context(t), marks...) })
	rig.Eventually(t, "the caller took a seat", func() bool { return gpu.Seated() == 1 })
	open()
	require.NoError(t, rig.Receive(t, result))
}

func TestWordWaitsEndTheMomentTheirStreamFails(t *testing.T) {
	for code, fail := range map[gpuring.Code]func(*gpu.Stream){
		gpuring.ErrClosed:     func(s *gpu.Stream) { _ = s.Close() },
		gpuring.ErrDeviceLost: func(s *gpu.Stream) { s.Device().Poison(nil) },
	} {
		v := newVirtualScene(t, gpu.Options{})
		s := got(v.NewStream())
		w, closed := got(s.NewWord()), got(s.NewWord())
		require.NoError(t, closed.Close())
		result := w.Reach(1).Chan()
		v.advance(time.Second)
		fail(s)
		require.Len(t, result, 1, "the loop has not turned, and need not")
		requireCode(t, code, <-result)
		require.NoError(t, w.Close())
	}
}

func TestOnWarningMayCloseTheLostDevice(t *testing.T) {
	for name, meet := range map[string]func(*gpu.Stream, gpu.Mark) error{
		"wait": func(_ *gpu.Stream, m gpu.Mark) error { return m.Wait(context.Background()) },
		"loop": func(_ *gpu.Stream, m gpu.Mark) error { return <-m.Chan() },
		"call": func(s *gpu.Stream, _ gpu.Mark) error { return errOf(s.Mark()) },
	} {
		t.Run(name, func(t *testing.T) {
			var r *rig.Rig
			closed := make(chan error, 1)
			r = rig.New(t, rig.Sim, rig.Config{Reactor: reactor.Options{OnWarning: func(err error) {
				if errors.Is(err, gpuring.ErrDeviceLost) {
					closed <- r.Device.Close(rig.Context(t))
				}
			}}})
			s := r.Stream()
			defer got(sim.Hold(s))()
			m := r.Mark(s)
			require.NoError(t, sim.Fault(r.Device))
			requireCode(t, gpuring.ErrDeviceLost, meet(s, m))
			require.NoError(t, rig.Receive(t, closed))
		})
	}
}

// A Mark call may be the one that finds an awaited mark done.
func TestOnReportMayQueueWorkOnItsStream(t *testing.T) {
	r := got(reactor.NewVirtual(reactor.Options{}))
	var s *gpu.Stream
	var queued []error
	d := got(sim.OpenWith(r, 0, gpu.Options{
		MaxMarks: 1, Plan: plan.MustParse("bell:backstop_us=1000000"),
		OnReport: func(string, plan.Report) { queued = append(queued, sim.Work(s, time.Millisecond)) },
	}))
	defer func() { require.NoError(t, r.Close(rig.Context(t))) }()
	require.NoError(t, sim.Signals(d, func(bool) (time.Duration, bool) { return 0, true }))
	s = got(d.NewStream())
	require.NoError(t, sim.Work(s, time.Millisecond))
	got(s.Mark()).Chan()
	require.NoError(t, r.Post(func() { // the work ends while the loop does not look
		_ = r.Advance(2 * time.Millisecond)
	}))
	require.NoError(t, r.Advance(0))
	require.Empty(t, queued)
	require.NoError(t, rig.Receive(t, inBackground(func() error { return errOf(s.Mark()) })))
	require.Empty(t, queued, "the caller of Mark ran another wait's report")
	require.NoError(t, r.Advance(0))
	require.Equal(t, []error{nil}, queued)
}

func TestAddingProbesNeverPutsTheWatchdogOff(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	result := v.work(got(v.NewStream()), time.Hour).Chan()
	v.AddProbe(func() error { return errors.New("a rank is gone") })
	for range 20 {
		v.AddProbe(func() error { return nil })()
		v.advance(10 * time.Millisecond)
	}
	require.Len(t, result, 1)
	requireCode(t, gpuring.ErrDeviceLost, <-result)
}

// stuckPolls leaves n callers of Poll inside the driver, until resume is called.
func stuckPolls(v *virtualScene, m gpu.Mark, n int) (resume func()) {
	var inside atomic.Int32
	var callers sync.WaitGroup
	resumed := make(chan struct{})
	require.NoError(v.t, sim.Intercept(v.Device, func(call string) error {
		if call == "Query" && int(inside.Add(1)) <= n {
			<-resumed
		}
		return nil
	}))
	resume = sync.OnceFunc(func() { close(resumed); callers.Wait() })
	v.t.Cleanup(resume)
	for range n {
		callers.Go(func() { _, _ = m.Poll() })
	}
	rig.Eventually(v.t, "the callers were stuck", func() bool { return int(inside.Load()) == n })
	return resume
}

func (v *virtualScene) turnsIn(d time.Duration) uint64 {
	before := v.Reactor().Stats().Turns
	v.advance(d)
	return v.Reactor().Stats().Turns - before
}

func TestLoopDoesNotSpinAtAFullLimiter(t *testing.T) {
	for _, text := range []string{"auto", "bell:backstop_us=1000000"} {
		t.Run(text, func(t *testing.T) {
			v := newVirtualScene(t, gpu.Options{Plan: plan.MustParse(text)})
			result := v.work(got(v.NewStream()), 5*time.Millisecond).Chan()
			v.advance(time.Millisecond)
			resume := stuckPolls(v, v.work(got(v.NewStream()), time.Hour), gpu.QuerySlots)
			require.Less(t, v.turnsIn(20*time.Millisecond), uint64(100))
			require.Empty(t, result)
			resume()
			v.advance(2 * time.Millisecond)
			require.Len(t, result, 1, "a bell that rang meanwhile still counts")
			require.NoError(t, <-result)
		})
	}
}

// The device closes between the two halves of a round, and its release is held up.
func TestLoopDoesNotSpinAtAClosedLimiter(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	stuckPolls(v, v.work(got(v.NewStream()), time.Hour), 1)
	gone, cancel := context.WithCancel(context.Background())
	cancel()
	closing := sync.OnceFunc(func() {
		requireCode(t, gpuring.ErrCancelled, v.Close(gone))
		rig.Eventually(t, "the limiter closed", func() bool { return gpu.LimiterClosed(v.Device) })
	})
	for range 2 {
		m := v.work(got(v.NewStream()), time.Millisecond)
		for range 300 {
			require.NoError(t, m.OnDone(func(error) { closing() }))
		}
	}
	v.advance(2 * time.Millisecond)
	requireCode(t, gpuring.ErrClosed, v.Err())
	require.Less(t, v.turnsIn(20*time.Millisecond), uint64(5))
}
