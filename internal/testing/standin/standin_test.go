//go:build cgo

package standin

import (
	"errors"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
)

// Other packages rely on a stand-in to catch their mistakes, so these tests make
// the mistakes. Its ordinary behaviour is in package native's contract test.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type rig struct {
	driver.Driver
	control *Controller
	engine  *Outsider
	s       driver.Stream
	mem     []byte
	addr    uint64
}

func newRig(t *testing.T, v native.Vendor) *rig {
	path := must(Build(v))
	r := &rig{control: must(Control(path)), engine: must(Engine(v, path)), Driver: must(native.Open(v, path, 0))}
	t.Cleanup(func() { require.NoError(t, r.Close(false)) })
	r.s = must(r.NewStream())
	var err error
	r.mem, r.addr, err = r.AllocHost(64)
	require.NoError(t, err)
	return r
}

func (r *rig) thread(t *testing.T) *Thread {
	thread := NewThread()
	t.Cleanup(thread.Close)
	thread.Do(func() {
		require.NoError(t, r.engine.SetCurrent(must(r.engine.RetainPrimary(0))))
		require.NoError(t, r.engine.ReleasePrimary(0))
	})
	return thread
}

func TestEveryBoundSymbolIsExported(t *testing.T) {
	table := string(must(os.ReadFile("../../driver/native/symbols.h")))
	_, table, _ = strings.Cut(table, "#define GN_SYMBOLS")
	table, _, _ = strings.Cut(table, "#define")
	for v, pattern := range map[native.Vendor]string{native.CUDA: `\bcu[A-Z]\w+`, native.HIP: `\bhip[A-Z]\w+`} {
		control := must(Control(must(Build(v))))
		symbols := regexp.MustCompile(pattern).FindAllString(table, -1)
		require.Greater(t, len(symbols), 30)
		for _, symbol := range symbols {
			require.NotZero(t, dlsym(control.handle, symbol), symbol)
		}
		require.Panics(t, func() { control.Hang("mistyped") })
	}
}

func TestCopiesShareNothing(t *testing.T) {
	a, b := newRig(t, native.CUDA), newRig(t, native.CUDA)
	a.control.Fault(0, 700)
	require.ErrorIs(t, a.SyncStream(a.s), gpuring.ErrDeviceLost)
	require.NoError(t, b.SyncStream(b.s))
	require.Error(t, b.SyncStream(a.s))
}

func TestViolations(t *testing.T) {
	r := newRig(t, native.CUDA)
	thread := NewThread()
	defer thread.Close()
	thread.Do(func() {
		require.Error(t, r.engine.Call("cuStreamQuery", r.s))
		c := must(r.engine.NewContext(0))
		require.Error(t, r.engine.Call("cuStreamQuery", r.s))
		require.NoError(t, r.engine.DestroyContext(c))
	})
	e := must(r.NewEvent(driver.PlainEvent))
	require.NoError(t, r.DestroyEvent(e))
	require.Error(t, r.DestroyEvent(e))

	r.thread(t).Do(func() {
		require.NoError(t, r.engine.Call("cuLaunchHostFunc", r.s, uintptr(r.engine.symbol("cuStreamQuery")), r.s))
	})
	require.NoError(t, r.SyncStream(r.s))

	// The gate outlasts the start of the free, which waits for it, until the fault.
	gate := must(r.Function(must(r.LoadModule([]byte("any"))), kernels.Gate))
	one := [3]uint32{1, 1, 1}
	require.NoError(t, r.Launch(r.s, &driver.Launch{Function: gate, Grid: one, Block: one, NumArgs: 2, Args: [32]uint64{r.addr, 20e9}}))
	freed := make(chan error)
	go func() { freed <- r.FreeHost(r.mem) }()
	require.Eventually(t, func() bool { return r.control.Calls("cuMemFreeHost") == 1 }, 20e9, 1e5)
	r.control.Fault(0, 719)
	require.ErrorIs(t, <-freed, gpuring.ErrDeviceLost)

	require.Equal(t, []string{
		"cuStreamQuery: no current context",
		"cuStreamQuery: wrong context",
		"cuEventDestroy_v2: freed handle",
		"cuStreamQuery: called inside a host callback",
		"cuMemFreeHost: queued work touches the memory",
	}, r.control.Violations())
}

func TestPinnedMemoryDiesWithItsContext(t *testing.T) {
	r := newRig(t, native.CUDA)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	write := func() { r.mem[0]++ }
	must(r.engine.RetainPrimary(0))
	require.NoError(t, r.Close(false))
	require.NotPanics(t, write)
	require.Equal(t, Counts{Streams: 1, Allocations: 1, Contexts: 1}, r.control.Live())
	require.NoError(t, r.engine.ReleasePrimary(0))
	require.Panics(t, write)
	require.Equal(t, Counts{Reclaimed: 2}, r.control.Live())
}

func TestCaptureRules(t *testing.T) {
	const global, local, relaxed = driver.CaptureGlobal, driver.CaptureThreadLocal, driver.CaptureRelaxed
	for _, v := range []native.Vendor{native.CUDA, native.HIP} {
		r := newRig(t, v)
		capturer, other := r.thread(t), r.thread(t)
		raw, unrelated := uintptr(r.s), uintptr(must(r.NewStream()))
		for i, c := range []struct {
			capture, mode driver.CaptureMode
			thread        *Thread
			stream        uintptr
			survives      bool
		}{
			{global, global, other, unrelated, false},
			{global, local, other, unrelated, v == native.CUDA},
			{global, relaxed, other, unrelated, true},
			{local, global, other, unrelated, true},
			{local, local, capturer, unrelated, false},
			{relaxed, global, capturer, unrelated, true},
			{relaxed, relaxed, other, raw, false},
		} {
			capturer.Do(func() { require.NoError(t, r.engine.BeginCapture(raw, c.capture)) })
			c.thread.Do(func() {
				must(r.engine.SetMode(c.mode))
				_, err := r.engine.QueryStream(c.stream)
				require.Equal(t, c.survives, err == nil, "%v, case %d", v, i)
			})
			capturer.Do(func() { require.Equal(t, c.survives, must(r.engine.EndCapture(raw)), "%v, case %d", v, i) })
		}
	}
}

func TestDropSignals(t *testing.T) {
	r := newRig(t, native.HIP)
	sink, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer func() { _ = sink.Close() }()
	e, b := must(r.NewEvent(driver.PlainEvent)), must(r.NewBell(int(sink.Fd())))
	defer b.Close()
	for i, dropWords := range []bool{true, false} {
		r.control.DropSignals(dropWords, !dropWords)
		require.NoError(t, errors.Join(r.Record(r.s, e, r.addr, 1), r.Ring(r.s, 0, b), r.SyncStream(r.s)))
		require.EqualValues(t, i, *(*uint64)(unsafe.Pointer(&r.mem[0])))
		require.Equal(t, dropWords, b.Take())
	}
}

func TestCallsThatBlockBesideAnotherThreads(t *testing.T) {
	for obstacle, blocked := range map[string][]string{
		"free":  {"create", "record", "record elsewhere", "record context"},
		"copy":  {"create", "record"},
		"queue": {"create", "record", "query"},
	} {
		r := newRig(t, native.CUDA)
		module := must(r.LoadModule([]byte("any")))
		gate, memory, idle := uintptr(must(r.Function(module, kernels.Gate))), must(r.Alloc(8)), must(r.NewStream())
		launch := func() error { return r.engine.Launch(uintptr(r.s), gate, r.addr, 20e9) }
		record := func(s driver.Stream) func() error {
			e := must(r.NewEvent(driver.PlainEvent))
			return func() error { return r.Record(s, e, 0, 0) }
		}
		calls := map[string]struct {
			symbol string
			call   func() error
		}{
			"create":           {"cuEventCreate", func() error { _, err := r.NewEvent(driver.PlainEvent); return err }},
			"record":           {"cuEventRecord", record(r.s)},
			"record elsewhere": {"cuEventRecord", record(idle)},
			"record context":   {"cuCtxRecordEvent", record(must(r.AdoptContext()))},
			"query":            {"cuStreamQuery", func() error { _, err := r.QueryStream(r.s); return err }},
			"query elsewhere":  {"cuStreamQuery", func() error { _, err := r.QueryStream(idle); return err }},
		}

		results, thread := make(chan error, len(calls)+1), r.thread(t)
		go thread.Do(func() {
			err := launch()
			switch obstacle {
			case "copy":
				err = r.engine.Call("cuMemcpyAsync", new(uint64), memory, 8, r.s)
			case "queue":
				for range 1021 {
					err = errors.Join(err, launch())
				}
			}
			results <- errors.Join(err, r.Free(memory))
		})
		require.Eventually(t, func() bool { return r.control.Holding() == 1 }, 20e9, 1e5)
		for name, c := range calls {
			if !slices.Contains(blocked, name) {
				require.NoError(t, c.call())
				continue
			}
			before := r.control.Calls(c.symbol)
			go func() { results <- c.call() }()
			require.Eventually(t, func() bool { return r.control.Calls(c.symbol) > before }, 20e9, 1e5)
		}
		require.Empty(t, results, obstacle)
		require.Positive(t, r.control.Holding(), obstacle)
		(*atomic.Uint64)(unsafe.Pointer(&r.mem[0])).Store(1)
		for range len(blocked) + 1 {
			require.NoError(t, <-results)
		}
	}
}

func TestCUDAsCopyBetweenPinnedBuffersWaits(t *testing.T) {
	r := newRig(t, native.CUDA)
	busy := must(r.Function(must(r.LoadModule([]byte("any"))), kernels.Busy))
	r.thread(t).Do(func() { require.NoError(t, r.engine.Launch(uintptr(r.s), uintptr(busy), 20e6, r.addr, 1)) })
	require.NoError(t, r.Copy(r.s, r.addr+8, r.addr, 8))
	require.Equal(t, kernels.Mix(1), *(*uint64)(unsafe.Pointer(&r.mem[8])))
}
