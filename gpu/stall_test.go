package gpu_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

const soon = 8 * time.Millisecond

func (c *scene) untilHealth(code gpuring.Code) (h gpu.Health) {
	c.t.Helper()
	rig.Eventually(c.t, "the device's health was "+code.Name(), func() bool {
		h = c.Device.Health()
		return gpuring.CodeOf(h.Err) == code
	})
	return h
}

func TestDeadlinesFireOnAStreamThatNeverFinishes(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsContext()
		s, _ := c.gated()
		// Without its deadline the last of these would sleep for a second.
		for _, text := range []string{"auto", "poll", "flag", "bell:backstop_us=1000000"} {
			ctx := briefly(t)
			err := rig.Receive(t, c.await(ctx, c.Mark(s, c.point(text))))
			requireCode(t, gpuring.ErrTimeout, err, text)
			require.ErrorIs(t, err, context.DeadlineExceeded)
			deadline, _ := ctx.Deadline()
			require.False(t, time.Now().Before(deadline), "%s timed out early", text)
		}
		require.NoError(t, c.Device.Health().Err)
	}))
}

func TestHealthShowsAStalledStreamUntilItMoves(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{StallAfter: soon}, func(t *testing.T, c *scene) {
		c.Stream()
		s, open := c.gated()
		began := time.Now()
		result := c.await(rig.Context(t), c.Mark(s))
		h := c.untilHealth(gpuring.ErrStalled)
		require.Len(t, h.Stalled, 1)
		require.Equal(t, s.ID(), h.Stalled[0].Stream)
		require.GreaterOrEqual(t, h.Stalled[0].OldestWait, soon)
		require.LessOrEqual(t, h.Stalled[0].OldestWait, time.Since(began))
		rig.Eventually(t, "the stall was reported", func() bool { return len(c.warned(gpuring.ErrStalled)) > 0 })

		open()
		require.NoError(t, rig.Receive(t, result))
		require.Equal(t, gpu.Health{}, c.Device.Health())
		require.EqualValues(t, 1, c.Device.Stats().Stalls)
		require.Len(t, c.warned(gpuring.ErrStalled), 1)
	}))
}

func TestStallOutlivesItsWaitAndClearsUnwatched(t *testing.T) {
	eachScene(t, gpu.Options{StallAfter: soon}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		requireCode(t, gpuring.ErrTimeout, c.Mark(s).Wait(briefly(t))) // a Sync could time out before it has a mark
		c.untilHealth(gpuring.ErrStalled)
		open()
		c.untilHealth(0)
	})
}

func TestStallProbeFindsASilentLoss(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{StallAfter: soon}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		m := c.Mark(s)
		c.LoseSilently()
		requirePending(t, m)
		err := rig.Receive(t, c.await(context.Background(), m))
		requireCode(t, gpuring.ErrDeviceLost, err)
		requireStatus(t, rig.IllegalAddress, err)
	}))
}

// The first probe is itself work that the lost device never finishes.
func TestLaterProbesFindALossDuringAStall(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		c := newScene(t, kind, everyWay[0], gpu.Options{StallAfter: soon})
		s, _ := c.gated()
		result := c.await(context.Background(), c.Mark(s, c.point("poll")))
		c.untilHealth(gpuring.ErrStalled)
		c.LoseSilently()
		requireStatus(t, rig.IllegalAddress, rig.Receive(t, result))
	})
}

func TestStallLimitPoisonsTheDevice(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{StallLimit: soon}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		began := time.Now()
		err := rig.Receive(t, c.await(context.Background(), c.Mark(s)))
		requireCode(t, gpuring.ErrDeviceLost, err)
		require.ErrorIs(t, err, gpuring.ErrStalled)
		require.GreaterOrEqual(t, time.Since(began), soon)
	}))
}

func TestSlowButMovingStreamIsNoStall(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{StallAfter: time.Second, StallLimit: time.Second})
	s := got(v.NewStream())
	v.work(s, time.Minute)
	v.advance(59500 * time.Millisecond) // nobody waits, so it cannot stall
	var last gpu.Mark
	for range 20 {
		last = v.work(s, 600*time.Millisecond)
	}
	result := last.Chan()
	v.advance(time.Minute)
	require.NoError(t, <-result)
	require.Zero(t, v.Stats().Stalls)
}

// A reader that is held up must not judge a newer state by an older clock.
func TestAgesAreOfTheMomentThatAStreamIsRead(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{StallAfter: time.Second})
	s := got(v.NewStream())
	v.work(s, time.Hour).Chan()
	afterASecond := func(reader string, read func()) {
		unlock, done := gpu.Lock(s), inBackground(func() error { read(); return nil })
		func() {
			defer unlock()
			rig.UntilStack(t, reader+" was held up", "[sync.Mutex.Lock", ")."+reader+"(")
			v.advance(time.Second)
		}()
		require.NoError(t, rig.Receive(t, done))
	}
	var stalled bool
	var health gpu.Health
	var stats gpu.Stats
	var pending []gpu.Pending
	require.NoError(t, v.Reactor().Post(func() { // here, Advance only moves the clock
		afterASecond("judge", func() { stalled = gpu.Judge(s) })
		afterASecond("Health", func() { health = v.Health() })
		afterASecond("Stats", func() { stats = v.Stats() })
		afterASecond("Pending", func() { pending = v.Pending() })
	}))
	v.advance(0)
	assert.True(t, stalled)
	assert.Equal(t, []gpu.Stall{{Stream: s.ID(), OldestWait: 2 * time.Second}}, health.Stalled)
	assert.Equal(t, 3*time.Second, stats.OldestWait)
	assert.Equal(t, []gpu.Pending{{Stream: s.ID(), Waits: 1, OldestWait: 4 * time.Second}}, pending)
}

// hangQueries has a first wait get stuck in the driver, and returns its result.
func hangQueries(c *scene, m gpu.Mark) (first <-chan error, inside func() int, resume func()) {
	inside, resume = c.Hang(rig.Query)
	if c.form == "seated" {
		first = inBackground(func() error { return m.Wait(context.Background()) })
	} else {
		first = m.Chan()
	}
	rig.Eventually(c.t, "its query hung, and the watchdog's", func() bool { return inside() >= 2 && gpu.QuerySeemsStuck(c.Device) })
	c.untilHealth(gpuring.ErrStuck)
	return first, inside, resume
}

var stuckWays = []way{{"seated", "io-uring"}, {"seated", "epoll"}, {"chan", "io-uring"}, {"chan", "epoll"}}

// In the way "seated" a caller is stuck, and in the way "chan" the loop is.
func TestStuckQueryHoldsUpNoOtherWait(t *testing.T) {
	rig.EachInjectable(t, inWays(stuckWays, gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		var marks [4]gpu.Mark
		var opens []func()
		for i := range marks {
			s, open := c.gated()
			marks[i], opens = c.Mark(s), append(opens, open)
		}
		first, inside, resume := hangQueries(c, marks[0])

		var results []<-chan error
		for i := range 200 {
			ctx := briefly(t)
			results = append(results, inBackground(func() error {
				if m := marks[i%len(marks)]; i%5 > 0 {
					return m.Wait(ctx)
				}
				return errOf(gpu.WaitAny(ctx, marks[:]...))
			}))
		}
		for _, result := range results {
			requireCode(t, gpuring.ErrTimeout, rig.Receive(t, result))
		}
		require.NoError(t, rig.Receive(t, inBackground(func() error { return errOf(marks[1].Poll()) })))
		require.LessOrEqual(t, inside(), 2, "the first that looked, and the watchdog")
		if c.form == "seated" {
			require.NoError(t, rig.Receive(t, c.Reactor.After(time.Millisecond).Chan()), "the loop kept out")
		}
		rig.Eventually(t, "the stuck driver was reported", func() bool { return len(c.warned(gpuring.ErrStuck)) > 0 })

		resume()
		for _, open := range opens {
			open()
		}
		require.NoError(t, rig.Receive(t, first))
		require.NoError(t, gpu.WaitAll(rig.Context(t), marks[:]...))
		c.untilHealth(0)
	}))
}

func TestWaitsEndBesideOneQueryThatHangs(t *testing.T) {
	inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m := c.Mark(s)
		var first atomic.Bool
		resume := make(chan struct{})
		defer close(resume)
		require.NoError(t, sim.Intercept(c.Device, func(string) error {
			if !first.Swap(true) {
				<-resume
			}
			return nil
		}))
		go func() { _, _ = m.Poll() }()
		rig.Eventually(t, "the query seemed stuck", func() bool { return gpu.QuerySeemsStuck(c.Device) })
		result := c.await(rig.Context(t), m)
		open()
		require.NoError(t, rig.Receive(t, result))
	})(t, rig.Sim)
}

func TestASelectKeepsOutOfADriverWhoseQueryHangs(t *testing.T) {
	inWays(stuckWays[:1], gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m, r := c.Mark(s), c.Reactor
		_, resume := c.Hang(rig.Query)
		go func() { _, _ = m.Poll() }()
		rig.Eventually(t, "the query seemed stuck", func() bool { return gpu.QuerySeemsStuck(c.Device) })
		onLoop, ctx := make(chan error, 1), briefly(t)
		require.NoError(t, r.Post(func() { _ = r.Select(m.Op(), r.After(time.Millisecond)).OnDone(func(err error) { onLoop <- err }) }))
		requireCode(t, gpuring.ErrTimeout, rig.Receive(t, inBackground(func() error { return r.Select(m.Op()).Wait(ctx) })))
		require.NoError(t, rig.Receive(t, onLoop))
		resume()
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
	})(t, rig.Sim)
}

func TestCloseReturnsWhileTheDriverIsStuck(t *testing.T) {
	rig.EachInjectable(t, inWays(stuckWays, gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		m := c.Mark(s)
		first, _, resume := hangQueries(c, m)
		waited, received := make(chan error, 1), m.Chan()
		c.goWait(context.Background(), m, waited)
		before, _ := c.Live()

		requireCode(t, gpuring.ErrTimeout, c.Device.Close(briefly(t)))
		requireCode(t, gpuring.ErrTimeout, c.Reactor.Close(briefly(t)))
		requireCode(t, gpuring.ErrClosed, rig.Receive(t, waited))
		requireCode(t, gpuring.ErrClosed, rig.Receive(t, received))
		after, _ := c.Live()
		require.Equal(t, before, after, "nothing is released under a call that has not returned")

		resume()
		requireCode(t, gpuring.ErrClosed, rig.Receive(t, first))
		require.NoError(t, c.Device.Close(rig.Context(t)))
	}))
}

func TestPoisonEndsWaitsWhileTheLoopIsStuck(t *testing.T) {
	rig.EachInjectable(t, inWays(stuckWays[2:], gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		first, _, _ := hangQueries(c, c.Mark(s))
		cause := errors.New("given up")
		c.Device.AddProbe(func() error { return cause })
		require.ErrorIs(t, rig.Receive(t, first), cause)
	}))
}

func TestStuckLaunchesHoldFewThreads(t *testing.T) {
	rig.EachInjectable(t, onBothLoops(gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		const callers, admitted = 40, 8
		streams := make([]*gpu.Stream, callers)
		for i := range streams { // first, since making one can wait for a gate
			streams[i] = c.Stream()
		}
		watched, open := c.gated()
		m := c.Mark(watched)
		c.Gate(streams...)
		inside, resume := c.Hang(rig.Launch)
		results := make(chan error, callers)
		for _, s := range streams {
			go func() { results <- s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, 0, 0, 0) }()
		}
		for range callers - admitted {
			requireCode(t, gpuring.ErrStuck, rig.Receive(t, results))
		}
		rig.Eventually(t, "the rest were inside the driver", func() bool { return inside() == admitted })
		requireCode(t, gpuring.ErrStuck, c.Device.Health().Err)
		for _, s := range streams {
			err := s.Sync(briefly(t))
			require.Contains(t, []gpuring.Code{gpuring.ErrStuck, gpuring.ErrTimeout}, gpuring.CodeOf(err))
		}
		requirePending(t, m)
		open()
		require.NoError(t, m.Wait(rig.Context(t)), "completions are still seen")

		resume()
		for range admitted {
			require.NoError(t, rig.Receive(t, results))
		}
		c.untilHealth(0)
	}))
}

// Sync promises to return, so it must not follow another caller into the driver.
func TestSyncKeepsOutOfAStuckDriver(t *testing.T) {
	rig.EachInjectable(t, onBothLoops(gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		a, b := c.Stream(), c.Stream()
		open := c.Gate(a, b)
		inside, resume := c.Hang(rig.Record)
		first := inBackground(func() error { return a.Sync(context.Background()) })
		rig.Eventually(t, "a call hung", func() bool { return inside() > 0 })
		c.untilHealth(gpuring.ErrStuck)
		for _, s := range []*gpu.Stream{a, b} {
			ctx := briefly(t)
			requireCode(t, gpuring.ErrTimeout, rig.Receive(t, inBackground(func() error { return s.Sync(ctx) })))
		}
		patient := inBackground(func() error { return b.Sync(rig.Context(t)) })
		resume()
		open()
		require.NoError(t, rig.Receive(t, first))
		require.NoError(t, rig.Receive(t, patient))
	}))
}

func TestStuckReleaseKeepsCloseOnTime(t *testing.T) {
	rig.EachInjectable(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		got(c.Device.Alloc(8))
		inside, resume := c.Hang(rig.Free)
		requireCode(t, gpuring.ErrTimeout, c.Device.Close(briefly(t)))
		rig.Eventually(t, "the release hung", func() bool { return inside() > 0 })
		requireCode(t, gpuring.ErrTimeout, c.Device.Close(briefly(t)))
		c.onLoop(func() {})
		resume()
		require.NoError(t, c.Device.Close(rig.Context(t)))
		requireNothingLive(t, c.Rig)
	}))
}

func TestOwnReactorIsolatesADeviceFromAStuckOne(t *testing.T) {
	rig.EachInjectable(t, inWays(stuckWays[2:], gpu.Options{StuckAfter: soon}, func(t *testing.T, c *scene) {
		beside, apart := c.Beside(1, gpu.Options{}), newScene(t, c.Kind, c.way, gpu.Options{})
		s, _ := c.gated()
		_, _, resume := hangQueries(c, c.Mark(s))
		ran := make(chan struct{}, 1)
		require.NoError(t, c.Reactor.Post(func() { ran <- struct{}{} }))

		free := apart.Stream()
		apart.Busy(free, time.Millisecond)
		require.NoError(t, rig.Receive(t, apart.Mark(free).Chan()))
		if c.Kind == rig.Sim { // a stand-in hangs the call on both its devices
			seated := beside.Stream()
			beside.Busy(seated, time.Millisecond)
			require.NoError(t, seated.Sync(rig.Context(t)), "a seated caller needs no loop")
		}
		require.Empty(t, ran)
		resume()
		rig.Receive(t, ran)
	}))
}
