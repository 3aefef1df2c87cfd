package reactor_test

import (
	"context"
	"errors"
	"math"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

func (s *subject) word() *reactor.Word {
	w, err := s.Word(new(uint32))
	require.NoError(s.t, err)
	return w
}

// awaitEveryWay returns the channels of five waits on op.
func (s *subject) awaitEveryWay(op reactor.Op) []<-chan error {
	ctx, callback := s.ctx(), newInbox()
	require.NoError(s.t, op.OnDone(callback.put))
	tasks, err := fill.New(s.Reactor, fill.Options{})
	require.NoError(s.t, err)
	task, err := tasks.Go(func(t *fill.Task) error { return t.Await(op) })
	require.NoError(s.t, err)
	return []<-chan error{
		callback, op.Chan(), task.Op().Chan(),
		s.blocking(func() error { return op.Wait(ctx) }),
		s.blocking(func() error { return reactor.WaitAll(ctx, op, op) }),
	}
}

func TestSelectEndsWithWhicheverCaseIsFirst(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		dev, err := sim.Open(s.Reactor, 0)
		require.NoError(t, err)
		for winner, want := range []gpuring.Code{0, 0, gpuring.ErrCancelled, 0} {
			stream, err := dev.NewStream()
			require.NoError(t, err)
			lengths := [4]time.Duration{time.Hour, time.Hour, time.Hour, time.Hour}
			lengths[winner] = 2 * time.Millisecond
			require.NoError(t, sim.Work(stream, lengths[0]))
			step, err := stream.Mark()
			require.NoError(t, err)
			requests := s.word()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()

			next := s.Select(step.Op(), requests.Reach(1), s.Done(ctx), s.After(lengths[3]))
			require.Equal(t, -1, next.Index())
			waits := s.awaitEveryWay(next)
			[]func(){func() {}, func() { requests.Add(1) }, cancel, func() {}}[winner]()
			for _, c := range waits {
				s.wantCode(want, s.next(c))
			}
			require.Equal(t, winner, next.Index())
			require.Zero(t, dev.Stats().PendingWaits, "the losers are let go")

			requests.Add(1)
			cancel()
			s.wantCode(want, s.next(next.Chan()))
			require.Equal(t, winner, next.Index(), "it stays as it ended")
		}
	})
}

func TestATimeoutCaseFailsTheSelect(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		w, began := s.word(), s.Now()
		limit := s.Timeout(2 * time.Millisecond)
		bounded := s.Select(w.Reach(1), limit)
		for _, c := range append(s.awaitEveryWay(bounded), s.awaitEveryWay(limit)...) {
			err := s.next(c)
			s.wantCode(gpuring.ErrTimeout, err)
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		require.Equal(t, 1, bounded.Index())
		due, _ := limit.Predicted()
		require.WithinRange(t, due, began.Add(2*time.Millisecond), s.Now())
		requireEnded(t, limit, gpuring.ErrTimeout)

		for _, c := range s.awaitEveryWay(s.After(time.Millisecond)) {
			require.NoError(t, s.next(c), "a waiter that is used again keeps nothing of the timeout")
		}
		w.Store(1)
		require.NoError(t, s.next(s.Select(w.Reach(1), limit).Chan()))
		requirePending(t, s.Timeout(math.MaxInt64))
	})
}

func TestOfCasesThatEndTogetherTheEarliestWins(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		a, b := s.word(), s.word()
		inner := s.Select(s.After(time.Hour), a.Reach(1))
		outer := s.Select(s.After(time.Hour), inner, b.Reach(1))
		result, release := outer.Chan(), s.jam()
		b.Store(1)
		a.Store(1)
		release()
		require.NoError(t, s.next(result))
		require.Equal(t, []int{1, 1}, []int{outer.Index(), inner.Index()})

		late := s.Select(s.After(0), a.Reach(1))
		require.NoError(t, s.next(late.Chan()))
		require.Zero(t, late.Index())
	})
}

func TestSelectFollowsItsCasesOnlyWhileAwaited(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		w, soon := s.word(), s.After(time.Hour)
		next := s.Select(s.After(2*time.Hour), w.Reach(1), soon)
		at, ok := next.Predicted()
		want, _ := soon.Predicted()
		require.True(t, ok)
		require.Equal(t, want, at)
		for range 2 {
			requirePending(t, next)
			require.Zero(t, s.Stats().Timers)
			ctx, cancel := context.WithCancel(t.Context())
			in := newInbox()
			require.NoError(t, next.OnDoneContext(ctx, in.put))
			require.Equal(t, 2, s.Stats().Timers)
			cancel()
			s.wantCode(gpuring.ErrCancelled, s.next(in))
		}
		w.Store(1)
		requireEnded(t, next, nil)
		require.Equal(t, 1, next.Index())
	})
}

func TestPollingASelectAsksTheDevice(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "virtual"})
	dev, err := sim.Open(s.Reactor, 0)
	require.NoError(t, err)
	stream, err := dev.NewStream()
	require.NoError(t, err)
	require.NoError(t, sim.Work(stream, time.Millisecond))
	m, err := stream.Mark()
	require.NoError(t, err)
	next := s.Select(s.After(time.Hour), m.Op())
	requirePending(t, next)
	require.NoError(t, s.Advance(2*time.Millisecond))
	requireEnded(t, next, nil)
}

func TestACaseThatIsAlwaysReadyDoesNotStarveAnEarlierMark(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "virtual"})
	dev, err := sim.Open(s.Reactor, 0)
	require.NoError(t, err)
	stream, err := dev.NewStream()
	require.NoError(t, err)
	for _, wrap := range []func(...reactor.Op) reactor.Op{func(ops ...reactor.Op) reactor.Op { return ops[0] }, s.Select} {
		require.NoError(t, sim.Work(stream, time.Millisecond))
		step, err := stream.Mark()
		require.NoError(t, err)
		for _, want := range []int{1, 0} {
			next := s.Select(wrap(step.Op()), s.After(0))
			require.NoError(t, s.next(next.Chan()))
			require.Equal(t, want, next.Index())
			require.NoError(t, s.Advance(2*time.Millisecond))
		}
	}
}

func TestAWaitThatGaveUpFindsNoWinner(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		w, in := s.word(), newInbox()
		next := s.Select(w.Reach(1), s.After(time.Hour))
		ctx, cancel := context.WithCancel(t.Context())
		require.NoError(t, next.OnDoneContext(ctx, in.put))
		release := s.jam()
		w.Store(1) // its result is on the way when the wait gives up
		cancel()
		require.Eventually(t, func() bool { return s.Stats().Timers == 0 }, giveUpAfter, time.Millisecond)
		release()
		s.wantCode(gpuring.ErrCancelled, s.next(in))
		require.Equal(t, -1, next.Index())
		require.NoError(t, s.next(next.Chan()))
		require.Zero(t, next.Index())
	})
}

func TestSelectRefusals(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "virtual", MaxTimers: 1})
	other := newSubject(t, reactor.Options{Backend: "naive"})
	var noContext context.Context
	for _, op := range []reactor.Op{s.Select(), s.Select(s.After(0), reactor.Op{}), s.Select(other.After(0)), s.Done(noContext)} {
		requireEnded(t, op, gpuring.ErrInvalid)
		require.Equal(t, -1, op.Index())
	}
	require.Equal(t, -1, reactor.Op{}.Index())
	requireEnded(t, other.Select(other.After(0)), gpuring.ErrNoLoop)

	tooMany := s.Select(s.After(time.Hour), s.After(time.Minute))
	s.wantCode(gpuring.ErrLimit, tooMany.OnDone(func(error) { t.Error("a refused callback ran") }))
	require.Zero(t, s.Stats().Timers)

	failure := errors.New("the source's own")
	failed := s.Select(s.Polled(func() (bool, error) { return false, failure }, reactor.Schedule{}))
	require.ErrorIs(t, s.next(failed.Chan()), failure)
	require.Zero(t, failed.Index())
}

func TestCloseEndsASelectThoughTheLoopIsStuck(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		never := s.Done(context.Background())
		idle := s.Select(never)
		awaited := s.Select(s.word().Reach(1), never, s.After(time.Hour))
		waits := []<-chan error{never.Chan(), awaited.Chan()}
		release := s.jam()
		defer release()
		expired, cancel := context.WithCancel(t.Context())
		cancel()
		s.wantCode(gpuring.ErrCancelled, s.Close(expired))
		for _, c := range waits {
			s.wantCode(gpuring.ErrClosed, resultOf(t, c))
		}
		requireEnded(t, idle, gpuring.ErrClosed)
		require.Equal(t, []int{-1, -1}, []int{idle.Index(), awaited.Index()})
	})
}

func TestSelectsTakeNoneOfTheWordsLimit(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "virtual"})
	never := s.After(time.Hour)
	for range 1 << 16 {
		require.NoError(t, s.Select(never).OnDone(func(error) {}))
	}
	require.NoError(t, s.word().Reach(1).OnDone(func(error) {}))
}

func TestSelectRacesWithItsCasesAndWithWaitsThatGiveUp(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		a, b, patient := s.word(), s.word(), s.ctx()
		for round := range uint32(300) {
			ctx, cancel := context.WithCancel(patient)
			next := s.Select(a.Reach(round+1), b.Reach(round+1), s.After(time.Hour))
			var all sync.WaitGroup
			all.Go(func() {
				_ = next.Wait(ctx)
				assert.NoError(t, next.Wait(patient))
			})
			all.Go(cancel)
			all.Go(func() { a.Add(1) })
			all.Go(func() { b.Add(1) })
			all.Wait()
			require.Contains(t, []int{0, 1}, next.Index())
			require.Zero(t, s.Stats().Timers)
		}
	})
}
