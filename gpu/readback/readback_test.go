package readback_test

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/readback"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

// bench is a readback of bytes, so that a fill is a sample.
type bench struct {
	*rig.Rig
	*readback.Readback[uint8]
	t   *testing.T
	s   *gpu.Stream
	ctx context.Context
}

func newBench(t *testing.T, kind rig.Kind) *bench {
	r := rig.New(t, kind, rig.Config{})
	rb, err := readback.New[uint8](r.Device, 4096)
	require.NoError(t, err)
	b := &bench{r, rb, t, r.Stream(), rig.Context(t)}
	require.NoError(t, b.Clear(b.s)) // a driver may load its fill kernel now, which a gate would block
	require.NoError(t, b.s.Sync(b.ctx))
	return b
}

func each(t *testing.T, fn func(*testing.T, *bench)) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) { fn(t, newBench(t, kind)) })
}

func (b *bench) begin(s *gpu.Stream, value byte) {
	b.t.Helper()
	require.NoError(b.t, s.Fill(b.Buffer(), value))
	begun, err := b.Begin(s)
	require.NoError(b.t, err)
	require.True(b.t, begun)
}

func (b *bench) land(s *gpu.Stream, value byte) {
	b.t.Helper()
	b.begin(s, value)
	require.NoError(b.t, b.Wait(b.ctx))
	b.reads(readback.Landed, value, nil)
}

// reads checks the state, the values, and the failure that they come with.
func (b *bench) reads(want readback.State, value byte, failure error) {
	b.t.Helper()
	state, err := b.Poll()
	require.Equal(b.t, want, state, "%v", err)
	if want == readback.Failed {
		require.ErrorIs(b.t, err, failure)
		require.ErrorIs(b.t, b.Wait(b.ctx), failure)
	} else {
		require.NoError(b.t, err)
	}
	values, err := b.Values(nil)
	require.ErrorIs(b.t, err, failure)
	require.Equal(b.t, slices.Repeat([]byte{value}, 4096), values)
}

// refuse makes the driver refuse one call, which has a name on each kind.
func (b *bench) refuse(names ...string) {
	switch b.Kind {
	case rig.Sim:
		var done atomic.Bool
		require.NoError(b.t, sim.Intercept(b.Device, func(call string) error {
			if call == names[0] && !done.Swap(true) {
				return gpuring.ErrDriver
			}
			return nil
		}))
	case rig.CUDAStandIn:
		b.Control.FailNext(names[1], 2)
	case rig.HIPStandIn:
		b.Control.FailNext(names[2], 2)
	default:
		b.t.Skip("hardware cannot be made to refuse")
	}
}

func TestBeforeAnyBeginItHasLandedWithZeros(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		require.NoError(t, b.s.Fill(b.Buffer(), 9))
		require.NoError(t, b.s.Sync(b.ctx))
		b.Abandon() // there is nothing to give up
		b.reads(readback.Landed, 0, nil)
		require.NoError(t, b.Wait(b.ctx))
		require.Zero(t, b.Readback.Mark())
	})
}

func TestACopyRunsBehindTheWorkAndPollDoesNotWaitForIt(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		open := b.Gate(b.s)
		b.begin(b.s, 1)
		b.reads(readback.Pending, 0, nil)
		open()
		rig.Eventually(t, "the copy landed", func() bool { state, _ := b.Poll(); return state == readback.Landed })
		b.reads(readback.Landed, 1, nil)

		require.NoError(t, b.Clear(b.s))
		b.reads(readback.Landed, 1, nil)
		_, err := b.Begin(b.s, b.Device.Point("counters"))
		require.NoError(t, err)
		require.NoError(t, rig.Receive(t, b.Readback.Mark().Chan()))
		b.reads(readback.Landed, 0, nil)
	})
}

func TestPollDoesNotWaitForABeginThatIsStuckInTheDriver(t *testing.T) {
	b := newBench(t, rig.Sim)
	inside, leave, ended := make(chan struct{}), make(chan struct{}), make(chan error, 2)
	require.NoError(t, sim.Intercept(b.Device, func(call string) error {
		if call == "Copy" {
			close(inside)
			<-leave
		}
		return nil
	}))
	require.NoError(t, b.s.Fill(b.Buffer(), 3))
	go func() { _, err := b.Begin(b.s); ended <- err }()
	rig.Receive(t, inside)
	b.reads(readback.Pending, 0, nil)
	begun, err := b.Begin(b.s)
	require.NoError(t, err)
	require.False(t, begun)
	require.ErrorIs(t, b.Wait(cancelled()), gpuring.ErrCancelled)

	go func() { ended <- b.Wait(b.ctx) }()
	close(leave)
	require.NoError(t, errors.Join(rig.Receive(t, ended), rig.Receive(t, ended)))
	b.reads(readback.Landed, 3, nil)
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func TestABeginDuringAFlightIsDroppedAndCounted(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		open := b.Gate(b.s)
		b.begin(b.s, 1)
		require.NoError(t, b.s.Fill(b.Buffer(), 2))
		for range 3 {
			begun, err := b.Begin(b.s)
			require.NoError(t, err)
			require.False(t, begun)
		}
		require.ErrorIs(t, b.Wait(cancelled()), gpuring.ErrCancelled)
		b.reads(readback.Pending, 0, nil)
		open()
		require.NoError(t, b.s.Sync(b.ctx))

		// A copy that has finished is not in flight, though nobody has polled it.
		b.Gate(b.s)
		b.begin(b.s, 3)
		b.reads(readback.Pending, 1, nil)
		require.EqualValues(t, 3, b.Dropped())
	})
}

func TestAfterAnAbandonedCopyTheNextWorks(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		other := b.Stream()
		b.land(b.s, 1)

		// One that has finished.
		b.begin(b.s, 2)
		require.NoError(t, b.s.Sync(b.ctx))
		b.Abandon()
		b.reads(readback.Failed, 1, gpuring.ErrAbandoned)
		b.land(b.s, 3)

		// One that has not, and the next behind it.
		open := b.Gate(b.s)
		b.begin(b.s, 4)
		b.Abandon()
		b.reads(readback.Failed, 3, gpuring.ErrAbandoned)
		b.begin(b.s, 5)
		state, err := b.Poll() // a failure lasts through the next copy
		require.Equal(t, readback.Failed, state)
		require.ErrorIs(t, err, gpuring.ErrAbandoned)
		require.ErrorIs(t, b.Wait(cancelled()), gpuring.ErrCancelled)
		open()
		require.NoError(t, b.Wait(b.ctx))
		b.reads(readback.Landed, 5, nil)
		if b.Kind.Real() {
			return // two streams may share one copy engine, so that neither overtakes
		}

		// One that runs after the next has landed, and before that is looked at.
		open = b.Gate(b.s)
		b.begin(b.s, 6)
		b.Abandon()
		b.begin(other, 7)
		require.NoError(t, other.Sync(b.ctx))
		open()
		require.NoError(t, b.s.Sync(b.ctx))
		b.reads(readback.Landed, 7, nil)
		require.Zero(t, b.Dropped())
	})
}

func TestGivingUpACopyEndsItsWaits(t *testing.T) {
	for want, giveUp := range map[gpuring.Code]func(*bench){
		gpuring.ErrAbandoned: func(b *bench) { b.Abandon() },
		gpuring.ErrClosed:    func(b *bench) { _ = b.Close(cancelled()) },
	} {
		each(t, func(t *testing.T, b *bench) {
			b.Gate(b.s)
			b.begin(b.s, 1)
			ended := make(chan error, 1)
			go func() { ended <- b.Wait(b.ctx) }()
			rig.Eventually(t, "the wait began", func() bool { return b.Device.Stats().PendingWaits == 1 })
			giveUp(b)
			require.Equal(t, want, gpuring.CodeOf(rig.Receive(t, ended)))
		})
	}
}

func TestAnEndedContextFailsNothingThatNeedsNoWait(t *testing.T) {
	b := newBench(t, rig.Sim)
	for range 20 {
		b.begin(b.s, 1)
		require.NoError(t, b.s.Sync(b.ctx))
		require.NoError(t, b.Wait(cancelled()))
	}
	for range 20 {
		require.NoError(t, b.Close(cancelled()))
	}
}

func TestStagingGrowsOnlyWhileAbandonedCopiesRun(t *testing.T) {
	b := newBench(t, rig.Sim)
	var allocated atomic.Int32
	for range 3 {
		streams := []*gpu.Stream{b.Stream(), b.Stream(), b.Stream()}
		open := b.Gate(streams...)
		require.NoError(t, sim.Intercept(b.Device, func(call string) error {
			if call == "AllocHost" {
				allocated.Add(1)
			}
			return nil
		}))
		for _, s := range streams {
			b.begin(s, 1)
			b.Abandon()
		}
		require.NoError(t, sim.Intercept(b.Device, nil))
		open()
		for _, s := range streams {
			require.NoError(t, s.Sync(b.ctx, b.Device.Point("drain")))
		}
	}
	require.EqualValues(t, 1, allocated.Load())
}

func TestAFailureKeepsTheValuesAndLastsUntilASuccess(t *testing.T) {
	for _, names := range [][]string{
		{"Uncaptured", "cuStreamIsCapturing", "hipStreamIsCapturing"},
		{"Copy", "cuMemcpyAsync", "hipMemcpyAsync"},
		{"Record", "cuEventRecord", "hipEventRecord"},
	} {
		t.Run(names[0], func(t *testing.T) {
			each(t, func(t *testing.T, b *bench) {
				b.land(b.s, 1)
				require.NoError(t, b.s.Fill(b.Buffer(), 2))
				b.refuse(names...)
				begun, err := b.Begin(b.s)
				require.False(t, begun)
				require.ErrorIs(t, err, gpuring.ErrDriver)
				require.NoError(t, b.s.Sync(b.ctx))
				b.reads(readback.Failed, 1, gpuring.ErrDriver)
				b.reads(readback.Failed, 1, gpuring.ErrDriver)
				b.land(b.Stream(), 3)
				require.NoError(t, b.Close(b.ctx))
			})
		})
	}
}

func TestALostDeviceFailsTheCopyInFlight(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.land(b.s, 1)
		b.Gate(b.s)
		b.begin(b.s, 2)
		b.Device.Poison(errors.New("gone"))
		b.reads(readback.Failed, 1, gpuring.ErrDeviceLost)
		_, err := b.Begin(b.s)
		require.ErrorIs(t, err, gpuring.ErrDeviceLost)
		require.NoError(t, b.Close(b.ctx))
	})
}

func TestACapturingStreamIsRefusedWithItsGraphUntouched(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.land(b.s, 1)
		graph, err := b.s.Capture(func() error {
			err := b.s.Fill(b.Buffer(), 9)
			_, refusal := b.Begin(b.s)
			require.ErrorIs(t, refusal, gpuring.ErrCapturing)
			return err
		})
		require.NoError(t, err)
		b.begin(b.s, 2)
		require.NoError(t, b.s.LaunchGraph(graph)) // with a copy in it, this would overwrite the staging
		require.NoError(t, b.s.Sync(b.ctx))
		b.reads(readback.Landed, 2, nil)
	})
}

func TestValuesAreNeverTorn(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		var stop atomic.Bool
		var last atomic.Int32
		var readers sync.WaitGroup
		defer readers.Wait()
		defer stop.Store(true)
		readers.Go(func() {
			for values := []byte(nil); !stop.Load(); time.Sleep(time.Microsecond) {
				values, _ = b.Values(values[:0])
				if !assert.Equal(t, slices.Min(values), slices.Max(values)) {
					return
				}
				last.Store(int32(values[0]))
			}
		})
		for i := range 200 {
			if i%3 == 0 {
				b.begin(b.s, 255)
				b.Abandon()
			}
			if b.land(b.s, byte(i)); i%50 == 1 {
				rig.Eventually(t, "the reader kept up", func() bool { return t.Failed() || int(last.Load()) == i })
			}
		}
	})
}

func carries[T readback.Number](b *bench, want ...T) {
	t := b.t
	rb, err := readback.New[T](b.Device, len(want))
	require.NoError(t, err)
	source, err := b.Device.AllocHost(rb.Buffer().Len())
	require.NoError(t, err)
	_, err = binary.Encode(source.Bytes(), binary.NativeEndian, want)
	require.NoError(t, err)
	require.NoError(t, b.s.Copy(rb.Buffer(), source))
	_, err = rb.Begin(b.s)
	require.NoError(t, errors.Join(err, rb.Wait(b.ctx)))
	got, err := rb.Values([]T{1})
	require.NoError(t, err)
	require.Equal(t, append([]T{1}, want...), got)
}

func TestValuesAreTyped(t *testing.T) {
	each(t, func(_ *testing.T, b *bench) {
		carries[uint32](b, 1, math.MaxUint32)
		carries[float32](b, 1.5, -0.25, 3e9)
		carries[int16](b, -2, 300, 7)
		carries(b, math.Pi)
		carries(b, time.Hour, -time.Second)
	})
}

func TestCloseWaitsForCopiesAndFreesAll(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.land(b.s, 1)
		open := b.Gate(b.s)
		b.begin(b.s, 2)
		err := b.Close(cancelled())
		require.Equal(t, gpuring.ErrDoNotReuse, gpuring.CodeOf(err))
		require.ErrorIs(t, err, gpuring.ErrCancelled)
		b.reads(readback.Failed, 1, gpuring.ErrClosed)
		_, err = b.Begin(b.s)
		require.ErrorIs(t, err, gpuring.ErrClosed)
		require.ErrorIs(t, b.Clear(b.s), gpuring.ErrClosed)

		open()
		var before int
		if b.Control != nil {
			before = b.Control.Live().Allocations
		}
		require.NoError(t, errors.Join(b.Close(b.ctx), b.Close(b.ctx)))
		require.ErrorContains(t, b.s.Fill(b.Buffer(), 0), "freed")
		if b.Control != nil {
			require.LessOrEqual(t, b.Control.Live().Allocations, before-2)
			require.Empty(t, b.Control.Violations())
		}
	})
}

func TestValuesOutliveTheDevice(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.begin(b.s, 1)
		require.NoError(t, b.s.Sync(b.ctx))
		require.NoError(t, b.Device.Close(b.ctx))
		b.reads(readback.Landed, 1, nil)
		require.NoError(t, b.Close(b.ctx))
		if b.Control != nil {
			require.Zero(t, b.Control.Live())
		}
	})
}

func TestBadArgumentsChangeNothing(t *testing.T) {
	b := newBench(t, rig.Sim)
	for _, n := range []int{0, -1, math.MaxInt/4 + 1} {
		_, err := readback.New[uint32](b.Device, n)
		require.ErrorIs(t, err, gpuring.ErrInvalid)
	}
	_, err := readback.New[uint32](nil, 1)
	require.ErrorIs(t, err, gpuring.ErrInvalid)
	for _, s := range []*gpu.Stream{nil, b.Beside(1, gpu.Options{}).Stream()} {
		_, err := b.Begin(s)
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorIs(t, b.Clear(s), gpuring.ErrInvalid)
	}
	var none context.Context
	require.ErrorIs(t, b.Wait(none), gpuring.ErrInvalid)
	require.ErrorIs(t, b.Close(none), gpuring.ErrInvalid)
	b.reads(readback.Landed, 0, nil)
}

func TestANewThatFailsKeepsNothing(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.refuse("AllocHost", "cuMemHostAlloc", "hipHostMalloc")
		if b.Control != nil {
			before := b.Control.Live()
			defer func() { require.Equal(t, before, b.Control.Live()) }()
		}
		_, err := readback.New[uint32](b.Device, 1)
		require.ErrorIs(t, err, gpuring.ErrDriver)
	})
}

func TestAReductionIsReadBackRightEveryTime(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		const n = 1000
		rounds := 200
		if b.Kind.Real() {
			rounds = 10_000
		}
		source, err := b.Device.AllocHost(4 * n)
		require.NoError(t, err)
		in, err := b.Device.Alloc(4 * n)
		require.NoError(t, err)
		var total uint32
		for i := range n {
			x := uint32(kernels.Mix(uint64(i)))
			binary.NativeEndian.PutUint32(source.Bytes()[4*i:], x)
			total += x
		}
		require.NoError(t, b.s.Copy(in, source))
		sum, err := readback.New[uint32](b.Device, 1)
		require.NoError(t, err)

		shape, began := gpu.Shape{Grid: [3]int{4}, Block: [3]int{128}}, time.Now()
		for round := range rounds {
			require.NoError(t, sum.Clear(b.s))
			require.NoError(t, b.s.Launch(b.Kernel(kernels.Reduce), shape, in.Addr(), n, uint64(round), sum.Buffer().Addr()))
			_, err := sum.Begin(b.s)
			require.NoError(t, err)
			if round%2 == 0 {
				require.NoError(t, sum.Wait(b.ctx))
			}
			for state := readback.Pending; state == readback.Pending && b.ctx.Err() == nil; runtime.Gosched() {
				state, _ = sum.Poll()
			}
			got, err := sum.Values(nil)
			require.NoError(t, err)
			require.Equal(t, []uint32{total + n*uint32(round)}, got, "round %d", round)
		}
		require.Zero(t, sum.Dropped())
		t.Logf("%d reductions read back right, half awaited and half polled, in %v each", rounds, time.Since(began)/time.Duration(rounds))
	})
}
