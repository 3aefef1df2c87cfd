package reactor_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

func requireNamesNewVirtual(t *testing.T, refusals ...error) {
	t.Helper()
	for i, err := range refusals {
		require.ErrorIs(t, err, gpuring.ErrUnsupported, "call %d", i)
		require.ErrorContains(t, err, "NewVirtual")
	}
}

func TestABubbleIsRefusedARealReactor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, backend := range []string{"io-uring", "epoll", "naive"} {
			_, err := reactor.New(reactor.Options{Backend: backend})
			requireNamesNewVirtual(t, err)
		}
	})
}

func TestABubbleCannotWaitOnARealReactorFromOutside(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		op := s.After(time.Hour)
		tasks, err := fill.New(s.Reactor, fill.Options{})
		require.NoError(t, err)
		synctest.Test(t, func(t *testing.T) {
			ctx := t.Context()
			_, set := s.AfterFunc(time.Hour, func(error) {})
			_, waitAny := reactor.WaitAny(ctx, op, op)
			requireNamesNewVirtual(t, set, waitAny, op.Wait(ctx), <-op.Chan(), reactor.WaitAll(ctx, op, op),
				s.After(time.Hour).Wait(ctx), tasks.Run(ctx, func(*fill.Task) error { return nil }))
		})
	})
}

func TestAVirtualReactorWorksInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, err := reactor.NewVirtual(reactor.Options{})
		require.NoError(t, err)
		dev, err := sim.Open(r, 0)
		require.NoError(t, err)
		stream, err := dev.NewStream()
		require.NoError(t, err)
		tasks, err := fill.New(r, fill.Options{})
		require.NoError(t, err)
		require.NoError(t, sim.Work(stream, time.Millisecond))
		m, err := stream.Mark()
		require.NoError(t, err)

		in := newInbox()
		go func() { in.put(m.Wait(t.Context())) }()
		go func() { in.put(tasks.Run(t.Context(), func(t *fill.Task) error { return t.Await(m.Op()) })) }()
		synctest.Wait()
		require.Empty(t, in)
		require.NoError(t, r.Advance(10*time.Millisecond))
		require.NoError(t, <-in)
		require.NoError(t, <-in)
		require.NoError(t, r.Close(context.Background()))
	})
}
