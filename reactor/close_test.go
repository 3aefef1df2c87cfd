package reactor_test

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/reactor"
)

// pendEveryForm starts a wait of every form that only Close will end. It returns
// the results of those that need no loop to deliver them, and of the callbacks.
func (s *subject) pendEveryForm() (blocked []<-chan error, callbacks inbox) {
	ctx, op := s.ctx(), s.After(time.Hour)
	blocked = []<-chan error{
		op.Chan(),
		s.blocking(func() error { return op.Wait(ctx) }),
		s.blocking(func() error { return reactor.WaitAll(ctx, op, op) }),
		s.blocking(func() error { _, err := reactor.WaitAny(ctx, op, op); return err }),
	}
	callbacks = newInbox()
	require.NoError(s.t, op.OnDone(callbacks.put))
	require.NoError(s.t, op.OnDoneContext(ctx, callbacks.put))
	_, err := s.AfterFunc(time.Hour, callbacks.put)
	require.NoError(s.t, err)
	s.until(func() bool { return s.Stats().Timers == 9 })
	return blocked, callbacks
}

func TestCloseGivesEveryWaitOneResult(t *testing.T) {
	for name, shut := range map[string]func(*subject){
		"once":  func(*subject) {},
		"twice": (*subject).close,
		"from many goroutines": func(s *subject) {
			var group sync.WaitGroup
			for range 8 {
				group.Go(func() { assert.NoError(s.t, s.Close(context.Background())) })
			}
			group.Wait()
		},
		"from a callback": func(s *subject) {
			require.NoError(s.t, s.onLoop(func() error { return s.Close(context.Background()) }))
		},
		"from a callback that then panics": func(s *subject) {
			require.NoError(s.t, s.Post(func() { panic(s.Close(context.Background())) }))
			s.wantCode(gpuring.ErrPanic, s.next(s.warnings))
		},
	} {
		t.Run(name, func(t *testing.T) {
			overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
				blocked, callbacks := s.pendEveryForm()
				shut(s)
				s.close()
				require.Len(t, callbacks, 3, "Close returns after the last callback")
				for _, c := range append(blocked, callbacks, callbacks, callbacks) {
					s.wantCode(gpuring.ErrClosed, <-c)
				}
				require.Zero(t, s.Stats().Timers)
				require.Equal(t, uint64(9), s.Stats().Waits.Timers)
			})
		})
	}
}

func TestAClosedReactorRefusesWork(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		never := func(error) { t.Error("a refused callback ran") }
		timer, err := s.AfterFunc(time.Hour, never)
		require.NoError(t, err)
		timer.Stop()
		s.close()
		op := s.After(time.Hour)
		_, polled := op.Poll()
		_, set := s.AfterFunc(0, never)
		for _, err := range []error{
			polled, set, timer.Reset(0), s.Post(func() { never(nil) }),
			op.Wait(s.ctx()), op.OnDone(never), op.OnDoneContext(s.ctx(), never), <-op.Chan(),
		} {
			s.wantCode(gpuring.ErrClosed, err)
		}
		require.False(t, timer.Stop())
	})
}

func TestCloseEndsWhenItsLastCallbackDoesNotReturn(t *testing.T) {
	test := func(accident func()) func(*testing.T, *subject) {
		return func(t *testing.T, s *subject) {
			require.NoError(t, s.After(time.Hour).OnDone(func(error) { accident() }))
			release := s.jam() // so that the loop finds the result and the order to stop together
			expired, cancel := context.WithCancel(context.Background())
			cancel()
			s.wantCode(gpuring.ErrCancelled, s.Close(expired))
			release()
			s.close()
			s.wantCode(gpuring.ErrPanic, <-s.warnings)
		}
	}
	t.Run("panic", func(t *testing.T) { overLoops(t, reactor.Options{}, test(func() { panic("boom") })) })
	t.Run("Goexit", func(t *testing.T) { overThreads(t, reactor.Options{}, test(runtime.Goexit)) })
}

func TestAStuckCallbackHoldsUpOnlyCallbacks(t *testing.T) {
	overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
		blocked, callbacks := s.pendEveryForm()
		release := s.jam()
		require.NoError(t, s.Post(func() { callbacks <- nil }))

		ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
		defer cancel()
		s.wantCode(gpuring.ErrTimeout, s.After(time.Hour).Wait(ctx))
		err := s.Close(ctx)
		s.wantCode(gpuring.ErrTimeout, err)
		require.ErrorContains(t, err, "callback")
		for _, c := range blocked {
			s.wantCode(gpuring.ErrClosed, <-c)
		}
		require.Empty(t, callbacks)

		release()
		s.close()
		require.Len(t, callbacks, 4)
	})
}

func TestWhatIsAcceptedDuringCloseRunsOnce(t *testing.T) {
	for range 20 {
		overLoops(t, reactor.Options{}, func(t *testing.T, s *subject) {
			var accepted, ran atomic.Int64
			count, ctx := func(error) { ran.Add(1) }, s.ctx()
			var group sync.WaitGroup
			for _, add := range []func() error{
				func() error { return s.Post(func() { count(nil) }) },
				func() error { return s.After(10 * time.Microsecond).OnDone(count) },
				func() error { return s.After(time.Hour).OnDoneContext(ctx, count) },
				func() error { _, err := s.AfterFunc(0, count); return err },
			} {
				group.Go(func() {
					for range 5000 {
						if err := add(); err != nil {
							assert.ErrorIs(t, err, gpuring.ErrClosed)
							return
						}
						accepted.Add(1)
						runtime.Gosched()
					}
				})
			}
			for accepted.Load() < 100 {
				runtime.Gosched()
			}
			s.close()
			atClose := ran.Load()
			group.Wait()
			require.Equal(t, accepted.Load(), atClose)
			require.Equal(t, atClose, ran.Load())
		})
	}
}
