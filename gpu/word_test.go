package gpu_test

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

func deviceWord(t *testing.T, s *gpu.Stream) *gpu.Word {
	t.Helper()
	w, err := s.NewWord()
	require.NoError(t, err)
	return w
}

func TestHardwareParkServesAWordsWaits(t *testing.T) {
	if sys.CPUs() < 1.5 {
		t.Skip("with so few cores it naps")
	}
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		r := rig.New(t, kind, rig.Config{Device: gpu.Options{Plan: plan.MustParse("flag"), HardwarePark: true}})
		s := r.Stream()
		w, open := deviceWord(t, s), r.Gate(s)
		result := w.Reach(1).Chan()
		rig.UntilStack(t, "the wait was parked", "hwpark.Wait(")
		require.NoError(t, w.Store(1))
		require.NoError(t, rig.Receive(t, result))
		open()
	})
}

func wordOptions(t *testing.T, text string) gpu.Options {
	p, err := plan.Parse(text)
	require.NoError(t, err)
	return gpu.Options{Plan: p}
}

func TestWordStreamsSlotsToATask(t *testing.T) {
	const count, gap = 10_000, 20 * time.Microsecond
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		for _, c := range []struct {
			backend, plan string
			hardware      bool
		}{{"io-uring", "auto", false}, {"epoll", "auto", false}, {"io-uring", "flag", true}} {
			t.Run(c.backend+" "+c.plan, func(t *testing.T) {
				options := wordOptions(t, c.plan)
				options.HardwarePark = c.hardware
				r := rig.New(t, kind, rig.Config{Reactor: reactor.Options{Backend: c.backend}, Device: options})
				s := r.Stream()
				w := deviceWord(t, s)
				buffer, slots := r.Words(count)
				tasks, err := fill.New(r.Reactor, fill.Options{})
				require.NoError(t, err)

				start := r.Gate(s)
				require.NoError(t, s.Launch(r.Kernel(kernels.Count), gpu.Shape{}, buffer.Addr(), w.Addr(), count, uint64(gap)))
				read, live := 0, 0 // live slots were read before the kernel had filled the last
				require.NoError(t, tasks.Run(rig.Context(t), func(task *fill.Task) error {
					start()
					for ; read < count; read++ {
						if err := task.Await(w.Reach(uint64(read + 1))); err != nil {
							return err
						}
						if got, want := slots[read].Load(), kernels.Mix(uint64(read)); got != want {
							return fmt.Errorf("slot %d holds %#x, not %#x", read, got, want)
						}
						if w.Load() < count {
							live++
						}
					}
					return nil
				}))
				waits := r.Reactor.Stats().Waits.Words
				t.Logf("%d slots read in order, %d while the kernel ran, in %d waits", read, live, waits)
				if kind.Real() { // elsewhere the kernel is a thread, which a busy host may run first
					require.Greater(t, live, count/2)
					require.Positive(t, waits)
				}
				require.NoError(t, s.Sync(rig.Context(t)))
				require.NoError(t, w.Close())
			})
		}
	})
}

func TestWordWaitFindsAFaultByItself(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		for _, text := range []string{"auto", "flag"} {
			t.Run(text, func(t *testing.T) {
				if !child.Is(t, nil) {
					return
				}
				r := rig.New(t, kind, rig.Config{Device: wordOptions(t, text)})
				s := r.Stream()
				w := deviceWord(t, s)
				trigger := r.Gate(s)
				require.NoError(t, s.Launch(r.Kernel(kernels.Fault), gpu.Shape{}, uint64(time.Millisecond)))
				result := w.Reach(1).Chan()
				trigger()
				require.ErrorIs(t, rig.Receive(t, result), gpuring.ErrDeviceLost)
				require.ErrorIs(t, w.Store(1), gpuring.ErrDeviceLost)
				require.NoError(t, w.Close())
			})
		}
	})
}

func TestWordWaitsEndWithWhatTheyDependOn(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		for name, end := range map[string]func(*testing.T, *gpu.Stream, *gpu.Word) error{
			"word":   func(_ *testing.T, _ *gpu.Stream, w *gpu.Word) error { return w.Close() },
			"stream": func(_ *testing.T, s *gpu.Stream, _ *gpu.Word) error { return s.Close() },
			"device": func(t *testing.T, s *gpu.Stream, _ *gpu.Word) error { return s.Device().Close(rig.Context(t)) },
			"reactor": func(t *testing.T, s *gpu.Stream, _ *gpu.Word) error {
				return s.Device().Reactor().Close(rig.Context(t))
			},
		} {
			t.Run(name, func(t *testing.T) {
				options := wordOptions(t, "flag")
				options.HardwarePark = true
				r := rig.New(t, kind, rig.Config{Device: options})
				s := r.Stream()
				w := deviceWord(t, s)
				early, never := w.Reach(2), w.Reach(9)
				result := never.Chan()
				require.NoError(t, w.Store(3))
				require.NoError(t, r.Reactor.After(time.Millisecond).Wait(rig.Context(t)))
				require.NoError(t, end(t, s, w))
				require.ErrorIs(t, rig.Receive(t, result), gpuring.ErrClosed)

				// The memory is gone after this.
				require.NoError(t, errors.Join(w.Close(), w.Close()))
				require.NoError(t, early.Wait(rig.Context(t)))
				require.ErrorIs(t, never.Wait(rig.Context(t)), gpuring.ErrClosed)
				require.ErrorIs(t, w.Store(9), gpuring.ErrClosed)
				require.EqualValues(t, 3, w.Load())
			})
		}
	})
}

func TestWordNeedsALoop(t *testing.T) {
	r := rig.New(t, rig.Sim, rig.Config{Reactor: reactor.Options{Backend: "naive"}})
	_, err := r.Stream().NewWord()
	require.ErrorIs(t, err, gpuring.ErrNoLoop)
}

func virtualWord(t *testing.T, o gpu.Options) (*reactor.Reactor, *gpu.Stream, *gpu.Word) {
	r, err := reactor.NewVirtual(reactor.Options{})
	require.NoError(t, err)
	dev, err := sim.OpenWith(r, 0, o)
	require.NoError(t, err)
	s, err := dev.NewStream()
	require.NoError(t, err)
	w := deviceWord(t, s)
	t.Cleanup(func() { require.NoError(t, errors.Join(w.Close(), r.Close(rig.Context(t)))) })
	return r, s, w
}

func TestWordWrapsAround(t *testing.T) {
	_, _, w := virtualWord(t, gpu.Options{})
	require.NoError(t, w.Store(math.MaxUint64-5))
	before, after, beyond := w.Reach(math.MaxUint64-1).Chan(), w.Reach(2).Chan(), w.Reach(4).Chan()
	require.Empty(t, after)
	require.NoError(t, w.Store(3))
	require.NoError(t, errors.Join(rig.Receive(t, before), rig.Receive(t, after)))
	require.Empty(t, beyond)
}

func TestWordOfAnIdleStreamStalls(t *testing.T) {
	r, s, w := virtualWord(t, gpu.Options{StallAfter: time.Second})
	require.NoError(t, sim.Work(s, 3*time.Second))
	op := w.Reach(1)
	result := op.Chan()
	require.NoError(t, r.Advance(3900*time.Millisecond))
	require.Empty(t, result, "a stream that has work may yet get there")
	require.NoError(t, r.Advance(200*time.Millisecond))
	require.ErrorIs(t, rig.Receive(t, result), gpuring.ErrStalled)

	var calls atomic.Int32
	require.NoError(t, sim.Intercept(s.Device(), func(string) error { calls.Add(1); return nil }))
	turns := r.Stats().Turns
	require.NoError(t, r.Advance(time.Minute))
	require.Equal(t, turns+1, r.Stats().Turns, "nothing is awaited")
	require.Zero(t, calls.Load())

	result = w.Reach(1).Chan()
	require.NoError(t, r.Advance(900*time.Millisecond))
	require.NoError(t, w.Store(1))
	require.NoError(t, rig.Receive(t, result))
	require.ErrorIs(t, op.Wait(rig.Context(t)), gpuring.ErrStalled, "a result never changes")
}

func TestWordLearnsTheKernelsPace(t *testing.T) {
	const steps, settled, gap = 60, 30, 2 * time.Millisecond
	for _, text := range []string{"auto", "flag+predict"} {
		t.Run(text, func(t *testing.T) {
			r, s, w := virtualWord(t, wordOptions(t, text))
			slots, err := s.Device().Alloc(8 * steps)
			require.NoError(t, err)
			image, err := kernels.Image("sim")
			require.NoError(t, err)
			module, err := s.Device().LoadModule(image)
			require.NoError(t, err)
			kernel, err := module.Kernel(kernels.Count)
			require.NoError(t, err)
			require.NoError(t, s.Launch(kernel, gpu.Shape{}, slots.Addr(), w.Addr(), steps, uint64(gap)))

			start, step := r.Now(), 0
			var turns uint64
			var late, misjudged time.Duration
			var next func(error)
			next = func(err error) {
				due := start.Add(time.Duration(step) * gap)
				if step++; err != nil || step > steps {
					turns = r.Stats().Turns - turns
					return
				}
				op := w.Reach(uint64(step))
				if at, _ := op.Predicted(); step > settled {
					late, misjudged = max(late, r.Now().Sub(due)), max(misjudged, at.Sub(due.Add(gap)).Abs())
				} else {
					turns = r.Stats().Turns
				}
				_ = op.OnDone(next)
			}
			next(nil)
			require.NoError(t, r.Advance(steps*gap+time.Millisecond))
			require.Equal(t, steps+1, step)
			require.Less(t, late, 5*time.Microsecond)
			require.Less(t, misjudged, 50*time.Microsecond)
			require.Less(t, turns/(steps-settled), uint64(200), "spinning would take 2,000 turns a step")
		})
	}
}
