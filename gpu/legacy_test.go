package gpu_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// These tests are about waits on CUDA's legacy default stream, which take a thread in place of an event.

func (c *scene) syncs() int {
	syncer, _ := core.Driver(c.Device).(driver.Syncer)
	return syncer.Syncs()
}

func (c *scene) untilSyncs(n int) {
	rig.Eventually(c.t, "so many threads were left in the driver", func() bool { return c.syncs() == n })
}

func TestAWaitOnTheDefaultStreamCoversBlockingStreamsAndOrdersNone(t *testing.T) {
	for _, own := range []string{"no work", "work of its own"} {
		t.Run(own, func(t *testing.T) {
			eachSync(t, true, func(t *testing.T, p *program, sync syncer) {
				a, b, openOwn := p.stream(blocking), p.stream(blocking), func() {}
				if own != "no work" {
					openOwn = p.hold(0)
				}
				open := p.hold(a)
				result := sync(0)
				p.hold(b)()
				openOwn()
				p.untilIdle(b)
				require.Empty(t, result)
				open()
				require.NoError(t, rig.Receive(t, result))
			})
		})
	}
}

func TestTheFirstWaitOnTheDefaultStreamHoldsUpNoLaunch(t *testing.T) {
	for form, sync := range syncs {
		t.Run(form, func(t *testing.T) {
			eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
				c.needsCUDA()
				p, ctx := c.program(), rig.Context(t)
				a, b := p.stream(blocking), p.stream(blocking)
				p.fillPool()
				open := p.hold(a)
				d := got(devices.Native(c.Reactor, c.Kind.Vendor(), c.Library, 0, gpu.Options{}))
				result := inBackground(func() error { return sync(ctx, got(d.Adopt(0))) })
				rig.Eventually(t, "the wait had lasted", func() bool { return d.Stats().OldestWait > 50*time.Millisecond })
				p.hold(b)()
				p.untilIdle(b)
				require.Empty(t, result)
				open()
				require.NoError(t, errors.Join(rig.Receive(t, result), d.Close(ctx)))
			})
		})
	}
}

func TestAWaitOnTheDefaultStreamSleepsAndLeavesTheFlagsAsTheyWere(t *testing.T) {
	const schedule = 7
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p, s := c.program(), got(c.Device.Adopt(0))
		flags := func() (flags uint32) {
			p.thread.Do(func() { require.NoError(t, p.engine.Call("cuCtxGetFlags", &flags)) })
			return flags
		}
		first, spun := flags(), 0
		if c.Control != nil {
			spun = c.Control.Spun()
		}
		for _, want := range []uint32{first&^schedule | 1, first&^schedule | 2, first&^schedule | 4, first} {
			p.thread.Do(func() { require.NoError(t, p.engine.Call("cuCtxSetFlags", int(want))) })
			open := p.hold(0)
			m := got(core.BeginSync(s, nil, wait.Later))
			core.Track(s).Flush() // in case its helper got no processor in time
			c.untilSyncs(1)
			require.Equal(t, want, flags())
			open()
			require.NoError(t, m.Wait(rig.Context(t)))
			c.untilSyncs(0)
		}
		require.True(t, c.Control == nil || c.Control.Spun() == spun)
	})
}

func TestAWaitOnTheDefaultStreamEndsWithItsWorkUnderEveryPlan(t *testing.T) {
	for _, text := range everyPlan {
		for form, sync := range syncs {
			t.Run(text+"/"+form, func(t *testing.T) {
				eachScene(t, gpu.Options{Plan: plan.MustParse(text)}, func(t *testing.T, c *scene) {
					c.needsCUDA()
					p, s, ctx := c.program(), got(c.Device.Adopt(0)), rig.Context(t)
					require.NoError(t, c.markAndWait(s)) // which gives it a word or a side stream
					open := p.hold(0)
					result := inBackground(func() error { return sync(ctx, s) })
					rig.Eventually(t, "the wait had lasted", func() bool { return c.Device.Stats().OldestWait > 20*time.Millisecond })
					c.untilSyncs(1)
					require.Empty(t, result)
					p.hold(0)
					open()
					require.NoError(t, rig.Receive(t, result))
				})
			})
		}
	}
}

func TestWaitsOnTheDefaultStreamThatAreGivenUpTakeFewThreads(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p, s := c.program(), got(c.Device.Adopt(0))
		giveUp := func(form string) {
			for range 300 {
				ctx, cancel := context.WithTimeout(context.Background(), 0)
				require.ErrorIs(t, syncs[form](ctx, s), gpuring.ErrTimeout)
				cancel()
			}
		}
		openFirst := p.hold(0)
		giveUp("timed")
		require.LessOrEqual(t, c.syncs(), 10)
		m := got(core.BeginSync(s, nil, wait.Later))
		core.Track(s).Flush()
		open := p.hold(0)
		giveUp("later")
		require.LessOrEqual(t, c.syncs(), 34)
		openFirst()
		require.NoError(t, m.Wait(rig.Context(t)), "it covers nothing that followed")

		result := inBackground(func() error { return s.Sync(context.Background()) })
		rig.Eventually(t, "the wait had lasted", func() bool { return c.Device.Stats().OldestWait > 20*time.Millisecond })
		require.Empty(t, result)
		open()
		require.NoError(t, rig.Receive(t, result))
		c.untilSyncs(0)
	})
}

func TestALaterWaitOnTheDefaultStreamCoversNothingThatFollows(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		p, s := c.program(), got(c.Device.Adopt(0))
		open := p.hold(0)
		for range 12 {
			m := got(core.BeginSync(s, nil, wait.Later))
			core.Track(s).Flush()
			next := p.hold(0)
			open()
			require.NoError(t, m.Wait(rig.Context(t)))
			open = next
		}
	})
}

func TestAWaitOnTheDefaultStreamIsCancelledThoughItsQueueFills(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		p, s := c.program(), got(c.Device.Adopt(0))
		open := p.hold(0)
		ctx, cancel := context.WithCancel(rig.Context(t))
		result := inBackground(func() error { return s.Sync(ctx, gpu.Expect(time.Second)) }) // so that it keeps asking
		c.untilSyncs(1)
		filled := inBackground(func() (err error) {
			p.thread.Do(func() {
				for i := 0; i < 2048 && err == nil; i++ {
					err = p.engine.Launch(0, uintptr(core.Function(c.Kernel(kernels.Busy))), 0, 0, 0)
				}
			})
			return err
		})
		rig.Eventually(t, "the wait had lasted", func() bool { return c.Device.Stats().OldestWait > 200*time.Millisecond })
		cancel()
		requireCode(t, gpuring.ErrCancelled, rig.Receive(t, result))
		require.NoError(t, rig.Receive(t, inBackground(s.Close)))
		open()
		require.NoError(t, rig.Receive(t, filled))
	})
}

func TestAClosedDeviceKeepsItsContextForAThreadInTheDriver(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		if c.needsCUDA(); c.Control == nil {
			t.Skip("only a stand-in counts calls")
		}
		const release = "cuDevicePrimaryCtxRelease_v2"
		open := c.program().hold(0)
		d, before := got(devices.Native(c.Reactor, c.Kind.Vendor(), c.Library, 0, gpu.Options{})), c.Control.Calls(release)
		s := got(d.Adopt(0))
		got(core.BeginSync(s, nil, wait.Later))
		core.Track(s).Flush()
		require.NoError(t, d.Close(rig.Context(t)))
		require.Equal(t, before, c.Control.Calls(release))
		open()
		rig.Eventually(t, "it was released", func() bool { return c.Control.Calls(release) > before })
	})
}

// The program may destroy that context as soon as the wait has returned.
func TestAWaitOnAnotherContextsDefaultStreamStaysUntilTheFlagsAreBack(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		if c.needsCUDA(); c.Control == nil {
			t.Skip("only a stand-in can be held up at will")
		}
		engine, thread := c.Engine()
		var s *gpu.Stream
		word, words := c.Words(1)
		defer words[0].Store(1)
		thread.Do(func() {
			got(engine.NewContext(0))
			s = got(c.Device.Adopt(0))
			require.NoError(t, engine.Launch(0, got(engine.Kernel([]byte{0}, kernels.Gate)), word.Addr(), uint64(2*rig.Patience)))
		})
		c.Control.Hang("cuCtxSetFlags")
		defer c.Control.Unhang("cuCtxSetFlags")
		ctx, cancel := context.WithCancel(rig.Context(t))
		result := inBackground(func() (err error) {
			thread.Do(func() { err = s.Sync(ctx) })
			return err
		})
		rig.Eventually(t, "its helper was in the driver", func() bool { return c.Control.Hung("cuCtxSetFlags") > 0 })
		cancel()
		rig.UntilStack(t, "the wait stayed", "(*Track).giveUp(", "(*Cond).Wait(")
		c.Control.Unhang("cuCtxSetFlags")
		requireCode(t, gpuring.ErrCancelled, rig.Receive(t, result))
		require.Equal(t, 1, c.syncs())
	})
}
