package sim_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errOf[T any](_ T, err error) error { return err }

func virtual(t *testing.T, o gpu.Options) (*reactor.Reactor, *gpu.Device) {
	r := must(reactor.NewVirtual(reactor.Options{Logger: rig.Quiet}))
	t.Cleanup(func() { require.NoError(t, r.Close(rig.Context(t))) })
	return r, must(sim.OpenWith(r, 3, o))
}

func TestOpenRefusesBadArguments(t *testing.T) {
	r, dev := virtual(t, gpu.Options{})
	require.Equal(t, "sim:3", dev.String())
	require.ErrorIs(t, errOf(sim.Open(r, -1)), gpuring.ErrNoDevice)
	require.ErrorIs(t, errOf(sim.Open(nil, 0)), gpuring.ErrInvalid)
	for name, o := range map[string]gpu.Options{
		"StallAfter": {StallAfter: -1}, "StallLimit": {StallLimit: -1}, "StuckAfter": {StuckAfter: -1},
		"EngineStreams": {EngineStreams: -1}, "MaxMarks is -1": {MaxMarks: -1},
		"MaxMarks is": {MaxMarks: dev.Info().MaxMarks + 1}, "Seats": {Seats: 65},
	} {
		refused, err := sim.OpenWith(r, 0, o)
		require.Nil(t, refused)
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, name)
	}
	require.NoError(t, r.Close(rig.Context(t)))
	require.ErrorIs(t, errOf(sim.Open(r, 0)), gpuring.ErrClosed)
}

func TestCallsRefuseWhatIsNotSimulated(t *testing.T) {
	refused := func(t *testing.T, dev *gpu.Device, s *gpu.Stream) {
		for i, err := range []error{
			sim.Work(s, 0), sim.Run(s, func() {}), errOf(sim.Hold(s)), errOf(sim.Memory(dev, 8, 8)),
			errOf(sim.NewKernel(dev, "k", func(gpu.Shape, []uint64) time.Duration { return 0 })),
			sim.Fault(dev), sim.LoseSilently(dev), sim.Intercept(dev, nil), sim.Signals(dev, nil),
		} {
			require.ErrorIs(t, err, gpuring.ErrInvalid, i)
		}
	}
	refused(t, nil, nil)
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		r := rig.New(t, kind, rig.Config{})
		s := r.Stream()
		if kind != rig.Sim {
			refused(t, r.Device, s)
			return
		}
		b := must(r.Device.Alloc(8))
		for i, err := range []error{
			sim.Work(s, -1), sim.Run(s, nil), errOf(sim.NewKernel(r.Device, "k", nil)),
			errOf(sim.Memory(r.Device, b.Addr(), 9)), errOf(sim.Memory(r.Device, b.Addr(), -1)), errOf(sim.Memory(r.Device, 0, 1)),
		} {
			require.ErrorIs(t, err, gpuring.ErrInvalid, i)
		}
		require.NoError(t, s.Sync(rig.Context(t)))
	})
}

func TestStreamsRunInOrderAndBesideEachOther(t *testing.T) {
	r, dev := virtual(t, gpu.Options{})
	a, b, began := must(dev.NewStream()), must(dev.NewStream()), r.Now()
	var log []string
	note := func(name string) func() {
		return func() { log = append(log, fmt.Sprint(name, " ", r.Now().Sub(began))) }
	}
	kernel := must(sim.NewKernel(dev, "named", func(shape gpu.Shape, args []uint64) time.Duration {
		note(fmt.Sprint(shape.Grid, shape.Block, args))()
		return time.Duration(args[0]) * time.Millisecond
	}))
	byName := must(must(dev.LoadModule([]byte("any image"))).Kernel("named"))
	require.NoError(t, errors.Join(
		sim.Work(a, 3*time.Millisecond), sim.Run(a, note("a")),
		b.Launch(kernel, gpu.Shape{Grid: [3]int{2}}, 1), b.Launch(byName, gpu.Shape{Block: [3]int{0, 5}}, 4, 9), sim.Run(b, note("b"))))
	release := must(sim.Hold(a))
	require.NoError(t, errors.Join(sim.Run(a, note("held")), r.Advance(time.Second)))
	release()
	release()
	require.NoError(t, r.Advance(time.Second))
	require.Equal(t, []string{"[2 1 1] [1 1 1] [1] 0s", "[1 1 1] [1 5 1] [4 9] 1ms", "a 3ms", "b 5ms", "held 1s"}, log)
	require.NoError(t, r.Close(rig.Context(t)))
	release()
}

func TestPanicOnAStreamFaultsTheDevice(t *testing.T) {
	s := rig.New(t, rig.Sim, rig.Config{}).Stream()
	require.NoError(t, sim.Run(s, func() { panic("out of bounds") }))
	err := s.Sync(rig.Context(t))
	require.ErrorIs(t, err, gpuring.ErrDeviceLost)
	require.ErrorContains(t, err, "out of bounds")
}

func TestSilentLossShowsAtTheNextSubmission(t *testing.T) {
	r, dev := virtual(t, gpu.Options{Plan: plan.MustParse("poll")})
	s := must(dev.NewStream())
	require.NoError(t, sim.Work(s, time.Millisecond))
	result := must(s.Mark()).Chan()
	require.NoError(t, errors.Join(sim.LoseSilently(dev), r.Advance(2*time.Millisecond)))
	require.Empty(t, result)
	require.ErrorIs(t, sim.Work(s, 0), gpuring.ErrDeviceLost)
	require.ErrorIs(t, <-result, gpuring.ErrDeviceLost)
}

func TestSignalsDelayAndDropWordsAndBells(t *testing.T) {
	for _, text := range []string{"flag:backstop_us=5000", "bell:backstop_us=5000"} {
		for want, drop := range map[time.Duration]bool{3 * time.Millisecond: false, 5 * time.Millisecond: true} {
			p := plan.MustParse(text)
			r, dev := virtual(t, gpu.Options{Plan: p})
			s, began := must(dev.NewStream()), r.Now()
			require.NoError(t, errors.Join(sim.Work(s, time.Millisecond), sim.Signals(dev, func(bell bool) (time.Duration, bool) {
				require.Equal(t, p.Bands()[0].Park == plan.Bell, bell)
				return 2 * time.Millisecond, drop
			})))
			var took time.Duration
			require.NoError(t, errors.Join(must(s.Mark()).OnDone(func(error) { took = r.Now().Sub(began) }), r.Advance(time.Second)))
			require.InDelta(t, want, took, float64(5*time.Microsecond), text)
		}
	}
}

func TestInterceptFailsCallsUntilItIsRemoved(t *testing.T) {
	r := rig.New(t, rig.Sim, rig.Config{})
	s, cause := r.Stream(), errors.New("refused")
	require.NoError(t, sim.Intercept(r.Device, func(string) error { return cause }))
	require.ErrorIs(t, s.Sync(rig.Context(t)), cause)
	require.NoError(t, errors.Join(sim.Intercept(r.Device, nil), s.Sync(rig.Context(t))))
	require.NoError(t, sim.Intercept(r.Device, func(string) error { return fmt.Errorf("%w: %w", gpuring.ErrDeviceLost, cause) }))
	require.Error(t, sim.Work(s, 0))
	require.ErrorIs(t, r.Device.Err(), cause)
}

// The first wait of a device makes its seat under locks that Close needs.
func TestInterceptThatBlocksEveryCallHoldsNoLock(t *testing.T) {
	r := rig.New(t, rig.Sim, rig.Config{})
	m, called, resumed := r.Mark(r.Stream()), make(chan string, 64), make(chan struct{})
	defer close(resumed)
	require.NoError(t, sim.Intercept(r.Device, func(call string) error { called <- call; <-resumed; return nil }))
	go func() { _ = m.Wait(context.Background()) }()
	require.Equal(t, "Query", rig.Receive(t, called))
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	require.ErrorIs(t, r.Device.Close(ctx), gpuring.ErrCancelled)
}

func TestOpenRacesWithTheReactorsClose(t *testing.T) {
	for range 20 {
		r, refused := must(reactor.New(reactor.Options{Logger: rig.Quiet})), make(chan error)
		go func() {
			var err error
			for err == nil {
				_, err = sim.Open(r, 0)
			}
			refused <- err
		}()
		require.NoError(t, r.Close(rig.Context(t)))
		require.ErrorIs(t, rig.Receive(t, refused), gpuring.ErrClosed)
		require.ErrorIs(t, errOf(sim.Open(r, 0)), gpuring.ErrClosed)
	}
}

func TestCloseEndsTheDeviceThreadThoughHostMemoryIsKept(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	r := rig.New(t, rig.Sim, rig.Config{})
	_, words := r.Words(1)
	s := r.Stream()
	require.NoError(t, sim.Run(s, func() { words[0].Store(7) }))
	require.NoError(t, s.Sync(rig.Context(t)))
	require.NoError(t, r.Reactor.Close(rig.Context(t)))
	require.EqualValues(t, 7, words[0].Load())
}
