package gpu_test

import (
	"context"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

// The driver blocks these calls while another thread frees memory.
var blockedCalls = []rig.Call{rig.Record, rig.NewEvent}

func TestSyncKeepsItsDeadlineWhileTheDriverBlocksItsMark(t *testing.T) {
	for _, call := range blockedCalls {
		rig.EachInjectable(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
			s, open := c.gated()
			inside, resume := c.Hang(call)
			for range 2 { // the second finds the first still inside
				requireCode(t, gpuring.ErrTimeout, rig.Receive(t, inBackground(func() error { return s.Sync(briefly(t)) })))
			}
			rig.Eventually(t, "one call stayed behind", func() bool { return inside() == 1 })

			closed := inBackground(s.Close)
			rig.UntilStack(t, "Close waited for it", "[select", "(*Stream).Close(")
			resume()
			open()
			require.NoError(t, rig.Receive(t, closed))
		}))
	}
}

func TestSyncOfAnIdleStreamReturnsWhileTheDriverBlocksMarks(t *testing.T) {
	rig.EachInjectable(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		streams := make([]*gpu.Stream, 8) // as many as can be inside the driver
		for i := range streams {
			streams[i] = c.Stream()
		}
		fresh, earlier := c.Stream(), c.Mark(streams[0])
		require.NoError(t, earlier.Wait(rig.Context(t)))
		inside, _ := c.Hang(rig.Record)
		for _, s := range streams {
			go func() { _, _ = s.Mark() }()
		}
		rig.Eventually(t, "the marks were blocked", func() bool { return inside() == len(streams) })

		for _, s := range []*gpu.Stream{fresh, streams[0]} {
			for _, ctx := range []context.Context{context.Background(), rig.Context(t)} {
				require.NoError(t, rig.Receive(t, inBackground(func() error { return s.Sync(ctx) })))
			}
		}
	}))
}

// The question whether a stream is idle is itself blocked while its queue is full.
func TestSyncsOfAFullStreamHoldUpNoOtherStream(t *testing.T) {
	rig.EachInjectable(t, inWays(everyWay[:1], gpu.Options{}, func(t *testing.T, c *scene) {
		full, other := c.Stream(), c.Stream()
		m := c.Mark(other)
		defer c.Obstruct(full, rig.FullQueue)()
		var results []<-chan error
		for range 64 {
			results = append(results, inBackground(func() error { return full.Sync(briefly(t)) }))
		}
		for _, result := range results {
			requireCode(t, gpuring.ErrTimeout, rig.Receive(t, result))
		}
		require.NoError(t, m.Wait(rig.Context(t)))
		c.Busy(other, time.Microsecond)
		require.NoError(t, other.Sync(rig.Context(t)))
	}))
}

func TestSyncCanBeCancelledBehindALaunchThatIsBlocked(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{}) // its clock stands still, so no call seems old
	s, entered, resume := got(v.NewStream()), make(chan string), make(chan struct{})
	defer close(resume)
	require.NoError(t, sim.Intercept(v.Device, func(call string) error {
		if call == "Work" || call == "QueryStream" {
			select {
			case entered <- call:
			case <-resume:
			}
			<-resume
		}
		return nil
	}))
	go func() { _ = sim.Work(s, time.Second) }()
	require.Equal(t, "Work", rig.Receive(t, entered))
	ctx, cancel := context.WithCancel(context.Background())
	result := inBackground(func() error { return s.Sync(ctx) })
	require.Equal(t, "QueryStream", rig.Receive(t, entered))
	cancel()
	requireCode(t, gpuring.ErrCancelled, rig.Receive(t, result))
}

func TestSyncOfAnIdleStreamIsAWaitLikeAnyOther(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	s := got(v.NewStream())
	m := v.work(s, time.Millisecond)
	v.advance(2 * time.Millisecond)
	require.NoError(t, s.Sync(context.Background()))
	require.Zero(t, v.queries.Load(), "the stream's answer is enough")
	require.Zero(t, v.Stats().PendingMarks)
	require.NoError(t, m.Wait(context.Background()))
	require.EqualValues(t, 1, v.Stats().ServedByCallers)
	require.Len(t, v.reports, 1)
	require.Equal(t, plan.Immediate, v.reports[0].Outcome)
}

func TestAWaitGoesOnWhileTheDriverBlocksItsBell(t *testing.T) {
	inEveryWay(gpu.Options{Plan: plan.MustParse("bell:backstop_us=1000")}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m := c.Mark(s)
		inside, _ := c.Hang("Ring")
		result := c.await(rig.Context(t), m)
		rig.Eventually(t, "the bell was blocked", func() bool { return inside() == 1 })
		requireCode(t, gpuring.ErrTimeout, m.Wait(briefly(t)))
		open()
		require.NoError(t, rig.Receive(t, result))
	})(t, rig.Sim)
}

func TestCallersThatOwnTheirThreadsGetASeatEachUnlessSeatsIsGiven(t *testing.T) {
	const callers = 6
	for seats, want := range map[int]int{0: callers, 2: 2} {
		c := newScene(t, rig.Sim, everyWay[0], gpu.Options{Seats: seats})
		results, looped := make(chan error, callers), 0
		var opens []func()
		for i := range callers {
			s, open := c.gated()
			m := c.Mark(s)
			go func() {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
				results <- m.Wait(rig.Context(t))
			}()
			rig.Eventually(t, "the wait began", func() bool { return c.Device.Stats().PendingWaits == i+1 })
			if opens = append(opens, open); gpu.Looped(m) {
				looped++
			}
		}
		require.Equal(t, min(want, callers-looped), gpu.Seated())
		for _, open := range opens {
			open()
			require.NoError(t, rig.Receive(t, results))
		}
	}
}

// The difference between the two contexts is the cost of the hand-over.
func BenchmarkSync(b *testing.B) {
	timed, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	r := rig.New(b, rig.Kinds()[0], rig.Config{})
	for _, length := range []time.Duration{0, 10 * time.Microsecond, 500 * time.Microsecond} {
		for _, ctx := range []context.Context{context.Background(), timed} {
			for _, stream := range []string{"created", "default"} {
				b.Run(fmt.Sprintf("work=%v/deadline=%v/stream=%s", length, ctx == timed, stream), func(b *testing.B) {
					s, before := r.Stream(), cpuTime()
					if stream == "default" {
						s = got(r.Device.Adopt(0))
					}
					for b.Loop() {
						if length > 0 {
							r.Busy(s, length)
						}
						if err := s.Sync(ctx); err != nil {
							b.Fatal(err)
						}
					}
					b.ReportMetric(float64(cpuTime()-before)/float64(b.N), "cpu-ns/op")
				})
			}
		}
	}
}

func cpuTime() int64 {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t)
	return t.Nano()
}
