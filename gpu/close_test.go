package gpu_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/plan"
)

func requireNothingLive(t *testing.T, r *rig.Rig) {
	t.Helper()
	live, _ := r.Live()
	require.Zero(t, live)
}

// closers are the three things whose Close ends a stream's waits.
var closers = map[string]func(context.Context, *gpu.Stream) error{
	"stream":  func(_ context.Context, s *gpu.Stream) error { return s.Close() },
	"device":  func(ctx context.Context, s *gpu.Stream) error { return s.Device().Close(ctx) },
	"reactor": func(ctx context.Context, s *gpu.Stream) error { return s.Device().Reactor().Close(ctx) },
}

func TestCloseGivesEachWaitOneResult(t *testing.T) {
	for name, closeIt := range closers {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
				s := c.Stream()
				finished := c.Mark(s, c.point("flag"))
				require.NoError(t, finished.Wait(rig.Context(t)))
				c.Gate(s)
				var results []<-chan error
				var m gpu.Mark
				for _, text := range []string{"bell", "auto", "flag"} {
					m = c.Mark(s, c.point(text))
					results = append(results, c.await(context.Background(), m))
				}
				ctx := rig.Context(t)
				racing := inBackground(func() error { return closeIt(ctx, s) })
				require.NoError(t, closeIt(ctx, s))
				require.NoError(t, rig.Receive(t, racing))
				require.NoError(t, closeIt(ctx, s))
				for _, result := range results {
					requireCode(t, gpuring.ErrClosed, rig.Receive(t, result))
				}
				requireCode(t, gpuring.ErrClosed, m.Wait(ctx))
				requireCode(t, gpuring.ErrClosed, errOf(m.Poll()))
				requireCode(t, gpuring.ErrClosed, s.Sync(ctx))
				require.NoError(t, finished.Wait(ctx), "a result never changes")
				require.Zero(t, c.Device.Stats().PendingWaits)
			}))
		})
	}
}

func TestCloseFromACallback(t *testing.T) {
	for name, closeIt := range closers {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
				s, ctx := c.Stream(), rig.Context(t)
				first := c.Mark(s)
				c.Gate(s)
				m, results := c.Mark(s), make(chan error, 4)
				waited := c.await(ctx, m)
				require.NoError(t, m.OnDone(func(err error) { results <- errors.Join(err, closeIt(ctx, s)) }))
				require.NoError(t, first.OnDone(func(err error) { results <- errors.Join(err, closeIt(ctx, s)) }))
				require.NoError(t, rig.Receive(t, results))
				require.EqualError(t, rig.Receive(t, results), m.Wait(ctx).Error())
				requireCode(t, gpuring.ErrClosed, rig.Receive(t, waited))
			}))
		})
	}
}

func TestCallsFailOnAClosedDevice(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		calls := laterCalls(c)
		require.NoError(t, c.Device.Close(rig.Context(t)))
		for name, call := range calls {
			requireCode(t, gpuring.ErrClosed, call(), name)
		}
		rig.Receive(t, c.Device.Done())
		c.Device.Poison(errors.New("too late"))
		requireCode(t, gpuring.ErrClosed, c.Device.Health().Err)
		require.False(t, c.Device.Stats().Lost)
	})
}

func TestCloseOfADeadDeviceFreesNothing(t *testing.T) {
	rig.Each(t, onBothLoops(gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		out, word := c.Words(1)
		require.NoError(t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, 0, out.Addr(), 7))
		before, _ := c.Live()
		cause := errors.New("given up")
		c.Device.Poison(cause)
		require.NoError(t, out.Free())
		require.NoError(t, s.Close())
		for range 2 {
			require.NoError(t, c.Device.Close(rig.Context(t)))
		}
		require.ErrorIs(t, c.Device.Err(), cause)
		after, _ := c.Live()
		require.Equal(t, before, after)
		if open(); c.Kind != rig.Sim { // the simulated device stops when it is closed
			rig.Eventually(t, "the work wrote its memory", func() bool { return word[0].Load() == kernels.Mix(7) })
		}
	}))
}

// Work, a word and a bell are all still queued when everything is closed.
func TestLateWorkTouchesNothingThatWasFreedOrReused(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		if c.Kind == rig.Sim {
			t.Skip("the simulated device stops when it is closed")
		}
		out, word := c.Words(1)
		scratch, s := got(c.Device.Alloc(8)), c.Stream()
		require.NoError(t, c.markAndWait(s, c.point("flag")))
		open := c.Gate(s)
		result := c.await(context.Background(), c.Mark(s, c.point("bell")))
		if c.Control != nil {
			symbol := []string{"cuLaunchHostFunc", "hipLaunchHostFunc"}[c.Kind.Vendor()]
			rig.Eventually(t, "the bell was queued", func() bool { return c.Control.Calls(symbol) > 0 })
		}
		c.Mark(s, c.point("flag"))
		require.NoError(t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(3*time.Millisecond), scratch.Addr(), 7))
		require.NoError(t, s.Copy(out, scratch))
		before, _ := c.Live()
		require.NoError(t, c.Reactor.Close(rig.Context(t)))
		requireCode(t, gpuring.ErrClosed, rig.Receive(t, result))
		require.NoError(t, scratch.Free())
		after, _ := c.Live()
		require.Equal(t, before.Allocations, after.Allocations)

		var reused [16]int // they get the numbers that were just closed
		for i := range reused {
			reused[i] = got(unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC))
		}
		open()
		rig.Eventually(t, "the work wrote its memory", func() bool { return word[0].Load() == kernels.Mix(7) })
		for _, fd := range reused {
			assert.ErrorIs(t, errOf(unix.Read(fd, make([]byte, 8))), unix.EAGAIN, "a late bell wrote descriptor %d", fd)
			require.NoError(t, unix.Close(fd))
		}
	}))
}

func TestClosedStreamsWorkStillRuns(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		out, word := c.Words(1)
		s, open := c.gated()
		require.NoError(t, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, 0, out.Addr(), 7))
		require.NoError(t, s.Close())
		require.Zero(t, c.Device.Stats().Streams)
		open()
		rig.Eventually(t, "the work wrote its memory", func() bool { return word[0].Load() == kernels.Mix(7) })
	})
}

// requireNothingFreed leaves out the buffer in whose free a release waits for work that has no mark.
func (c *scene) requireNothingFreed(before standin.Counts) {
	rig.Eventually(c.t, "every allocation was still there", func() bool {
		after, _ := c.Live()
		if c.Control != nil {
			after.Allocations -= c.Control.Holding()
		}
		return after.Allocations == before.Allocations
	})
}

func TestADeviceThatIsClosedWhileItsWorkRunsIsReleasedWhenThatEnds(t *testing.T) {
	for _, stream := range []string{"open", "closed", "adopted", "adopted and closed", "adopted raw"} {
		t.Run(stream, func(t *testing.T) {
			eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
				if c.Kind == rig.Sim {
					t.Skip("the simulated device stops when it is closed")
				}
				goroutines := goleak.IgnoreCurrent()
				scratch, s := got(c.Device.Alloc(8)), c.Stream()
				if stream == "adopted raw" { // so the device's Close may not record on it
					s = got(c.Device.Adopt(s.Handle()))
				} else if strings.HasPrefix(stream, "adopted") {
					s = got(c.Device.Adopt(0))
				}
				gate := got(c.Device.AllocHost(8))
				require.NoError(t, s.Launch(c.Kernel(kernels.Gate), gpu.Shape{}, gate.Addr(), uint64(rig.Patience)))
				require.NoError(t, s.Fill(scratch, 1))
				if strings.HasSuffix(stream, "closed") {
					require.NoError(t, s.Close())
				}
				before, _ := c.Live()
				require.NoError(t, c.Device.Close(rig.Context(t)))
				c.requireNothingFreed(before)
				rig.UntilStack(t, "the release waited", "gpu.(*Device).release(")

				(*atomic.Uint64)(unsafe.Pointer(&gate.Bytes()[0])).Store(1)
				require.NoError(t, gate.Free())
				rig.Eventually(t, "the release ended", func() bool { return goleak.Find(goroutines) == nil })
				requireNothingLive(t, c.Rig)
			})
		})
	}
}

func TestStreamsThatComeAndGoHoldLittle(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		c := newScene(t, kind, everyWay[0], gpu.Options{Plan: plan.MustParse("flag")})
		require.NoError(t, c.Stream().Close())
		before, _ := c.Live() // the driver may keep a few idle streams
		for range 600 {       // more than a page has words
			s := c.Stream()
			require.NoError(t, c.markAndWait(s))
			require.NoError(t, s.Close())
		}
		live, _ := c.Live()
		require.Equal(t, before.Streams, live.Streams)
		require.Equal(t, 1, live.Allocations)
		require.Less(t, live.Events, 10)
	})
}

func TestHostBuffersOutliveTheirDevice(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		b, s := got(c.Device.AllocHost(4)), c.Stream()
		require.NoError(t, errors.Join(s.Fill(b, 9), s.Sync(rig.Context(t)), c.Reactor.Close(rig.Context(t))))
		require.Equal(t, []byte{9, 9, 9, 9}, b.Bytes())
		require.NoError(t, errors.Join(b.Free(), b.Free()))
		requireNothingLive(t, c.Rig)
	})
}

// useEverything takes one of all that a device can hold, and leaves the GPU idle.
func useEverything(t *testing.T, c *scene) {
	ctx := rig.Context(t)
	own, closed := c.Stream(), c.Stream()
	memory, pinned := got(c.Device.Alloc(64)), got(c.Device.AllocHost(64))
	graph := got(own.Capture(func() error { return own.Copy(pinned, memory) }))
	require.NoError(t, own.LaunchGraph(graph))
	for _, s := range []*gpu.Stream{own, closed, got(c.Device.Adopt(0))} {
		for _, text := range []string{"auto", "flag", "bell:backstop_us=2000", "block"} {
			c.Busy(s, 500*time.Microsecond)
			require.NoError(t, rig.Receive(t, c.await(ctx, c.Mark(s, c.point(text)))))
		}
	}
	c.Busy(own, 3*time.Millisecond) // long enough to stall
	require.NoError(t, own.Sync(ctx))
	c.Mark(own)
	require.NoError(t, errors.Join(closed.Close(), pinned.Free()))
}

func TestCloseLeavesNothing(t *testing.T) {
	held := func() (descriptors, rings int) {
		return len(got(os.ReadDir("/proc/self/fd"))), strings.Count(string(got(os.ReadFile("/proc/self/maps"))), "io_uring")
	}
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		if !child.Is(t, nil) {
			return
		}
		cycle := func() {
			for _, w := range everyWay {
				c := newScene(t, kind, w, gpu.Options{StallAfter: time.Millisecond})
				useEverything(t, c)
				require.NoError(t, c.Reactor.Close(rig.Context(t)))
				requireNothingLive(t, c.Rig)
			}
		}
		goroutines := goleak.IgnoreCurrent()
		cycle() // the runtime and the driver keep what they open at first use
		descriptors, rings := held()
		cycle()
		goleak.VerifyNone(t, goroutines)
		descriptorsAfter, ringsAfter := held()
		if t.Logf("descriptors: %d, then %d", descriptors, descriptorsAfter); kind.Real() {
			// The driver may open a few of its own, but not one for each reactor.
			require.Less(t, descriptorsAfter-descriptors, len(everyWay)/2)
		} else {
			require.Equal(t, descriptors, descriptorsAfter)
		}
		require.Equal(t, rings, ringsAfter)
	})
}

func TestCloseRacesWithEveryCall(t *testing.T) {
	for name, closeIt := range closers {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, func(t *testing.T, kind rig.Kind) {
				for round := range 6 {
					c := newScene(t, kind, way{"seated", []string{"io-uring", "epoll"}[round%2]}, gpu.Options{})
					s, ctx := c.Stream(), rig.Context(t)
					var owed, steps atomic.Int64
					var wg sync.WaitGroup
					for i, text := range []string{"auto", "flag", "bell:backstop_us=500", "block"} {
						point := c.point(text)
						wg.Go(func() {
							var err error
							for err == nil {
								err = racingStep(ctx, c, s, point, (i+round)%2 == 0, &owed)
								steps.Add(1)
							}
							assert.ErrorIs(t, err, gpuring.ErrClosed)
						})
					}
					rig.Eventually(t, "the callers were busy", func() bool { return steps.Load() > int64(4*round) })
					require.NoError(t, closeIt(ctx, s))
					wg.Wait()
					require.NoError(t, c.Reactor.Close(ctx))
					rig.Eventually(t, "each callback ran once", func() bool { return owed.Load() == 0 })
				}
			})
		})
	}
}

func racingStep(ctx context.Context, c *scene, s *gpu.Stream, point *gpu.Point, blocks bool, owed *atomic.Int64) error {
	if err := s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(50*time.Microsecond), 0, 0); err != nil {
		return err
	}
	m, err := s.Mark(point)
	if err != nil {
		return err
	}
	if m.OnDone(func(error) { owed.Add(-1) }) == nil {
		owed.Add(1)
	}
	if blocks {
		return m.Wait(ctx)
	}
	return <-m.Chan()
}

func TestAClosedStreamThatNeverFinishesStopsNoReclaiming(t *testing.T) {
	rig.EachInjectable(t, inWays(everyWay[:1], gpu.Options{}, func(t *testing.T, c *scene) {
		const stuck = 5
		for range stuck {
			s, _ := c.gated()
			require.NoError(t, s.Close())
		}
		before, _ := c.Live()
		for range 300 {
			s := c.Stream()
			require.NoError(t, c.Mark(s).Wait(rig.Context(t)))
			require.NoError(t, s.Close())
		}
		after, _ := c.Live()
		require.Less(t, after.Events-before.Events, 50)
	}))
}
