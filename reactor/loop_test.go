package reactor_test

import (
	"bytes"
	"context"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/sys/gstate"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/reactor"
)

func TestPostsOfManyGoroutinesRunOnceAndInOrder(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		const posters, each = 16, 2000
		var next [posters]int // with no lock, since callbacks run one at a time
		threads := map[int]bool{}
		var group sync.WaitGroup
		for p := range posters {
			group.Go(func() {
				for i := range each {
					assert.NoError(t, s.Post(func() {
						assert.Equal(t, next[p], i)
						next[p]++
						threads[unix.Gettid()] = true
					}))
				}
			})
		}
		group.Wait()
		s.settle()
		for _, n := range next {
			require.Equal(t, each, n)
		}
		require.Len(t, threads, 1)
	})
}

func TestNoPostIsSleptThrough(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var ran atomic.Int64
		count := func() { ran.Add(1) }
		for i := range int64(5000) { // each meets the loop at some point of going to sleep
			require.NoError(t, s.Post(count))
			for began := time.Now(); ran.Load() <= i; runtime.Gosched() {
				if time.Since(began) > giveUpAfter {
					t.Fatal("a wake-up was lost")
				}
			}
		}
	})
}

func TestPostsToABusyLoopCostNoWakeups(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		release := s.jam()
		before := s.Stats()
		for range 10_000 {
			require.NoError(t, s.Post(func() {}))
		}
		after := make(chan reactor.Stats, 1)
		require.NoError(t, s.Post(func() { after <- s.Stats() }))
		release()
		stats := <-after
		require.Equal(t, before.Wakeups, stats.Wakeups)
		require.Equal(t, before.Turns+1, stats.Turns)
		require.Equal(t, before.Callbacks+10_001, stats.Callbacks)
	})
}

func TestAnIdleLoopDoesNotWake(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		// Something that polled, even ten times a second, would never be so quiet.
		// A stray signal, or a loop that is slow to lie down, only starts the count again.
		const span = 120 * time.Millisecond
		for _, work := range []func(){
			func() { require.NoError(t, s.After(time.Millisecond).Wait(s.ctx())) },
			func() { s.After(time.Hour).Chan(); s.After(time.Millisecond) },
		} {
			s.until(func() bool {
				before := s.Stats()
				work()
				time.Sleep(span / 6)
				turns := s.Stats().Turns
				time.Sleep(span)
				quiet := s.Stats().Turns == turns
				s.settle()
				after := s.Stats()
				return quiet && after.Wakeups-before.Wakeups < 10 && after.Asleep-before.Asleep >= span
			})
		}
	})
}

func TestEndlessPostsAndTimersDoNotStarveEachOther(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var posts, timers atomic.Int64
		var post func()
		var timer func(error)
		more := func() bool { return min(posts.Load(), timers.Load()) < 500 }
		post = func() {
			if posts.Add(1); more() {
				assert.NoError(t, s.Post(post))
			}
		}
		timer = func(error) {
			if timers.Add(1); more() {
				assert.NoError(t, s.After(0).OnDone(timer))
			}
		}
		post()
		timer(nil)
		s.until(func() bool { return !more() })
		s.settle()
	})
}

func TestTheLimitOfPosts(t *testing.T) {
	overLoops(t, reactor.Options{MaxPosts: 5}, func(t *testing.T, s *subject) {
		in, release := newInbox(), s.jam()
		post := func() { in <- nil }
		for range 5 {
			require.NoError(t, s.Post(post))
		}
		err := s.Post(post)
		s.wantCode(gpuring.ErrLimit, err)
		require.ErrorContains(t, err, "MaxPosts")
		release()
		s.until(func() bool { return len(in) == 5 })
		s.settle()
		require.Len(t, in, 5)
	})
}

// accidents ends every other callback of every kind with accident, all in one
// turn, and checks that each is reported and that the rest run.
func (s *subject) accidents(accident func(), report string) {
	in, release := newInbox(), s.jam()
	for range 3 {
		for _, fn := range []func(error){in.put, func(error) { accident() }} {
			require.NoError(s.t, s.Post(func() { fn(nil) }))
			require.NoError(s.t, s.After(0).OnDone(fn))
			_, err := s.AfterFunc(0, fn)
			require.NoError(s.t, err)
		}
	}
	release()
	for range 9 {
		warning := s.next(s.warnings)
		s.wantCode(gpuring.ErrPanic, warning)
		require.ErrorContains(s.t, warning, report)
	}
	s.settle()
	require.NoError(s.t, s.next(s.After(time.Millisecond).Chan()))
	require.Len(s.t, in, 9)
	require.Equal(s.t, uint64(9), s.Stats().Panics)
}

func TestTheLoopOutlivesPanics(t *testing.T) {
	overLoops(t, reactor.Options{}, func(_ *testing.T, s *subject) {
		s.accidents(func() { panic("boom") }, "boom")
	})
}

func TestTheLoopOutlivesGoexit(t *testing.T) {
	overThreads(t, reactor.Options{}, func(_ *testing.T, s *subject) { s.accidents(runtime.Goexit, "Goexit") })
}

func TestGoexitGrowsNoStack(t *testing.T) {
	if !gstate.Known() {
		t.Skip("this release of Go has not been checked")
	}
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var depths, threads []int
		for i := range 30 {
			require.NoError(t, s.Post(func() {
				depths, threads = append(depths, runtime.Callers(0, make([]uintptr, 1000))), append(threads, unix.Gettid())
				[]func(){func() {}, runtime.LockOSThread, runtime.UnlockOSThread}[i%3]()
				runtime.Goexit()
			}))
			s.wantCode(gpuring.ErrPanic, s.next(s.warnings))
		}
		require.Len(t, slices.Compact(depths[1:]), 1)
		require.Len(t, slices.Compact(threads), 1)
		require.NoError(t, s.onLoop(func() error { runtime.LockOSThread(); return nil })) // and so it is at Close
	})
}

func TestTheLoopOutlivesAWarningHandlerThatExits(t *testing.T) {
	overThreads(t, reactor.Options{OnWarning: func(error) { runtime.Goexit() }}, func(t *testing.T, s *subject) {
		for range 3 {
			require.NoError(t, s.Post(runtime.Goexit))
			s.settle()
		}
		require.Equal(t, uint64(3), s.Stats().Panics)
	})
}

func TestTheLoopOutlivesAWarningHandlerThatPanics(t *testing.T) {
	overLoops(t, reactor.Options{OnWarning: func(error) { panic("again") }}, func(t *testing.T, s *subject) {
		require.NoError(t, s.Post(func() { panic("boom") }))
		s.settle()
		require.Equal(t, uint64(1), s.Stats().Panics)
	})
}

func TestSlowCallbacksAreCountedAndSeldomLogged(t *testing.T) {
	var log bytes.Buffer
	s := newSubject(t, reactor.Options{Backend: "virtual", SlowCallback: time.Millisecond, Logger: slog.New(slog.NewTextHandler(&log, nil))})
	for range 8 {
		for _, took := range []time.Duration{time.Millisecond, time.Millisecond - 1, 0} {
			require.NoError(t, s.Post(func() { assert.NoError(t, s.Advance(took)) }))
		}
	}
	require.NoError(t, s.Advance(0))
	require.Equal(t, uint64(24), s.Stats().Callbacks)
	require.Equal(t, uint64(8), s.Stats().SlowCallbacks)
	require.Equal(t, 4, strings.Count(log.String(), "held up the loop"))

	overThreads(t, reactor.Options{SlowCallback: time.Millisecond}, func(t *testing.T, s *subject) {
		require.NoError(t, s.Post(func() { time.Sleep(time.Millisecond) }))
		s.settle()
		require.Positive(t, s.Stats().SlowCallbacks)
	})
}

func TestAWaitOnItsOwnLoopIsAnError(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ctx, far := s.ctx(), s.After(time.Hour)
		other := newSubject(t, reactor.Options{Backend: "epoll"})
		s.wantCode(gpuring.ErrSelfWait, s.onLoop(func() error { return far.Wait(ctx) }))
		s.wantCode(gpuring.ErrSelfWait, s.onLoop(func() error { return reactor.WaitAll(ctx, s.After(0), far) }))
		s.wantCode(gpuring.ErrSelfWait, s.onLoop(func() error {
			_, err := reactor.WaitAny(ctx, other.After(time.Hour), far)
			return err
		}))
		require.Zero(t, s.Stats().Timers+other.Stats().Timers)
		require.NoError(t, s.onLoop(func() error { return s.After(0).Wait(ctx) }), "it has ended")
		require.NoError(t, s.onLoop(func() error { return other.After(time.Millisecond).Wait(ctx) }), "it is another loop's")
	})
}

func TestLagIsCountedInItsBucket(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		s.until(func() bool {
			require.NoError(t, s.After(time.Millisecond).Wait(s.ctx()))
			return s.Stats().Lag.Sum > 0
		})
		s.close()
		lag := s.Stats().Lag
		var least, most float64
		for i, n := range lag.Counts {
			if most += float64(n) * float64(lag.Bound(i)); i > 0 {
				least += float64(n) * float64(lag.Bound(i-1))
			}
		}
		require.Less(t, least, float64(lag.Sum))
		require.GreaterOrEqual(t, most, float64(lag.Sum))
	})
}

func TestWarmTimersAndPostsAllocateNothing(t *testing.T) {
	overThreads(t, reactor.Options{SlowCallback: time.Hour}, func(t *testing.T, s *subject) {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		in := newInbox()
		put, post := in.put, func() { in <- nil }
		timer, err := s.AfterFunc(time.Hour, put)
		require.NoError(t, err)
		result := func(refusal error) error {
			if refusal != nil {
				return refusal
			}
			return <-in
		}
		const soon = 20 * time.Microsecond
		for name, round := range map[string]func() error{
			"Post":   func() error { return result(s.Post(post)) },
			"Reset":  func() error { return result(timer.Reset(soon)) },
			"OnDone": func() error { return result(s.After(soon).OnDone(put)) },
			"Wait":   func() error { return s.After(soon).Wait(ctx) },
			"Poll":   func() error { _, err := s.After(soon).Poll(); return err },
		} {
			require.Zero(t, allocs.Warm(300, func() {
				if err := round(); err != nil {
					t.Error(err)
				}
			}), name)
		}
	})
}

func TestAVirtualClockMovesOnlyByAdvance(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "virtual"})
	began := s.Now()
	var ticks []time.Duration
	var timer *reactor.Timer
	timer, err := s.AfterFunc(time.Hour, func(err error) {
		if err == nil {
			ticks = append(ticks, s.Now().Sub(began))
			assert.NoError(t, timer.Reset(time.Hour))
		}
	})
	require.NoError(t, err)
	require.NoError(t, s.Advance(time.Hour-1))
	require.Empty(t, ticks)
	require.NoError(t, s.Advance(2*time.Hour+1))
	require.Equal(t, []time.Duration{time.Hour, 2 * time.Hour, 3 * time.Hour}, ticks)
	require.Equal(t, 3*time.Hour, s.Now().Sub(began))

	var again func()
	again = func() { _ = s.Post(again) }
	again()
	require.NoError(t, s.Advance(5*time.Microsecond), "work without end lets time pass")
	require.Equal(t, 3*time.Hour+5*time.Microsecond, s.Now().Sub(began))

	overThreads(t, reactor.Options{}, func(_ *testing.T, s *subject) { s.wantCode(gpuring.ErrInvalid, s.Advance(1)) })
}
