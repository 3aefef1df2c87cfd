package gpu_test

import (
	"errors"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// These tests share the process with an engine that calls the library itself.

var shortPlans = []string{"auto", "poll", "flag", "bell:backstop_us=2000", "block"}

// compute checks that s computes a fresh value under each park.
func (c *scene) compute(s *gpu.Stream) {
	c.t.Helper()
	out, word := c.Words(1)
	for i, text := range shortPlans {
		require.NoError(c.t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(300*time.Microsecond), out.Addr(), uint64(i+1)))
		require.NoError(c.t, rig.Receive(c.t, c.await(rig.Context(c.t), c.Mark(s, c.point(text)))))
		require.Equal(c.t, kernels.Mix(uint64(i+1)), word[0].Load(), text)
	}
}

// syncUnderEachPark waits on the calling thread.
func (c *scene) syncUnderEachPark(s *gpu.Stream, after func()) {
	for _, text := range shortPlans {
		c.Busy(s, 300*time.Microsecond)
		after()
		require.NoError(c.t, c.markAndWait(s, c.point(text)))
		after()
	}
}

func TestAdoptedStreamIsServedAndNotDestroyed(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		owner := c.Stream()
		s := got(c.Device.Adopt(owner.Handle()))
		require.Equal(t, owner.Handle(), s.Handle())
		c.compute(s)

		open := c.Gate(owner)
		m := c.Mark(s)
		requirePending(t, m)
		open()
		require.NoError(t, errors.Join(m.Wait(rig.Context(t)), s.Close(), owner.Sync(rig.Context(t))))
	}))
}

func TestDefaultStreamsAreServedAndThePerThreadOneNeedsALockedThread(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		for raw := range uintptr(2) {
			s := got(c.Device.Adopt(raw))
			c.compute(s)
			require.NoError(t, s.Close())
		}
		err := errOf(c.Device.Adopt(2))
		requireCode(t, gpuring.ErrForeignStream, err)
		require.ErrorContains(t, err, "per-thread")
		rig.Eventually(t, "they were let go", func() bool { return c.Device.Stats().Streams == 0 }) // Close stays for no helper
	}))
}

func TestEngineMayDestroyItsStreamBeforeTheDeviceCloses(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		engine, thread := c.Engine()
		var raw uintptr
		thread.Do(func() { raw = got(engine.NewStream()) })
		c.compute(got(c.Device.Adopt(raw)))
		thread.Do(func() { require.NoError(t, engine.DestroyStream(raw)) })
		require.NoError(t, c.Device.Close(rig.Context(t)))
	})
}

func TestEngineReleasingItsContextLeavesOursValid(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		if kind == rig.Sim || kind.Vendor() != native.CUDA {
			t.Skip("only CUDA has contexts")
		}
		if !child.Is(t, nil) { // where nothing else holds the context
			return
		}
		c := &scene{Rig: rig.New(t, kind, rig.Config{}), way: everyWay[0], t: t}
		engine, thread := c.Engine()
		s := c.Stream()
		require.NoError(t, c.markAndWait(s, c.point("flag")))
		_, word := c.Words(1)
		word[0].Store(7)
		thread.Do(func() { require.NoError(t, engine.ReleasePrimary(0)) })
		c.compute(s)
		require.NoError(t, c.Device.Close(rig.Context(t)))
		require.EqualValues(t, 7, word[0].Load())
	})
}

func TestStreamOfAnotherContextIsServed(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		engine, thread := c.Engine()
		if c.Kind.Vendor() != native.CUDA {
			t.Skip("only CUDA has contexts")
		}
		thread.Do(func() {
			own := got(engine.NewContext(0))
			adopted := got(c.Device.Adopt(got(engine.NewStream())))
			require.NoError(t, errors.Join(c.markAndWait(adopted), adopted.Close()))
			c.syncUnderEachPark(c.Stream(), func() { require.Equal(t, own, got(engine.Current())) })
			require.NoError(t, engine.DestroyContext(own))
		})
		require.NoError(t, c.Stream().Sync(rig.Context(t)))
	})
}

// second opens another device, or the same GPU again, since a machine may have one.
func (c *scene) second() *scene {
	ordinal := 1
	if c.Kind.Real() {
		ordinal = 0
	}
	return &scene{Rig: c.Beside(ordinal, gpu.Options{}), way: c.way, t: c.t}
}

func TestStreamOfAnotherDeviceIsRefused(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		c := newScene(t, kind, everyWay[0], gpu.Options{})
		requireCode(t, gpuring.ErrForeignStream, errOf(c.Device.Adopt(c.second().Stream().Handle())))
	})
}

func TestCallersThreadIsLeftAsFound(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		other := c.second()
		engine, thread := c.Engine()
		bare := standin.NewThread() // has no context
		defer bare.Close()
		for _, th := range []*standin.Thread{thread, bare} {
			th.Do(func() {
				context := got(engine.Current())
				for mode := driver.CaptureGlobal; mode <= driver.CaptureRelaxed; mode++ {
					got(engine.SetMode(mode))
					for _, on := range []*scene{c, other} {
						on.syncUnderEachPark(on.Stream(), func() {
							require.Equal(t, context, got(engine.Current()))
							require.Equal(t, mode, got(engine.Mode()))
						})
					}
				}
			})
		}
	})
}

func TestCallersTimerSlackIsLeftAsFound(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		const slack = 123_456
		thread, s := standin.NewThread(), c.Stream()
		defer thread.Close()
		thread.Do(func() {
			require.NoError(t, unix.Prctl(unix.PR_SET_TIMERSLACK, slack, 0, 0, 0))
			rig.Eventually(t, "the caller slept", func() bool {
				c.syncUnderEachPark(s, func() { require.Equal(t, slack, got(unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0))) })
				return c.Device.Stats().Wakeups > 0
			})
		})
	})
}

func TestGoroutinesMoveBetweenThreadsOverTwoDevices(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		scenes, ctx := []*scene{c, c.second()}, rig.Context(t)
		var wg sync.WaitGroup
		for range 3 {
			streams := []*gpu.Stream{scenes[0].Stream(), scenes[1].Stream()}
			wg.Go(func() {
				for step := range 20 {
					on, s := scenes[step%2], streams[step%2]
					var m gpu.Mark
					for _, call := range []func() error{
						func() error { return s.Launch(on.Kernel(kernels.Busy), gpu.Shape{}, 50_000, 0, 0) },
						func() (err error) { m, err = s.Mark(on.point(shortPlans[step%len(shortPlans)])); return err },
						func() error { return m.Wait(ctx) },
					} {
						// A goroutine that ends while locked takes its thread along.
						assert.NoError(t, <-inBackground(func() error { runtime.LockOSThread(); return call() }))
					}
				}
			})
		}
		wg.Wait()
	}))
}

// duringCapture runs fn while the engine's thread captures in each mode, and
// requires that the capture survives.
func duringCapture(t *testing.T, c *scene, fn func(raw uintptr, capturer *standin.Thread)) {
	engine, thread := c.Engine()
	for mode := driver.CaptureGlobal; mode <= driver.CaptureRelaxed; mode++ {
		if c.Kind == rig.HIP && mode == driver.CaptureGlobal {
			continue // older runtimes break it at any event query
		}
		var raw uintptr
		thread.Do(func() {
			raw = got(engine.NewStream())
			require.NoError(t, engine.BeginCapture(raw, mode))
		})
		func() {
			defer thread.Do(func() { // also after a failure, lest later tests meet the capture
				survived, err := engine.EndCapture(raw)
				assert.NoError(t, errors.Join(err, engine.DestroyStream(raw)))
				assert.True(t, survived, "the capture in mode %d was destroyed", mode)
			})
			fn(raw, thread)
		}()
	}
	require.NotErrorIs(t, c.Device.Err(), gpuring.ErrDeviceLost)
}

func TestAnotherThreadsCaptureSurvivesWaits(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{StallAfter: time.Millisecond}, func(t *testing.T, c *scene) {
		duringCapture(t, c, func(uintptr, *standin.Thread) {
			s := c.Stream()
			c.compute(s)
			open, stalls := c.Gate(s), c.Device.Stats().Stalls
			m := c.Mark(s)
			requirePending(t, m)
			requireCode(t, gpuring.ErrTimeout, m.Wait(briefly(t)))
			rig.Eventually(t, "the watchdog looked", func() bool { return c.Device.Stats().Stalls > stalls })
			open()
			require.NoError(t, errors.Join(m.Wait(rig.Context(t)), s.Close()))
		})
	}))
}

func TestCaptureSurvivesWaitsOnItsOwnThread(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		duringCapture(t, c, func(_ uintptr, capturer *standin.Thread) {
			capturer.Do(func() { c.syncUnderEachPark(c.Stream(), func() {}) })
		})
	})
}

func TestAnotherThreadsCaptureSurvivesOpenAndClose(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		duringCapture(t, c, func(uintptr, *standin.Thread) {
			brief := &scene{Rig: c.Beside(0, gpu.Options{}), way: c.way, t: t}
			s, memory := brief.Stream(), got(brief.Device.Alloc(8))
			require.NoError(t, s.LaunchGraph(got(s.Capture(func() error { return s.Fill(memory, 1) }))))
			brief.syncUnderEachPark(s, func() {})
			require.NoError(t, brief.Device.Close(rig.Context(t)))
		})
	})
}

func TestMarkingACapturingStreamIsRefused(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		duringCapture(t, c, func(raw uintptr, _ *standin.Thread) {
			s := got(c.Device.Adopt(raw))
			for _, text := range shortPlans {
				requireCode(t, gpuring.ErrCapturing, s.Sync(rig.Context(t), c.point(text)), text)
			}
			requireCode(t, gpuring.ErrCapturing, errOf(s.Capture(func() error { return nil })))
			require.Zero(t, c.Device.Stats().PendingMarks)
			require.NoError(t, s.Close())
		})
	})
}

func TestMarkFromBeforeACaptureEndsDuringIt(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s := c.Stream()
		for _, text := range shortPlans {
			open := c.Gate(s)
			m := c.Mark(s, c.point(text))
			graph, err := s.Capture(func() error {
				c.Busy(s, 0)
				requireCode(t, gpuring.ErrCapturing, errOf(s.Mark()))
				result := c.await(rig.Context(t), m)
				open()
				return rig.Receive(t, result)
			})
			require.NoError(t, err, text)
			require.NoError(t, errors.Join(s.LaunchGraph(graph), s.Sync(rig.Context(t))))
		}
	}))
}
