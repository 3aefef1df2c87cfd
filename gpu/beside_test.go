package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// These tests are about what else goes on while a helper is held up, or after many waits were given up.

func TestCloseOfAStreamThatCannotBeDestroyedDoesNotWaitForItsHelper(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p, other, before := c.program(), c.Stream(), c.Device.Stats().Streams
		var streams []*gpu.Stream
		for range 6 { // more than the calls that may block at once
			streams = append(streams, got(c.Device.Adopt(0)), got(c.Device.AllStreams()))
		}
		open := p.hold(0)
		end := c.Obstruct(other, rig.Freeing)
		for _, s := range streams {
			requireCode(t, gpuring.ErrTimeout, s.Sync(briefly(t)))
		}
		for _, s := range streams {
			require.NoError(t, rig.Receive(t, inBackground(s.Close)))
		}
		open()
		end()
		rig.Eventually(t, "they were let go", func() bool { return c.Device.Stats().Streams == before })
	})
}

func TestAHelperThatIsHeldUpBesideACopyIsNoStuckDriver(t *testing.T) {
	const stuckAfter = 200 * time.Millisecond
	eachScene(t, gpu.Options{StuckAfter: stuckAfter}, func(t *testing.T, c *scene) {
		p, other := c.program(), c.Stream()
		raw := p.stream(nonBlocking)
		open, m := p.hold(raw), c.Mark(got(c.Device.Adopt(raw)))
		defer c.Obstruct(other, rig.PageableCopy)()
		result := inBackground(func() error { return m.Wait(rig.Context(t)) })
		rig.UntilStack(t, "the helper was held up", "(*source).Clear(")
		open()
		require.NoError(t, rig.Receive(t, result))
		require.NoError(t, c.Reactor.After(stuckAfter).Wait(rig.Context(t)))
		require.NoError(t, c.Device.Health().Err)
	})
}

func TestWorkThatManyWaitsGaveUpOnIsReleasedWhenItEnds(t *testing.T) {
	for _, closing := range []string{"the stream first", "the device alone"} {
		t.Run(closing, func(t *testing.T) {
			eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
				if c.Control == nil {
					t.Skip("only a stand-in counts what is live")
				}
				engine, thread := c.Engine()
				var raw uintptr
				thread.Do(func() { raw = got(engine.NewStream()) })
				got(c.Device.Alloc(8))
				s := got(c.Device.Adopt(raw))
				giveUp := func(waits int) {
					for range waits {
						ctx, cancel := context.WithTimeout(context.Background(), 0)
						requireCode(t, gpuring.ErrTimeout, s.Sync(ctx))
						cancel()
					}
				}
				openFirst := c.Gate(s)
				giveUp(100)
				open := c.Gate(s)
				giveUp(10)
				openFirst()
				if closing == "the stream first" {
					require.NoError(t, s.Close())
				}
				before, _ := c.Live()
				require.NoError(t, c.Device.Close(rig.Context(t)))
				c.requireNothingFreed(before)
				open()
				rig.Eventually(t, "it was released", func() bool { live, _ := c.Live(); return live.Modules == 0 })
			})
		})
	}
}

func TestALaterWaitCoversNothingThatFollowsHoweverManyWereGivenUp(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p := c.program()
		raw := p.stream(nonBlocking)
		s, open := got(c.Device.Adopt(raw)), p.hold(raw)
		for range 1500 { // more than the stream's queue holds
			ctx, cancel := context.WithTimeout(context.Background(), 0)
			requireCode(t, gpuring.ErrTimeout, s.Sync(ctx))
			cancel()
		}
		m := got(core.BeginSync(s, nil, wait.Later))
		core.Track(s).Flush() // in case its helper got no processor in time
		p.hold(raw)
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
	})
}

func TestAnUntimedWaitForAMarkEndsBesideAFullQueue(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		owner := c.Stream()
		open, m := c.Gate(owner), c.Mark(got(c.Device.Adopt(owner.Handle())))
		defer c.Obstruct(owner, rig.FullQueue)()
		result := inBackground(func() error { return m.Wait(context.Background()) })
		rig.Eventually(t, "the wait had lasted", func() bool { return c.Device.Stats().OldestWait > 50*time.Millisecond })
		open()
		require.NoError(t, rig.Receive(t, result))
	})
}

func TestWaitsThatAreGivenUpFillNoQueueUnderAnyPlan(t *testing.T) {
	for _, park := range []string{"auto", "poll", "flag", "bell", "block"} {
		t.Run(park, func(t *testing.T) {
			eachScene(t, gpu.Options{Plan: plan.MustParse(park)}, func(t *testing.T, c *scene) {
				s := c.Stream()
				require.NoError(t, c.markAndWait(s))
				defer c.Gate(s)()
				gone, cancel := context.WithCancel(context.Background())
				cancel()
				require.NoError(t, rig.Receive(t, inBackground(func() error {
					for range 1500 { // more than the stream's queue holds
						if err := syncs["later"](gone, s); !errors.Is(err, gpuring.ErrCancelled) {
							return fmt.Errorf("the wait was not cancelled: %w", err)
						}
					}
					return s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(0), uint64(0), uint64(0))
				})))
			})
		})
	}
}

func TestAFaultEndsNoWaitWhileACallHasItsRawHandle(t *testing.T) {
	for driver, stuckAfter := range map[string]time.Duration{"answers": time.Hour, "is given up": time.Hour, "is stuck": 100 * time.Millisecond} {
		t.Run(driver, func(t *testing.T) {
			rig.EachInjectable(t, inWays(everyWay[:1], gpu.Options{StuckAfter: stuckAfter}, func(t *testing.T, c *scene) {
				c.needsCUDA()
				p := c.program()
				raw := p.stream(nonBlocking)
				s := got(c.Device.Adopt(raw))
				p.hold(raw)
				c.Control.Hang("cuStreamQuery")
				defer c.Control.Unhang("cuStreamQuery")
				result := inBackground(func() error { return s.Sync(rig.Context(t)) })
				rig.Eventually(t, "the helper was in the driver", func() bool { return c.Control.Hung("cuStreamQuery") > 0 })
				c.Control.Fault(0, 700)
				_, err := c.Device.NewStream()
				requireCode(t, gpuring.ErrDeviceLost, err)
				if driver != "is stuck" {
					require.NoError(t, core.Track(s).Err())
				}
				switch driver {
				case "answers":
					c.Control.Unhang("cuStreamQuery")
				case "is given up":
					c.Device.Poison(errors.New("no patience"))
				}
				requireCode(t, gpuring.ErrDeviceLost, rig.Receive(t, result))
				require.Error(t, core.Track(s).Err())
			}))
		})
	}
}

// fillPool makes streams until CUDA has no room for another. It finds the end of the pool by the call that waits.
func (p *program) fillPool() {
	const enlargedBy = 43
	timer := p.Stream()
	p.Busy(timer, 300*time.Millisecond)
	for m := p.Mark(timer); !got(m.Poll()); {
		p.stream(nonBlocking)
	}
	for range enlargedBy - 1 {
		p.stream(nonBlocking)
	}
}

func TestNoWaitHoldsUpTheProgramByMakingAStream(t *testing.T) {
	for name, o := range map[string]gpu.Options{"a bell": {}, "a probe": {StallAfter: 10 * time.Millisecond}} {
		t.Run(name, func(t *testing.T) {
			eachScene(t, o, func(t *testing.T, c *scene) {
				c.needsCUDA()
				p, other, s := c.program(), c.Stream(), c.Stream()
				p.fillPool()
				open := p.hold(s.Handle())
				result := inBackground(func() error { return s.Sync(rig.Context(t)) })
				rig.Eventually(t, "the wait had lasted", func() bool { return c.Device.Stats().OldestWait > 200*time.Millisecond })
				require.NoError(t, rig.Receive(t, inBackground(func() error { return c.markAndWait(other) })))
				require.True(t, name != "a bell" || gpu.HasSideStream(s))
				open()
				require.NoError(t, rig.Receive(t, result))
			})
		})
	}
}

func TestAdoptedStreamsThatComeAndGoKeepGettingBells(t *testing.T) {
	eachScene(t, gpu.Options{EngineStreams: 1}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p := c.program()
		raw := p.stream(nonBlocking)
		for range c.Device.Info().Queues/2 + 1 { // more than were reserved
			s, open := got(c.Device.Adopt(raw)), p.hold(raw)
			result := inBackground(func() error { return s.Sync(rig.Context(t)) })
			rig.Eventually(t, "it had a bell", func() bool { return gpu.HasSideStream(s) })
			open()
			require.NoError(t, errors.Join(rig.Receive(t, result), s.Close()))
		}
	})
}

func TestADeviceThatIsOpenedWhileKernelsRunHoldsUpNoLaunch(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p, e := c.program(), c.event()
		own, other := c.Stream(), p.stream(nonBlocking)
		p.fillPool()
		open := p.hold(own.Handle())
		e.record(own)
		d := got(devices.Native(c.Reactor, c.Kind.Vendor(), c.Library, 0, gpu.Options{StallAfter: 10 * time.Millisecond}))
		streams := []*gpu.Stream{got(d.Adopt(own.Handle())), got(d.AdoptEvent(uintptr(e.raw))), got(d.AllStreams())}
		for _, s := range streams {
			requireCode(t, gpuring.ErrTimeout, s.Sync(briefly(t)))
		}
		result := inBackground(func() error { return streams[0].Sync(rig.Context(t)) })
		rig.Eventually(t, "the wait had lasted", func() bool { return d.Stats().OldestWait > 200*time.Millisecond })
		p.hold(other)()
		p.untilIdle(other)
		require.Empty(t, result)
		open()
		require.NoError(t, errors.Join(rig.Receive(t, result), d.Close(rig.Context(t))))
	})
}
