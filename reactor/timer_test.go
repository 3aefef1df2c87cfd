package reactor_test

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/reactor"
)

func TestTimersAreNeverEarlyAndRunInOrder(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		const n = 2000
		random, in := rand.New(rand.NewPCG(1, 2)), newInbox()
		var fired []time.Time
		require.NoError(t, s.onLoop(func() error { // so that all are set before any runs
			base := s.Now().Add(time.Microsecond)
			for range n {
				due := base.Add(time.Duration(random.Int64N(int64(10 * time.Millisecond))))
				assert.NoError(t, s.At(due).OnDone(func(err error) {
					assert.False(t, s.Now().Before(due), "early")
					if s.Backend() == "virtual" {
						assert.Less(t, s.Now().Sub(due), time.Microsecond)
					}
					fired = append(fired, due)
					in <- err
				}))
			}
			return nil
		}))
		for range n {
			require.NoError(t, s.next(in))
		}
		for i := 1; i < n; i++ {
			require.Greater(t, fired[i].Sub(fired[i-1]), -time.Microsecond, "out of order")
		}
		require.Equal(t, uint64(n), s.Stats().Waits.Timers)
		require.Zero(t, s.Stats().Timers)
	})
}

func TestTimersOfOneTimeRunAsTheyWereSet(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var order []int
		in, release := newInbox(), s.jam()
		op := s.After(time.Millisecond)
		for i := range 600 {
			require.NoError(t, op.OnDone(func(err error) { order = append(order, i); in <- err }))
		}
		release()
		for range 600 {
			require.NoError(t, s.next(in))
		}
		require.True(t, slices.IsSorted(order))
	})
}

func TestAnEarlierTimerWakesTheLoop(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		_, err := s.AfterFunc(time.Hour, func(error) {})
		require.NoError(t, err)
		ctx := s.ctx()
		for i := range 2000 { // each meets the loop at some point of going to sleep
			d := time.Duration(i%40) * time.Microsecond
			began := time.Now()
			require.NoError(t, s.After(d).Wait(ctx))
			require.GreaterOrEqual(t, time.Since(began), d)
		}
	})
}

func TestTimerStopAndReset(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		in := newInbox()
		timer, err := s.AfterFunc(time.Hour, in.put)
		require.NoError(t, err)
		require.True(t, timer.Stop())
		require.False(t, timer.Stop())

		for _, before := range []func(){
			func() {}, // stopped
			func() {}, // spent
			func() { require.NoError(t, timer.Reset(time.Hour)) },
		} {
			before()
			began := s.Now()
			require.NoError(t, timer.Reset(time.Millisecond))
			require.NoError(t, s.next(in))
			require.GreaterOrEqual(t, s.Now().Sub(began), time.Millisecond)
			require.False(t, timer.Stop())
		}

		release := s.jam()
		require.NoError(t, timer.Reset(0))
		require.NoError(t, timer.Reset(time.Hour))
		release()
		require.NoError(t, s.next(s.After(time.Millisecond).Chan()))
		require.True(t, timer.Stop())
		s.close()
		require.Empty(t, in)
	})
}

func TestACallbackStopsATimerOfTheSameTurn(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var second *reactor.Timer
		in, release := newInbox(), s.jam()
		_, err := s.AfterFunc(0, func(err error) { assert.True(t, second.Stop()); in <- err })
		require.NoError(t, err)
		second, err = s.AfterFunc(0, func(error) { t.Error("a stopped timer ran") })
		require.NoError(t, err)
		release()
		require.NoError(t, s.next(in))
	})
}

func TestStopRacesWithTheTimer(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		in, stopped := newInbox(), 0
		for i := range 3000 {
			timer, err := s.AfterFunc(time.Duration(i%3)*time.Microsecond, in.put)
			require.NoError(t, err)
			for began := time.Now(); time.Since(began) < time.Duration(i%30)*time.Microsecond; {
			}
			if timer.Stop() {
				stopped++
			}
		}
		s.close()
		require.Len(t, in, 3000-stopped)
	})
}

func TestExtremeTimes(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		for _, op := range []reactor.Op{s.After(0), s.After(-time.Hour), s.After(math.MinInt64), s.At(time.Time{}), s.At(time.Unix(0, 0))} {
			require.NoError(t, op.Wait(s.ctx()))
			require.NoError(t, s.next(op.Chan()))
		}
		var never []<-chan error
		for _, op := range []reactor.Op{s.After(math.MaxInt64), s.After(math.MaxInt64 - time.Hour), s.At(time.Now().AddDate(9000, 0, 0))} {
			never = append(never, op.Chan())
		}
		require.NoError(t, s.next(s.After(time.Millisecond).Chan()))
		s.close()
		for _, c := range never {
			s.wantCode(gpuring.ErrClosed, <-c)
		}
	})
}

func TestEveryFormOfAnOp(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ctx, due := s.ctx(), s.Now().Add(2*time.Millisecond)
		op := s.At(due)
		require.Zero(t, s.Stats().Timers, "an op that nobody awaits holds a timer")
		predicted, ok := op.Predicted()
		require.True(t, ok)
		require.True(t, predicted.Equal(due))

		for range 2 { // pending, and then ended
			in := newInbox()
			require.NoError(t, op.OnDone(in.put))
			require.NoError(t, op.OnDoneContext(ctx, in.put))
			require.NoError(t, op.OnDoneContext(context.Background(), in.put))
			for _, c := range []<-chan error{op.Chan(), s.blocking(func() error { return op.Wait(ctx) }), in, in, in} {
				require.NoError(t, s.next(c))
				require.False(t, s.Now().Before(due))
			}
			done, err := op.Poll()
			require.True(t, done)
			require.NoError(t, err)
		}
		done, err := s.After(time.Hour).Poll()
		require.False(t, done)
		require.NoError(t, err)
	})
}

func TestACallbackNeverRunsInsideItsRegistration(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		in := newInbox()
		require.NoError(t, s.onLoop(func() error {
			err := s.After(0).OnDone(in.put)
			assert.Empty(t, in)
			return err
		}))
		require.NoError(t, s.next(in))
	})
}

func TestAContextEndsTheWaitAndNotTheOp(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		op, in := s.After(time.Hour), newInbox()
		ctx, cancel := context.WithCancel(context.Background())
		waited := s.blocking(func() error { return op.Wait(ctx) })
		require.NoError(t, op.OnDoneContext(ctx, in.put))
		other := op.Chan()
		s.until(func() bool { return s.Stats().Timers == 3 })
		cancel()
		for _, c := range []<-chan error{waited, in} {
			err := s.next(c)
			s.wantCode(gpuring.ErrCancelled, err)
			require.ErrorIs(t, err, context.Canceled)
		}

		ctx, cancel = context.WithTimeout(context.Background(), time.Millisecond)
		defer cancel()
		err := op.Wait(ctx)
		s.wantCode(gpuring.ErrTimeout, err)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, s.After(0).Wait(ctx), "a result that is there beats the context")

		require.Equal(t, 1, s.Stats().Timers)
		require.Empty(t, other)
		s.close()
		require.Empty(t, in)
	})
}

func TestCancellingRacesWithTheTimer(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		in := newInbox()
		for i := range 2000 {
			ctx, cancel := context.WithCancel(context.Background())
			due := s.Now().Add(time.Duration(i%50) * time.Microsecond)
			judge := func(err error) {
				if err == nil {
					assert.False(t, s.Now().Before(due), "a late result reached a reused waiter")
				} else {
					assert.ErrorIs(t, err, gpuring.ErrCancelled)
				}
			}
			require.NoError(t, s.At(due).OnDoneContext(ctx, func(err error) { judge(err); in <- nil }))
			go cancel()
			judge(s.At(due).Wait(ctx))
		}
		s.until(func() bool { return len(in) >= 2000 })
		s.close()
		require.Len(t, in, 2000)
	})
}

func TestWaitAllOfTimers(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ctx, began := s.ctx(), s.Now()
		require.NoError(t, reactor.WaitAll(ctx))
		ops := []reactor.Op{s.After(time.Millisecond), s.After(3 * time.Millisecond), s.After(0)}
		require.NoError(t, s.next(s.blocking(func() error { return reactor.WaitAll(ctx, ops...) })))
		require.GreaterOrEqual(t, s.Now().Sub(began), 3*time.Millisecond)

		s.wantCode(gpuring.ErrInvalid, reactor.WaitAll(ctx, s.After(time.Hour), reactor.Op{}))

		brief, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		s.wantCode(gpuring.ErrTimeout, reactor.WaitAll(brief, s.After(time.Hour), s.After(time.Minute)))
		require.Zero(t, s.Stats().Timers)
	})
}

func TestWaitAnyOfTimers(t *testing.T) {
	overLoops(t, reactor.Options{MaxTimers: 3}, func(t *testing.T, s *subject) {
		other := newSubject(t, reactor.Options{Backend: "epoll"})
		cancelled, cancel := context.WithCancel(context.Background())
		cancel()
		ctx, far := s.ctx(), s.After(time.Hour)
		expect := func(ctx context.Context, index int, code gpuring.Code, ops ...reactor.Op) {
			t.Helper()
			s.wantCode(code, s.next(s.blocking(func() error {
				i, err := reactor.WaitAny(ctx, ops...)
				assert.Equal(t, index, i)
				return err
			})))
			require.Zero(t, s.Stats().Timers, "a loser's timer is left")
		}
		expect(ctx, 1, 0, far, s.After(time.Millisecond), far)
		expect(ctx, 1, 0, far, other.After(time.Millisecond))
		expect(cancelled, 1, 0, far, s.After(0), s.After(0))
		expect(cancelled, -1, gpuring.ErrCancelled, far, far)
		expect(ctx, 1, gpuring.ErrInvalid, far, reactor.Op{})
		expect(ctx, -1, gpuring.ErrInvalid)
		expect(ctx, -1, gpuring.ErrLimit, far, far, far, far)
	})
}

func TestBadArgumentsOfOps(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var zero reactor.Op
		var noContext context.Context
		op, ctx := s.After(time.Hour), s.ctx()
		never := func(error) { t.Error("a refused callback ran") }
		_, polled := zero.Poll()
		_, timer := s.AfterFunc(0, nil)
		_, waitAny := reactor.WaitAny(noContext, op)
		for _, err := range []error{
			polled, zero.Wait(ctx), zero.OnDone(never), zero.OnDoneContext(ctx, never), <-zero.Chan(),
			timer, op.OnDone(nil), op.OnDoneContext(ctx, nil), s.Post(nil),
			waitAny, op.Wait(noContext), op.OnDoneContext(noContext, never), reactor.WaitAll(noContext, op), s.Close(noContext),
			s.Advance(-1),
		} {
			s.wantCode(gpuring.ErrInvalid, err)
		}
		_, ok := zero.Predicted()
		require.False(t, ok)
		require.Zero(t, s.Stats().Timers)
		s.settle()
	})
}

func TestTheLimitOfTimers(t *testing.T) {
	overLoops(t, reactor.Options{MaxTimers: 4}, func(t *testing.T, s *subject) {
		in := newInbox()
		var timer *reactor.Timer
		var err error
		for range 4 {
			timer, err = s.AfterFunc(time.Hour, in.put)
			require.NoError(t, err)
		}
		op := s.After(time.Hour)
		_, err = s.AfterFunc(0, in.put)
		for _, err := range []error{err, op.OnDone(in.put), op.OnDoneContext(s.ctx(), in.put), op.Wait(s.ctx()), <-op.Chan()} {
			s.wantCode(gpuring.ErrLimit, err)
			require.ErrorContains(t, err, "MaxTimers")
		}
		require.NoError(t, timer.Reset(0), "a pending timer takes no more room")
		require.NoError(t, s.next(in))
		require.NoError(t, op.OnDone(in.put))
		s.wantCode(gpuring.ErrLimit, timer.Reset(0))
		s.close()
		require.Len(t, in, 4)
	})
}
