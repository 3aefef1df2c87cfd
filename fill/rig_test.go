package fill_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/reactor"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// rig is an executor on a reactor of its own.
type rig struct {
	*fill.Executor
	tb  testing.TB
	r   *reactor.Reactor
	ctx context.Context
}

func newRig(tb testing.TB, backend string, o fill.Options) *rig {
	open := reactor.New
	if backend == "virtual" {
		open = reactor.NewVirtual
	}
	r, err := open(reactor.Options{Backend: backend, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(tb, err)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	tb.Cleanup(func() {
		defer cancel()
		require.NoError(tb, r.Close(ctx))
	})
	e, err := fill.New(r, o)
	require.NoError(tb, err)
	return &rig{e, tb, r, ctx}
}

func virtual(tb testing.TB) *rig { return newRig(tb, "virtual", fill.Options{}) }

func eachBackend(t *testing.T, test func(*testing.T, *rig)) {
	for _, backend := range []string{"io-uring", "epoll", "virtual"} {
		t.Run(backend, func(t *testing.T) { test(t, newRig(t, backend, fill.Options{})) })
	}
}

// eachForm runs a test on every backend, with its steps as they are and as a coroutine.
func eachForm(t *testing.T, test func(t *testing.T, g *rig, start func(fill.Step) *fill.Handle)) {
	t.Run("steps", func(t *testing.T) {
		eachBackend(t, func(t *testing.T, g *rig) { test(t, g, g.steps) })
	})
	t.Run("coroutine", func(t *testing.T) {
		eachBackend(t, func(t *testing.T, g *rig) {
			test(t, g, func(step fill.Step) *fill.Handle { return g.start(fill.AsCoroutine(step)) })
		})
	})
}

func (g *rig) start(fn func(*fill.Task) error) *fill.Handle {
	h, err := g.Go(fn)
	require.NoError(g.tb, err)
	return h
}

func (g *rig) steps(step fill.Step) *fill.Handle {
	h, err := g.GoSteps(step)
	require.NoError(g.tb, err)
	return h
}

// take passes virtual time, in a task or outside.
func (g *rig) take(d time.Duration) {
	if err := g.r.Advance(d); err != nil {
		g.tb.Error(err)
	}
}

// until runs the reactor until cond holds.
func (g *rig) until(cond func() bool) {
	for !cond() {
		require.NoError(g.tb, g.ctx.Err())
		if g.r.Backend() == "virtual" {
			g.take(100 * us)
		} else {
			require.NoError(g.tb, g.r.After(100*us).Wait(g.ctx))
		}
	}
}

func (g *rig) result(h *fill.Handle) (err error) {
	g.until(func() (done bool) {
		done, err = h.Op().Poll()
		return done
	})
	return err
}

func (g *rig) parked(n int) { g.until(func() bool { return g.Stats().Parks >= uint64(n) }) }

func (g *rig) never() reactor.Op { return g.r.After(1000 * time.Hour) }

// filler starts endless work in slices of a virtual length, and counts them.
func (g *rig) filler(length time.Duration) *int {
	slices := new(int)
	g.start(func(t *fill.Task) error {
		for t.Err() == nil {
			g.take(length)
			*slices++
			_ = t.Yield()
		}
		return nil
	})
	return slices
}
