package gpu_test

import (
	"context"
	"fmt"
	"runtime"
	"runtime/pprof"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

func TestWarmWaitsAllocateNothing(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		for _, text := range everyPlan {
			r := rig.New(t, kind, rig.Config{Device: gpu.Options{Plan: plan.MustParse(text)}})
			s, point, busy := r.Stream(), r.Device.Point("step"), r.Kernel(kernels.Busy)
			ctx, rows := rig.Context(t), 1000
			ended := make(chan error, 1)
			onDone := func(err error) { ended <- err }
			marked := func(wait func(gpu.Mark) error) func() error {
				return func() error {
					m, err := s.Mark(point, gpu.Rows(rows))
					if err != nil {
						return err
					}
					return wait(m)
				}
			}
			for form, wait := range map[string]func() error{
				"Sync": func() error { return s.Sync(ctx) },
				"Wait": marked(func(m gpu.Mark) error { return m.Wait(ctx) }),
				"OnDone": marked(func(m gpu.Mark) error {
					if err := m.OnDone(onDone); err != nil {
						return err
					}
					return <-ended
				}),
				"Poll": marked(func(m gpu.Mark) error {
					for {
						if done, err := m.Poll(); done {
							return err
						}
						runtime.Gosched()
					}
				}),
			} {
				// A slow host finds the shorter done at its first look, and never sleeps.
				for _, length := range []time.Duration{50 * time.Microsecond, 500 * time.Microsecond} {
					require.Zero(t, allocs.Warm(20, func() {
						rows++
						err := s.Launch(busy, gpu.Shape{}, uint64(length), 0, 0)
						if err == nil {
							err = wait()
						}
						if err != nil {
							t.Error(err)
						}
					}), "%s of %v under %s", form, length, text)
				}
			}
			require.NoError(t, r.Reactor.Close(ctx))
		}
	})
}

// backlog is marks that are pending behind holds, each with a callback.
type backlog struct {
	streams  []*gpu.Stream
	releases []func()
	left     int // the loop's
	callback func(error)
	drained  chan struct{}
}

func newBacklog(r *rig.Rig, streams int) *backlog {
	b := &backlog{drained: make(chan struct{}, 1)}
	for range streams {
		b.streams = append(b.streams, r.Stream())
	}
	b.callback = func(err error) {
		if err != nil {
			panic(err)
		}
		if b.left--; b.left == 0 {
			b.drained <- struct{}{}
		}
	}
	return b
}

func (b *backlog) build(t testing.TB, marks int) {
	b.left, b.releases = marks, b.releases[:0]
	for _, s := range b.streams {
		release, err := sim.Hold(s)
		require.NoError(t, err)
		b.releases = append(b.releases, release)
	}
	for i := range marks {
		m, err := b.streams[i%len(b.streams)].Mark()
		if err == nil {
			err = m.OnDone(b.callback)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
}

func (b *backlog) release() {
	for _, release := range b.releases {
		release()
	}
}

func liveBytes() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc + stats.StackInuse
}

func TestPendingMarksAddNoGoroutine(t *testing.T) {
	b := newBacklog(rig.New(t, rig.Sim, rig.Config{}), 64)
	goroutines := runtime.NumGoroutine()
	b.build(t, 10_000)
	rig.Eventually(t, "no goroutine is added", func() bool { return runtime.NumGoroutine() <= goroutines })
	b.release()
	rig.Receive(t, b.drained)
}

// BenchmarkPendingMarks reports what 100,000 awaited marks hold, the simulated
// device's own events included.
func BenchmarkPendingMarks(b *testing.B) {
	const marks = 100_000
	for _, streams := range []int{1, 64, 1024} {
		b.Run(fmt.Sprintf("streams=%d", streams), func(b *testing.B) {
			for b.Loop() {
				r := rig.New(b, rig.Sim, rig.Config{})
				pending := newBacklog(r, streams)
				pending.build(b, streams) // lets the runtime start the threads that any wait needs
				pending.release()
				<-pending.drained
				runtime.GC()
				bytes, goroutines, threads := liveBytes(), runtime.NumGoroutine(), pprof.Lookup("threadcreate").Count()
				pending.build(b, marks)
				b.ReportMetric(float64(liveBytes()-bytes)/marks, "B/mark")
				b.ReportMetric(float64(runtime.NumGoroutine()-goroutines), "goroutines")
				b.ReportMetric(float64(pprof.Lookup("threadcreate").Count()-threads), "threads")
				pending.release()
				<-pending.drained
				require.NoError(b, r.Reactor.Close(context.Background()))
			}
		})
	}
}

// BenchmarkCompletions is the loop's own cost: the time from the end of all the
// work until the last callback has run, per mark. The work is ended on the loop
// and before the clock starts, so nothing overlaps and no sleep is counted.
func BenchmarkCompletions(b *testing.B) {
	for _, streams := range []int{1, 64, 1024} {
		for _, marks := range []int{1000, 30_000, 1_000_000} {
			b.Run(fmt.Sprintf("streams=%d/pending=%d", streams, marks), func(b *testing.B) {
				r := rig.New(b, rig.Sim, rig.Config{})
				pending := newBacklog(r, streams)
				var began time.Time
				var total time.Duration
				count := pending.callback
				pending.callback = func(err error) {
					if pending.left == 1 {
						total += time.Since(began)
					}
					count(err)
				}
				drain := func() {
					require.NoError(b, r.Reactor.Post(func() {
						pending.build(b, marks)
						pending.release()
						runtime.GC() // or the set-up's collection would run on into the measurement
						began = time.Now()
					}))
					<-pending.drained
				}
				drain() // warms the pools
				total = 0
				for b.Loop() {
					drain()
				}
				each := float64(total) / float64(b.N*marks)
				b.ReportMetric(each, "ns/completion")
				b.ReportMetric(1e3/each, "M/s")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}
