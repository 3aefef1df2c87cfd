package readback_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/readback"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func eachDeep(t *testing.T, depth int, fn func(*testing.T, *bench)) {
	each(t, func(t *testing.T, b *bench) {
		var err error
		b.Readback, err = readback.NewDeep[uint8](b.Device, 4096, depth)
		require.NoError(t, err)
		fn(t, b)
	})
}

func (b *bench) sample(s *gpu.Stream, value byte) gpu.Mark {
	b.t.Helper()
	b.begin(s, value)
	return b.Readback.Mark()
}

func (b *bench) holds(m gpu.Mark, value byte) {
	b.t.Helper()
	require.NoError(b.t, m.Wait(b.ctx))
	values, err := b.ValuesOf(m, nil)
	require.NoError(b.t, err)
	require.Equal(b.t, slices.Repeat([]byte{value}, 4096), values)
}

func (b *bench) lacks(m gpu.Mark, cause string) {
	b.t.Helper()
	values, err := b.ValuesOf(m, nil)
	require.ErrorContains(b.t, err, cause)
	require.Empty(b.t, values)
}

func TestEachCopyInFlightKeepsItsOwnNumbers(t *testing.T) {
	eachDeep(t, 3, func(t *testing.T, b *bench) {
		open := b.Gate(b.s)
		marks := []gpu.Mark{b.sample(b.s, 1), b.sample(b.s, 2), b.sample(b.s, 3)}
		begun, err := b.Begin(b.s)
		require.NoError(t, err)
		require.False(t, begun)
		require.EqualValues(t, 1, b.Dropped())
		b.lacks(marks[0], "has not ended")
		b.lacks(gpu.Mark{}, "none of")
		b.reads(readback.Pending, 0, nil)

		open()
		require.NoError(t, b.Wait(b.ctx))
		b.reads(readback.Landed, 3, nil)
		for i, m := range marks {
			b.holds(m, byte(i+1))
		}
		for value := byte(4); value < 100; value++ {
			marks = append(marks, b.sample(b.s, value))
			b.lacks(marks[value-4], "none of")
			b.holds(marks[value-3], value-2)
		}
		require.NoError(t, b.Close(b.ctx))
	})
}

func TestTheLatestCopyCountsThoughItEndsFirst(t *testing.T) {
	eachDeep(t, 2, func(t *testing.T, b *bench) {
		other := b.Stream()
		open := b.Gate(b.s)
		slow := b.sample(b.s, 1)
		b.land(other, 2)
		open()
		b.holds(slow, 1)
		b.reads(readback.Landed, 2, nil)
	})
}

func TestAbandonGivesUpEveryCopyInFlight(t *testing.T) {
	eachDeep(t, 2, func(t *testing.T, b *bench) {
		open := b.Gate(b.s)
		given := []gpu.Mark{b.sample(b.s, 1), b.sample(b.s, 2)}
		b.Abandon()
		for _, m := range given {
			b.lacks(m, "abandoned")
		}
		b.reads(readback.Failed, 0, gpuring.ErrAbandoned)
		third, fourth := b.sample(b.s, 3), b.sample(b.s, 4)
		open()
		b.holds(fourth, 4)
		b.holds(third, 3)
		b.reads(readback.Landed, 4, nil)
	})
}

func TestALostDeviceFailsEveryCopyInFlight(t *testing.T) {
	eachDeep(t, 3, func(t *testing.T, b *bench) {
		good := b.sample(b.s, 1)
		b.holds(good, 1)
		open := b.Gate(b.s)
		defer open()
		lost := []gpu.Mark{b.sample(b.s, 2), b.sample(b.s, 3)}
		b.Device.Poison(gpuring.ErrStalled)
		for _, m := range lost {
			_, err := b.ValuesOf(m, nil)
			require.ErrorIs(t, err, gpuring.ErrDeviceLost)
		}
		b.holds(good, 1)
		b.reads(readback.Failed, 1, gpuring.ErrDeviceLost)
	})
}

func TestABadDepthIsRefused(t *testing.T) {
	dev := rig.New(t, rig.Sim, rig.Config{}).Device
	for _, depth := range []int{-1, 0, 65} {
		_, err := readback.NewDeep[uint8](dev, 1, depth)
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, "depth")
	}
}
