//go:build cgo

package native_test

import (
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// These tests share the process with an engine that calls the library itself.

// exercise makes the calls of a wait, those that allocate, and one that fails.
// It runs check after each.
func exercise(r *rig, check func()) {
	ok := func(err error) {
		r.t.Helper()
		require.NoError(r.t, err)
		check()
	}
	s, err := r.NewStream()
	ok(err)
	e, err := r.NewEvent(driver.PlainEvent)
	ok(err)
	mem, addr, err := r.AllocHost(64)
	ok(err)
	ok(second(r.Adopt(uintptr(s))))
	ok(r.Launch(s, r.kernel(kernels.Busy, 1000, 0, 0)))
	ok(r.Fill(s, addr, 1, 8))
	ok(r.Copy(s, addr+8, addr, 8))
	ok(r.Record(s, e, addr, 1))
	ok(r.Ring(r.s, e, r.bell().Bell))
	ok(second(r.Query(e)))
	ok(second(r.QueryStream(s)))
	ok(r.SyncEvent(e))
	ok(r.SyncStream(s))
	ok(r.DestroyEvent(e))
	ok(r.DestroyStream(s))
	r.later(func() error { return r.FreeHost(mem) }) // may wait for the whole device
	require.Error(r.t, second(r.Alloc(1<<50)))
	check()
}

// elsewhere moves the thread to a context that is not the rig's.
func elsewhere(t *testing.T, r *rig, engine *standin.Outsider) (undo func()) {
	if r.vendor == native.CUDA {
		c := must(engine.NewContext(0))
		return func() { require.NoError(t, engine.DestroyContext(c)) }
	}
	if must(native.Count(r.vendor, r.library)) < 2 {
		t.Skip("needs a second device")
	}
	require.NoError(t, engine.SetCurrent(1))
	return func() { require.NoError(t, engine.SetCurrent(0)) }
}

func TestThreadIsLeftAsFound(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		everyMode := func() {
			context := must(engine.Current())
			for mode := driver.CaptureGlobal; mode <= driver.CaptureRelaxed; mode++ {
				must(engine.SetMode(mode))
				check := func() {
					require.Equal(t, context, must(engine.Current()))
					require.Equal(t, mode, must(engine.Mode()))
				}
				exercise(r, check)
				again := must(native.Open(r.vendor, r.library, 0))
				check()
				require.NoError(t, again.Close(false))
				check()
			}
		}
		thread.Do(func() {
			everyMode()
			primary, undo := must(engine.Current()), elsewhere(t, r, engine)
			everyMode()
			undo()
			require.Equal(t, primary, must(engine.Current()), "what lay below on the stack")
			require.NoError(t, engine.SetCurrent(0))
			everyMode()
		})
	})
}

func TestEnginesStreamIsServed(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		var own uintptr
		thread.Do(func() { own = must(engine.NewStream()) })
		s, e := must(r.Adopt(own)), r.event(driver.PlainEvent)
		r.launch(s, kernels.Busy, 1000, r.at(outWord), 8)
		r.record(s, e)
		require.NoError(t, r.SyncEvent(e))
		require.Equal(t, kernels.Mix(8), r.word(outWord).Load())

		thread.Do(func() { require.NoError(t, engine.DestroyStream(own)) })
	})
}

func TestCaptureSurvives(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		_, bystander := r.engine()
		var raw uintptr
		thread.Do(func() { raw = must(engine.NewStream()) })
		r.later(func() error { return r.DestroyStream(driver.Stream(raw)) })
		e := r.event(driver.PlainEvent)
		survives := func(mode driver.CaptureMode, during func()) (survived bool) {
			thread.Do(func() { require.NoError(t, engine.BeginCapture(raw, mode)) })
			during()
			thread.Do(func() { survived = must(engine.EndCapture(raw)) })
			return survived
		}
		ours := func() {
			exercise(r, func() {})
			s := must(r.Adopt(raw))
			for _, err := range []error{r.Record(s, e, 0, 0), second(r.QueryStream(s)), r.SyncStream(s)} {
				require.ErrorIs(t, err, gpuring.ErrCapturing)
			}
		}

		for mode := driver.CaptureGlobal; mode <= driver.CaptureRelaxed; mode++ {
			require.True(t, survives(mode, func() { bystander.Do(ours) }), "mode %d, from another thread", mode)
			require.True(t, survives(mode, func() { thread.Do(ours) }), "mode %d, from its own thread", mode)
		}
		require.False(t, survives(driver.CaptureGlobal, func() {
			bystander.Do(func() { require.Error(t, second(engine.QueryStream(uintptr(r.s)))) })
		}), "a bare query must destroy it, or the above shows nothing")
	})
}

func TestOwnCaptureInEveryMode(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		_, thread := r.engine()
		for mode := driver.CaptureGlobal; mode <= driver.CaptureRelaxed; mode++ {
			var g driver.Graph
			thread.Do(func() {
				require.NoError(t, r.BeginCapture(r.s, mode))
				r.launch(r.s, kernels.Busy, 0, r.at(outWord), uint64(mode+1))
				g = must(r.EndCapture(r.s))
			})
			require.NoError(t, errors.Join(r.LaunchGraph(r.s, g), r.SyncStream(r.s), r.DestroyGraph(g)))
			require.Equal(t, kernels.Mix(uint64(mode+1)), r.word(outWord).Load())
		}
	})
}

// The callback outlives the bell's Go half, and then the device that queued it.
func TestLateBellAfterCloseAndCollection(t *testing.T) {
	each(t, libraries(), func(t *testing.T, r *rig) {
		b, brief := r.bell(), must(native.Open(r.vendor, r.library, 0))
		r.gate(r.s)
		for range 20 {
			late := must(brief.NewBell(b.fd))
			require.NoError(t, brief.Ring(r.s, 0, late))
			late.Close()
		}
		require.NoError(t, errors.Join(brief.Close(false), brief.Close(false)))

		collected := make(chan struct{})
		runtime.AddCleanup(new([32]byte), func(c chan struct{}) { close(c) }, collected)
		runtime.GC()
		<-collected
		r.open()
		r.sync(r.s)
		require.Zero(t, b.writes())
	})
}

func TestCloseReleasesTheContextUnlessItLeaks(t *testing.T) {
	for leak, contexts := range map[bool]int{false: 0, true: 1} {
		t.Run(fmt.Sprint("leak=", leak), func(t *testing.T) {
			library := must(standin.Build(native.CUDA))
			control := must(standin.Control(library))
			require.Equal(t, 2, must(native.Count(native.CUDA, library)))
			require.Zero(t, control.Live(), "counting makes no context")
			require.NoError(t, must(native.Open(native.CUDA, library, 1)).Close(leak))
			require.Equal(t, contexts, control.Live().Contexts)
		})
	}
}

// The calls that were seen not to block are those that a wait can rely on.
func TestQueriesAnswerBesideAFree(t *testing.T) {
	each(t, cudaOnly(libraries()), func(t *testing.T, r *rig) {
		engine, thread := r.engine()
		_, caller := r.engine()
		var raw uintptr
		thread.Do(func() { raw = must(engine.NewStream()) })
		r.later(func() error { return r.DestroyStream(driver.Stream(raw)) })
		e, memory, freed := r.event(driver.PlainEvent), must(r.Alloc(1<<20)), make(chan error, 1)
		r.gate(r.s)
		r.record(r.s, e)
		go func() { freed <- r.Free(memory) }()
		if r.real {
			time.Sleep(50 * time.Millisecond) // its driver does not tell
		} else {
			r.eventually("the free waits", func() bool { return r.control.Holding() == 1 })
		}
		caller.Do(func() {
			for _, s := range []driver.Stream{must(r.Adopt(raw)), must(r.Adopt(0)), must(r.AdoptContext())} {
				require.NoError(t, r.Check(s))
				must(r.QueryStream(s))
			}
		})
		require.False(t, must(r.Query(e)), "a call waited for the gate to run out")
		r.open()
		require.NoError(t, <-freed)
	})
}
