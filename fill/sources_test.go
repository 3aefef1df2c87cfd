package fill_test

import (
	"iter"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

// besideFiller runs a test on both real backends, with a loop that never sleeps.
func besideFiller(t *testing.T, test func(*testing.T, *rig)) {
	for _, backend := range []string{"io-uring", "epoll"} {
		t.Run(backend, func(t *testing.T) {
			g := newRig(t, backend, fill.Options{})
			g.steps(func(_ *fill.Task, err error) fill.Next {
				if err != nil {
					return fill.Done(err)
				}
				return fill.Yield()
			})
			test(t, g)
		})
	}
}

func TestAwaitsAWord(t *testing.T) {
	besideFiller(t, func(t *testing.T, g *rig) {
		word, err := g.r.Word(new(uint32))
		require.NoError(t, err)
		slots := make([]int, 2000)
		var wg sync.WaitGroup
		defer wg.Wait()
		require.NoError(t, g.Run(g.ctx, func(task *fill.Task) (err error) {
			wg.Go(func() {
				for i := range slots {
					slots[i] = i + 1
					word.Add(1)
				}
			})
			for i := 0; i < len(slots) && err == nil; i++ {
				err = task.Await(word.Reach(uint32(i + 1)))
				assert.Equal(t, i+1, slots[i])
			}
			return err
		}))
	})
}

func (g *rig) socketPair() [2]int {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(g.tb, err)
	g.tb.Cleanup(func() {
		assert.NoError(g.tb, g.r.Close(g.ctx))
		assert.NoError(g.tb, unix.Close(fds[0]))
		assert.NoError(g.tb, unix.Close(fds[1]))
	})
	return fds
}

func TestAwaitsADescriptor(t *testing.T) {
	besideFiller(t, func(t *testing.T, g *rig) {
		fds, buf := g.socketPair(), make([]byte, 5)
		reader := g.steps(after(func() reactor.Op { return g.r.Read(fds[0], buf).Op() }))
		g.parked(1)
		require.NoError(t, g.Run(g.ctx, func(task *fill.Task) error {
			return task.Await(g.r.Write(fds[1], []byte("hello")).Op())
		}))
		require.NoError(t, g.result(reader))
		assert.Equal(t, "hello", string(buf))
	})
}

func TestEveryKindOfWaitIsCancelledAndClosed(t *testing.T) {
	besideFiller(t, func(t *testing.T, g *rig) {
		dev, err := sim.Open(g.r, 0)
		require.NoError(t, err)
		stream, err := dev.NewStream()
		require.NoError(t, err)
		release, err := sim.Hold(stream)
		require.NoError(t, err)
		defer release()
		mark, err := stream.Mark()
		require.NoError(t, err)
		word, err := g.r.Word(new(uint32))
		require.NoError(t, err)

		ops := []reactor.Op{mark.Op(), word.Reach(1), g.r.Readable(g.socketPair()[0]).Op(), g.never()}
		closed := make([]error, len(ops))
		for i, op := range ops {
			g.start(func(task *fill.Task) error { closed[i] = task.Await(op); return nil })
			h := g.start(func(task *fill.Task) error { return task.Await(op) })
			g.parked(2 * (i + 1))
			h.Cancel()
			assert.ErrorIs(t, g.result(h), gpuring.ErrCancelled, i)
		}
		require.NoError(t, g.r.Close(g.ctx))
		for i, err := range closed {
			assert.ErrorIs(t, err, gpuring.ErrClosed, i)
		}
	})
}

// The kernel's answer is known to the loop once the operation has ended, and no
// slice of filler may begin between that and the task that awaits it.
func TestATaskWokenByADescriptorGoesBeforeFiller(t *testing.T) {
	for _, backend := range []string{"io-uring", "epoll"} {
		t.Run(backend, func(t *testing.T) {
			g := newRig(t, backend, fill.Options{IgnoreDeadlines: true})
			fds := g.socketPair()
			read := g.r.Read(fds[0], make([]byte, 1)).Op()
			overtook := g.overtaking(read, func() {
				_, err := unix.Write(fds[1], []byte{1})
				assert.NoError(t, err)
			})
			assert.Zero(t, overtook)
		})
	}
}

func TestATaskWokenByACallbackGoesBeforeFiller(t *testing.T) {
	eachBackend(t, func(t *testing.T, g *rig) {
		word, err := g.r.Word(new(uint32))
		require.NoError(t, err)
		assert.Zero(t, g.overtaking(word.Reach(1), func() {
			assert.NoError(t, g.r.Post(func() { word.Store(1) }))
		}))
	})
}

// overtaking counts the slices of filler that run after op has ended, and before
// the task that awaits it.
func (g *rig) overtaking(op reactor.Op, end func()) (count int) {
	resumed := false
	g.start(func(task *fill.Task) error {
		defer func() { resumed = true }()
		return task.Await(op)
	})
	g.parked(1)
	require.NoError(g.tb, g.result(g.start(func(task *fill.Task) (err error) {
		for end(); !resumed && err == nil; err = task.Yield() {
			if done, _ := op.Poll(); done {
				count++
			}
		}
		return err
	})))
	return count
}

func TestEndlessCallbacksDoNotStarveFiller(t *testing.T) {
	eachBackend(t, func(t *testing.T, g *rig) {
		word, err := g.r.Word(new(uint32))
		require.NoError(t, err)
		var again func(error)
		again = func(error) { _ = word.Reach(0).OnDone(again) } // refused once the reactor closes
		again(nil)
		require.NoError(t, g.result(g.start(func(task *fill.Task) error { return task.Yield() })))
	})
}

// The runtime ends the process if a coroutine is resumed with another count of
// thread locks than it was made with.
func TestAnIteratorOutlivesTheStartOfTheFirstCoroutineTask(t *testing.T) {
	eachBackend(t, func(t *testing.T, g *rig) {
		var next func() (int, bool)
		var stop func()
		inStep := func(fn func()) {
			require.NoError(t, g.result(g.steps(func(*fill.Task, error) fill.Next { fn(); return fill.Done(nil) })))
		}
		inStep(func() { next, stop = iter.Pull(slices.Values([]int{7})) })
		require.NoError(t, g.result(g.start(func(*fill.Task) error { return nil })))
		inStep(func() {
			defer stop()
			value, _ := next()
			assert.Equal(t, 7, value)
		})
	})
}
