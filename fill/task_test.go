package fill_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/internal/sys/gstate"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/reactor"
)

var errOwn = errors.New("the task's own error")

type starter = func(fill.Step) *fill.Handle

// after is the steps of a task that awaits one Op and ends with its result.
func after(op func() reactor.Op) fill.Step {
	begun := false
	return func(_ *fill.Task, err error) fill.Next {
		if begun {
			return fill.Done(err)
		}
		begun = true
		return fill.Await(op())
	}
}

func TestAwaitsTimersAndTasks(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		began := g.r.Now()
		script := []fill.Next{fill.Yield(), fill.Await(g.r.After(ms)), fill.Await(g.r.After(0)), fill.Done(errOwn)}
		threads := map[int]bool{}
		first := start(func(_ *fill.Task, err error) (next fill.Next) {
			assert.NoError(t, err)
			threads[unix.Gettid()] = true
			next, script = script[0], script[1:]
			return next
		})
		assert.Same(t, errOwn, g.result(start(after(first.Op))))
		assert.Same(t, errOwn, g.result(start(after(first.Op))), "a task that has ended")
		assert.GreaterOrEqual(t, g.r.Now().Sub(began), ms)
		assert.Len(t, threads, 1)
		s := g.Stats()
		assert.Equal(t, []uint64{3, 8, 4, 0}, []uint64{s.Started, s.Slices, s.Parks, uint64(s.Tasks)})
	})
}

func TestCancel(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		sleeper := start(after(g.never))
		watcher := start(after(sleeper.Op))
		busy := start(func(task *fill.Task, err error) fill.Next {
			if err != nil {
				return fill.Done(task.Err())
			}
			return fill.Yield()
		})
		g.parked(2)
		for _, h := range []*fill.Handle{watcher, busy, sleeper} {
			done, _ := h.Op().Poll()
			require.False(t, done, "cancelling one task ended another")
			h.Cancel()
			h.Cancel()
			err := g.result(h)
			assert.ErrorIs(t, err, gpuring.ErrCancelled)
			assert.ErrorIs(t, err, context.Canceled)
			h.Cancel()
		}
		assert.Zero(t, g.r.Stats().Timers)
	})
}

func TestCancelledTaskAwaitsItsCleanUp(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		word, err := g.r.Word(new(uint32))
		require.NoError(t, err)
		second := fill.WithoutCancel(g.r.Select(g.never(), word.Reach(2)))
		requests := []reactor.Op{fill.WithoutCancel(word.Reach(1)), g.never(), fill.WithoutCancel(second), g.never()}
		var results []gpuring.Code
		h := start(func(_ *fill.Task, err error) fill.Next {
			if results = append(results, gpuring.CodeOf(err)); len(results) > len(requests) {
				return fill.Done(nil)
			}
			return fill.Await(requests[len(results)-1])
		})
		g.parked(1)
		h.Cancel() // during one clean-up, and before the other
		require.NoError(t, g.result(g.steps(after(func() reactor.Op { return g.r.After(0) }))))
		word.Store(1)
		g.parked(3)
		word.Store(2)
		require.NoError(t, g.result(h))
		assert.Equal(t, []gpuring.Code{0, 0, gpuring.ErrCancelled, 0, gpuring.ErrCancelled}, results)
		assert.Equal(t, 1, second.Index())
		assert.Zero(t, g.r.Stats().Timers)
	})
}

func TestACleanUpEndsAtCloseOrInACycle(t *testing.T) {
	g := virtual(t)
	var first, second *fill.Handle
	var closed error
	first = g.start(func(task *fill.Task) error {
		_ = task.Await(fill.WithoutCancel(second.Op()))
		closed = task.Await(fill.WithoutCancel(g.never()))
		return nil
	})
	second = g.start(func(task *fill.Task) error {
		assert.ErrorIs(t, task.Await(fill.WithoutCancel(reactor.Op{})), gpuring.ErrInvalid)
		return task.Await(fill.WithoutCancel(first.Op()))
	})
	first.Cancel()
	require.ErrorIs(t, g.result(second), gpuring.ErrDeadlocked)
	g.parked(2)
	require.NoError(t, g.Close(g.ctx))
	require.ErrorIs(t, closed, gpuring.ErrClosed)
}

func TestCancelledTaskStillRuns(t *testing.T) {
	g := virtual(t)
	var seen error
	h := g.steps(func(_ *fill.Task, err error) fill.Next { seen = err; return fill.Next{} })
	h.Cancel()
	assert.NoError(t, g.result(h))
	assert.ErrorIs(t, seen, gpuring.ErrCancelled)
}

func TestCancelLosesNoResult(t *testing.T) {
	g := virtual(t)
	first := g.start(func(task *fill.Task) error { return errors.Join(task.Await(g.r.After(ms)), errOwn) })
	second := g.steps(after(first.Op))
	require.NoError(t, first.Op().OnDone(func(error) { second.Cancel() }))
	assert.ErrorIs(t, g.result(second), errOwn)
}

func TestCrashEndsOnlyItsTask(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		bystander := g.start(func(task *fill.Task) error { return task.Await(g.never()) })
		crashes := []struct {
			says  string
			crash func()
		}{
			{"boom", func() { panic("boom") }},
			{"[1 2]", func() { panic([]int{1, 2}) }},
			{"Goexit", runtime.Goexit},
			{"late", func() { defer panic("late"); runtime.Goexit() }},
			{"locked", func() { runtime.LockOSThread(); panic("locked") }},
		}
		for _, c := range crashes {
			h := start(func(*fill.Task, error) fill.Next { c.crash(); return fill.Yield() })
			err := g.result(start(after(h.Op)))
			assert.ErrorIs(t, err, gpuring.ErrPanic)
			assert.ErrorContains(t, err, c.says)
			assert.ErrorContains(t, err, "task_test.go")
		}
		assert.EqualValues(t, len(crashes), g.Stats().Panics)
		bystander.Cancel()
		assert.ErrorIs(t, g.result(bystander), gpuring.ErrCancelled)
	})
}

func TestGoexitInStepsGrowsNoStack(t *testing.T) {
	if !gstate.Known() {
		t.Skip("this release of Go has not been checked")
	}
	eachBackend(t, func(t *testing.T, g *rig) {
		elder := g.start(func(t *fill.Task) error { return t.Await(g.never()) })
		g.parked(1)
		depths := make([]int, 10)
		for i := range depths {
			require.ErrorIs(t, g.result(g.steps(func(*fill.Task, error) fill.Next {
				depths[i] = runtime.Callers(0, make([]uintptr, 1000))
				runtime.Goexit()
				return fill.Done(nil)
			})), gpuring.ErrPanic)
		}
		require.Equal(t, depths[1], depths[9])

		g.until(func() bool { // a step is still known for what it is
			var left time.Duration
			require.NoError(t, g.result(g.steps(func(t *fill.Task, _ error) fill.Next {
				left = t.TimeLeft()
				return fill.Done(nil)
			})))
			return left > 0
		})
		elder.Cancel()
		require.ErrorIs(t, g.result(elder), gpuring.ErrCancelled)
	})
}

func TestThreadLocks(t *testing.T) {
	if !gstate.Known() {
		t.Skip("this release of Go has no guard on locks")
	}
	eachBackend(t, func(t *testing.T, g *rig) {
		bystander := g.start(func(task *fill.Task) (err error) {
			for err == nil {
				err = task.Await(g.r.After(20 * us))
			}
			return err
		})
		assert.NoError(t, g.result(g.start(func(task *fill.Task) error {
			runtime.LockOSThread()
			assert.ErrorContains(t, task.Yield(), "LockOSThread")
			assert.ErrorIs(t, task.Await(g.r.After(0)), gpuring.ErrInvalid)
			runtime.UnlockOSThread()
			return task.Yield()
		})))
		for _, unbalanced := range []func(){runtime.LockOSThread, runtime.UnlockOSThread} {
			assert.ErrorIs(t, g.result(g.start(func(*fill.Task) error { unbalanced(); return nil })), gpuring.ErrInvalid)
			assert.NoError(t, g.result(g.steps(func(*fill.Task, error) fill.Next { unbalanced(); return fill.Done(nil) })))
			g.parked(int(g.Stats().Parks) + 2)
		}
		bystander.Cancel()
		assert.ErrorIs(t, g.result(bystander), gpuring.ErrCancelled)
	})
}

func TestLeakedTaskIsRefused(t *testing.T) {
	eachBackend(t, func(t *testing.T, g *rig) {
		misuse := func(task *fill.Task) {
			assert.ErrorIs(t, task.Yield(), gpuring.ErrInvalid)
			assert.ErrorIs(t, task.Await(g.never()), gpuring.ErrInvalid)
			assert.Zero(t, task.TimeLeft())
		}
		var leaked *fill.Task
		owner := g.start(func(task *fill.Task) error {
			var wg sync.WaitGroup
			wg.Go(func() { misuse(task) })
			wg.Wait()
			leaked = task
			return task.Await(g.never())
		})
		g.parked(1)
		misuse(leaked)
		assert.NoError(t, g.result(g.start(func(*fill.Task) error { misuse(leaked); return nil })))
		assert.NoError(t, g.result(g.steps(func(own *fill.Task, _ error) fill.Next {
			misuse(leaked)
			assert.ErrorIs(t, own.Yield(), gpuring.ErrInvalid)
			return fill.Done(nil)
		})))
		owner.Cancel()
		assert.ErrorIs(t, g.result(owner), gpuring.ErrCancelled)
		misuse(leaked)
		misuse(nil)
		misuse(new(fill.Task))
	})
}

func TestCyclesAreDeadlocked(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		other, err := fill.New(g.r, fill.Options{})
		require.NoError(t, err)
		for _, n := range []int{1, 2, 50} {
			ring := make([]*fill.Handle, n)
			require.NoError(t, g.result(g.start(func(*fill.Task) (err error) {
				for i := range ring {
					step := after(func() reactor.Op { return ring[(i+1)%n].Op() })
					if i == 7 {
						ring[i], err = other.GoSteps(step)
					} else {
						ring[i] = start(step)
					}
				}
				return err
			})))
			for _, h := range ring {
				assert.ErrorIs(t, g.result(h), gpuring.ErrDeadlocked)
			}
		}
	})
}

func TestBadOps(t *testing.T) {
	eachForm(t, func(t *testing.T, g *rig, start starter) {
		assert.ErrorIs(t, g.result(start(after((*fill.Handle)(nil).Op))), gpuring.ErrInvalid)
		err := g.result(start(after(virtual(t).never)))
		assert.ErrorIs(t, err, gpuring.ErrInvalid)
		assert.ErrorContains(t, err, "another reactor")
	})
}

func TestCloseEndsEveryTask(t *testing.T) {
	for name, closeIt := range map[string]func(*rig) error{
		"executor": func(g *rig) error { return g.Close(g.ctx) },
		"reactor":  func(g *rig) error { return g.r.Close(g.ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			eachBackend(t, func(t *testing.T, g *rig) {
				var handles []*fill.Handle
				deferred := 0
				start := func(fn func(*fill.Task)) {
					handles = append(handles, g.start(func(task *fill.Task) error {
						defer func() {
							assert.ErrorIs(t, task.Await(g.never()), gpuring.ErrClosed)
							deferred++
						}()
						fn(task)
						return nil
					}))
				}
				start(func(task *fill.Task) { assert.ErrorIs(t, task.Await(g.never()), gpuring.ErrClosed) })
				first := handles[0]
				start(func(task *fill.Task) { assert.ErrorIs(t, task.Await(first.Op()), gpuring.ErrClosed) })
				start(func(task *fill.Task) {
					for {
						_ = task.Await(g.never())
					}
				})
				handles = append(handles, g.steps(func(*fill.Task, error) fill.Next { return fill.Await(g.never()) }))
				g.parked(4)
				start(func(task *fill.Task) {
					for {
						_ = task.Yield()
					}
				})

				require.NoError(t, closeIt(g))
				assert.Equal(t, 4, deferred)
				for _, h := range handles {
					assert.ErrorIs(t, h.Op().Wait(g.ctx), gpuring.ErrClosed)
				}
				assert.Zero(t, g.Stats().Tasks)
				assert.Zero(t, g.Stats().Panics)
				_, err := g.Go(func(*fill.Task) error { return nil })
				assert.ErrorIs(t, err, gpuring.ErrClosed)
				assert.NoError(t, g.Close(g.ctx))
				_, err = fill.New(g.r, fill.Options{})
				assert.Equal(t, name == "reactor", errors.Is(err, gpuring.ErrClosed))
			})
		})
	}
}

func TestCloseFromATask(t *testing.T) {
	eachBackend(t, func(t *testing.T, g *rig) {
		var told error
		h := g.start(func(task *fill.Task) error {
			assert.NoError(t, g.Close(g.ctx))
			told = task.Yield()
			return nil
		})
		assert.ErrorIs(t, g.result(h), gpuring.ErrClosed)
		require.NoError(t, g.Close(g.ctx))
		assert.ErrorIs(t, told, gpuring.ErrClosed)
	})
}

func TestCloseWithAStuckTask(t *testing.T) {
	g := newRig(t, "", fill.Options{})
	stuck := make(chan struct{})
	h := g.start(func(*fill.Task) error { <-stuck; return nil })
	ctx, cancel := context.WithTimeout(g.ctx, ms)
	defer cancel()
	assert.ErrorIs(t, g.Close(ctx), gpuring.ErrTimeout)
	assert.ErrorIs(t, h.Op().Wait(g.ctx), gpuring.ErrClosed)
	close(stuck)
	assert.NoError(t, g.Close(g.ctx))
}

func TestStartsAndCancelsRaceWithClose(t *testing.T) {
	for range 20 {
		g := newRig(t, "", fill.Options{})
		var wg sync.WaitGroup
		var closing atomic.Bool
		ran := uint64(0)
		for range 3 {
			wg.Go(func() {
				for i := 0; ; i++ {
					h, err := g.Go(func(task *fill.Task) error {
						ran++
						return task.Await(g.r.After(time.Duration(i%20) * us))
					})
					if err != nil {
						assert.ErrorIs(t, err, gpuring.ErrClosed)
						return
					}
					if i%2 == 0 {
						h.Cancel()
					}
					switch err := h.Op().Wait(g.ctx); gpuring.CodeOf(err) {
					case gpuring.ErrCancelled:
						assert.Zero(t, i%2, "nobody cancelled the task")
					case gpuring.ErrClosed:
						assert.True(t, closing.Load(), "nobody closed the reactor")
					default:
						assert.NoError(t, err)
					}
				}
			})
		}
		g.parked(20)
		closing.Store(true)
		require.NoError(t, g.r.Close(g.ctx))
		wg.Wait()
		assert.Equal(t, g.Stats().Started, ran)
	}
}

func TestRun(t *testing.T) {
	g := newRig(t, "", fill.Options{})
	assert.Same(t, errOwn, g.Run(g.ctx, func(*fill.Task) error { return errOwn }))
	assert.ErrorIs(t, g.Run(g.ctx, func(*fill.Task) error {
		return g.Run(g.ctx, func(*fill.Task) error { return nil })
	}), gpuring.ErrSelfWait)
	assert.ErrorIs(t, g.Run(g.ctx, func(*fill.Task) error { return g.never().Wait(g.ctx) }), gpuring.ErrSelfWait)

	ctx, cancel := context.WithCancel(g.ctx)
	told := make(chan error, 1)
	body := func(task *fill.Task) error {
		cancel()
		told <- task.Await(g.never())
		return nil
	}
	assert.ErrorIs(t, g.Run(ctx, body), context.Canceled)
	assert.ErrorIs(t, <-told, gpuring.ErrCancelled)
	assert.ErrorIs(t, g.Run(ctx, body), gpuring.ErrCancelled)
	assert.EqualValues(t, 4, g.Stats().Started)
}

func TestRefusals(t *testing.T) {
	g := newRig(t, "virtual", fill.Options{MaxTasks: 1})
	nothing := func(*fill.Task) error { return nil }
	failure := func(_ any, err error) error { return err }
	var noContext context.Context
	for i, err := range []error{
		failure(fill.New(nil, fill.Options{})),
		failure(fill.New(g.r, fill.Options{MaxTasks: -1})),
		failure(g.Go(nil)),
		failure(g.GoSteps(nil)),
		failure(new(fill.Executor).Go(nothing)),
		(*fill.Executor)(nil).Run(g.ctx, nothing),
		(*fill.Executor)(nil).Close(g.ctx),
		g.Run(noContext, nothing),
		g.Close(noContext),
	} {
		assert.ErrorIs(t, err, gpuring.ErrInvalid, i)
	}

	h := g.start(nothing)
	assert.ErrorIs(t, failure(g.Go(nothing)), gpuring.ErrLimit)
	require.NoError(t, g.result(h))
	assert.NoError(t, g.result(g.start(nothing)))

	naive, err := reactor.New(reactor.Options{Backend: "naive"})
	require.NoError(t, err)
	assert.ErrorIs(t, failure(fill.New(naive, fill.Options{})), gpuring.ErrNoLoop)
	assert.NoError(t, naive.Close(g.ctx))
}

func TestVirtualReactorMayChangeThreads(t *testing.T) {
	g := virtual(t)
	slices := g.filler(100 * us)
	for range 4 {
		var wg sync.WaitGroup
		wg.Go(func() {
			runtime.LockOSThread() // the thread ends with the goroutine
			g.take(950 * us)
		})
		wg.Wait()
	}
	assert.Equal(t, 40, *slices, "each Advance ends with the slice that passes its end")
}

func TestSwitchesAllocateNothing(t *testing.T) {
	g := newRig(t, "", fill.Options{})
	require.NoError(t, g.Run(g.ctx, func(task *fill.Task) error {
		assert.Zero(t, allocs.Warm(200, func() { _ = task.Yield() }))
		assert.Zero(t, allocs.Warm(200, func() { _ = task.Await(g.r.After(us)) }))
		return nil
	}))
}
