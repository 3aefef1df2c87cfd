package gpu_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

func (c *scene) module() *gpu.Module {
	if c.Library != "" {
		return got(c.Device.LoadModule([]byte("a stand-in takes any image")))
	}
	return got(c.Device.LoadModule(got(kernels.Image(c.Device.Info().Driver))))
}

func TestCopyAndFillMoveTheRightBytes(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		d, s := c.Device, c.Stream()
		in, out, a, b := got(d.AllocHost(8)), got(d.AllocHost(8)), got(d.Alloc(8)), got(d.Alloc(8))
		require.Equal(t, make([]byte, 8), in.Bytes())
		require.Zero(t, uintptr(unsafe.Pointer(&in.Bytes()[0]))%64)
		require.Nil(t, a.Bytes())
		require.Equal(t, 8, a.Len())
		copy(in.Bytes(), "abcdefgh")
		wrapped := got(d.Wrap(b.Addr()+6, 2))
		require.NoError(t, errors.Join(
			s.Copy(a, in),
			s.Fill(got(a.Slice(1, 2)), '-'),
			s.Copy(b, a),
			s.Copy(wrapped, got(in.Slice(0, 2))),
			s.Fill(got(b.Slice(8, 0)), '!'),
			s.Copy(got(b.Slice(0, 0)), got(b.Slice(0, 0))),
			wrapped.Free(),
			s.Copy(out, b),
			s.Sync(rig.Context(t))))
		require.Equal(t, "a--defab", string(out.Bytes()))
		part := got(out.Slice(3, 2)).Bytes()
		require.Equal(t, "de", string(part[:cap(part)]))

		require.NoError(t, errors.Join(in.Free(), got(out.Slice(3, 2)).Free(), out.Free(), a.Free(), b.Free(), gpu.Buffer{}.Free()))
		live, _ := c.Live()
		require.Zero(t, live.Allocations)
	})
}

func TestLaunchComputesOverItsShape(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		const n = 1000
		s, in, out := c.Stream(), got(c.Device.AllocHost(4*n)), got(c.Device.AllocHost(4))
		for i := range n {
			binary.NativeEndian.PutUint32(in.Bytes()[4*i:], uint32(i))
		}
		module := c.module()
		reduce := got(module.Kernel(kernels.Reduce))
		for _, shape := range []gpu.Shape{{}, {Grid: [3]int{4}, Block: [3]int{64}, SharedBytes: 128}} {
			require.NoError(t, errors.Join(s.Fill(out, 0), s.Launch(reduce, shape, in.Addr(), n, 2, out.Addr()), s.Sync(rig.Context(t))))
			require.EqualValues(t, n*(n-1)/2+2*n, binary.NativeEndian.Uint32(out.Bytes()))
		}
		require.NoError(t, errors.Join(module.Close(), module.Close()))
		requireCode(t, gpuring.ErrInvalid, s.Launch(reduce, gpu.Shape{}, in.Addr(), n, 2, out.Addr()))
		requireCode(t, gpuring.ErrInvalid, errOf(module.Kernel(kernels.Reduce)))
	})
}

func TestGraphRunsAtEachLaunchAndNotWhenCaptured(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, other, in, out := c.Stream(), c.Stream(), got(c.Device.AllocHost(4)), got(c.Device.AllocHost(4))
		graph := got(s.Capture(func() error {
			return <-inBackground(func() error { return s.Launch(c.Kernel(kernels.Reduce), gpu.Shape{}, in.Addr(), 1, 5, out.Addr()) })
		}))
		require.NoError(t, s.Sync(rig.Context(t)))
		require.Zero(t, out.Bytes()[0])
		require.NoError(t, errors.Join(s.LaunchGraph(graph), s.LaunchGraph(graph), s.Sync(rig.Context(t))))
		require.NoError(t, errors.Join(other.LaunchGraph(graph), graph.Close(), graph.Close(), other.Sync(rig.Context(t))))
		require.EqualValues(t, 15, binary.NativeEndian.Uint32(out.Bytes()))
		requireCode(t, gpuring.ErrInvalid, s.LaunchGraph(graph))
	})
}

func TestFailedCaptureLeavesTheStreamUsable(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s, out, cause := c.Stream(), got(c.Device.AllocHost(4)), errors.New("changed my mind")
		graph, err := s.Capture(func() error { return errors.Join(s.Fill(out, 1), cause) })
		require.ErrorIs(t, err, cause)
		require.Nil(t, graph)
		require.PanicsWithError(t, cause.Error(), func() { _, _ = s.Capture(func() error { panic(errors.Join(s.Fill(out, 1), cause)) }) })
		requireCode(t, gpuring.ErrCapturing, errOf(s.Capture(func() error { return errOf(s.Capture(func() error { return nil })) })))

		require.NoError(t, s.Sync(rig.Context(t)))
		require.True(t, bytes.Equal(out.Bytes(), make([]byte, 4)))
		live, _ := c.Live()
		require.Zero(t, live.Graphs)
	})
}

func TestDriversRefusalsNameTheirCause(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		s := c.Stream()
		err := errOf(c.module().Kernel("no_such_kernel"))
		require.ErrorContains(t, err, `"no_such_kernel"`)
		require.Equal(t, 1, bytes.Count([]byte(err.Error()), []byte("no_such_kernel")), err)
		refusals := []error{err, errOf(c.Device.Alloc(1 << 50))}
		if c.Kind != rig.Sim { // which takes any shape
			refusals = append(refusals, s.Launch(c.Kernel(kernels.Busy), gpu.Shape{Block: [3]int{1 << 20}}, 0, 0, 0))
		}
		for i, err := range refusals {
			requireCode(t, gpuring.ErrDriver, err, i)
			require.ErrorAs(t, err, new(*gpuring.DriverError))
		}
		c.compute(s)
	})
}

func TestBadArgumentsAreRefusedAndQueueNothing(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		d, s, other, ctx := c.Device, c.Stream(), c.second(), rig.Context(t)
		b, freed, foreign := got(d.Alloc(16)), got(d.Alloc(16)), got(other.Device.Alloc(16))
		require.NoError(t, freed.Free())
		foreignStream := other.Stream()
		foreignGraph := got(foreignStream.Capture(func() error { return foreignStream.Fill(foreign, 0) }))
		m, busy, module := c.Mark(s), c.Kernel(kernels.Busy), c.module()
		require.NoError(t, m.Wait(ctx))
		var noContext context.Context
		var zero gpu.Mark
		never := func(error) { t.Error("a refused callback ran") }
		before, _ := c.Live()

		for name, err := range map[string]error{
			"Alloc of 0":             errOf(d.Alloc(0)),
			"AllocHost below 0":      errOf(d.AllocHost(-1)),
			"Wrap of null":           errOf(d.Wrap(0, 8)),
			"Wrap of 0":              errOf(d.Wrap(8, 0)),
			"Wrap that overflows":    errOf(d.Wrap(math.MaxUint64-3, 8)),
			"Slice before":           errOf(b.Slice(-1, 1)),
			"Slice below 0":          errOf(b.Slice(1, -1)),
			"Slice past":             errOf(b.Slice(9, 8)),
			"Slice that overflows":   errOf(b.Slice(math.MaxInt, math.MaxInt)),
			"Copy to zero":           s.Copy(gpu.Buffer{}, b),
			"Copy from zero":         s.Copy(b, gpu.Buffer{}),
			"Copy from freed":        s.Copy(b, freed),
			"Copy to foreign":        s.Copy(foreign, b),
			"Copy of unequal":        s.Copy(got(b.Slice(0, 4)), got(b.Slice(8, 5))),
			"Copy that overlaps":     s.Copy(got(b.Slice(0, 8)), got(b.Slice(7, 8))),
			"Fill of zero":           s.Fill(gpu.Buffer{}, 0),
			"Fill of a freed slice":  s.Fill(got(freed.Slice(0, 4)), 0),
			"Fill of foreign":        s.Fill(foreign, 0),
			"empty image":            errOf(d.LoadModule(nil)),
			"empty name":             errOf(module.Kernel("")),
			"name with NUL":          errOf(module.Kernel("busy\x00")),
			"zero Module":            errOf(new(gpu.Module).Kernel("busy")),
			"nil kernel":             s.Launch(nil, gpu.Shape{}),
			"zero kernel":            s.Launch(new(gpu.Kernel), gpu.Shape{}),
			"foreign kernel":         s.Launch(other.Kernel(kernels.Busy), gpu.Shape{}, 0, 0, 0),
			"grid below 0":           s.Launch(busy, gpu.Shape{Grid: [3]int{1, 1, -1}}, 0, 0, 0),
			"block that overflows":   s.Launch(busy, gpu.Shape{Block: [3]int{1<<32 + 1}}, 0, 0, 0),
			"shared bytes below 0":   s.Launch(busy, gpu.Shape{SharedBytes: -1}, 0, 0, 0),
			"Capture of nil":         errOf(s.Capture(nil)),
			"nil graph":              s.LaunchGraph(nil),
			"zero graph":             s.LaunchGraph(new(gpu.Graph)),
			"foreign graph":          s.LaunchGraph(foreignGraph),
			"rows below 0":           errOf(s.Mark(gpu.Rows(-1))),
			"nil option":             errOf(s.Mark(nil)),
			"nil point":              errOf(s.Mark((*gpu.Point)(nil))),
			"zero point":             errOf(s.Mark(new(gpu.Point).WithPlan(plan.Plan{}))),
			"foreign point":          s.Sync(ctx, other.Device.Point("decode")),
			"Sync with no context":   s.Sync(noContext),
			"Wait with no context":   m.Wait(noContext),
			"WaitAll, no context":    gpu.WaitAll(noContext, m),
			"WaitAny, no context":    errOf(gpu.WaitAny(noContext, m)),
			"Close with no context":  d.Close(noContext),
			"WaitAny of nothing":     errOf(gpu.WaitAny(ctx)),
			"OnDone of nil":          m.OnDone(nil),
			"OnRelease of nil":       m.OnRelease(nil),
			"Wait of zero Mark":      zero.Wait(ctx),
			"Poll of zero Mark":      errOf(zero.Poll()),
			"Chan of zero Mark":      <-zero.Chan(),
			"OnDone of zero Mark":    zero.OnDone(never),
			"OnRelease of zero Mark": zero.OnRelease(never),
			"WaitAny of zero Mark":   errOf(gpu.WaitAny(ctx, zero)),
		} {
			requireCode(t, gpuring.ErrInvalid, err, name)
		}
		requireCode(t, gpuring.ErrLimit, s.Launch(busy, gpu.Shape{}, make([]uint64, 33)...))
		require.NoError(t, errors.Join(new(gpu.Module).Close(), new(gpu.Graph).Close()))
		after, _ := c.Live()
		require.Equal(t, before, after)
		require.Zero(t, d.Stats().PendingMarks)
		c.compute(s)
	})
}
