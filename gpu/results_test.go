package gpu_test

import (
	"context"
	"flag"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

var everyPlan = []string{"auto", "poll", "poll+predict", "flag", "flag+predict", "bell", "bell+predict", "block"}

var resultWaits = flag.Int("waits", 0, "the least number of waits for TestResultsAreThereWhenWaitsReturn")

// Each kernel stores a fresh value last, and the waiter reads it at once. An early wait
// reads the old value, a lost one times out, and a doubled callback is counted twice.
func TestResultsAreThereWhenWaitsReturn(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		const streams = 8
		steps := 9
		if kind.Real() {
			steps = 800
		}
		const perStep = 2 * streams // on two backends
		steps = max(steps, (*resultWaits-1)/(perStep*len(everyPlan))+1)
		var waits, pending, callbacks atomic.Int64
		for _, backend := range []string{"io-uring", "epoll"} {
			r := rig.New(t, kind, rig.Config{Reactor: reactor.Options{Backend: backend, Strict: kind.Real()}})
			out, values := r.Words(streams * 8)
			var all [streams]*gpu.Stream
			for i := range all {
				all[i] = r.Stream()
			}
			for p, text := range everyPlan {
				point := r.Device.Point("step").WithPlan(plan.MustParse(text))
				var wg sync.WaitGroup
				for i, s := range all {
					wg.Go(func() {
						random := rand.New(rand.NewPCG(uint64(p), uint64(i)))
						value := &values[8*i]
						for step := range steps {
							seed, length := random.Uint64()|1, 50*time.Microsecond+time.Duration(random.IntN(450_001))
							want := kernels.Mix(seed)
							if !assert.NoError(t, s.Launch(r.Kernel(kernels.Busy), gpu.Shape{}, uint64(length), out.Addr()+uint64(64*i), seed)) {
								return
							}
							m, err := s.Mark(point)
							if !assert.NoError(t, err) {
								return
							}
							if value.Load() != want {
								pending.Add(1)
							}
							got, err := awaitAndRead(m, step%3, value, &callbacks)
							if !assert.NoError(t, err) || !assert.Equal(t, want, got, "%s, %s, stream %d, step %d", backend, text, i, step) {
								return
							}
							waits.Add(1)
						}
					})
				}
				wg.Wait()
			}
			require.NoError(t, r.Reactor.Close(rig.Context(t)))
		}
		require.EqualValues(t, perStep*len(everyPlan)*steps, waits.Load())
		require.EqualValues(t, perStep*len(everyPlan)*(steps/3), callbacks.Load())
		t.Logf("%d waits, of which %d began with the work pending", waits.Load(), pending.Load())
		if kind.Real() {
			require.GreaterOrEqual(t, pending.Load(), waits.Load()*9/10)
		}
	})
}

// awaitAndRead waits in one of three forms, and reads value as soon as it can.
func awaitAndRead(m gpu.Mark, form int, value *atomic.Uint64, callbacks *atomic.Int64) (got uint64, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
	defer cancel()
	var ended <-chan error
	switch form {
	case 0:
		err = m.Wait(ctx)
		return value.Load(), err
	case 1:
		ended = m.Chan()
	default:
		called := make(chan error, 2)
		if err := m.OnDone(func(err error) { got = value.Load(); callbacks.Add(1); called <- err }); err != nil {
			return 0, err
		}
		ended = called
	}
	select {
	case err = <-ended:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if form == 1 {
		got = value.Load()
	}
	return got, err
}
