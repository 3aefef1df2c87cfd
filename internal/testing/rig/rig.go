// Package rig sets up devices for tests, so that one test runs on the simulated
// device, on both vendors' bindings over their stand-ins, and on a real GPU.
package rig

import (
	"context"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/reactor"
)

// Kind is a kind of device.
type Kind string

// The kinds.
const (
	Sim         Kind = "sim"
	CUDAStandIn Kind = "cuda-standin"
	HIPStandIn  Kind = "hip-standin"
	CUDA        Kind = "cuda"
	HIP         Kind = "hip"
)

// Real reports whether k is hardware.
func (k Kind) Real() bool { return k == CUDA || k == HIP }

// Vendor returns the vendor of any kind but Sim.
func (k Kind) Vendor() native.Vendor {
	if k == HIP || k == HIPStandIn {
		return native.HIP
	}
	return native.CUDA
}

// Kinds returns the kind that GPURING_TEST_DEVICE names, or else all that need
// no GPU.
func Kinds() []Kind {
	if kind := os.Getenv("GPURING_TEST_DEVICE"); kind != "" {
		return []Kind{Kind(kind)}
	}
	if !cgo {
		return []Kind{Sim}
	}
	return []Kind{Sim, CUDAStandIn, HIPStandIn}
}

// Each runs fn as a subtest for each of Kinds.
func Each(t *testing.T, fn func(*testing.T, Kind)) {
	t.Helper()
	for _, kind := range Kinds() {
		t.Run(string(kind), func(t *testing.T) { fn(t, kind) })
	}
}

// Patience bounds whatever a test waits for, so that a hang fails it.
const Patience = 30 * time.Second

// Context ends after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Quiet logs nothing.
var Quiet = slog.New(slog.DiscardHandler)

// Config is the options of a rig. Warnings are not logged unless it has a Logger.
type Config struct {
	Reactor reactor.Options
	Device  gpu.Options
}

// Rig is a reactor with one device, closed when its test ends. Its methods fail
// the test on any error, so they belong on the test's goroutine.
type Rig struct {
	Kind    Kind
	Reactor *reactor.Reactor
	Device  *gpu.Device
	Library string              // of a stand-in; otherwise ""
	Control *standin.Controller // of a stand-in; otherwise nil

	t       testing.TB
	kernels map[string]*gpu.Kernel

	// Freeing these ends the simulated device's thread, and leaves them readable.
	simWords *[]gpu.Buffer
}

// New opens a device of that kind, with the test kernels loaded.
func New(t testing.TB, kind Kind, c Config) *Rig {
	t.Helper()
	if c.Reactor.Logger == nil {
		c.Reactor.Logger = Quiet
	}
	r := &Rig{Kind: kind, t: t, simWords: new([]gpu.Buffer)}
	var err error
	r.Reactor, err = reactor.New(c.Reactor)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, r.Reactor.Close(Context(t)))
		if kind.Real() { // freeing waits for the whole context, and so for the next test's gates
			Eventually(t, "the device was released", func() bool { return !anyStack("gpu.(*Device).release(") })
		}
		for _, b := range *r.simWords {
			require.NoError(t, b.Free())
		}
	})
	if kind == CUDAStandIn || kind == HIPStandIn {
		r.Library, err = standin.Build(kind.Vendor())
		require.NoError(t, err)
		t.Cleanup(func() { _ = os.Remove(r.Library) }) // it stays loaded
		r.Control, err = standin.Control(r.Library)
		require.NoError(t, err)
	}
	opened := r.Beside(0, c.Device)
	if kind == CUDA {
		roomForStreams(t)
	}
	return opened
}

// roomForStreams lets a test make a few streams while a gate runs. The real context outlives
// the tests, and to enlarge its pool of streams would wait for that gate.
func roomForStreams(t testing.TB) {
	d, err := native.Open(native.CUDA, "", 0)
	require.NoError(t, err)
	defer func() { require.NoError(t, d.Close(false)) }()
	for range 16 {
		s, err := d.NewStream()
		require.NoError(t, err)
		defer func() { require.NoError(t, d.DestroyStream(s)) }()
	}
}

// Beside opens one more device on the same reactor and library.
func (r *Rig) Beside(ordinal int, o gpu.Options) *Rig {
	t := r.t
	t.Helper()
	other := *r
	var err error
	if r.Library != "" {
		other.Device, err = devices.Native(r.Reactor, r.Kind.Vendor(), r.Library, ordinal, o)
	} else {
		other.Device, err = devices.Open(r.Reactor, string(r.Kind), ordinal, o)
	}
	require.NoError(t, err)
	if o.EngineStreams > 0 {
		UntilPrepared(t)
	}

	image := []byte("a stand-in takes any image")
	if r.Library == "" {
		image, err = kernels.Image(other.Device.Info().Driver)
		require.NoError(t, err)
	}
	module, err := other.Device.LoadModule(image)
	require.NoError(t, err)
	other.kernels = map[string]*gpu.Kernel{}
	for _, name := range kernels.Names {
		other.kernels[name], err = module.Kernel(name)
		require.NoError(t, err)
	}
	return &other
}

// Kernel returns one of package kernels' kernels.
func (r *Rig) Kernel(name string) *gpu.Kernel { return r.kernels[name] }

// Stream makes a stream.
func (r *Rig) Stream() *gpu.Stream {
	r.t.Helper()
	s, err := r.Device.NewStream()
	require.NoError(r.t, err)
	return s
}

// Mark marks s.
func (r *Rig) Mark(s *gpu.Stream, options ...gpu.MarkOption) gpu.Mark {
	r.t.Helper()
	m, err := s.Mark(options...)
	require.NoError(r.t, err)
	return m
}

// Words allocates n words of pinned memory, which stay valid while the process lives.
func (r *Rig) Words(n int) (gpu.Buffer, []atomic.Uint64) {
	r.t.Helper()
	b, err := r.Device.AllocHost(8 * n)
	require.NoError(r.t, err)
	if r.Kind == Sim {
		*r.simWords = append(*r.simWords, b)
	}
	return b, unsafe.Slice((*atomic.Uint64)(unsafe.Pointer(&b.Bytes()[0])), n)
}

// Busy queues a kernel that runs for d.
func (r *Rig) Busy(s *gpu.Stream, d time.Duration) {
	r.t.Helper()
	require.NoError(r.t, s.Launch(r.Kernel(kernels.Busy), gpu.Shape{}, uint64(d), 0, 0))
}

// Gate queues a kernel on each stream that runs until open is called, the test
// ends, or Patience has passed. Any goroutine may call open, more than once.
func (r *Rig) Gate(streams ...*gpu.Stream) (open func()) {
	r.t.Helper()
	b, word := r.Words(1)
	for _, s := range streams {
		require.NoError(r.t, s.Launch(r.Kernel(kernels.Gate), gpu.Shape{}, b.Addr(), uint64(Patience)))
	}
	open = sync.OnceFunc(func() { word[0].Store(1) })
	r.t.Cleanup(open)
	return open
}

// Eventually waits until holds does.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(200 * time.Microsecond) {
		require.False(t, time.Now().After(deadline), "it never happened that %s", what)
	}
}

// UntilStack waits until the stack trace of some one goroutine has all the parts.
func UntilStack(t testing.TB, what string, parts ...string) {
	t.Helper()
	Eventually(t, what, func() bool { return anyStack(parts...) })
}

// UntilPrepared waits until no device is making streams in the background.
func UntilPrepared(t testing.TB) {
	t.Helper()
	Eventually(t, "the streams were made", func() bool { return !anyStack("(*Device).reserveSidesAtOpen") })
}

func anyStack(parts ...string) bool {
	buf := make([]byte, 1<<20)
	for stack := range strings.SplitSeq(string(buf[:runtime.Stack(buf, true)]), "\n\n") {
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(stack, part) }) {
			return true
		}
	}
	return false
}

// Receive waits for a value.
func Receive[T any](t testing.TB, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		require.FailNow(t, "nothing was received")
	}
	return value
}
