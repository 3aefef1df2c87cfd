package gpu_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestAfterOrdersStreamsOnTheDevice(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		copies, between := c.Stream(), got(c.Device.Alloc(8))
		out, word := c.Words(1)
		for i, text := range append(shortPlans, "event", "closed") {
			compute, e := c.Stream(), c.event()
			open := c.Gate(compute)
			require.NoError(t, compute.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, uint64(time.Millisecond), between.Addr(), uint64(i)))
			var m gpu.Mark
			switch text {
			case "event":
				e.record(compute)
				m = c.Mark(e.adopt())
			case "closed":
				m = c.Mark(compute)
			default:
				m = c.Mark(compute, c.point(text))
			}
			require.NoError(t, errors.Join(copies.After(m), copies.Copy(out, between)))
			if text == "closed" {
				require.NoError(t, compute.Close())
			}
			c.requireCovers(copies, open)
			require.Equal(t, kernels.Mix(uint64(i)), word[0].Load(), text)
			require.NoError(t, compute.Close())
		}
	})
}

func TestAfterRefusesWhatItCannotOrder(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, other := c.Stream(), c.Stream()
		requireCode(t, gpuring.ErrInvalid, s.After(gpu.Mark{}))
		second := c.second()
		requireCode(t, gpuring.ErrInvalid, s.After(second.Mark(second.Stream())))

		ended := c.Mark(other)
		require.NoError(t, ended.Wait(rig.Context(t)))
		open := c.Gate(other)
		pending := c.Mark(other)
		graph := got(s.Capture(func() error {
			requireCode(t, gpuring.ErrCapturing, s.After(pending))
			requireCode(t, gpuring.ErrCapturing, s.After(ended))
			c.Busy(s, 0)
			return nil
		}))
		require.NoError(t, other.Close())
		requireCode(t, gpuring.ErrClosed, s.After(pending))
		require.NoError(t, errors.Join(s.After(ended), s.LaunchGraph(graph), s.Sync(rig.Context(t))))
		open()
	})
}

// The mark ends, and its stream makes another, between After's look and its call.
func TestAfterNeverWaitsForLaterWork(t *testing.T) {
	c := newScene(t, rig.Sim, everyWay[0], gpu.Options{})
	for _, closes := range []bool{false, true} {
		s, waiting := c.Stream(), c.Stream()
		m := c.Mark(s)
		require.NoError(t, sim.Intercept(c.Device, func(call string) error {
			if call == "After" {
				require.NoError(t, m.Wait(rig.Context(t)))
				if closes {
					require.NoError(t, s.Close())
					s = c.Stream()
				}
				got(sim.Hold(s))
				c.Mark(s)
			}
			return nil
		}))
		require.NoError(t, waiting.After(m))
		done, err := c.Mark(waiting).Poll()
		require.True(t, done && err == nil)
	}
}

func TestAfterAllocatesNothing(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, other := c.Stream(), c.Stream()
		m := c.Mark(s) // nobody looks, so it stays pending
		require.Zero(t, allocs.Warm(50, func() { got(0, other.After(m)) }))
	})
}

func TestDelayedWritesShowEachMissingDependency(t *testing.T) {
	for _, missing := range []string{"none", "upload", "compute", "readback"} {
		v := newVirtualScene(t, gpu.Options{})
		require.NoError(t, sim.DelayWrites(v.Device, 100*time.Microsecond))
		double := got(sim.NewKernel(v.Device, "double", func(_ gpu.Shape, args []uint64) time.Duration {
			got(sim.Memory(v.Device, args[0], 1))[0] *= 2
			return time.Millisecond
		}))
		in, out, work := got(v.AllocHost(1)), got(v.AllocHost(1)), got(v.Alloc(1))
		copies, compute := got(v.NewStream()), got(v.NewStream())
		in.Bytes()[0] = 21

		require.NoError(t, copies.Copy(work, in))
		if missing != "upload" {
			require.NoError(t, compute.After(got(copies.Mark())))
		}
		require.NoError(t, compute.Launch(double, gpu.Shape{}, work.Addr()))
		if missing != "compute" {
			require.NoError(t, copies.After(got(compute.Mark())))
		}
		require.NoError(t, copies.Copy(out, work))
		if missing != "readback" {
			v.advance(2 * time.Millisecond)
		}
		require.Equal(t, missing == "none", out.Bytes()[0] == 42, missing)
	}
}

func TestEventsWaitsGoOnWhileAnAfterOfItIsBlocked(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		e, full := c.event(), c.Stream()
		e.record(s)
		m := c.Mark(e.adopt())
		end := c.Obstruct(full, rig.FullQueue)
		followed := inBackground(func() error { return full.After(m) })
		if c.Control != nil {
			rig.Eventually(t, "After waits for room", func() bool { return c.Control.Holding() == 2 })
		}
		open()
		require.NoError(t, m.Wait(rig.Context(t)))
		if c.Control != nil {
			require.Empty(t, followed, "the wait ended only once the queue had room")
		}
		end()
		require.NoError(t, rig.Receive(t, followed))
	})
}
