package dispatch_test

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

const elements = 1024

var wide = gpu.Shape{Grid: [3]int{4}, Block: [3]int{128}}

// bench is a dispatcher with the buffers of one batch. Its output is pinned.
type bench struct {
	*rig.Rig
	*dispatch.Dispatcher
	t                        testing.TB
	s                        *gpu.Stream
	ctx                      context.Context
	staged, in, scratch, out gpu.Buffer

	simCalls atomic.Int64
	simFail  atomic.Pointer[func(call string) error]
}

func newBench(t testing.TB, kind rig.Kind, c rig.Config, o dispatch.Options) *bench {
	b := &bench{Rig: rig.New(t, kind, c), t: t, ctx: rig.Context(t)}
	b.s = b.Stream()
	var err error
	b.Dispatcher, err = dispatch.New(b.s, o)
	require.NoError(t, err)
	b.staged, _ = b.Words(elements / 2)
	b.out, _ = b.Words(elements / 2)
	b.in, b.scratch = b.alloc(), b.alloc()
	b.stage(0)
	return b
}

func each(t *testing.T, fn func(*testing.T, *bench)) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		b := newBench(t, kind, rig.Config{}, dispatch.Options{})
		fn(t, b)
		if b.Control != nil {
			require.Empty(t, b.Control.Violations())
		}
	})
}

func (b *bench) alloc() gpu.Buffer {
	buffer, err := b.Device.Alloc(4 * elements)
	require.NoError(b.t, err)
	return buffer
}

func (b *bench) slice(of gpu.Buffer, offset, bytes int) gpu.Buffer {
	part, err := of.Slice(offset, bytes)
	require.NoError(b.t, err)
	return part
}

func words(fn func(i uint64) uint32) (bytes []byte) {
	for i := range uint64(elements) {
		bytes = binary.NativeEndian.AppendUint32(bytes, fn(i))
	}
	return bytes
}

// stage writes the input of that seed, and clears the output.
func (b *bench) stage(seed uint64) {
	copy(b.staged.Bytes(), words(func(i uint64) uint32 { return uint32(kernels.Mix(seed<<32 + i)) }))
	clear(b.out.Bytes())
}

// blended is what the blend kernel makes of that input.
func blended(seed uint64) []byte {
	return words(func(i uint64) uint32 {
		x := uint32(kernels.Mix(seed<<32 + i))
		return (x*3 + 1) ^ x
	})
}

func node(name string, fn func(*dispatch.Encoder)) dispatch.Node {
	return dispatch.Node{Name: name, Provider: func(e *dispatch.Encoder, _ dispatch.Node) error {
		fn(e)
		return nil
	}}
}

// batch is one upload, one scratch fill and one launch of blend or leaky.
func (b *bench) batch(kernel string) dispatch.Submission {
	return dispatch.Submission{
		Participants: 4,
		Uploads:      []dispatch.Upload{{From: b.staged, To: b.in, ElemSize: 4}},
		Scratch:      []gpu.Buffer{b.scratch},
		FillScratch:  true,
		Nodes: []dispatch.Node{node(kernel, func(e *dispatch.Encoder) {
			e.Launch(b.Kernel(kernel), wide, b.in.Addr(), b.scratch.Addr(), b.out.Addr(), elements)
		})},
	}
}

func (b *bench) submit(sub dispatch.Submission) dispatch.Result {
	b.t.Helper()
	r, err := b.Submit(sub)
	require.NoError(b.t, err)
	return r
}

// run returns the output too.
func (b *bench) run(sub dispatch.Submission) (dispatch.Result, []byte) {
	b.t.Helper()
	r := b.submit(sub)
	require.NoError(b.t, r.Wait(b.ctx))
	return r, slices.Clone(b.out.Bytes())
}

func (b *bench) capture(sub dispatch.Submission) *dispatch.Program {
	b.t.Helper()
	p, err := b.Capture(sub)
	require.NoError(b.t, err)
	return p
}

// symbols has the CUDA and HIP names of the simulated driver's calls.
var symbols = map[string][2]string{
	"Copy":         {"cuMemcpyAsync", "hipMemcpyAsync"},
	"Fill":         {"cuMemsetD8Async", "hipMemsetD8Async"},
	"Launch":       {"cuLaunchKernel", "hipModuleLaunchKernel"},
	"LaunchGraph":  {"cuGraphLaunch", "hipGraphLaunch"},
	"Uncaptured":   {"cuStreamIsCapturing", "hipStreamIsCapturing"},
	"Record":       {"cuEventRecord", "hipEventRecord"},
	"NewEvent":     {"cuEventCreate", "hipEventCreateWithFlags"},
	"Elapsed":      {"cuEventElapsedTime", "hipEventElapsedTime"},
	"NewStream":    {"cuStreamCreate", "hipStreamCreateWithFlags"},
	"BeginCapture": {"cuStreamBeginCapture_v2", "hipStreamBeginCapture"},
	"EndCapture":   {"cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"},
}

var queueing = []string{"Copy", "Fill", "Launch", "LaunchGraph", "Record"}

func (b *bench) symbol(call string) string {
	if b.Kind == rig.HIPStandIn {
		return symbols[call][1]
	}
	return symbols[call][0]
}

func (b *bench) intercept() {
	require.NoError(b.t, sim.Intercept(b.Device, func(call string) error {
		if slices.Contains(queueing, call) {
			b.simCalls.Add(1)
		}
		if fail := b.simFail.Load(); fail != nil {
			return (*fail)(call)
		}
		return nil
	}))
}

// The statuses of a refusal that leaves the device healthy, and of a fault.
const (
	outOfMemory    = 2
	illegalAddress = 700
)

// failNext makes the next call of that name fail. On hardware it skips the test.
func (b *bench) failNext(call string, status int) {
	switch {
	case b.Kind.Real():
		b.t.Skip("hardware cannot be made to fail")
	case b.Control != nil:
		b.Control.FailNext(b.symbol(call), status)
	default:
		code := map[int]gpuring.Code{outOfMemory: gpuring.ErrDriver, illegalAddress: gpuring.ErrDeviceLost}[status]
		var done atomic.Bool
		b.simFail.Store(new(func(name string) error {
			if name != call || done.Swap(true) {
				return nil
			}
			return errs.New(code, "%w", &gpuring.DriverError{Call: call, Status: status})
		}))
		b.intercept()
	}
}

// queued counts the calls that queue something. On hardware it stays 0.
func (b *bench) queued() (n int) {
	switch {
	case b.Control != nil:
		for _, call := range queueing {
			n += b.Control.Calls(b.symbol(call))
		}
	case b.Kind == rig.Sim:
		b.intercept()
		n = int(b.simCalls.Load())
	}
	return n
}

// as checks a failure's type and its outermost code.
func as[E error](t testing.TB, err error, code gpuring.Code) E {
	t.Helper()
	typed, ok := errors.AsType[E](err)
	require.True(t, ok, "%T: %v", err, err)
	require.Equal(t, code, gpuring.CodeOf(err), "%v", err)
	return typed
}

// refused checks that sub is refused, and that the driver was given nothing.
func (b *bench) refused(sub dispatch.Submission, reason dispatch.Reason, cause error, text string) {
	b.t.Helper()
	before := b.queued()
	r, err := b.Submit(sub)
	require.Equal(b.t, reason, as[*dispatch.RefusedError](b.t, err, gpuring.ErrRefused).Reason, "%v", err)
	require.ErrorIs(b.t, err, cause)
	require.ErrorContains(b.t, err, text)
	require.ErrorContains(b.t, err, "("+reason.String()+")")
	require.Zero(b.t, r.Mark)
	require.Equal(b.t, before, b.queued(), "%v", err)
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}
