package sim_test

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/reactor"
)

const copyTime, kernelTime = time.Millisecond, 5 * time.Millisecond

// addTwo returns a launch of a kernel that adds 2 to each byte, through two views.
func addTwo(dev *gpu.Device) func(*gpu.Stream, gpu.Buffer) error {
	k := must(sim.NewKernel(dev, "add", func(_ gpu.Shape, args []uint64) time.Duration {
		for range 2 {
			mem := must(sim.Memory(dev, args[0], int(args[1])))
			for i := range mem {
				mem[i]++
			}
		}
		return kernelTime
	}))
	return func(s *gpu.Stream, b gpu.Buffer) error { return s.Launch(k, gpu.Shape{}, b.Addr(), uint64(b.Len())) }
}

func TestDelayedWritesAppearWhenTheirWorkEnds(t *testing.T) {
	r, dev := virtual(t, gpu.Options{})
	require.ErrorIs(t, sim.DelayWrites(dev, 0), gpuring.ErrInvalid)
	require.ErrorIs(t, sim.DelayWrites(nil, copyTime), gpuring.ErrInvalid)
	s, add, from, to := must(dev.NewStream()), addTwo(dev), must(dev.AllocHost(19)), must(dev.AllocHost(19))
	holds := func(b gpu.Buffer, after time.Duration, value byte) {
		t.Helper()
		require.NoError(t, r.Advance(after))
		require.Equal(t, bytes.Repeat([]byte{value}, b.Len()), b.Bytes())
	}
	require.NoError(t, add(s, from))
	holds(from, time.Microsecond, 2) // until it is asked for, a kernel writes as it starts
	holds(from, kernelTime, 2)

	require.NoError(t, errors.Join(sim.DelayWrites(dev, copyTime), s.Fill(from, 7), add(s, from), s.Copy(to, from)))
	const moment = 10 * time.Microsecond
	holds(from, copyTime-moment, 2)
	holds(from, 2*moment, 7)
	holds(from, kernelTime-2*moment, 7)
	holds(from, 2*moment, 9)
	holds(to, copyTime-2*moment, 0)
	holds(to, 2*moment, 9)
}

func TestDelayedKernelsWriteOnlyWhatTheyChange(t *testing.T) {
	r, dev := virtual(t, gpu.Options{})
	add, b := addTwo(dev), must(dev.AllocHost(16))
	require.NoError(t, errors.Join(sim.DelayWrites(dev, copyTime),
		add(must(dev.NewStream()), must(b.Slice(1, 2))), add(must(dev.NewStream()), must(b.Slice(4, 12))), r.Advance(copyTime)))
	b.Bytes()[3] = 9
	require.NoError(t, r.Advance(kernelTime))
	require.Equal(t, append([]byte{0, 2, 2, 9}, bytes.Repeat([]byte{2}, 12)...), b.Bytes())
}

// In real time the device's goroutine can be late by more than a copy lasts.
func TestAKernelThatIsRunLateReadsWhatWasThereAsItStarted(t *testing.T) {
	r := must(reactor.New(reactor.Options{Logger: rig.Quiet}))
	defer func() { require.NoError(t, r.Close(rig.Context(t))) }()
	dev := must(sim.Open(r, 0))
	require.NoError(t, sim.DelayWrites(dev, copyTime))
	input, staged, saw := must(dev.Alloc(2)), must(dev.AllocHost(1)), make(chan []byte, 3)
	staged.Bytes()[0] = 7
	entered, late := make(chan struct{}, 3), make(chan struct{})
	k := must(sim.NewKernel(dev, "read", func(gpu.Shape, []uint64) time.Duration {
		entered <- struct{}{}
		<-late
		saw <- bytes.Clone(must(sim.Memory(dev, input.Addr(), 2)))
		return 0
	}))
	for range 2 { // one function has begun, and the other waits for its turn
		require.NoError(t, must(dev.NewStream()).Launch(k, gpu.Shape{}))
	}
	<-entered
	copies := must(dev.NewStream())
	require.NoError(t, errors.Join(copies.Copy(must(input.Slice(0, 1)), staged), copies.Fill(must(input.Slice(1, 1)), 9),
		copies.Sync(rig.Context(t)), copies.Launch(k, gpu.Shape{})))
	close(late)
	require.Equal(t, [][]byte{{0, 0}, {0, 0}, {7, 9}}, [][]byte{<-saw, <-saw, <-saw})
}

func TestReusingMemoryTooSoonShows(t *testing.T) {
	r, dev := virtual(t, gpu.Options{})
	s, from, to := must(dev.NewStream()), must(dev.AllocHost(3)), must(dev.AllocHost(3))
	require.NoError(t, errors.Join(sim.DelayWrites(dev, copyTime), s.Copy(to, from), r.Advance(copyTime/2)))
	from.Bytes()[1] = 1
	require.NoError(t, r.Advance(copyTime))
	require.Equal(t, []byte{0, 0xa5, 0}, to.Bytes())

	require.NoError(t, errors.Join(addTwo(dev)(s, to), r.Advance(kernelTime/2), to.Free(), r.Advance(kernelTime)))
	require.ErrorIs(t, errOf(s.Mark()), gpuring.ErrDeviceLost)
}
