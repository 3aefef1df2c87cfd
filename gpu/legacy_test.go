package gpu_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// These tests are about waits on CUDA's legacy default stream, which take a thread in place of an event.

func (c *scene) syncs() int {
	syncer, _ := core.Driver(c.Device).(driver.Syncer)
	here, _ := syncer.Syncs(1)
	return here
}

func beginLater(s *gpu.Stream) gpu.Mark {
	defer core.Track(s).Flush() // in case its helper got no processor in time
	return got(core.BeginSync(s, nil, wait.Later))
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
			m := beginLater(s)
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
		require.LessOrEqual(t, c.syncs(), 8)
		m := beginLater(s)
		open := p.hold(0)
		giveUp("later")
		require.LessOrEqual(t, c.syncs(), 32)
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
			m := beginLater(s)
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
		beginLater(s)
		require.NoError(t, d.Close(rig.Context(t)))
		require.Equal(t, before, c.Control.Calls(release))
		open()
		rig.Eventually(t, "it was released", func() bool { return c.Control.Calls(release) > before })
	})
}

// ownContext is a program's context, whose default stream has work until the test ends.
type ownContext struct {
	*program
	handle standin.Context
	s      *gpu.Stream
}

func eachOwnContext(t *testing.T, fn func(*testing.T, ownContext)) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		if c.needsCUDA(); c.Control == nil {
			t.Skip("a GPU runs one context at a time, and cannot be held up at will")
		}
		o := ownContext{program: &program{scene: c}}
		o.engine, o.thread = c.Engine()
		word, words := c.Words(1)
		defer words[0].Store(1)
		o.thread.Do(func() {
			o.handle, o.s = got(o.engine.NewContext(0)), got(c.Device.Adopt(0))
			require.NoError(t, o.engine.Launch(0, got(o.engine.Kernel([]byte{0}, kernels.Gate)), word.Addr(), uint64(2*rig.Patience)))
		})
		fn(t, o)
	})
}

func (o ownContext) begin() (m gpu.Mark) {
	o.thread.Do(func() { m = beginLater(o.s) })
	return m
}

// The program may destroy that context as soon as the wait has returned.
func TestAWaitOnAnotherContextsDefaultStreamStaysUntilTheFlagsAreBack(t *testing.T) {
	eachOwnContext(t, func(t *testing.T, o ownContext) {
		o.Control.Hang("cuCtxSetFlags")
		defer o.Control.Unhang("cuCtxSetFlags")
		ctx, cancel := context.WithCancel(rig.Context(t))
		result := inBackground(func() (err error) {
			o.thread.Do(func() { err = o.s.Sync(ctx) })
			return err
		})
		rig.Eventually(t, "its helper was in the driver", func() bool { return o.Control.Hung("cuCtxSetFlags") > 0 })
		cancel()
		rig.UntilStack(t, "the wait stayed", "(*Track).giveUp(", "(*Cond).Wait(")
		o.Control.Unhang("cuCtxSetFlags")
		requireCode(t, gpuring.ErrCancelled, rig.Receive(t, result))
	})
}

func TestAContextThatIsDestroyedUnderASyncLosesNoDevice(t *testing.T) {
	eachOwnContext(t, func(t *testing.T, o ownContext) {
		m := o.begin()
		o.thread.Do(func() { require.NoError(t, o.engine.DestroyContext(o.handle)) })
		requireCode(t, gpuring.ErrForeignStream, m.Wait(rig.Context(t)))
		require.NoError(t, o.Device.Err())
	})
}

func TestTheThreadsOfOneContextsDefaultStreamTakeNoneFromAnother(t *testing.T) {
	eachOwnContext(t, func(t *testing.T, o ownContext) {
		p := o.scene.program()
		for range 40 {
			o.begin()
		}
		open := p.hold(0)
		m := beginLater(got(o.Device.Adopt(0)))
		p.hold(0)
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
	})
}

func TestWaitsThatJoinOneOnTheDefaultStreamTakeFewThreads(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		s, open := got(c.Device.Adopt(0)), c.program().hold(0)
		var callers sync.WaitGroup
		for range 64 {
			callers.Go(func() {
				for range 8 {
					ctx, cancel := context.WithTimeout(context.Background(), 100*time.Microsecond)
					assert.ErrorIs(t, s.Sync(ctx), gpuring.ErrTimeout)
					cancel()
				}
			})
		}
		callers.Wait()
		require.LessOrEqual(t, c.syncs(), 8)
		open()
		c.untilSyncs(0)
	})
}

func TestASyncThatACaptureRefusesIsMadeAgain(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		if c.needsCUDA(); c.Control == nil {
			t.Skip("only a stand-in can be held up at will")
		}
		p := c.program()
		captured, open := p.stream(blocking), p.hold(0)
		c.Control.Hang("cuCtxGetFlags")
		m := beginLater(got(c.Device.Adopt(0)))
		p.thread.Do(func() {
			require.NoError(t, p.engine.BeginCapture(captured, driver.CaptureGlobal))
			c.Control.Unhang("cuCtxGetFlags")
			c.untilSyncs(0)
			require.True(t, got(p.engine.EndCapture(captured)))
		})
		sets := c.Control.Calls("cuCtxSetFlags")
		c.Control.Hang("cuStreamQuery")
		defer c.Control.Unhang("cuStreamQuery")
		requireCode(t, gpuring.ErrTimeout, rig.Receive(t, inBackground(func() error { return m.Wait(briefly(t)) })))
		c.Control.Unhang("cuStreamQuery")
		rig.Eventually(t, "it was made again", func() bool { return !got(m.Poll()) && c.Control.Calls("cuCtxSetFlags") >= sets+2 })
		p.hold(0)
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
	})
}
