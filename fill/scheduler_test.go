package fill_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

// ticker starts a task that awaits a timer again and again, and keeps how late
// each one was.
func (g *rig) ticker(period time.Duration) *[]time.Duration {
	late := new([]time.Duration)
	g.start(func(t *fill.Task) error {
		for {
			at := g.r.Now().Add(period)
			if err := t.Await(g.r.At(at)); err != nil {
				return err
			}
			*late = append(*late, g.r.Now().Sub(at))
		}
	})
	return late
}

func worst(lengths []time.Duration) (most time.Duration) {
	for _, d := range lengths {
		most = max(most, d)
	}
	return most
}

func TestWokenTaskGoesBeforeFiller(t *testing.T) {
	g := newRig(t, "virtual", fill.Options{IgnoreDeadlines: true})
	late := g.ticker(1010 * us)
	a, b, c := g.filler(100*us), g.filler(100*us), g.filler(100*us)
	g.take(33 * ms)
	assert.Len(t, *late, 30)
	assert.Equal(t, 90*us, worst(*late), "it waits for the slice that is running, and no other")
	assert.InDelta(t, 110, *a, 1)
	assert.InDelta(t, *a, *b, 1)
	assert.InDelta(t, *a, *c, 1)
	assert.Zero(t, g.Stats().Held)
}

func TestSliceIsHeldBackForATimer(t *testing.T) {
	g := virtual(t)
	late := g.ticker(2050 * us)
	slices := g.filler(100 * us)
	g.take(41 * ms)
	assert.Len(t, *late, 20)
	assert.Zero(t, worst(*late))
	assert.GreaterOrEqual(t, *slices, 380)
	s := g.Stats()
	assert.GreaterOrEqual(t, s.Held, uint64(20))
	assert.Zero(t, s.Forced)
	assert.Equal(t, time.Duration(*slices)*100*us, s.Filled)
}

func TestShortSlicesUseTheGap(t *testing.T) {
	g := virtual(t)
	late := g.ticker(1500 * us)
	long, short := g.filler(900*us), g.filler(20*us)
	g.take(30 * ms)
	assert.Zero(t, worst(*late))
	assert.GreaterOrEqual(t, *long, 10)
	assert.Greater(t, *short, 10**long)
	assert.Greater(t, g.Stats().Filled, 27*ms)
}

func TestSliceThatNeverFitsStillRuns(t *testing.T) {
	for _, withShort := range []bool{false, true} {
		g := virtual(t)
		g.ticker(200 * us)
		long := g.filler(500 * us)
		if withShort {
			g.filler(50 * us)
		}
		g.take(56 * ms)
		assert.InDelta(t, 10, *long, 1, "once in 1 ms and nine of its lengths")
		assert.InDelta(t, *long-1, g.Stats().Forced, 0)
	}
}

func TestCompletionsDoNotStarveFiller(t *testing.T) {
	for _, work := range []time.Duration{0, 100 * us} {
		g := virtual(t)
		filled, woken := 0, 0
		g.steps(func(*fill.Task, error) fill.Next {
			if filled++; woken > 0 && filled > 3 {
				return fill.Done(nil)
			}
			return fill.Yield()
		})
		for range 3 {
			g.steps(func(_ *fill.Task, err error) fill.Next {
				if woken++; err != nil || filled > 3 {
					return fill.Done(err)
				}
				g.take(work)
				return fill.Await(g.r.After(0))
			})
		}
		g.until(func() bool { return g.Stats().Tasks == 0 })
		assert.Greater(t, woken, 20, "filler went before completions")
	}
}

func TestCallbacksDoNotStarveFiller(t *testing.T) {
	g := virtual(t)
	var again func()
	again = func() {
		g.take(50 * us)
		_ = g.r.Post(again)
	}
	require.NoError(t, g.r.Post(again))
	slices := g.filler(100 * us)
	g.until(func() bool { return *slices >= 3 })
}

func TestOneInterruptedSliceIsNotLearnt(t *testing.T) {
	g := virtual(t)
	g.ticker(1000 * us)
	n := 0
	g.start(func(task *fill.Task) (err error) {
		for ; err == nil; err = task.Yield() {
			if n++; n == 30 {
				g.take(5 * ms)
			}
			g.take(50 * us)
		}
		return err
	})
	g.take(15 * ms)
	assert.Greater(t, n, 170)
	assert.Zero(t, g.Stats().Forced)
}

func TestTimeLeft(t *testing.T) {
	eachForm := map[string]func(*rig, fill.Step) *fill.Handle{
		"steps":     (*rig).steps,
		"coroutine": func(g *rig, step fill.Step) *fill.Handle { return g.start(fill.AsCoroutine(step)) },
	}
	for name, start := range eachForm {
		t.Run(name, func(t *testing.T) {
			g := virtual(t)
			require.NoError(t, g.result(start(g, func(task *fill.Task, _ error) fill.Next {
				assert.Equal(t, ms, task.TimeLeft())
				g.take(400 * us)
				assert.Equal(t, 600*us, task.TimeLeft())
				g.take(2 * ms)
				assert.Zero(t, task.TimeLeft())
				return fill.Done(nil)
			})))

			late := g.ticker(730 * us)
			worked := time.Duration(0)
			start(g, func(task *fill.Task, err error) fill.Next {
				if err != nil {
					return fill.Done(err)
				}
				left := task.TimeLeft()
				g.take(left)
				worked += left
				return fill.Yield()
			})
			g.take(7300 * us)
			assert.Zero(t, worst(*late))
			assert.GreaterOrEqual(t, worked, 7300*us)
			assert.Zero(t, g.Stats().Held)
		})
	}
}

func TestWorkBeforeAskingIsHeldBack(t *testing.T) {
	g := virtual(t)
	late := g.ticker(1050 * us)
	g.start(func(task *fill.Task) (err error) {
		for ; err == nil; err = task.Yield() {
			for more := true; more; more = task.TimeLeft() >= 100*us {
				g.take(100 * us)
			}
		}
		return err
	})
	g.take(21 * ms)
	assert.Len(t, *late, 20)
	assert.Zero(t, worst(*late))
}

func TestFillsTheWaitsOfADevice(t *testing.T) {
	lateness := func(o fill.Options) (late, filled time.Duration) {
		g := newRig(t, "virtual", o)
		dev, err := sim.Open(g.r, 0)
		require.NoError(t, err)
		stream, err := dev.NewStream()
		require.NoError(t, err)
		g.filler(130 * us)
		require.NoError(t, g.result(g.start(func(task *fill.Task) error {
			for i := range 30 {
				began, before := g.r.Now(), g.Stats().Filled
				assert.NoError(t, sim.Work(stream, 2*ms))
				mark, err := stream.Mark()
				assert.NoError(t, err)
				assert.NoError(t, task.Await(mark.Op()))
				if i >= 20 {
					late += g.r.Now().Sub(began) - 2*ms
					filled += g.Stats().Filled - before
				}
			}
			return nil
		})))
		return late / 10, filled / 10
	}
	late, filled := lateness(fill.Options{})
	assert.Less(t, late, 20*us)
	assert.Greater(t, filled, 1700*us)
	late, _ = lateness(fill.Options{IgnoreDeadlines: true})
	assert.Equal(t, 80*us, late)
}

func TestBurstOfStartsKeepsItsOrder(t *testing.T) {
	g := newRig(t, "", fill.Options{})
	const n = 5000
	ran := 0
	require.NoError(t, g.Run(g.ctx, func(task *fill.Task) error {
		var last reactor.Op
		for i := range n {
			last = g.steps(func(*fill.Task, error) fill.Next {
				assert.Equal(t, i, ran)
				ran++
				return fill.Done(nil)
			}).Op()
		}
		return task.Await(last)
	}))
	assert.Equal(t, n, ran)
}
