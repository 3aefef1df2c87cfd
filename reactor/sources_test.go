package reactor_test

import (
	"context"
	"log/slog"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/reactor"
)

const sourcePatience = 30 * time.Second

func sourceContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), sourcePatience)
	t.Cleanup(cancel)
	return ctx
}

// sourceReactor opens a backend, "virtual" included, and closes it with the test.
func sourceReactor(t testing.TB, backend string) *reactor.Reactor {
	t.Helper()
	open := reactor.New
	if backend == "virtual" {
		open = reactor.NewVirtual
	}
	r, err := open(reactor.Options{Backend: backend, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close(sourceContext(t))) })
	if r.Fallback() != nil {
		t.Skip(r.Fallback())
	}
	return r
}

var sourceBackends = []string{"io-uring", "epoll"}

func onSourceBackends(t *testing.T, test func(*testing.T, *reactor.Reactor)) {
	for _, backend := range sourceBackends {
		t.Run(backend, func(t *testing.T) { test(t, sourceReactor(t, backend)) })
	}
}

func resultOf(t testing.TB, c <-chan error) error {
	t.Helper()
	select {
	case err := <-c:
		return err
	case <-time.After(sourcePatience):
		require.FailNow(t, "the wait never ended")
		return nil
	}
}

func requirePending(t testing.TB, op reactor.Op) {
	t.Helper()
	done, err := op.Poll()
	require.NoError(t, err)
	require.False(t, done)
}

func requireEnded(t testing.TB, op reactor.Op, want error) {
	t.Helper()
	done, err := op.Poll()
	require.ErrorIs(t, err, want)
	require.True(t, done)
}

// reachKernel returns once the loop has slept, and so submitted all it had.
func reachKernel(t testing.TB, r *reactor.Reactor) {
	t.Helper()
	for range 2 {
		require.NoError(t, resultOf(t, r.After(time.Millisecond).Chan()))
	}
}

func TestSourcesNeedALoop(t *testing.T) {
	r := sourceReactor(t, "naive")
	_, err := r.Word(new(uint32))
	require.ErrorIs(t, err, gpuring.ErrNoLoop)
	_, err = r.SharedWord(new(uint32))
	require.ErrorIs(t, err, gpuring.ErrNoLoop)
	for _, op := range []reactor.Op{r.Readable(0).Op(), r.Polled(func() (bool, error) { return true, nil }, reactor.Schedule{})} {
		require.ErrorIs(t, op.Wait(sourceContext(t)), gpuring.ErrNoLoop)
		require.ErrorIs(t, resultOf(t, op.Chan()), gpuring.ErrNoLoop)
		require.ErrorIs(t, op.OnDone(func(error) {}), gpuring.ErrNoLoop)
	}
}

func TestCloseEndsEverySource(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, _ := socketPair(t)
		word, shared := newWord(t, r.Word), newWord(t, r.SharedWord)
		ops := func() []reactor.Op {
			return []reactor.Op{
				word.Reach(1), shared.Reach(1), r.Polled(neverDone, reactor.Schedule{}),
				r.Read(ours, make([]byte, 1)).Op(), r.Readable(ours).Op(),
				r.Write(ours, make([]byte, 4<<20)).Op(), r.Write(ours, []byte{1}).Op(),
			}
		}
		goroutines := runtime.NumGoroutine()
		var results atomic.Int32
		var all []reactor.Op
		for round := range 20 {
			if round == 10 { // the rest race with Close
				reachKernel(t, r)
				require.LessOrEqual(t, runtime.NumGoroutine(), goroutines)
			}
			for _, op := range ops() {
				all = append(all, op)
				require.NoError(t, op.OnDone(func(err error) {
					if gpuring.CodeOf(err) == gpuring.ErrClosed {
						results.Add(1)
					}
				}))
			}
		}
		unawaited := []reactor.Op{newWord(t, r.Word).Reach(1), r.Polled(neverDone, reactor.Schedule{})}
		require.NoError(t, r.Close(sourceContext(t)))
		require.EqualValues(t, len(all), results.Load())
		waits := r.Stats().Waits
		require.Equal(t, []uint64{40, 80, 20}, []uint64{waits.Words, waits.Descriptors, waits.Polled})
		for _, op := range append(append(all, unawaited...), ops()...) {
			requireEnded(t, op, gpuring.ErrClosed)
			require.ErrorIs(t, resultOf(t, op.Chan()), gpuring.ErrClosed)
		}
		_, err := r.Word(new(uint32))
		require.ErrorIs(t, err, gpuring.ErrClosed)
	})
}

func TestUnawaitedSourcesTakeNoTurns(t *testing.T) {
	r := sourceReactor(t, "virtual")
	turnsInASecond := func() uint64 {
		before := r.Stats().Turns
		require.NoError(t, r.Advance(time.Second))
		return r.Stats().Turns - before
	}
	ops := []reactor.Op{newWord(t, r.SharedWord).Reach(1), r.Polled(neverDone, reactor.Schedule{})}
	require.EqualValues(t, 1, turnsInASecond())

	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, len(ops))
	for _, op := range ops {
		require.NoError(t, op.OnDoneContext(ctx, func(err error) { ended <- err }))
	}
	require.Greater(t, turnsInASecond(), uint64(1000))
	cancel()
	require.Eventually(t, func() bool { return r.Advance(0) == nil && len(ended) == len(ops) }, sourcePatience, time.Millisecond)
	require.ErrorIs(t, <-ended, gpuring.ErrCancelled)
	require.EqualValues(t, 1, turnsInASecond())
}

func TestMaxWatched(t *testing.T) {
	r := sourceReactor(t, "virtual")
	var first *reactor.Word
	for range 1 << 16 {
		first = newWord(t, r.Word)
		require.NoError(t, first.Reach(1).OnDone(func(error) {}))
	}
	word, polled := newWord(t, r.Word).Reach(1), r.Polled(neverDone, reactor.Schedule{})
	require.ErrorIs(t, word.OnDone(func(error) {}), gpuring.ErrLimit)
	require.ErrorIs(t, polled.OnDone(func(error) {}), gpuring.ErrLimit)
	first.Store(1)
	require.NoError(t, word.OnDone(func(error) {}))
}
