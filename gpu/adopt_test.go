package gpu_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

const perThread = 2

// programsEvent is an event that a Stream knows only by its handle.
type programsEvent struct {
	*scene
	raw     driver.Event
	destroy func() error
}

func (c *scene) event() programsEvent {
	raw, destroy, err := core.NewEvent(c.Device, driver.PlainEvent)
	require.NoError(c.t, err)
	return programsEvent{c, raw, destroy}
}

func (e programsEvent) record(s *gpu.Stream) {
	require.NoError(e.t, core.Submit(s, func(drv driver.Driver, h driver.Stream) error { return drv.Record(h, e.raw, 0, 0) }))
}

func (e programsEvent) adopt() *gpu.Stream { return got(e.Device.AdoptEvent(uintptr(e.raw))) }

func (c *scene) needsCUDA() {
	if c.Kind == rig.Sim || c.Kind.Vendor() != native.CUDA {
		c.t.Skip("only CUDA has contexts")
	}
}

// engineGate returns how the engine holds up a stream of the calling thread's context.
func (c *scene) engineGate(engine *standin.Outsider) func(raw uintptr) (open func()) {
	image, _ := kernels.Image("cuda") // a stand-in takes any
	if c.Kind == rig.HIP {
		image = got(kernels.Image("hip"))
	}
	gate := got(engine.Kernel(image, kernels.Gate))
	return func(raw uintptr) func() {
		b, word := c.Words(1)
		require.NoError(c.t, engine.Launch(raw, gate, b.Addr(), uint64(rig.Patience)))
		open := func() { word[0].Store(1) }
		c.t.Cleanup(open)
		return open
	}
}

// requireCovers checks that the waits of s last until open.
func (c *scene) requireCovers(s *gpu.Stream, open func(), options ...gpu.MarkOption) {
	c.t.Helper()
	m := c.Mark(s, options...)
	requirePending(c.t, m)
	result := c.await(rig.Context(c.t), m)
	open()
	require.NoError(c.t, rig.Receive(c.t, result))
}

func TestEventsMarkEndsWithTheEventAndNotWithItsStream(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, e := c.Stream(), c.event()
		marks := e.adopt()
		require.NoError(t, marks.Sync(rig.Context(t)), "it was never recorded")
		openThis := c.Gate(s)
		for _, text := range shortPlans {
			e.record(s)
			openNext := c.Gate(s)
			c.requireCovers(marks, openThis, c.point(text))
			requirePending(t, c.Mark(s))
			openThis = openNext
		}
	}))
}

func TestEventMayBeDestroyedOnceItsMarksHaveEndedOrItIsClosed(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, open := c.gated()
		finished, abandoned := c.event(), c.event()
		finished.record(s)
		c.Gate(s)
		abandoned.record(s)

		kept := finished.adopt()
		unawaited := c.Mark(kept)
		c.requireCovers(kept, open)
		require.NoError(t, errors.Join(finished.destroy(), unawaited.Wait(rig.Context(t))))

		closed := abandoned.adopt()
		requireCode(t, gpuring.ErrTimeout, closed.Sync(briefly(t)))
		result := c.await(rig.Context(t), c.Mark(closed))
		require.NoError(t, errors.Join(closed.Close(), abandoned.destroy()))
		requireCode(t, gpuring.ErrClosed, rig.Receive(t, result))
		require.NoError(t, errors.Join(c.Device.Health().Err, c.Device.Close(rig.Context(t))))
	}))
}

func TestEventIsAwaitedBesideCallsThatBlockTheDriver(t *testing.T) {
	for _, obstacle := range rig.Obstacles {
		t.Run(string(obstacle), func(t *testing.T) {
			eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
				s, open := c.gated()
				e := c.event()
				e.record(s)
				end := c.Obstruct(s, obstacle)
				marks := e.adopt()
				requireCode(t, gpuring.ErrTimeout, marks.Sync(briefly(t)))
				c.requireCovers(marks, open)
				require.NoError(t, marks.Close())
				if c.Control != nil { // the first gate's end lets one launch into a full queue, and the next is held
					rig.Eventually(t, "the call was still held", func() bool { return c.Control.Holding() > 0 })
				}
				end()
			})
		})
	}
}

func TestAllStreamsCoversEveryStreamAndNothingLater(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		all, err := c.Device.AllStreams()
		if c.Kind.Vendor() == native.HIP {
			requireCode(t, gpuring.ErrUnsupported, err)
			return
		}
		require.NoError(t, err)
		streams := []*gpu.Stream{c.Stream(), got(c.Device.Adopt(0))}
		for i, text := range shortPlans {
			s := streams[i%2]
			open, openLater := c.Gate(s), func() {}
			c.requireCovers(all, func() { openLater = c.Gate(s); open() }, c.point(text))
			openLater()
			require.NoError(t, all.Sync(rig.Context(t)))
		}
		c.Gate(streams[0])
		requireCode(t, gpuring.ErrTimeout, all.Sync(briefly(t)))
	}))
}

func TestEventsAndAllStreamsTakeOnlyMarks(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		requireCode(t, gpuring.ErrInvalid, errOf(c.Device.AdoptEvent(0)))
		streams, memory := []*gpu.Stream{c.event().adopt()}, got(c.Device.Alloc(8))
		if c.Kind.Vendor() != native.HIP {
			streams = append(streams, got(c.Device.AllStreams()))
		}
		for _, s := range streams {
			for i, err := range []error{
				s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, 0, 0, 0), s.Fill(memory, 0), s.Copy(memory, memory), s.After(c.Mark(s)),
				errOf(s.NewWord()), errOf(s.Capture(func() error { return nil })), errOf(core.Batch(s, nil, func(driver.Driver, driver.Stream) error { return nil })),
			} {
				requireCode(t, gpuring.ErrInvalid, err, i)
			}
			require.Zero(t, s.Handle())
		}
		require.NoError(t, c.Device.Close(rig.Context(t)))
		if live, known := c.Live(); known {
			require.Zero(t, live)
		}
	})
}

func TestFaultEndsTheWaitsOfEventsAndAllStreams(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		e := c.event()
		e.record(s)
		results := []<-chan error{c.await(rig.Context(t), c.Mark(e.adopt()))}
		if all, err := c.Device.AllStreams(); err == nil {
			results = append(results, c.await(rig.Context(t), c.Mark(all)))
		}
		c.Fault()
		for _, result := range results {
			requireCode(t, gpuring.ErrDeviceLost, rig.Receive(t, result))
		}
	}))
}

func TestWaitsCoverTheWorkOfTheProgramsOwnContext(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		c.needsCUDA()
		engine, thread := c.Engine()
		primary := got(c.Device.Adopt(0))
		thread.Do(func() {
			own := got(engine.NewContext(0))
			requireCode(t, gpuring.ErrForeignStream, primary.Sync(rig.Context(t)))
			gate, side := c.engineGate(engine), got(engine.NewStream())
			for _, raw := range []uintptr{0, perThread, side} {
				s := got(c.Device.Adopt(raw))
				require.Equal(t, max(raw, 1), s.Handle())
				open := gate(raw)
				requireCode(t, gpuring.ErrTimeout, s.Sync(briefly(t)))
				c.requireCovers(s, open)
				for _, text := range shortPlans {
					c.requireCovers(s, gate(raw), c.point(text))
				}
				require.NoError(t, s.Close())
			}
			c.requireCovers(got(c.Device.AllStreams()), gate(side))

			s, open := got(c.Device.Adopt(side)), gate(side)
			unseen, unmoved := c.Mark(s), got(got(c.Device.Adopt(side)).NewWord())
			open()
			require.NoError(t, errors.Join(engine.Call("cuStreamSynchronize", side), engine.DestroyContext(own)))
			requireCode(t, gpuring.ErrForeignStream, unseen.Wait(rig.Context(t)))
			requireCode(t, gpuring.ErrForeignStream, unmoved.Reach(1).Wait(rig.Context(t)))
			requireCode(t, gpuring.ErrForeignStream, s.Sync(rig.Context(t)))
			require.NoError(t, errors.Join(s.Close(), primary.Sync(rig.Context(t))))
		})
		c.compute(c.Stream())
	})
}

func TestPerThreadStreamIsMarkedOnItsThreadAndAwaitedAnywhere(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		engine, thread := c.Engine()
		_, other := c.Engine()
		var s *gpu.Stream
		thread.Do(func() {
			s = got(c.Device.Adopt(perThread))
			requireCode(t, gpuring.ErrUnsupported, errOf(s.NewWord()))
			open := c.engineGate(engine)(perThread)
			requireCode(t, gpuring.ErrTimeout, s.Sync(briefly(t)))
			other.Do(func() {
				requireCode(t, gpuring.ErrForeignStream, s.Sync(rig.Context(t)))
				require.NoError(t, got(c.Device.Adopt(perThread)).Sync(rig.Context(t)))
			})
			c.requireCovers(s, open)
			c.compute(s)
		})
		requireCode(t, gpuring.ErrForeignStream, errOf(s.Mark()))
		require.NoError(t, errors.Join(s.Close(), c.Device.Err()))
	}))
}

func TestEngineMayDestroyAStreamThatWasClosedWithWorkPending(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		engine, thread := c.Engine()
		var closedRaw, keptRaw uintptr
		thread.Do(func() { closedRaw, keptRaw = got(engine.NewStream()), got(engine.NewStream()) })
		closed, kept := got(c.Device.Adopt(closedRaw)), got(c.Device.Adopt(keptRaw))
		open := c.Gate(closed, kept)
		c.Mark(closed)
		c.Mark(kept) // which nobody awaits
		require.NoError(t, closed.Close())
		open()
		thread.Do(func() {
			require.NoError(t, errors.Join(engine.DestroyStream(closedRaw), engine.DestroyStream(keptRaw)))
		})
		require.NoError(t, errors.Join(c.Stream().Close(), c.Device.Close(rig.Context(t))))
	})
}

func TestResetEndsTheDeviceAndANewOneWorks(t *testing.T) {
	for name, first := range map[string]func(c *scene, adopted *gpu.Stream) error{
		"sync":  func(c *scene, adopted *gpu.Stream) error { return adopted.Sync(rig.Context(c.t)) },
		"close": nil,
		"health": func(c *scene, _ *gpu.Stream) error {
			rig.Eventually(c.t, "health turned bad", func() bool { return c.Device.Health().Err != nil })
			return c.Device.Health().Err
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.Each(t, func(t *testing.T, kind rig.Kind) {
				if kind.Real() && !child.Is(t, nil) {
					return
				}
				c := newScene(t, kind, everyWay[0], gpu.Options{})
				c.needsCUDA()
				engine, thread := c.Engine()
				adopted := got(c.Device.Adopt(0))
				c.compute(adopted)
				c.compute(c.Stream())
				thread.Do(func() { require.NoError(t, engine.Reset(0)) })
				if first != nil {
					err := first(c, adopted)
					requireCode(t, gpuring.ErrDeviceLost, err)
					require.ErrorContains(t, err, "reset")
				}
				again := &scene{Rig: c.Beside(0, gpu.Options{}), way: c.way, t: t}
				require.NoError(t, errors.Join(adopted.Close(), c.Device.Close(rig.Context(t))))
				again.compute(got(again.Device.Adopt(0)))
			})
		})
	}
}
