//go:build cgo

package native_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

const (
	perThread      = 2
	blockingStream = 0
)

func cudaOnly(targets []target) (cuda []target) {
	for _, target := range targets {
		if target.vendor == native.CUDA {
			cuda = append(cuda, target)
		}
	}
	return cuda
}

// gateOf has the engine hold up a stream of the calling thread's context until open.
func (r *rig) gateOf(engine *standin.Outsider) func(raw uintptr) {
	gate := must(engine.Kernel(must(kernels.Image(r.Info().Driver)), kernels.Gate))
	r.leaves = true
	return func(raw uintptr) {
		r.word(gateWord).Store(0)
		require.NoError(r.t, engine.Launch(raw, gate, r.at(gateWord), uint64(patience)))
	}
}

// requireCovers checks that s is busy, also to other threads, until the gate opens.
func (r *rig) requireCovers(s driver.Stream, e driver.Event) {
	r.t.Helper()
	require.NoError(r.t, r.Check(s))
	require.False(r.t, must(r.QueryStream(s)))
	r.record(s, e)
	other := standin.NewThread()
	defer other.Close()
	other.Do(func() {
		require.False(r.t, must(r.Query(e)))
		r.open()
		require.NoError(r.t, r.SyncEvent(e))
		require.True(r.t, must(r.Query(e)))
	})
}

func TestStreamsOfAnyContextAreServed(t *testing.T) {
	each(t, cudaOnly(libraries()), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		e, primary := r.event(driver.BlockingEvent), must(r.Adopt(0))
		for range 2 { // the second may get the first one's handles
			thread.Do(func() {
				own := must(engine.NewContext(0))
				gate, adopted := r.gateOf(engine), []driver.Stream{}
				require.ErrorIs(t, r.Check(primary), gpuring.ErrForeignStream)
				for _, raw := range []uintptr{0, 1, perThread, must(engine.NewStream())} {
					s := must(r.Adopt(raw))
					gate(raw)
					r.requireCovers(s, e)
					adopted = append(adopted, s)
				}
				whole := must(r.AdoptContext())
				gate(must(engine.NewStream()))
				r.record(whole, e)
				require.NoError(t, r.After(r.s, e))
				require.False(t, must(r.QueryStream(r.s)))
				r.open()
				r.sync(r.s)

				require.NoError(t, engine.DestroyContext(own))
				require.NoError(t, r.Check(primary))
				for _, s := range append(adopted, whole) {
					for _, err := range []error{r.Check(s), r.Record(s, e, 0, 0), second(r.Query(e)), r.After(r.s, e)} {
						require.ErrorIs(t, err, gpuring.ErrForeignStream)
					}
				}
			})
			r.word(gateWord).Store(0)
			r.gate(r.s)
			r.requireCovers(r.s, e)
		}
	})
}

func TestDefaultStreamKeepsItsContextWhereTheThreadHasNone(t *testing.T) {
	each(t, cudaOnly(libraries()), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		_, inPrimary := r.engine()
		bare := standin.NewThread()
		defer bare.Close()
		thread.Do(func() {
			own := must(engine.NewContext(0))
			s := must(r.Adopt(0))
			r.gateOf(engine)(0)
			inPrimary.Do(func() { require.ErrorIs(t, r.Check(s), gpuring.ErrForeignStream) })
			bare.Do(func() { r.requireCovers(s, r.event(driver.PlainEvent)) })
			require.NoError(t, engine.DestroyContext(own))
		})
	})
}

func TestDefaultStreamIsTheNamedDevicesWhileAnotherIsCurrent(t *testing.T) {
	each(t, standins, func(t *testing.T, r *rig) {
		t.Setenv(r.symbol("GPURING_CUDA_LIBRARY", "GPURING_HIP_LIBRARY"), r.library)
		engine, thread := r.engine()
		thread.Do(func() {
			require.Zero(t, native.Current(r.vendor))
			r.gateOf(engine)(0)
			require.NoError(t, engine.SetCurrent(must(engine.RetainPrimary(1))))
			require.Equal(t, 1, native.Current(r.vendor))
			r.requireCovers(must(r.Adopt(0)), r.event(driver.PlainEvent))
			require.ErrorIs(t, second(r.Adopt(must(engine.NewStream()))), gpuring.ErrForeignStream)
		})
	})
}

func TestDefaultStreamCoversBlockingStreams(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		thread.Do(func() {
			var raw uintptr
			require.NoError(t, engine.Call(r.symbol("cuStreamCreate", "hipStreamCreateWithFlags"), &raw, blockingStream))
			gate, e := r.gateOf(engine), r.event(driver.PlainEvent)
			for _, raw := range []uintptr{raw, perThread} {
				gate(raw)
				r.requireCovers(must(r.Adopt(0)), e)
			}
		})
	})
}

func TestPerThreadStreamIsServedOnItsThreadAlone(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		_, other := r.engine()
		e := r.event(driver.BlockingEvent)
		thread.Do(func() {
			s := must(r.Adopt(perThread))
			require.NoError(t, r.Check(s))
			r.gateOf(engine)(perThread)
			other.Do(func() {
				for _, err := range []error{r.Check(s), second(r.QueryStream(s)), r.Record(s, e, 0, 0)} {
					require.ErrorIs(t, err, gpuring.ErrForeignStream)
				}
				require.True(t, must(r.QueryStream(must(r.Adopt(perThread)))))
			})
			r.requireCovers(s, e)

			require.NoError(t, engine.BeginCapture(perThread, driver.CaptureRelaxed))
			other.Do(func() { require.True(t, must(r.Query(e))) })
			require.True(t, must(engine.EndCapture(perThread)))
			r.Disown(s)
			for _, err := range []error{r.Check(s), second(r.QueryStream(s)), r.Record(s, e, 0, 0)} {
				require.ErrorIs(t, err, gpuring.ErrForeignStream, "the handle must not reach the vendor")
			}
		})
	})
}

func TestDetachedRecordsOutliveTheirStream(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		var raw uintptr
		thread.Do(func() { raw = must(engine.NewStream()) })
		s, detached, later := must(r.Adopt(raw)), r.event(driver.PlainEvent), r.event(driver.PlainEvent)
		r.gate(s)
		r.record(s, detached)
		require.NoError(t, r.Detach(s))
		r.record(s, later)
		r.Disown(s)
		require.False(t, must(r.Query(detached)))
		r.Disown(s)
		r.open()
		thread.Do(func() { require.NoError(t, engine.DestroyStream(raw)) })
		require.NoError(t, r.SyncEvent(detached))
		if err := r.SyncEvent(later); r.vendor == native.HIP {
			require.ErrorIs(t, err, gpuring.ErrClosed)
		} else {
			require.NoError(t, err)
		}
	})
}

func TestProgramsEventIsQueriedInAnyContext(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		thread.Do(func() {
			if r.vendor == native.CUDA {
				defer elsewhere(t, r, engine)()
			}
			gate, stream, raw := r.gateOf(engine), must(engine.NewStream()), must(engine.NewEvent())
			e := must(r.AdoptEvent(raw))
			gate(stream)
			require.NoError(t, errors.Join(engine.Record(raw, stream), r.After(r.s, e)))
			require.False(t, must(r.Query(e)) || must(r.QueryStream(r.s)))
			r.open()
			r.sync(r.s)
			require.True(t, must(r.Query(e)))
		})
	})
}

func TestOlderCUDARefusesWhatItCannotCover(t *testing.T) {
	r := newRig(t, standins[native.CUDA], "cuCtxRecordEvent", "cuCtxGetId")
	require.ErrorIs(t, second(r.AdoptContext()), gpuring.ErrUnsupported)
	engine, thread := r.engine()
	thread.Do(func() {
		undo := elsewhere(t, r, engine)
		raw := must(engine.NewStream())
		require.ErrorIs(t, second(r.Adopt(0)), gpuring.ErrForeignStream)
		require.ErrorIs(t, second(r.Adopt(raw)), gpuring.ErrForeignStream)
		require.NoError(t, engine.DestroyStream(raw))
		undo()
		require.NoError(t, engine.Reset(0))
	})
	r.lost, r.mem = true, make([]byte, len(r.mem))
	require.ErrorIs(t, second(r.QueryStream(r.s)), driver.ErrReset)
}

func TestNothingIsCalledOnWhatAResetDestroyed(t *testing.T) {
	for _, target := range cudaOnly(libraries()) {
		t.Run(target.name, func(t *testing.T) {
			if target.real && !child.Is(t, nil) {
				return
			}
			r := newRig(t, target)
			engine, thread := r.engine()
			e, memory, s, pinned := r.event(driver.PlainEvent), r.device(8), must(r.Adopt(0)), r.mem
			r.record(r.s, e)
			r.lost, r.mem = true, make([]byte, len(r.mem))
			refused := func() {
				for i, err := range []error{
					r.Check(s), second(r.Adopt(0)), second(r.QueryStream(s)), r.Record(s, e, 0, 0), second(r.Query(e)), r.SyncEvent(e),
					r.Launch(r.s, r.kernel(kernels.Busy, 0, 0, 0)), r.Free(memory), r.FreeHost(pinned), r.DestroyStream(r.s), second(r.NewStream()),
				} {
					require.ErrorIs(t, err, gpuring.ErrDeviceLost, i)
					require.ErrorIs(t, err, driver.ErrReset, i)
				}
			}
			thread.Do(func() { require.NoError(t, engine.Reset(0)) })
			refused()

			again := must(native.Open(r.vendor, r.library, 0))
			fresh := must(again.NewStream())
			refused()
			require.ErrorIs(t, r.DestroyEvent(e), driver.ErrReset)
			require.NoError(t, errors.Join(r.Close(false), again.SyncStream(fresh), again.Close(false)))
		})
	}
}

func TestTheProgramsOwnCopyOfALibraryIsUsed(t *testing.T) {
	for _, target := range standins {
		t.Run(target.name, func(t *testing.T) {
			if !child.Is(t, nil) { // where no other copy is loaded
				return
			}
			runtime.LockOSThread()
			require.False(t, native.Loaded(target.vendor))
			path := must(standin.Build(target.vendor))
			engine, control := must(standin.Engine(target.vendor, path)), must(standin.Control(path))
			must(engine.RetainPrimary(0))
			require.True(t, native.Loaded(target.vendor))
			d := must(native.Open(target.vendor, "", 0))
			s := must(d.Adopt(0))
			must(d.NewStream())
			require.Equal(t, 1, control.Live().Streams)

			other := must(standin.Build(target.vendor))
			must(standin.Engine(target.vendor, other))
			err := d.Check(s)
			require.ErrorIs(t, err, gpuring.ErrForeignStream)
			require.ErrorContains(t, err, other)
		})
	}
}

func TestHandlesAreRefusedWhileTheProgramUsesAnotherLibrary(t *testing.T) {
	for _, ours := range standins {
		for _, theirs := range standins {
			t.Run(ours.name+"/"+theirs.name, func(t *testing.T) {
				if !child.Is(t, nil) {
					return
				}
				d := must(native.Open(ours.vendor, must(standin.Build(ours.vendor)), 0))
				s, own := must(d.Adopt(0)), must(d.NewStream())
				path := must(standin.Build(theirs.vendor))
				must(standin.Engine(theirs.vendor, path))
				for _, err := range []error{d.Check(s), second(d.Adopt(0)), second(d.Adopt(0x1000)), second(d.AdoptEvent(0x1000))} {
					require.ErrorIs(t, err, gpuring.ErrForeignStream)
					require.ErrorContains(t, err, path)
				}
				require.NoError(t, d.SyncStream(must(d.Adopt(uintptr(own)))))

				must(native.Open(theirs.vendor, path, 0)) // now the caller can tell the two apart
				require.NoError(t, d.Check(s))
			})
		}
	}
}

func TestIdleCUDAIsNotTakenForTheHIPThatIsLoadedToo(t *testing.T) {
	if !child.Is(t, nil) {
		return
	}
	runtime.LockOSThread()
	cuda := must(standin.Engine(native.CUDA, must(standin.Build(native.CUDA))))
	must(standin.Engine(native.HIP, must(standin.Build(native.HIP))))
	d := must(native.Open(native.CUDA, "", 0))
	require.ErrorIs(t, second(d.Adopt(0)), gpuring.ErrForeignStream)
	require.NoError(t, cuda.SetCurrent(must(cuda.RetainPrimary(0))))
	require.NoError(t, second(d.Adopt(0)))
}
