package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

func TestMarkCoversEarlierWorkAndNothingLater(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s := c.Stream()
		for _, text := range shortPlans {
			openEarlier := c.Gate(s)
			m := c.Mark(s, c.point(text))
			openLater := c.Gate(s)
			later := c.Mark(s)
			result := c.await(rig.Context(t), m)
			requirePending(t, m)
			require.Empty(t, result)
			openEarlier()
			require.NoError(t, rig.Receive(t, result))
			require.NoError(t, rig.Receive(t, c.await(rig.Context(t), m)), "a mark can be awaited again")
			requirePending(t, later)
			openLater()
		}
	}))
}

func TestPollAloneFindsTheEnd(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m := c.Mark(s)
		requirePending(t, m)
		open()
		rig.Eventually(t, "the mark ended", func() bool { return got(m.Poll()) })
	})
}

func TestPollCostsAtMostOneQuery(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	s := got(v.NewStream())
	first, second := v.work(s, time.Millisecond), v.work(s, time.Millisecond)
	requirePending(t, second)
	require.EqualValues(t, 1, v.queries.Load())
	v.advance(2 * time.Millisecond)
	for _, m := range []gpu.Mark{second, second, first} {
		require.True(t, got(m.Poll()))
	}
	require.EqualValues(t, 2, v.queries.Load())
}

func TestCallbacksRunOnTheLoopInTheOrderOfMarks(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		var marks []gpu.Mark
		for i := range 50 {
			c.Busy(s, 20*time.Microsecond)
			marks = append(marks, c.Mark(s, c.point(shortPlans[i%len(shortPlans)])))
		}
		order := make(chan string, len(marks))
		for i, m := range slices.Backward(marks) {
			require.NoError(t, m.OnDone(func(err error) {
				onLoop := errors.Is(c.Reactor.After(time.Hour).Wait(briefly(t)), gpuring.ErrSelfWait)
				order <- fmt.Sprint(i, err, onLoop)
			}))
		}
		waited := c.await(rig.Context(t), marks[25]) // a second watcher of the stream
		open()
		for i := range marks {
			require.Equal(t, fmt.Sprint(i, nil, true), rig.Receive(t, order))
		}
		require.NoError(t, rig.Receive(t, waited))
	}))
}

func TestWaitAllAndWaitAny(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		ctx := rig.Context(t)
		fast, openFast := c.gated()
		slow, openSlow := c.gated()
		a, b := c.Mark(fast), c.Mark(slow)
		i, err := gpu.WaitAny(briefly(t), b, a)
		require.Equal(t, -1, i)
		requireCode(t, gpuring.ErrTimeout, err)
		require.Zero(t, c.Device.Stats().PendingWaits)

		first := inBackground(func() (err error) { i, err = gpu.WaitAny(ctx, b, a, a); return err })
		rig.Eventually(t, "WaitAny began", func() bool { return c.Device.Stats().PendingWaits == 3 })
		openFast()
		require.NoError(t, rig.Receive(t, first))
		require.Equal(t, 1, i)
		require.Zero(t, c.Device.Stats().PendingWaits)
		requireCode(t, gpuring.ErrTimeout, gpu.WaitAll(briefly(t), a, b))
		require.Equal(t, 1, got(reactor.WaitAny(ctx, b.Op(), c.Reactor.After(time.Millisecond))))

		doomed := c.Mark(slow)
		closed := got(c.Device.Adopt(slow.Handle()))
		failed := c.Mark(closed)
		require.NoError(t, closed.Close())
		i, err = gpu.WaitAny(ctx, doomed, failed)
		require.Equal(t, 1, i)
		requireCode(t, gpuring.ErrClosed, err)
		requireCode(t, gpuring.ErrClosed, gpu.WaitAll(ctx, a, doomed, failed, gpu.Mark{}))
		openSlow()
		require.NoError(t, gpu.WaitAll(ctx, a, b, doomed))
		require.Zero(t, c.Device.Stats().PendingMarks)
		require.NoError(t, gpu.WaitAll(ctx))
	}))
}

func TestSeveralDevicesAndReactors(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		a, b := newScene(t, kind, way{"chan", "io-uring"}, gpu.Options{}), newScene(t, kind, way{"chan", "epoll"}, gpu.Options{})
		scenes, ctx := []*scene{a, a.second(), b}, rig.Context(t)
		var marks []gpu.Mark
		for _, c := range scenes {
			s := c.Stream()
			require.Same(t, c.Device, s.Device())
			require.Same(t, c.Reactor, c.Device.Reactor())
			c.Busy(s, 2*time.Millisecond)
			marks = append(marks, c.Mark(s))
		}
		var across error
		a.onLoop(func() { across = marks[2].Wait(ctx) })
		require.NoError(t, errors.Join(across, errOf(gpu.WaitAny(ctx, marks...)), gpu.WaitAll(ctx, marks...)))

		require.NoError(t, a.Device.Close(ctx))
		scenes[1].compute(scenes[1].Stream())
		require.NoError(t, a.Reactor.Close(ctx))
		requireCode(t, gpuring.ErrClosed, scenes[1].Device.Err())
		b.compute(b.Stream())
	})
}

func TestNaiveBackendRefusesWhatNeedsALoop(t *testing.T) {
	rig.Each(t, inWays([]way{{"seated", "naive"}}, gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		m, never := c.Mark(s), func(error) { t.Error("a refused callback ran") }
		for i, err := range []error{m.OnDone(never), m.OnRelease(never), <-m.Chan(), errOf(gpu.WaitAny(rig.Context(t), m))} {
			requireCode(t, gpuring.ErrNoLoop, err, i)
		}
		open()
		require.NoError(t, gpu.WaitAll(rig.Context(t), m))
		require.Zero(t, c.Reactor.Stats().Turns)
	}))
}

func TestSeatsBoundTheCallersOnTheirOwnThreads(t *testing.T) {
	for _, seats := range []int{-1, 1, 2, 3} {
		t.Run(fmt.Sprint(seats), func(t *testing.T) {
			eachScene(t, gpu.Options{Seats: seats}, func(t *testing.T, c *scene) {
				streams := []*gpu.Stream{c.Stream(), c.Stream(), c.Stream(), c.Stream()}
				open := c.Gate(streams...)
				var results []<-chan error
				for i := range 12 {
					results = append(results, c.await(rig.Context(t), c.Mark(streams[i%len(streams)])))
					require.LessOrEqual(t, gpu.Seated(), max(seats, 0))
				}
				rig.Eventually(t, "a seat was taken", func() bool { return seats < 0 || gpu.Seated() > 0 })
				open()
				for _, result := range results {
					require.NoError(t, rig.Receive(t, result))
				}
				rig.Eventually(t, "all waits were counted", func() bool { return c.Device.Stats().PendingWaits == 0 })
				stats := c.Device.Stats()
				require.EqualValues(t, len(results), stats.ServedByCallers+stats.ServedByLoop)
				require.Equal(t, seats < 0, stats.ServedByCallers == 0)
				require.Zero(t, gpu.Seated())
			})
		})
	}
}

func TestHardwareParkServesFlagWaits(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{HardwarePark: true}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		result := c.await(rig.Context(t), c.Mark(s, c.point("flag")))
		if sys.CPUs() >= 1.5 { // with fewer it naps
			rig.UntilStack(t, "the wait was parked", "hwpark.Wait(")
		}
		open()
		require.NoError(t, rig.Receive(t, result))
		c.compute(s)
	}))
}

func TestStatsAndPendingDescribeTheWaits(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		d, a, b := c.Device, c.Stream(), c.Stream()
		require.Equal(t, gpu.Stats{Streams: 2}, d.Stats())
		require.Equal(t, fmt.Sprintf("%s:0 stream 2", d.Info().Driver), b.String())
		open, began := c.Gate(a, b), time.Now()
		decode, blocking := c.Mark(a, d.Point("decode")), c.Mark(b, c.point("block"))
		results := []<-chan error{decode.Chan(), c.Mark(a, d.Point("decode")).Chan(), c.Mark(a).Chan()}
		for _, m := range []gpu.Mark{decode, blocking, blocking} {
			results = append(results, c.await(rig.Context(t), m))
		}
		c.cancelled(c.Mark(b))

		stats, pending := d.Stats(), d.Pending()
		require.True(t, stats.OldestWait > 0 && stats.OldestWait <= time.Since(began), stats.OldestWait)
		for i, p := range pending {
			require.True(t, p.OldestWait > 0 && p.OldestWait <= time.Since(began), p)
			pending[i].OldestWait = 0
		}
		require.Equal(t, []gpu.Pending{{Stream: 1, Waits: 1}, {Stream: 1, Point: "decode", Waits: 3}, {Stream: 2, Point: "block", Waits: 2}}, pending)
		require.Equal(t, []int{5, 6}, []int{stats.PendingMarks, stats.PendingWaits})
		require.Equal(t, gpu.Health{}, d.Health())

		open()
		for _, result := range results {
			require.NoError(t, rig.Receive(t, result))
		}
		require.Empty(t, d.Pending())
		stats = d.Stats()
		require.Equal(t, []uint64{6, 1, 0}, []uint64{stats.ServedByLoop + stats.ServedByCallers, stats.Cancelled, stats.Failed})
		require.Positive(t, stats.WaitTime.Sum)
		require.Zero(t, stats.OldestWait)
		require.EqualValues(t, 6, c.Reactor.Stats().Waits.Marks)
	})
}

func TestRowsChooseTheBandAndPointsNameTheReport(t *testing.T) {
	type named struct {
		point string
		park  plan.Park
	}
	reports := make(chan named, 16)
	o := gpu.Options{
		Plan:     plan.MustParse("poll;rows>=8:flag;rows>=32:bell:backstop_us=2000;rows>=64:block"),
		OnReport: func(point string, r plan.Report) { reports <- named{point, r.Park} },
	}
	eachScene(t, o, func(t *testing.T, c *scene) {
		s, decode := c.Stream(), c.Device.Point("decode")
		require.Same(t, decode, c.Device.Point("decode"))
		for _, test := range []struct {
			options []gpu.MarkOption
			want    named
		}{
			{nil, named{"", plan.Poll}},
			{[]gpu.MarkOption{gpu.Rows(7), decode}, named{"decode", plan.Poll}},
			{[]gpu.MarkOption{decode, gpu.Rows(8)}, named{"decode", plan.Flag}},
			{[]gpu.MarkOption{gpu.Rows(1), gpu.Rows(63)}, named{"", plan.Bell}},
			{[]gpu.MarkOption{gpu.Rows(1 << 30)}, named{"", plan.Block}},
			{[]gpu.MarkOption{decode.WithPlan(plan.Plan{}), gpu.Rows(64)}, named{"decode", plan.Auto}},
		} {
			c.Busy(s, 200*time.Microsecond)
			require.NoError(t, s.Sync(rig.Context(t), test.options...))
			require.Equal(t, test.want, rig.Receive(t, reports))
		}
		require.Empty(t, reports)
	})
}

func TestEachPointAndBandLearnsItsOwnLength(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{Plan: plan.MustParse("poll+predict;rows>=8:poll+predict")})
	s := got(v.NewStream())
	sites := map[time.Duration][]gpu.MarkOption{
		400 * time.Microsecond: {v.Point("decode")},
		time.Millisecond:       {v.Point("decode"), gpu.Rows(8)},
		2 * time.Millisecond:   {v.Point("prefill")},
		3 * time.Millisecond:   nil,
	}
	const tick = float64(2 * time.Microsecond)
	for round := range 2 {
		for length, options := range sites {
			m := v.work(s, length, options...)
			at, known := m.Op().Predicted()
			require.Equal(t, round > 0, known)
			began, result := v.Reactor().Now(), m.Chan()
			v.advance(5 * time.Millisecond)
			require.NoError(t, <-result)
			report := v.reports[len(v.reports)-1]
			require.InDelta(t, length, report.Waited, tick)
			require.InDelta(t, length, report.Sample, tick)
			if known {
				require.InDelta(t, length, at.Sub(began), tick)
				require.InDelta(t, length-150*time.Microsecond, report.Slept, tick)
			}
		}
	}
}

func TestUnawaitedMarksCauseNoLooks(t *testing.T) {
	for _, text := range everyPlan {
		v := newVirtualScene(t, gpu.Options{Plan: plan.MustParse(text)})
		s := got(v.NewStream())
		result := v.work(s, time.Millisecond).Chan()
		v.advance(time.Minute)
		require.NoError(t, <-result)
		for range 5 {
			v.work(s, time.Second)
		}
		queries := v.queries.Load()
		v.advance(time.Hour)
		require.Equal(t, queries, v.queries.Load(), text)
		require.Zero(t, v.Reactor().Stats().Timers, text)
	}
}

// A loop that woke by itself, however rarely, would never be still for so long.
func TestNoWakeUpsWithNothingAwaited(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{StallAfter: 4 * time.Millisecond}, func(t *testing.T, c *scene) {
		s := c.Stream()
		c.compute(s)
		c.Busy(s, time.Millisecond)
		require.NoError(t, rig.Receive(t, c.Mark(s).Chan()))
		c.Gate(s)
		activity := func() []uint64 { return []uint64{c.Reactor.Stats().Turns, c.Device.Stats().Wakeups} }
		rig.Eventually(t, "all was still", func() bool {
			before := activity()
			for _, text := range shortPlans {
				c.Mark(s, c.point(text))
			}
			time.Sleep(90 * time.Millisecond) // longer than any nap or backstop
			return slices.Equal(before, activity())
		})
		require.Equal(t, gpu.Health{}, c.Device.Health())
	}))
}

func TestAutoUsesNoSignalThatCouldSlowAStream(t *testing.T) {
	for name, test := range map[string]struct {
		own, adopted, engine int
		rings                bool
	}{
		"a queue to spare":               {own: 7, rings: true},
		"no queue for a side stream":     {own: 8},
		"more streams than queues":       {own: 20},
		"adopted":                        {adopted: 1},
		"beside an adopted one":          {own: 1, adopted: 1},
		"adopted, and the count stated":  {adopted: 1, engine: 7, rings: true},
		"adopted, and the count too big": {adopted: 1, engine: 8},
	} {
		t.Run(name, func(t *testing.T) {
			v := newVirtualScene(t, gpu.Options{EngineStreams: test.engine})
			var s *gpu.Stream
			for range test.adopted {
				s = got(v.Adopt(0))
			}
			for range test.own {
				s = got(v.NewStream())
			}
			for _, length := range []time.Duration{50 * time.Microsecond, time.Millisecond, time.Second, time.Second} {
				result := v.work(s, length).Chan()
				v.advance(2 * length)
				require.Len(t, result, 1)
			}
			require.Equal(t, test.rings, v.signals.Load() > 0)
			require.Equal(t, test.rings, v.reports[len(v.reports)-1].Armed)
		})
	}
}

// Reports cannot count side streams: a wait that ends while its bell is being refused was armed too.
func TestAutoSideStreamsNeverOutnumberTheQueues(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		queues := c.Device.Info().Queues
		var streams []*gpu.Stream
		for range min(queues, 8) - 1 {
			streams = append(streams, c.Stream())
		}
		sides := func() int {
			return len(slices.DeleteFunc(slices.Clone(streams), func(s *gpu.Stream) bool { return !gpu.HasSideStream(s) }))
		}
		open := c.Gate(streams...)
		var results []<-chan error
		for i, s := range streams {
			if m := c.Mark(s); i%2 == 0 {
				results = append(results, m.Chan())
			} else {
				results = append(results, c.await(context.Background(), m))
			}
		}
		rig.Eventually(t, "the waits were long, and one had a bell", func() bool {
			return c.Device.Stats().OldestWait > 100*time.Millisecond && sides() > 0
		})
		open()
		for _, result := range results {
			require.NoError(t, rig.Receive(t, result))
		}
		require.LessOrEqual(t, len(streams)+sides(), queues)
	})
}
