//go:build cgo

package native_test

import (
	"bytes"
	"errors"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/child"
)

// TestContract holds every driver.Driver to the same behaviour, so that what
// passes on the simulated device means something for the others.
func TestContract(t *testing.T) {
	for _, c := range []struct {
		name string
		test func(*testing.T, *rig)
	}{
		{"info", testInfo}, {"event", testEvent}, {"rerecord", testRerecord}, {"sync", testSync},
		{"streams", testStreams}, {"destroy", testDestroy}, {"adopt", testAdopt}, {"word", testWord},
		{"depth", testDepth}, {"bell", testBell}, {"late-bell", testLateBell}, {"elapsed", testElapsed},
		{"memory", testMemory}, {"kernels", testKernels}, {"count", testCount}, {"graph", testGraph},
		{"refusals", testRefusals}, {"concurrent", testConcurrent}, {"allocations", testAllocations},
		{"after", testAfter}, {"adopted-event", testAdoptedEvent}, {"whole-context", testWholeContext},
	} {
		t.Run(c.name, func(t *testing.T) { each(t, drivers(), c.test) })
	}
}

func testInfo(t *testing.T, r *rig) {
	info := r.Info()
	require.Contains(t, r.name, info.Driver)
	for _, field := range []any{info.Driver, info.Name, info.ID, info.Version, info.Queues, info.MaxMarks} {
		require.NotZero(t, field, "%+v", info)
	}
	require.True(t, info.Words && info.Bells && info.Graphs && info.Timing, "%+v", info)
}

func testEvent(t *testing.T, r *rig) {
	before, behind := r.event(driver.PlainEvent), r.event(driver.PlainEvent)
	require.True(t, must(r.Query(before)), "never recorded")
	r.launch(r.s, kernels.Busy, 1e6, r.at(outWord), 42)
	r.record(r.s, before)
	r.gate(r.s)
	r.record(r.s, behind)

	r.eventually("the first event is done", func() bool { return must(r.Query(before)) })
	require.Equal(t, kernels.Mix(42), r.word(outWord).Load())
	require.False(t, must(r.Query(behind)))
	require.False(t, must(r.QueryStream(r.s)))
	r.open()
	r.eventually("the stream is idle", func() bool { return must(r.QueryStream(r.s)) })
	require.True(t, must(r.Query(behind)))
}

func testRerecord(t *testing.T, r *rig) {
	e, idle := r.event(driver.PlainEvent), r.stream()
	r.record(idle, e)
	r.sync(idle)
	r.gate(r.s)
	r.record(r.s, e)
	require.False(t, must(r.Query(e)))
	r.record(idle, e)
	require.NoError(t, r.SyncEvent(e))
	require.False(t, must(r.QueryStream(r.s)))
}

func testSync(t *testing.T, r *rig) {
	for i, kind := range []driver.EventKind{driver.PlainEvent, driver.BlockingEvent, driver.TimingEvent} {
		e, seed := r.event(kind), uint64(i+1)
		r.launch(r.s, kernels.Busy, 2e6, r.at(outWord), seed)
		r.record(r.s, e)
		require.NoError(t, r.SyncEvent(e))
		require.Equal(t, kernels.Mix(seed), r.word(outWord).Load())
	}
	r.launch(r.s, kernels.Gate, r.at(gateWord), 2e6) // ends by its limit
	r.launch(r.s, kernels.Busy, 0, r.at(outWord), 9)
	r.sync(r.s)
	require.Equal(t, kernels.Mix(9), r.word(outWord).Load())
}

func testStreams(t *testing.T, r *rig) {
	other := r.stream()
	r.gate(r.s)
	r.launch(other, kernels.Busy, 0, 0, 0)
	r.sync(other)
	require.False(t, must(r.QueryStream(r.s)))
	r.launch(other, kernels.Busy, 0, r.at(gateWord), 1) // one stream frees the other
	r.eventually("the gate opens", func() bool { return must(r.QueryStream(r.s)) })
}

func testDestroy(t *testing.T, r *rig) {
	s, doomed, e := must(r.NewStream()), must(r.NewEvent(driver.PlainEvent)), r.event(driver.PlainEvent)
	r.gate(s)
	r.record(s, doomed)
	r.launch(s, kernels.Busy, 0, r.at(outWord), 5)
	r.record(s, e)
	require.NoError(t, r.DestroyEvent(doomed))
	require.NoError(t, r.DestroyStream(s))
	require.False(t, must(r.Query(e)))
	r.open()
	require.NoError(t, r.SyncEvent(e))
	require.Equal(t, kernels.Mix(5), r.word(outWord).Load())
}

func testAdopt(t *testing.T, r *rig) {
	require.Equal(t, r.s, must(r.Adopt(uintptr(r.s))))
	require.ErrorIs(t, second(r.Adopt(2)), gpuring.ErrForeignStream)

	zero, one, e := must(r.Adopt(0)), must(r.Adopt(1)), r.event(driver.PlainEvent)
	r.gate(zero)
	r.record(one, e)
	r.launch(r.s, kernels.Busy, 0, 0, 0)
	r.sync(r.s) // our streams do not wait for the default one
	require.False(t, must(r.Query(e)))
	r.open()
	require.NoError(t, r.SyncEvent(e))
}

func testAfter(t *testing.T, r *rig) {
	other, idle, e := r.stream(), r.stream(), r.event(driver.PlainEvent)
	r.gate(r.s)
	r.launch(r.s, kernels.Busy, 1e6, r.at(firstSlot), 6)
	r.record(r.s, e)
	require.NoError(t, r.After(other, e))
	r.launch(other, kernels.Reduce, r.at(firstSlot), 1, 0, r.at(outWord))
	r.record(idle, e) // changes nothing
	require.False(t, must(r.QueryStream(other)))
	r.open()
	r.sync(other)
	require.EqualValues(t, uint32(kernels.Mix(6)), r.word(outWord).Load())

	require.NoError(t, r.BeginCapture(other, driver.CaptureRelaxed))
	require.ErrorIs(t, r.After(other, e), gpuring.ErrCapturing)
	require.NoError(t, r.DestroyGraph(must(r.EndCapture(other))))
}

func testAdoptedEvent(t *testing.T, r *rig) {
	theirs, other := r.event(driver.PlainEvent), r.stream()
	require.ErrorIs(t, second(r.AdoptEvent(0)), gpuring.ErrInvalid)
	e := must(r.AdoptEvent(uintptr(theirs)))
	require.True(t, must(r.Query(e)), "never recorded")

	r.gate(r.s)
	r.record(r.s, theirs)
	r.launch(r.s, kernels.Gate, r.at(markWord), uint64(patience))
	require.NoError(t, r.After(other, e))
	require.False(t, must(r.Query(e)) || must(r.QueryStream(other)))
	r.record(r.s, theirs)
	r.open()
	r.sync(other)
	require.False(t, must(r.Query(e)))
	r.word(markWord).Store(1)
	r.sync(r.s)
	require.True(t, must(r.Query(e)))
}

func testWholeContext(t *testing.T, r *rig) {
	s, err := r.AdoptContext()
	if !r.sim && r.vendor == native.HIP {
		require.ErrorIs(t, err, gpuring.ErrUnsupported)
		return
	}
	require.NoError(t, err)
	e := r.event(driver.BlockingEvent)
	for i, side := range []driver.Stream{r.stream(), must(r.Adopt(0))} {
		r.word(gateWord).Store(0)
		r.word(markWord).Store(0)
		r.gate(side)
		r.launch(side, kernels.Busy, 1e6, r.at(outWord), uint64(i+1))
		r.record(s, e)
		r.launch(side, kernels.Gate, r.at(markWord), uint64(patience)) // is not covered
		require.False(t, must(r.Query(e)) || must(r.QueryStream(s)))
		r.open()
		require.NoError(t, r.SyncEvent(e))
		require.Equal(t, kernels.Mix(uint64(i+1)), r.word(outWord).Load())
		require.False(t, must(r.QueryStream(side)))
		r.word(markWord).Store(1)
		r.sync(side)
	}
	r.Disown(s)
}

func testWord(t *testing.T, r *rig) {
	const value = 1<<63 | 1<<32 | 7
	e := r.event(driver.PlainEvent)
	r.gate(r.s)
	require.NoError(t, r.Record(r.s, e, r.at(markWord), value))
	require.Zero(t, r.word(markWord).Load())
	r.open()
	r.eventually("the word arrives with no query", func() bool { return r.word(markWord).Load() == value })
	require.NoError(t, r.SyncEvent(e))
}

// A mark with its kernel and its word must not fill the driver's queue.
func testDepth(t *testing.T, r *rig) {
	events := make([]driver.Event, min(r.Info().MaxMarks, 1000))
	for i := range events {
		events[i] = r.event(driver.PlainEvent)
	}
	r.gate(r.s)
	for i, e := range events {
		r.launch(r.s, kernels.Busy, 0, 0, 0)
		require.NoError(t, r.Record(r.s, e, r.at(markWord), uint64(i+1)))
	}
	require.False(t, must(r.Query(events[0])), "an enqueue blocked until the gate ran out")
	r.open()
	r.sync(r.s)
	require.EqualValues(t, len(events), r.word(markWord).Load())
}

func testBell(t *testing.T, r *rig) {
	b, side, e := r.bell(), r.stream(), r.event(driver.PlainEvent)
	r.gate(r.s)
	r.record(r.s, e)
	require.NoError(t, r.Ring(side, e, b.Bell))
	require.False(t, must(r.QueryStream(side)))
	require.False(t, b.Take())
	r.open()
	r.eventually("the bell rings with no query", func() bool { return b.writes() == 1 })
	require.True(t, must(r.Query(e)))
	require.True(t, b.Take())
	require.False(t, b.Take())

	for range 3 {
		require.NoError(t, r.Ring(side, 0, b.Bell))
	}
	r.sync(side)
	require.EqualValues(t, 1, b.writes(), "rings merge")
	require.True(t, b.Take())
}

func testLateBell(t *testing.T, r *rig) {
	b := r.bell()
	r.gate(r.s)
	require.NoError(t, r.Ring(r.s, 0, b.Bell))
	b.Close()
	_ = r.Ring(r.s, 0, b.Bell) // may fail, or queue a harmless callback
	r.open()
	r.sync(r.s)
	b.Take()
	require.Zero(t, b.writes())
}

func testElapsed(t *testing.T, r *rig) {
	from, to, plain := r.event(driver.TimingEvent), r.event(driver.TimingEvent), r.event(driver.PlainEvent)
	start := time.Now()
	r.record(r.s, from)
	r.launch(r.s, kernels.Busy, 3e6, 0, 0)
	r.gate(r.s)
	r.record(r.s, to)
	r.record(r.s, plain)
	requireStatus(t, second(r.Elapsed(from, to)), gpuring.ErrDriver, 600)
	r.open()
	r.sync(r.s)
	elapsed := must(r.Elapsed(from, to))
	require.Greater(t, elapsed, 2900*time.Microsecond) // a device's clock is coarse
	require.Less(t, elapsed, time.Since(start)+100*time.Microsecond)
	require.ErrorIs(t, second(r.Elapsed(from, plain)), gpuring.ErrDriver)
}

func testMemory(t *testing.T, r *rig) {
	const n = 1000
	mem, addr := r.pinned(2 * n)
	require.Equal(t, make([]byte, 2*n), mem)
	require.Zero(t, uintptr(unsafe.Pointer(&mem[0]))%64)
	for i := range n {
		mem[i] = byte(i)
	}
	want := bytes.Clone(mem[:n])
	copy(want[10:], bytes.Repeat([]byte{0xee}, 21))

	a, b := r.device(n), r.device(n)
	require.NoError(t, errors.Join(
		r.Copy(r.s, a, addr, n), r.Fill(r.s, a+10, 0xee, 21), r.Copy(r.s, b, a, n), r.Copy(r.s, addr+n, b, n)))
	r.sync(r.s)
	require.Equal(t, want, mem[n:])
}

func testKernels(t *testing.T, r *rig) {
	const n = 300
	mem, addr := r.pinned(4 * (4*n + 1))
	values := unsafe.Slice((*uint32)(unsafe.Pointer(&mem[0])), 4*n+1)
	in, scratch, blended, leaked, total := addr, addr+4*n, addr+8*n, addr+12*n, addr+16*n
	for i := range uint32(n) {
		values[i] = i * 0x9e3779b1
	}
	values[4*n] = 11
	for _, l := range []*driver.Launch{
		r.kernel(kernels.Blend, in, scratch, blended, n),
		r.kernel(kernels.Leaky, in, scratch, leaked, n),
		r.kernel(kernels.Reduce, in, n, 5, total),
	} {
		l.Grid[0], l.Block[0] = 2, 64
		require.NoError(t, r.Launch(r.s, l))
	}
	r.sync(r.s)

	sum := uint32(11)
	for i, v := range values[:n] {
		require.Equal(t, []uint32{3*v + 1, (3*v + 1) ^ v, 4*v + 1}, []uint32{values[n+i], values[2*n+i], values[3*n+i]}, i)
		sum += v + 5
	}
	require.Equal(t, sum, values[4*n])
}

func testCount(t *testing.T, r *rig) {
	const n = words - firstSlot
	r.launch(r.s, kernels.Count, r.at(firstSlot), r.at(markWord), n, 50e3)
	r.eventually("all slots are filled", func() bool {
		filled := r.word(markWord).Load()
		for i := range filled {
			require.Equal(t, kernels.Mix(i), r.word(firstSlot+int(i)).Load())
		}
		return filled == n
	})
}

func testGraph(t *testing.T, r *rig) {
	e, b := r.event(driver.PlainEvent), r.bell()
	r.word(firstSlot).Store(10)
	require.NoError(t, r.BeginCapture(r.s, driver.CaptureRelaxed))
	r.launch(r.s, kernels.Reduce, r.at(firstSlot), 1, 0, r.at(outWord))
	for _, err := range []error{
		r.Record(r.s, e, r.at(markWord), 1), second(r.QueryStream(r.s)), r.SyncStream(r.s),
		r.Ring(r.s, 0, b.Bell), r.BeginCapture(r.s, driver.CaptureRelaxed),
	} {
		require.ErrorIs(t, err, gpuring.ErrCapturing)
	}
	require.True(t, must(r.Query(e)))
	require.NoError(t, r.Copy(r.s, r.at(firstSlot+1), r.at(outWord), 8))
	g := must(r.EndCapture(r.s))
	r.sync(r.s)
	require.Zero(t, r.word(outWord).Load(), "captured work does not run")

	other := r.stream()
	for range 3 {
		require.NoError(t, r.LaunchGraph(other, g))
	}
	require.NoError(t, r.DestroyGraph(g))
	r.sync(other)
	require.EqualValues(t, 30, r.word(firstSlot+1).Load())
	require.Zero(t, r.word(markWord).Load())
	require.False(t, b.Take())
}

func testRefusals(t *testing.T, r *rig) {
	tooMany, empty := r.kernel(kernels.Busy, 0, 0, 0), r.kernel(kernels.Busy, 0, 0, 0)
	tooMany.NumArgs, empty.Grid[1] = driver.MaxArgs+1, 0
	for i, err := range []error{
		second(r.Alloc(0)), second(r.Alloc(-1)), second(r.NewEvent(99)), second(r.NewBell(-1)), r.Ring(r.s, 0, nil),
		r.Copy(r.s, r.addr, r.addr, -1), r.Fill(r.s, r.addr, 0, -1), r.BeginCapture(r.s, 99), r.Launch(r.s, tooMany),
	} {
		require.ErrorIs(t, err, gpuring.ErrInvalid, i)
	}
	module := must(r.LoadModule(must(kernels.Image(r.Info().Driver))))
	requireStatus(t, second(r.Function(module, "absent")), gpuring.ErrDriver, 500)
	require.NoError(t, r.UnloadModule(module))
	requireStatus(t, second(r.Alloc(1<<50)), gpuring.ErrDriver, 2)
	require.ErrorIs(t, r.Launch(r.s, empty), gpuring.ErrDriver)
	require.ErrorIs(t, second(r.EndCapture(r.s)), gpuring.ErrDriver)

	r.launch(r.s, kernels.Busy, 0, r.at(outWord), 3)
	r.sync(r.s)
	require.Equal(t, kernels.Mix(3), r.word(outWord).Load(), "the device is still usable")
}

func testConcurrent(t *testing.T, r *rig) {
	const workers, steps = 4, 50
	results := make(chan error, workers)
	shared := r.event(driver.PlainEvent)
	for w := range workers {
		s, e := r.stream(), r.event(driver.BlockingEvent)
		go func() {
			var err error
			for step := uint64(1); step <= steps && err == nil; step++ {
				err = errors.Join(
					r.Launch(s, r.kernel(kernels.Busy, 20e3, r.at(firstSlot+w), step)),
					r.Record(s, shared, 0, 0), r.Record(s, e, 0, 0), second(r.Query(shared)), r.SyncEvent(e))
				if err == nil && r.word(firstSlot+w).Load() != kernels.Mix(step) {
					err = errors.New("an event was done before its kernel's store")
				}
			}
			results <- err
		}()
	}
	var err error
	for range workers {
		err = errors.Join(err, <-results)
	}
	require.NoError(t, err)
}

func testAllocations(t *testing.T, r *rig) {
	e, l := r.event(driver.PlainEvent), r.kernel(kernels.Reduce, r.at(firstSlot), 1, 0, r.at(outWord))
	require.NoError(t, r.BeginCapture(r.s, driver.CaptureRelaxed))
	require.NoError(t, r.Launch(r.s, l))
	g := must(r.EndCapture(r.s))
	r.later(func() error { return r.DestroyGraph(g) })

	adopted := must(r.Adopt(0))
	for name, call := range map[string]func() error{
		"Check":       func() error { return r.Check(adopted) },
		"Record":      func() error { return r.Record(r.s, e, r.at(markWord), 1) },
		"Query":       func() error { return second(r.Query(e)) },
		"Launch":      func() error { return r.Launch(r.s, l) },
		"Copy":        func() error { return r.Copy(r.s, r.at(markWord), r.at(outWord), 8) },
		"Fill":        func() error { return r.Fill(r.s, r.at(markWord), 0, 8) },
		"LaunchGraph": func() error { return r.LaunchGraph(r.s, g) },
	} {
		require.Zero(t, allocs.Warm(50, func() { must(name, call()) }), name)
	}
}

// TestContractFault gives a real device a process of its own, which the fault
// leaves unable to use the GPU.
func TestContractFault(t *testing.T) {
	for _, target := range drivers() {
		t.Run(target.name, func(t *testing.T) {
			if !target.real || child.Is(t, nil) {
				testFault(t, newRig(t, target))
			}
		})
	}
}

func testFault(t *testing.T, r *rig) {
	finished, e, b, other := r.event(driver.PlainEvent), r.event(driver.BlockingEvent), r.bell(), r.stream()
	r.record(other, finished)
	r.sync(other)
	r.gate(r.s)
	r.launch(r.s, kernels.Fault, 1e6)
	require.NoError(t, r.Record(r.s, e, r.at(markWord), 1))
	require.NoError(t, r.Ring(r.s, 0, b.Bell))
	r.lost = true
	r.open()

	for _, err := range []error{
		r.SyncEvent(e), second(r.Query(e)), second(r.Query(finished)), second(r.QueryStream(other)), r.SyncStream(other),
		r.Record(other, e, 0, 0), r.Launch(other, r.kernel(kernels.Busy, 0, 0, 0)), second(r.Alloc(8)),
	} {
		requireStatus(t, err, gpuring.ErrDeviceLost, 700)
	}
	require.Zero(t, r.word(markWord).Load())
	require.False(t, b.Take())
}
