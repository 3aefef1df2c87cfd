package simdriver

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type alarm struct {
	at int64
	fn func()
}

type testClock struct {
	now    int64
	alarms []alarm
	reads  int
}

func (c *testClock) Now() int64             { c.reads++; return c.now }
func (c *testClock) At(ns int64, fn func()) { c.alarms = append(c.alarms, alarm{ns, fn}) }

func (c *testClock) runTo(ns int64) {
	for len(c.alarms) > 0 {
		slices.SortStableFunc(c.alarms, func(a, b alarm) int { return int(a.at - b.at) })
		next := c.alarms[0]
		if next.at > ns {
			break
		}
		c.alarms, c.now = c.alarms[1:], next.at
		next.fn()
	}
	c.now = ns
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// rig is a device with one stream and one word.
type rig struct {
	*Driver
	clock *testClock
	s     driver.Stream
	mem   []byte
	addr  uint64
}

func newRig(t testing.TB, virtual bool) *rig {
	r := &rig{Driver: New(0, nil)}
	if virtual {
		r.clock = new(testClock)
		r.Driver = New(0, r.clock)
	}
	t.Cleanup(func() { require.NoError(t, r.Close(false)) })
	r.s = must(r.NewStream())
	var err error
	r.mem, r.addr, err = r.AllocHost(64)
	require.NoError(t, err)
	return r
}

func (r *rig) word() uint64 { return word(r.mem).Load() }

func (r *rig) mark(s driver.Stream, value uint64) driver.Event {
	e, addr := must(r.NewEvent(driver.PlainEvent)), r.addr
	if value == 0 {
		addr = 0
	}
	return must(e, r.Record(s, e, addr, value))
}

func (r *rig) launch(f driver.Function, args ...uint64) error {
	l := driver.Launch{Function: f, Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{1, 1, 1}, NumArgs: len(args)}
	copy(l.Args[:], args)
	return r.Launch(r.s, &l)
}

func (r *rig) kernel(name string) driver.Function {
	return must(r.Function(must(r.LoadModule(must(kernels.Image("sim")))), name))
}

func (r *rig) bell(t *testing.T) driver.Bell {
	fd := must(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))
	b := must(r.NewBell(fd))
	t.Cleanup(func() { b.Close(); _ = unix.Close(fd) })
	return b
}

func requireLost(t *testing.T, err error, status int) {
	t.Helper()
	require.ErrorIs(t, err, gpuring.ErrDeviceLost)
	cause, ok := errors.AsType[*gpuring.DriverError](err)
	require.True(t, ok)
	require.Equal(t, status, cause.Status)
}

func TestWorkEndsExactlyWithoutAnAlarm(t *testing.T) {
	r := newRig(t, true)
	other := must(r.NewStream())
	require.NoError(t, r.Work(r.s, 100))
	first := r.mark(r.s, 0)
	require.NoError(t, r.Work(r.s, 50))
	second := r.mark(r.s, 0)
	r.clock.runTo(20)
	require.NoError(t, r.Work(other, 100))
	beside := r.mark(other, 0)

	for now := range int64(200) {
		r.clock.now = max(now, 20)
		require.Equal(t, now >= 100, must(r.Query(first)), now)
		require.Equal(t, now >= 120, must(r.Query(beside)), now)
		require.Equal(t, now >= 150, must(r.Query(second)), now)
	}
	require.Empty(t, r.clock.alarms)
}

func TestStoresHappenUnasked(t *testing.T) {
	r := newRig(t, true)
	require.NoError(t, r.launch(r.kernel(kernels.Busy), 100, r.addr, 7))
	require.NoError(t, r.launch(r.kernel(kernels.Count), r.addr+8, r.addr, 2, 10))
	require.NoError(t, r.Work(r.s, 30))
	r.mark(r.s, 9)
	for _, want := range []struct {
		at   int64
		word uint64
	}{{99, 0}, {100, kernels.Mix(7)}, {109, kernels.Mix(7)}, {110, 1}, {120, 2}, {149, 2}, {150, 9}} {
		r.clock.runTo(want.at)
		require.Equal(t, want.word, r.word(), want.at)
	}
	require.Empty(t, r.clock.alarms)
}

func TestQueryIsAheadOfALateAlarm(t *testing.T) {
	r := newRig(t, true)
	side, b := must(r.NewStream()), r.bell(t)
	require.NoError(t, r.launch(r.kernel(kernels.Busy), 100, r.addr, 7))
	require.NoError(t, r.Ring(side, r.mark(r.s, 0), b))
	require.False(t, must(r.QueryStream(side)))
	r.clock.now = 100
	require.True(t, must(r.QueryStream(side)))
	require.Equal(t, kernels.Mix(7), r.word())
	require.True(t, b.Take())
}

func TestRegisteredKernelRunsAtItsStart(t *testing.T) {
	r := newRig(t, true)
	var starts []int64
	f := r.Register("mine", func(_, _ [3]uint32, args []uint64) time.Duration {
		starts = append(starts, r.clock.now)
		return time.Duration(args[0])
	})
	require.Equal(t, f, must(r.Function(must(r.LoadModule([]byte("any"))), "mine")))
	require.NoError(t, r.BeginCapture(r.s, driver.CaptureGlobal))
	require.NoError(t, r.Work(r.s, 5))
	require.NoError(t, r.launch(f, 40))
	g := must(r.EndCapture(r.s))
	require.NoError(t, r.LaunchGraph(r.s, g))
	require.NoError(t, r.LaunchGraph(r.s, g))
	r.clock.runTo(89)
	require.False(t, must(r.QueryStream(r.s)))
	r.clock.runTo(90)
	require.True(t, must(r.QueryStream(r.s)))
	require.Equal(t, []int64{5, 50}, starts)
}

func TestHoldStartsLaterWorkAtItsRelease(t *testing.T) {
	r := newRig(t, true)
	release := must(r.Hold(r.s))
	require.NoError(t, r.Work(r.s, 10))
	e := r.mark(r.s, 0)
	r.clock.runTo(1000)
	reads := r.clock.reads
	require.False(t, must(r.Query(e)))
	require.Equal(t, reads, r.clock.reads, "a held stream needs no clock")
	release()
	r.clock.runTo(1009)
	release()
	require.False(t, must(r.Query(e)))
	r.clock.runTo(1010)
	require.True(t, must(r.Query(e)))
}

func TestDelayedSignalsKeepTheirOrderAndHoldNothingUp(t *testing.T) {
	r := newRig(t, true)
	b := r.bell(t)
	r.Signals(func(bell bool) (time.Duration, bool) { return 50, bell })
	e := r.mark(r.s, 1)
	require.NoError(t, r.Ring(r.s, 0, b))
	r.Signals(nil)
	r.mark(r.s, 2)
	r.clock.runTo(49)
	require.True(t, must(r.Query(e)))
	require.Zero(t, r.word())
	r.clock.runTo(50)
	require.EqualValues(t, 2, r.word())
	require.False(t, b.Take())
}

func TestFaults(t *testing.T) {
	for name, c := range map[string]struct {
		status int
		cause  func(*rig) error
	}{
		"injected": {714, func(r *rig) error { r.Fault(714); r.Fault(1); return nil }},
		"panic":    {719, func(r *rig) error { return r.Run(r.s, func() { panic("broken") }) }},
		"goexit":   {719, func(r *rig) error { return r.Run(r.s, runtime.Goexit) }},
		"view":     {700, func(r *rig) error { return r.Run(r.s, func() { must(r.Memory(r.addr, 65)) }) }},
		"overrun":  {700, func(r *rig) error { return r.Copy(r.s, r.addr+1, r.addr, 64) }},
		"overflow": {700, func(r *rig) error { return r.launch(r.kernel(kernels.Leaky), r.addr, r.addr, r.addr, 1<<62) }},
		"aligned":  {716, func(r *rig) error { return r.launch(r.kernel(kernels.Busy), 0, r.addr+4, 1) }},
		"freed": {700, func(r *rig) error {
			addr := must(r.Alloc(8))
			return errors.Join(r.Fill(r.s, addr, 1, 8), r.Free(addr))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, false)
			b, e := r.bell(t), must(r.NewEvent(driver.BlockingEvent))
			release := must(r.Hold(r.s))
			require.NoError(t, c.cause(r))
			_, _ = r.Record(r.s, e, r.addr, 1), r.Ring(r.s, 0, b) // refused if the fault is there already
			release()
			requireLost(t, r.SyncStream(r.s), c.status)
			requireLost(t, r.SyncEvent(e), c.status)
			requireLost(t, r.DestroyEvent(e), c.status)
			require.Zero(t, r.word())
			require.False(t, b.Take())
			_, events, _, _, _ := r.Live()
			require.Zero(t, events)
		})
	}
}

func TestSilentLossShowsAtTheNextSubmission(t *testing.T) {
	r := newRig(t, true)
	require.NoError(t, r.Work(r.s, 10))
	before := r.mark(r.s, 0)
	require.NoError(t, r.Work(r.s, 10))
	e := r.mark(r.s, 1)
	r.clock.runTo(15)
	r.LoseSilently(719)
	r.clock.runTo(1000)
	require.True(t, must(r.Query(before)))
	require.False(t, must(r.Query(e)))
	require.Zero(t, r.word())
	requireLost(t, r.Record(r.s, before, 0, 0), 719)
	_, err := r.Query(e)
	requireLost(t, err, 719)
}

func TestSlowFunctionBlocksNeitherQueriesNorClose(t *testing.T) {
	r := newRig(t, false)
	started, finish := make(chan struct{}), make(chan struct{})
	defer close(finish)
	require.NoError(t, r.Run(r.s, func() { close(started); <-finish }))
	<-started
	require.False(t, must(r.Query(r.mark(r.s, 0))))
	other := must(r.NewStream())
	require.NoError(t, r.Work(other, time.Millisecond))
	r.mark(other, 3)
	require.NoError(t, r.SyncStream(other))
	require.EqualValues(t, 3, r.word())
	require.NoError(t, r.Close(false))
	require.ErrorIs(t, r.Work(other, 0), gpuring.ErrClosed)
}

func TestThreadStartsOnDemand(t *testing.T) {
	r := newRig(t, false)
	require.NoError(t, r.Work(r.s, time.Millisecond))
	require.NoError(t, r.SyncEvent(r.mark(r.s, 0)))
	require.Nil(t, r.waker)
	require.Zero(t, r.CPU())

	require.NoError(t, r.Run(r.s, func() {}))
	require.NoError(t, r.SyncStream(r.s))
	require.NoError(t, r.Close(false))
	require.Positive(t, r.CPU())
}

func TestIntercept(t *testing.T) {
	r := newRig(t, true)
	e, refusal := r.mark(r.s, 0), errors.New("refused")
	var calls []string
	r.Intercept(func(call string) error {
		r.Live() // would deadlock under the lock
		calls = append(calls, call)
		return refusal
	})
	require.Same(t, refusal, r.Record(r.s, e, r.addr, 1))
	require.Same(t, refusal, r.DestroyEvent(e))
	r.Intercept(nil)
	require.Equal(t, []string{"Record", "DestroyEvent"}, calls)
	require.Zero(t, r.word())
	require.True(t, must(r.Query(e)))
}

func TestStaleHandleOfAReusedStream(t *testing.T) {
	r := newRig(t, true)
	require.NoError(t, r.Work(r.s, 10))
	e := r.mark(r.s, 0)
	require.NoError(t, r.DestroyStream(r.s))
	require.True(t, must(r.QueryStream(must(r.NewStream()))), "a busy slot is not reused")
	r.clock.runTo(10)
	reused := must(r.NewStream())
	require.Equal(t, r.s&slotMask, reused&slotMask)
	require.NoError(t, r.Work(reused, 10))
	require.True(t, must(r.Query(e)))
	require.ErrorIs(t, r.Work(r.s, 1), gpuring.ErrDriver)
}

// Streams that wait for each other, looked at now and then, must agree with end
// times worked out at submission.
func TestRandomWorkAgainstAModel(t *testing.T) {
	type lane struct {
		s    driver.Stream
		free int64
	}
	type mark struct {
		e   driver.Event
		mem []byte // of its word, if it has one
		end int64
	}
	for seed := range uint64(30) {
		r, random := newRig(t, true), rand.New(rand.NewPCG(seed, 0))
		b, lanes, marks := r.bell(t), make([]lane, 5), []mark{{e: r.mark(r.s, 0)}}
		for i := range lanes {
			lanes[i].s = must(r.NewStream())
		}
		for range 400 {
			l, old := &lanes[random.IntN(len(lanes))], marks[len(marks)-1-random.IntN(min(len(marks), 12))]
			l.free = max(l.free, r.clock.now)
			switch random.IntN(8) {
			case 0, 1:
				length := random.Int64N(60)
				require.NoError(t, r.Work(l.s, time.Duration(length)))
				l.free += length
			case 2:
				require.NoError(t, r.Ring(l.s, old.e, b))
				l.free = max(l.free, old.end)
			case 3:
				marks = append(marks, mark{e: r.mark(l.s, 0), end: l.free})
			case 4:
				e := must(r.NewEvent(driver.TimingEvent))
				mem, addr, err := r.AllocHost(8)
				require.NoError(t, errors.Join(err, r.Record(l.s, e, addr, 1)))
				marks = append(marks, mark{e, mem, l.free})
			case 5:
				r.clock.runTo(r.clock.now + random.Int64N(30))
			default:
				done := old.end <= r.clock.now
				if old.mem != nil {
					require.Equal(t, done, word(old.mem).Load() == 1, "seed %d", seed)
				}
				require.Equal(t, done, must(r.Query(old.e)), "seed %d", seed)
			}
		}
	}
}

func TestPendingMarkIsSmall(t *testing.T) {
	require.LessOrEqual(t, unsafe.Sizeof(event{})+unsafe.Sizeof(op{}), uintptr(80))
}

func BenchmarkRecordQuery(b *testing.B) {
	r := newRig(b, false)
	e := r.mark(r.s, 0)
	b.ReportAllocs()
	for b.Loop() {
		must(r.Query(must(e, r.Record(r.s, e, 0, 0))))
	}
}

// BenchmarkHeld records a million events behind holds, releases them and
// queries each.
func BenchmarkHeld(b *testing.B) {
	for _, n := range []int{1, 64, 1024} {
		b.Run(fmt.Sprint(n, "-streams"), func(b *testing.B) {
			r := newRig(b, false)
			streams, releases, events := make([]driver.Stream, n), make([]func(), n), make([]driver.Event, 1<<20)
			for i := range streams {
				streams[i] = must(r.NewStream())
			}
			for i := range events {
				events[i] = must(r.NewEvent(driver.PlainEvent))
			}
			for b.Loop() {
				for i, s := range streams {
					releases[i] = must(r.Hold(s))
				}
				for i, e := range events {
					must(e, r.Record(streams[i&(n-1)], e, 0, 0))
				}
				for _, release := range releases {
					release()
				}
				for _, e := range events {
					if !must(r.Query(e)) {
						b.Fatal("pending after the release")
					}
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(events)), "ns/event")
		})
	}
}
