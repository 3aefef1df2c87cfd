//go:build cgo

package native_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// These tests are of where ROCm's source differs from CUDA, so they hold both to
// the same. The rig fails any that calls on a destroyed stream.

func TestDestroyedStreamsGoOnceDrained(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		before, events := r.control.Live().Streams, []driver.Event{}
		for range 20 {
			s, e := must(r.NewStream()), r.event(driver.BlockingEvent)
			events = append(events, e)
			r.gate(s)
			r.record(s, e)
			require.NoError(t, r.DestroyStream(s))
			require.False(t, must(r.Query(e)))
		}
		r.open()
		r.eventually("all are destroyed", func() bool {
			require.NoError(t, r.DestroyStream(must(r.NewStream())))
			return r.control.Live().Streams == before
		})
		for _, e := range events {
			require.NoError(t, r.SyncEvent(e))
			require.True(t, must(r.Query(e)))
		}
	})
}

func TestQueryLeavesACaptureOnTheEventsStreamAlone(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		var raw uintptr
		thread.Do(func() { raw = must(engine.NewStream()) })
		s, e := must(r.Adopt(raw)), r.event(driver.BlockingEvent)
		r.launch(s, kernels.Busy, 1e6, 0, 0)
		r.record(s, e)
		thread.Do(func() { require.NoError(t, engine.BeginCapture(raw, driver.CaptureRelaxed)) })
		for _, err := range []error{second(r.Query(e)), r.SyncEvent(e)} {
			if err != nil {
				require.ErrorIs(t, err, gpuring.ErrCapturing)
			}
		}
		thread.Do(func() { require.True(t, must(engine.EndCapture(raw)), "the capture was destroyed") })
		require.NoError(t, r.SyncEvent(e))
		thread.Do(func() { require.NoError(t, engine.DestroyStream(raw)) })
	})
}

func TestEarlierEventsEndInOrderDuringOurOwnCapture(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		finished, first, last := r.event(driver.PlainEvent), r.event(driver.BlockingEvent), r.event(driver.PlainEvent)
		r.record(r.s, finished)
		require.NoError(t, r.SyncEvent(finished))
		r.gate(r.s)
		r.record(r.s, first)
		r.launch(r.s, kernels.Gate, r.at(markWord), uint64(patience))
		r.record(r.s, last)

		require.NoError(t, r.BeginCapture(r.s, driver.CaptureRelaxed))
		require.True(t, must(r.Query(finished)))
		require.False(t, must(r.Query(first)))
		r.open()
		require.NoError(t, r.SyncEvent(first))
		require.False(t, must(r.Query(last)))
		r.word(markWord).Store(1)
		require.NoError(t, r.SyncEvent(last))
		require.NoError(t, r.DestroyGraph(must(r.EndCapture(r.s))))
	})
}

func TestBlockingSyncSleepsAndHoldsUpNoQuery(t *testing.T) {
	for _, version := range []int{60200000, 60300003, 70100000} {
		each(t, standins, func(t *testing.T, r *rig) {
			r.control.SetVersion(version)
			d := must(native.Open(r.vendor, r.library, 0))
			defer func() { require.NoError(t, d.Close(false)) }()
			e := must(d.NewEvent(driver.BlockingEvent))
			r.gate(r.s)
			require.NoError(t, d.Record(r.s, e, 0, 0))
			synced := make(chan error, 1)
			go func() { synced <- d.SyncEvent(e) }()
			r.eventually("it waits", func() bool {
				return r.control.Calls(r.symbol("cuEventSynchronize", "hipEventSynchronize"))+r.control.Calls(r.symbol("cuEventQuery", "hipEventQuery")) > 0
			})
			require.False(t, must(d.Query(e)), "the query waited for the gate to run out")
			r.open()
			require.NoError(t, <-synced)
			require.True(t, must(d.Query(e)))
			require.Zero(t, r.control.Spun())
			require.NoError(t, d.DestroyEvent(e))
		})
	}
}

func TestAnyStatusAfterAFaultOfHIPIsFatal(t *testing.T) {
	const invalidValue, invalidKernelFile, invalidSource, unknown = 1, 218, 300, 999
	for _, status := range []int{invalidValue, invalidKernelFile, invalidSource, unknown} {
		r := newRig(t, standins[native.HIP])
		e := r.event(driver.PlainEvent)
		r.control.FailNext("hipModuleLaunchKernel", status)
		requireStatus(t, r.Launch(r.s, r.kernel(kernels.Busy, 0, 0, 0)), gpuring.ErrDriver, status)

		r.control.Fault(1, status)
		r.lost = true
		for _, err := range []error{
			second(r.Query(e)), r.Record(r.s, e, 0, 0), r.Launch(r.s, r.kernel(kernels.Busy, 0, 0, 0)), second(r.Alloc(8)), second(r.NewStream()),
		} {
			requireStatus(t, err, gpuring.ErrDeviceLost, status)
		}
	}
}

// HIP cannot be asked about a reset, but leaves events alive.
func TestWaitsOnAnEnginesStreamsGoOnAfterAResetOfHIP(t *testing.T) {
	library := must(standin.Build(native.HIP))
	engine, control := must(standin.Engine(native.HIP, library)), must(standin.Control(library))
	d := must(native.Open(native.HIP, library, 0))
	e := must(d.NewEvent(driver.PlainEvent))
	for range 2 {
		for _, raw := range []uintptr{0, must(engine.NewStream())} {
			require.NoError(t, errors.Join(d.Record(must(d.Adopt(raw)), e, 0, 0), d.SyncEvent(e)))
		}
		require.NoError(t, engine.Reset(0))
	}
	require.NoError(t, errors.Join(d.DestroyEvent(e), d.Close(false)))
	require.Empty(t, control.Violations())
}

// Once a wait has ended, the engine may destroy its stream. A bell or a query that
// another thread makes for that wait can come at any time.
func TestNoCallOnAnEnginesEventOutlastsItsEnd(t *testing.T) {
	for _, kind := range []driver.EventKind{driver.PlainEvent, driver.BlockingEvent} {
		r := newRig(t, standins[native.HIP])
		engine, thread := r.engine()
		var raw uintptr
		thread.Do(func() { raw = must(engine.NewStream()) })
		s, e, b := must(r.Adopt(raw)), r.event(kind), r.bell()
		ended := func() bool { return must(r.Query(e)) }
		r.record(s, e)
		r.sync(s)

		r.control.Hang("hipStreamWaitEvent")
		t.Cleanup(func() { r.control.Unhang("hipStreamWaitEvent") })
		rung := make(chan error, 1)
		go func() { rung <- r.Ring(r.s, e, b.Bell) }()
		r.eventually("the bell is on its way", func() bool { return r.control.Hung("hipStreamWaitEvent") == 1 })
		require.False(t, ended(), "the bell has yet to read the stream")
		r.control.Unhang("hipStreamWaitEvent")
		require.NoError(t, <-rung)
		require.True(t, ended())

		r.record(s, e)
		require.NoError(t, r.SyncEvent(e))
		thread.Do(func() { require.NoError(t, engine.DestroyStream(raw)) })
		require.True(t, ended())
		require.NoError(t, errors.Join(r.Ring(r.s, e, b.Bell), r.After(r.s, e), r.SyncEvent(e)))
	}
}
