package fill_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/reactor"
)

var forms = []string{"coroutine", "steps"}

// repeat starts a task that makes the same request n times: to await what op
// returns, or with no op to yield.
func (g *rig) repeat(form string, n int, op func() reactor.Op) *fill.Handle {
	if form == "steps" {
		return g.steps(func(_ *fill.Task, err error) fill.Next {
			switch n--; {
			case n < 0 || err != nil:
				return fill.Done(err)
			case op != nil:
				return fill.Await(op())
			}
			return fill.Yield()
		})
	}
	return g.start(func(t *fill.Task) (err error) {
		for ; n > 0 && err == nil; n-- {
			if op != nil {
				err = t.Await(op())
			} else {
				err = t.Yield()
			}
		}
		return err
	})
}

// BenchmarkSwitch is the way from one task's Yield into another task.
func BenchmarkSwitch(b *testing.B) {
	for _, form := range forms {
		b.Run(form, func(b *testing.B) {
			g := newRig(b, "", fill.Options{})
			b.ReportAllocs()
			b.ResetTimer()
			first, second := g.repeat(form, b.N/2, nil), g.repeat(form, b.N-b.N/2, nil)
			require.NoError(b, reactor.WaitAll(g.ctx, first.Op(), second.Op()))
		})
	}
}

// BenchmarkTurn is a whole turn of the loop, in which one task's timer ends and
// it awaits the next, while others sleep on timers of their own.
func BenchmarkTurn(b *testing.B) {
	for _, form := range forms {
		for _, sleeping := range []int{100, 100_000} {
			b.Run(fmt.Sprintf("%s/sleeping=%d", form, sleeping), func(b *testing.B) {
				g := newRig(b, "", fill.Options{})
				for range sleeping {
					g.repeat(form, 1, g.never)
				}
				g.parked(sleeping)
				past, turns := g.r.After(0), g.r.Stats().Turns
				b.ReportAllocs()
				b.ResetTimer()
				require.NoError(b, g.repeat(form, b.N, func() reactor.Op { return past }).Op().Wait(g.ctx))
				b.StopTimer()
				b.ReportMetric(float64(g.r.Stats().Turns-turns)/float64(b.N), "turns/op")
			})
		}
	}
}

// BenchmarkFill runs 2 ms steps on a GPU, or else on the simulated device,
// beside endless filler in 100 µs slices. Its rival is a task that polls the
// mark without pause. The three take turns, so that the ratios are of one run.
func BenchmarkFill(b *testing.B) {
	const round = 50
	methods := []*stepper{newStepper(b, "spin"), newStepper(b, "aware"), newStepper(b, "unaware")}
	b.ResetTimer()
	for left := b.N; left > 0; left -= round {
		for _, m := range methods {
			m.run(min(left, round))
		}
	}
	b.Log("device", methods[0].stream.Device())
	spinMean, spinMedian := methods[0].lengths()
	for _, m := range methods[1:] {
		mean, median := m.lengths()
		b.ReportMetric(spinMean/mean, m.name+"-of-spin")
		b.ReportMetric((median-spinMedian)/float64(us), m.name+"-late-p50-us")
		b.ReportMetric((float64(m.took[b.N*9/10])-spinMedian)/float64(us), m.name+"-late-p90-us")
		b.ReportMetric(float64(m.worked)/(mean*float64(b.N)), m.name+"-filled")
	}
	b.ReportMetric((float64(methods[0].took[b.N*9/10])-spinMedian)/float64(us), "spin-late-p90-us")
	b.ReportMetric(0, "ns/op")
}

type stepper struct {
	*rig
	name   string
	stream *gpu.Stream
	busy   *gpu.Kernel
	took   []time.Duration
	worked time.Duration
}

func newStepper(b *testing.B, name string) *stepper {
	m := &stepper{rig: newRig(b, "", fill.Options{IgnoreDeadlines: name == "unaware"}), name: name}
	dev, err := devices.Open(m.r, "auto", 0, gpu.Options{})
	require.NoError(b, err)
	image, err := kernels.Image(dev.Info().Driver)
	require.NoError(b, err)
	module, err := dev.LoadModule(image)
	require.NoError(b, err)
	m.busy, err = module.Kernel(kernels.Busy)
	require.NoError(b, err)
	m.stream, err = dev.NewStream()
	require.NoError(b, err)
	m.run(20)
	m.took, m.worked = nil, 0
	return m
}

func (m *stepper) run(steps int) {
	finished := m.name == "spin"
	filler := m.start(func(t *fill.Task) (err error) {
		for err == nil && !finished {
			began := time.Now()
			for time.Since(began) < 100*us {
			}
			m.worked += time.Since(began)
			err = t.Yield()
		}
		return err
	})
	require.NoError(m.tb, m.Run(m.ctx, func(t *fill.Task) (err error) {
		for ; steps > 0 && err == nil; steps-- {
			began := time.Now()
			err = m.step(t)
			m.took = append(m.took, time.Since(began))
		}
		finished = true
		return err
	}))
	require.NoError(m.tb, filler.Op().Wait(m.ctx))
}

func (m *stepper) step(t *fill.Task) error {
	if err := m.stream.Launch(m.busy, gpu.Shape{}, uint64(2*ms), 0, 0); err != nil {
		return err
	}
	mark, err := m.stream.Mark()
	if err == nil && m.name != "spin" {
		return t.Await(mark.Op())
	}
	for done := err != nil; !done; {
		done, err = mark.Poll()
	}
	return err
}

func (m *stepper) lengths() (mean, median float64) {
	slices.Sort(m.took)
	for _, d := range m.took {
		mean += float64(d) / float64(len(m.took))
	}
	return mean, float64(m.took[len(m.took)/2])
}
