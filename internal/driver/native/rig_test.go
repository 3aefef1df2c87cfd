//go:build cgo

package native_test

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// patience bounds waits for what must happen; no passing test takes that long.
const patience = 20 * time.Second

type target struct {
	name      string
	vendor    native.Vendor
	sim, real bool
}

var standins = []target{{name: "standin-cuda", vendor: native.CUDA}, {name: "standin-hip", vendor: native.HIP}}

// libraries adds the GPU that GPURING_TEST_DEVICE names, as "real-cuda" or "real-hip".
func libraries() []target {
	for _, v := range []native.Vendor{native.CUDA, native.HIP} {
		if os.Getenv("GPURING_TEST_DEVICE") == v.String() {
			return append([]target{{name: "real-" + v.String(), vendor: v, real: true}}, standins...)
		}
	}
	return standins
}

func drivers() []target { return append(libraries(), target{name: "sim", sim: true}) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// The words of a rig's pinned memory.
const (
	gateWord = iota
	markWord
	outWord
	firstSlot
	words = 64
)

// rig is an open device with a stream, pinned words and the kernels. At the end
// it frees all that it made, and checks that nothing is left or was misused.
type rig struct {
	driver.Driver
	target
	t       *testing.T
	library string
	control *standin.Controller // of a stand-in
	lost    bool
	leaves  bool // an engine has made things that stay

	s         driver.Stream
	mem       []byte
	addr      uint64
	functions map[string]driver.Function
	frees     []func() error
	streams   []driver.Stream
}

func each(t *testing.T, targets []target, test func(*testing.T, *rig)) {
	for _, target := range targets {
		t.Run(target.name, func(t *testing.T) { test(t, newRig(t, target)) })
	}
}

var keepContext sync.Once

// newRig opens a target; a stand-in lacks the symbols in without.
func newRig(t *testing.T, target target, without ...string) *rig {
	r := &rig{target: target, t: t, functions: map[string]driver.Function{}}
	if !target.sim && !target.real {
		r.library = must(standin.Build(target.vendor, without...))
		r.control = must(standin.Control(r.library))
		image := filepath.Join(t.TempDir(), "kernels")
		require.NoError(t, os.WriteFile(image, []byte("any"), 0o600))
		t.Setenv("GPURING_HIP_KERNELS", image)
	}
	if target.real {
		// Making the context anew for each test would take most of the time.
		keepContext.Do(func() { must(native.Open(target.vendor, "", 0)) })
	}
	if target.sim {
		r.Driver = simdriver.New(0, nil)
	} else {
		r.Driver = must(native.Open(target.vendor, r.library, 0))
	}
	r.mem, r.addr = r.pinned(8 * words)
	t.Cleanup(r.close)
	r.s = r.stream()
	module := must(r.LoadModule(must(kernels.Image(r.Info().Driver))))
	r.later(func() error { return r.UnloadModule(module) })
	for _, name := range kernels.Names {
		r.functions[name] = must(r.Function(module, name))
	}
	return r
}

func (r *rig) close() {
	r.open()
	if !r.lost {
		for _, s := range r.streams {
			require.NoError(r.t, r.SyncStream(s))
		}
		for _, free := range r.frees {
			require.NoError(r.t, free())
		}
	}
	if err := r.Close(false); !r.lost {
		require.NoError(r.t, err)
	}
	if r.control != nil {
		require.Empty(r.t, r.control.Violations())
	}
	if sim, ok := r.Driver.(*simdriver.Driver); ok && !r.lost {
		streams, events, allocations, graphs, modules := sim.Live()
		require.Zero(r.t, [...]int{streams, events, allocations, graphs, modules})
	} else if r.control != nil && !r.lost && !r.leaves {
		require.Zero(r.t, r.control.Live())
	}
}

func (r *rig) later(free func() error) { r.frees = append(r.frees, free) }

func (r *rig) stream() driver.Stream {
	s := must(r.NewStream())
	r.streams = append(r.streams, s)
	r.later(func() error { return r.DestroyStream(s) })
	return s
}

func (r *rig) event(kind driver.EventKind) driver.Event {
	e := must(r.NewEvent(kind))
	r.later(func() error { return r.DestroyEvent(e) })
	return e
}

func (r *rig) pinned(bytes int) ([]byte, uint64) {
	mem, addr, err := r.AllocHost(bytes)
	require.NoError(r.t, err)
	r.later(func() error { return r.FreeHost(mem) })
	return mem, addr
}

func (r *rig) device(bytes int) uint64 {
	addr := must(r.Alloc(bytes))
	r.later(func() error { return r.Free(addr) })
	return addr
}

func (r *rig) word(i int) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&r.mem[8*i])) }

func (r *rig) at(i int) uint64 { return r.addr + 8*uint64(i) }

func (r *rig) kernel(name string, args ...uint64) *driver.Launch {
	l := &driver.Launch{Function: r.functions[name], Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{1, 1, 1}, NumArgs: len(args)}
	copy(l.Args[:], args)
	return l
}

func (r *rig) launch(s driver.Stream, name string, args ...uint64) {
	require.NoError(r.t, r.Launch(s, r.kernel(name, args...)))
}

// gate holds s up until open.
func (r *rig) gate(s driver.Stream) { r.launch(s, kernels.Gate, r.at(gateWord), uint64(patience)) }

func (r *rig) open() { r.word(gateWord).Store(1) }

func (r *rig) record(s driver.Stream, e driver.Event) { require.NoError(r.t, r.Record(s, e, 0, 0)) }

func (r *rig) sync(s driver.Stream) { require.NoError(r.t, r.SyncStream(s)) }

func (r *rig) eventually(what string, condition func() bool) {
	r.t.Helper()
	for start := time.Now(); !condition(); time.Sleep(100 * time.Microsecond) {
		require.Less(r.t, time.Since(start), patience, "waiting until %s", what)
	}
}

type bell struct {
	driver.Bell
	fd int
}

func (r *rig) bell() bell {
	fd := must(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))
	b := bell{must(r.NewBell(fd)), fd}
	r.t.Cleanup(func() { b.Close(); _ = unix.Close(fd) })
	return b
}

// writes returns how often the eventfd was written since it was last asked.
func (b bell) writes() (n uint64) {
	_, _ = unix.Read(b.fd, (*[8]byte)(unsafe.Pointer(&n))[:]) // EAGAIN means none
	return n
}

// engine returns an outside engine and a thread for it, in the rig's context.
func (r *rig) engine() (*standin.Outsider, *standin.Thread) {
	engine, thread := must(standin.Engine(r.vendor, r.library)), standin.NewThread()
	r.t.Cleanup(thread.Close)
	thread.Do(func() {
		require.NoError(r.t, engine.SetCurrent(must(engine.RetainPrimary(0))))
		require.NoError(r.t, engine.ReleasePrimary(0)) // the rig's reference keeps it
	})
	return engine, thread
}

func (r *rig) symbol(cuda, hip string) string {
	if r.vendor == native.HIP {
		return hip
	}
	return cuda
}

func second[T any](_ T, err error) error { return err }

func requireStatus(t *testing.T, err error, code gpuring.Code, status int) gpuring.DriverError {
	t.Helper()
	require.Equal(t, code, gpuring.CodeOf(err), "%v", err)
	cause, ok := errors.AsType[*gpuring.DriverError](err)
	require.True(t, ok, "%v", err)
	require.Equal(t, status, cause.Status, "%v", err)
	return *cause
}
