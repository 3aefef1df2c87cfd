//go:build cgo

package native_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

func TestOpen(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		t.Setenv(r.symbol("GPURING_CUDA_LIBRARY", "GPURING_HIP_LIBRARY"), ` "`+r.library+`" `)
		other := must(native.Open(r.vendor, "", 1))
		require.Equal(t, 1, other.Info().Ordinal)
		require.NotEqual(t, r.Info().ID, other.Info().ID)
		require.Equal(t, r.symbol("13.0", "6.3.3"), other.Info().Version)
		require.ErrorIs(t, second(other.Adopt(uintptr(r.s))), gpuring.ErrForeignStream)
		require.NoError(t, other.Close(false))

		for _, ordinal := range []int{-1, 2, 1 << 32} {
			require.ErrorIs(t, second(native.Open(r.vendor, "", ordinal)), gpuring.ErrNoDevice)
		}
		for status, code := range map[int]gpuring.Code{100: gpuring.ErrNoDevice, 999: gpuring.ErrNoDriver} {
			r.control.FailNext(r.symbol("cuInit", "hipInit"), status)
			requireStatus(t, second(native.Open(r.vendor, "", 0)), code, status)
		}

		absent, needed := filepath.Join(t.TempDir(), "absent.so"), r.symbol("cuEventQuery", "hipEventQuery")
		for library, cause := range map[string]string{absent: absent, must(standin.Build(r.vendor, needed)): needed} {
			err := second(native.Open(r.vendor, library, 0))
			require.ErrorIs(t, err, gpuring.ErrNoDriver)
			require.ErrorContains(t, err, cause)
		}
	})
}

func TestQueuesFollowTheVendorsSettings(t *testing.T) {
	t.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "64")
	t.Setenv("CUDA_SCALE_LAUNCH_QUEUES", "0.5x")
	t.Setenv("GPU_MAX_HW_QUEUES", "many")
	each(t, standins, func(t *testing.T, r *rig) {
		want := map[native.Vendor][2]int{native.CUDA: {32, 128}, native.HIP: {4, 256}}
		require.Equal(t, want[r.vendor], [2]int{r.Info().Queues, r.Info().MaxMarks})
	})
}

func TestStatusesGetTheirCodes(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		e, query := r.event(driver.PlainEvent), r.symbol("cuEventQuery", "hipEventQuery")
		for status, code := range map[int]gpuring.Code{
			1: gpuring.ErrDriver, 12345: gpuring.ErrDriver, 801: gpuring.ErrUnsupported, 900: gpuring.ErrCapturing,
			4: gpuring.ErrDeviceLost, 700: gpuring.ErrDeviceLost, 719: gpuring.ErrDeviceLost, 999: gpuring.ErrDeviceLost,
		} {
			r.control.FailNext(query, status)
			cause := requireStatus(t, second(r.Query(e)), code, status)
			require.Equal(t, query, cause.Call)
			require.NotEmpty(t, cause.Name)
			if status == 700 {
				require.Equal(t, r.symbol("CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress"), cause.Name)
			}
		}
	})
}

func TestRefusedWordIsNoErrorUnlessFatal(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		e, write := r.event(driver.PlainEvent), r.symbol("cuStreamWriteValue64_v2", "hipStreamWriteValue64")
		r.gate(r.s)
		r.control.FailNext(write, 801)
		require.NoError(t, r.Record(r.s, e, r.at(markWord), 1))
		require.False(t, must(r.Query(e)), "the event is recorded all the same")
		r.control.FailNext(write, 700)
		requireStatus(t, r.Record(r.s, e, r.at(markWord), 1), gpuring.ErrDeviceLost, 700)
	})
}

// The rig's own check at the end finds what is left.
func TestHalfDoneCallsLeaveNothing(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		r.control.FailNext(r.symbol("cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer"), 1)
		_, _, err := r.AllocHost(64)
		requireStatus(t, err, gpuring.ErrDriver, 1)

		require.NoError(t, r.BeginCapture(r.s, driver.CaptureRelaxed))
		r.control.FailNext(r.symbol("cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"), 2)
		requireStatus(t, second(r.EndCapture(r.s)), gpuring.ErrDriver, 2)
	})
}

func TestStuckCallHoldsUpNoOther(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		e, b, record := r.event(driver.PlainEvent), r.bell(), r.symbol("cuEventRecord", "hipEventRecord")
		r.control.Hang(record)
		result := make(chan error)
		go func() { result <- r.Record(r.s, e, 0, 0) }()
		r.eventually("the call is stuck", func() bool { return r.control.Hung(record) == 1 })
		require.True(t, must(r.Query(e)))
		b.Close()
		r.control.Unhang(record)
		require.NoError(t, <-result)
	})
}

func TestSilentLossShowsAtTheNextSubmission(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		e := r.event(driver.PlainEvent)
		r.gate(r.s)
		r.record(r.s, e)
		r.control.LoseSilently(0, 719)
		r.lost = true
		r.open()
		require.False(t, must(r.Query(e)))
		requireStatus(t, r.Launch(r.s, r.kernel(kernels.Busy, 0, 0, 0)), gpuring.ErrDeviceLost, 719)
		requireStatus(t, second(r.Query(e)), gpuring.ErrDeviceLost, 719)
	})
}

func TestOlderHIP(t *testing.T) {
	r := newRig(t, standins[native.HIP], "hipLaunchHostFunc", "hipStreamWriteValue64", "hipGraphInstantiateWithFlags", "hipEventElapsedTime")
	info := r.Info()
	require.Equal(t, []bool{true, false, false, false}, []bool{info.Bells, info.Words, info.Graphs, info.Timing})
	testBell(t, r)
	require.Positive(t, r.control.Calls("hipStreamAddCallback"))

	e := r.event(driver.TimingEvent)
	require.NoError(t, r.Record(r.s, e, r.at(markWord), 1))
	err := second(r.Elapsed(e, e))
	require.ErrorIs(t, err, gpuring.ErrUnsupported)
	require.ErrorContains(t, err, "hipEventElapsedTime")
}
