package gpu_test

import (
	"context"
	"errors"
	"flag"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/internal/wait"
)

// These tests hold a wait to what the driver's own sync means, and to leaving nothing behind.

var interruptions = flag.Int("interruptions", 3000, "how many waits time out or are cancelled in TestInterruptedWaitsUseNothingUp")

// program is an engine whose streams the library adopts.
type program struct {
	*scene
	engine *standin.Outsider
	thread *standin.Thread
	gate   uintptr
	words  gpu.Buffer
	opens  []func()
	made   []uintptr
}

func (c *scene) program() *program {
	p := &program{scene: c}
	p.engine, p.thread = c.Engine()
	c.t.Cleanup(func() { // a real context outlives the test
		for _, raw := range p.made {
			p.thread.Do(func() { _ = p.engine.DestroyStream(raw) }) // unless the device is lost
		}
	})
	image, _ := kernels.Image(c.Device.Info().Driver) // a stand-in takes any
	p.thread.Do(func() { p.gate = got(p.engine.Kernel(append(image, 0), kernels.Gate)) })
	buffer, words := c.Words(16) // now, since an allocation can wait for the device
	for i := range words {
		p.opens = append(p.opens, func() { words[i].Store(1) })
		c.t.Cleanup(p.opens[i])
	}
	p.words = buffer
	p.untilIdle(0) // loading may have left work there
	return p
}

const blocking, nonBlocking = 0, 1

func (p *program) stream(flags int) (raw uintptr) {
	symbol := []string{"cuStreamCreate", "hipStreamCreateWithFlags"}[p.Kind.Vendor()]
	p.thread.Do(func() { require.NoError(p.t, p.engine.Call(symbol, &raw, flags)) })
	p.made = append(p.made, raw)
	return raw
}

// hold queues work that lasts until open is called.
func (p *program) hold(raw uintptr) (open func()) {
	last := len(p.opens) - 1
	open, p.opens = p.opens[last], p.opens[:last]
	p.thread.Do(func() {
		require.NoError(p.t, p.engine.Launch(raw, p.gate, p.words.Addr()+8*uint64(last), uint64(2*rig.Patience)))
	})
	return open
}

func (p *program) untilIdle(raw uintptr) {
	p.thread.Do(func() {
		rig.Eventually(p.t, "the stream was idle", func() bool { return got(p.engine.QueryStream(raw)) })
	})
}

// syncs are the forms of a wait in place of the driver's sync.
var syncs = map[string]func(context.Context, *gpu.Stream) error{
	"untimed": func(_ context.Context, s *gpu.Stream) error { return s.Sync(context.Background()) },
	"timed":   func(ctx context.Context, s *gpu.Stream) error { return s.Sync(ctx) },
	"later": func(ctx context.Context, s *gpu.Stream) error {
		m, err := core.BeginSync(s, nil, wait.Later)
		if err != nil {
			return err
		}
		ended := make(chan error, 1)
		return errors.Join(m.Op().OnDoneContext(ctx, func(err error) { ended <- err }), <-ended)
	},
}

type syncer func(raw uintptr) (result <-chan error)

// eachSync runs fn for each form, with a stream that has learnt nothing and one that expects short
// waits. Its function returns once the wait is pending, and has had the time to make any record.
func eachSync(t *testing.T, cuda bool, fn func(*testing.T, *program, syncer)) {
	for form, sync := range syncs {
		for _, warm := range []string{"cold", "warm"} {
			t.Run(form+"/"+warm, func(t *testing.T) {
				eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
					if cuda {
						c.needsCUDA()
					}
					p, point := c.program(), c.Device.Point("step")
					for teacher := c.Stream(); warm == "warm" && c.Device.Stats().Waiting.Waits < 10; {
						c.Busy(teacher, time.Millisecond)
						require.NoError(t, teacher.Sync(context.Background(), point))
					}
					fn(t, p, func(raw uintptr) <-chan error {
						s, ctx := got(c.Device.Adopt(raw)), rig.Context(t)
						gpu.UsePoint(s, point)
						result := inBackground(func() error { return sync(ctx, s) })
						rig.Eventually(t, "the wait had lasted", func() bool {
							return len(result) > 0 || c.Device.Stats().OldestWait > 50*time.Millisecond
						})
						require.Empty(t, result, "the wait ended before its work")
						return result
					})
				})
			})
		}
	}
}

// lags has the events of the stream that it returns wait for another stream's endless work.
var lags = map[string]func(*program) (raw uintptr, open func()){
	"after a first launch": func(p *program) (uintptr, func()) {
		var module, first uintptr
		other, raw, third := p.stream(nonBlocking), p.stream(nonBlocking), p.stream(nonBlocking)
		p.thread.Do(func() {
			require.NoError(p.t, p.engine.Call("cuModuleLoadData", &module, string(got(kernels.Image("cuda")))))
		})
		p.hold(other)
		open := p.hold(raw)
		if p.Control != nil {
			p.Control.LoadLazily(true)
		}
		p.thread.Do(func() {
			require.NoError(p.t, p.engine.Call("cuModuleGetFunction", &first, module, kernels.Busy))
			require.NoError(p.t, p.engine.Launch(third, first, 0, 0, 0))
		})
		return raw, open
	},
	"behind the default stream": func(p *program) (uintptr, func()) {
		other, raw := p.stream(blocking), p.stream(blocking)
		p.hold(other)
		open := p.hold(raw)
		p.hold(1)
		return raw, open
	},
}

func TestAWaitEndsWithItsStreamThoughItsEventLags(t *testing.T) {
	for name, lag := range lags {
		t.Run(name, func(t *testing.T) {
			eachSync(t, true, func(t *testing.T, p *program, sync syncer) {
				raw, open := lag(p)
				result := sync(raw)
				open()
				require.NoError(t, rig.Receive(t, result))
			})
			t.Run("mark", func(t *testing.T) {
				rig.Each(t, inWays(everyWay[:6], gpu.Options{}, func(t *testing.T, c *scene) {
					c.needsCUDA()
					raw, open := lag(c.program())
					c.requireCovers(got(c.Device.Adopt(raw)), open)
				}))
			})
		})
	}
}

func TestAWaitEndsWithItsStreamBesideACallThatBlocksRecords(t *testing.T) {
	for _, obstacle := range rig.Obstacles {
		t.Run(string(obstacle), func(t *testing.T) {
			eachSync(t, true, func(t *testing.T, p *program, sync syncer) {
				raw, other := p.stream(nonBlocking), p.Stream()
				open := p.hold(raw)
				defer p.Obstruct(other, obstacle)()
				result := sync(raw)
				open()
				require.NoError(t, rig.Receive(t, result))
			})
		})
	}
}

func TestAWaitOnAStreamThatIsKeptFedEnds(t *testing.T) {
	for _, name := range []string{"created", "blocking", "default"} {
		t.Run(name, func(t *testing.T) {
			eachSync(t, false, func(t *testing.T, p *program, sync syncer) {
				fed := map[string]uintptr{"created": p.stream(nonBlocking), "blocking": p.stream(blocking)}[name]
				awaited := fed
				if name != "created" {
					awaited = 0
				}
				open := p.hold(fed)
				result := sync(awaited)
				p.hold(fed) // not even later work that never ends holds it up
				open()
				require.NoError(t, rig.Receive(t, result))
			})
		})
	}
}

// The scene fails if the driver meets a destroyed handle. A GPU's crashes.
func TestAStreamMayBeDestroyedOnceItsWaitHasTimedOut(t *testing.T) {
	for _, obstacle := range []rig.Obstacle{"", rig.Freeing, rig.PageableCopy} {
		t.Run(string(obstacle), func(t *testing.T) {
			eachScene(t, gpu.Options{StallAfter: 20 * time.Millisecond}, func(t *testing.T, c *scene) {
				p, other, end := c.program(), c.Stream(), func() {}
				var streams []*gpu.Stream
				var opens []func()
				for range 12 {
					streams = append(streams, got(c.Device.Adopt(p.stream(nonBlocking))))
				}
				for _, raw := range p.made {
					opens = append(opens, p.hold(raw))
				}
				p.made = nil
				marked := c.Mark(streams[0])
				if obstacle != "" {
					end = c.Obstruct(other, obstacle)
				}
				requireCode(t, gpuring.ErrTimeout, marked.Wait(briefly(t)))
				for i, s := range streams[1:] {
					require.ErrorIs(t, syncs[[]string{"timed", "later"}[i%2]](briefly(t), s), gpuring.ErrTimeout)
				}
				for _, open := range opens {
					open()
				}
				destroyed := inBackground(func() (err error) { // a GPU's driver holds this up too
					p.thread.Do(func() {
						for _, s := range streams {
							err = errors.Join(err, p.engine.DestroyStream(s.Handle()))
						}
					})
					return err
				})
				if c.Control != nil {
					rig.Eventually(t, "they were destroyed", func() bool { return len(destroyed) > 0 })
				}
				end()
				require.NoError(t, errors.Join(rig.Receive(t, destroyed), marked.Wait(rig.Context(t))))
				rig.Eventually(t, "no mark was left", func() bool { return c.Device.Stats().PendingMarks == 0 && c.Device.Health().Err == nil })
				for _, s := range streams {
					require.NoError(t, s.Close())
				}
			})
		})
	}
}

func TestAWaitStaysForACallOnItsStreamUnlessThatIsKept(t *testing.T) {
	rig.EachInjectable(t, inWays(everyWay[:1], gpu.Options{}, func(t *testing.T, c *scene) {
		owner := c.Stream()
		bare, kept := got(c.Device.Adopt(owner.Handle())), got(c.Device.Adopt(owner.Handle()))
		core.Track(kept).Keep(true)
		end := c.Obstruct(owner, rig.FullQueue)
		result := inBackground(func() error { return bare.Sync(briefly(t)) })
		rig.UntilStack(t, "the wait stayed", "(*Track).giveUp(", "(*Cond).Wait(")
		requireCode(t, gpuring.ErrTimeout, kept.Sync(briefly(t)))
		require.True(t, core.Track(kept).Keep(true))
		require.Empty(t, result)
		end()
		requireCode(t, gpuring.ErrTimeout, rig.Receive(t, result))
		rig.Eventually(t, "the use ended", func() bool { return !core.Track(kept).Keep(true) })
	}))
}

func TestInterruptedWaitsUseNothingUp(t *testing.T) {
	const callers = 4
	eachScene(t, gpu.Options{StallAfter: time.Hour}, func(t *testing.T, c *scene) {
		own, e := c.Stream(), c.event()
		streams := []*gpu.Stream{own, got(c.Device.Adopt(own.Handle())), e.adopt()}
		if all, err := c.Device.AllStreams(); err == nil {
			streams = append(streams, all)
		}
		word, words := c.Words(1)
		interrupt := func(waits int) {
			words[0].Store(0)
			require.NoError(t, own.Launch(c.Kernel(kernels.Gate), gpu.Shape{}, word.Addr(), uint64(10*rig.Patience)))
			e.record(own)
			var group sync.WaitGroup
			for range callers {
				group.Go(func() {
					for i := range waits / callers {
						ctx, cancel := context.WithTimeout(context.Background(), time.Duration(i%5)*20*time.Microsecond)
						want, s := gpuring.ErrTimeout, streams[i/3%len(streams)]
						if i%3 == 0 {
							cancel()
							ctx, cancel = context.WithCancel(context.Background())
							want = gpuring.ErrCancelled
							go cancel()
						}
						err := syncs[[]string{"timed", "later"}[i%7%2]](ctx, s)
						if cancel(); !assert.ErrorIs(t, err, want, "wait %d on %v", i, s) {
							return
						}
					}
				})
			}
			group.Wait()
			var results []<-chan error
			for _, s := range streams {
				results = append(results, inBackground(func() error { return s.Sync(context.Background()) }))
			}
			rig.Eventually(t, "the untimed waits began", func() bool { return c.Device.Stats().PendingWaits == len(streams) })
			words[0].Store(1)
			for _, result := range results {
				require.NoError(t, rig.Receive(t, result))
			}
		}
		interrupt(*interruptions) // the runtime keeps as many goroutines and timers as it ever needed at once
		ignored, goroutines, bytes, adoptions := goleak.IgnoreCurrent(), runtime.NumGoroutine(), liveHeap(), c.Device.Stats().Streams
		before, _ := c.Live()
		interrupt(*interruptions)
		rig.Eventually(t, "no goroutine was left", func() bool { return goleak.Find(ignored, goleak.IgnoreAnyFunction(listener)) == nil })
		after, _ := c.Live()
		stats, grown := c.Device.Stats(), int64(liveHeap()-bytes)
		t.Logf("%d waits: events %d to %d, streams %d to %d, goroutines %d to %d, %+d bytes",
			*interruptions, before.Events, after.Events, adoptions, stats.Streams, goroutines, runtime.NumGoroutine(), grown)
		require.LessOrEqual(t, after.Events, before.Events+100, "a few may be abandoned, and are then pooled")
		require.Equal(t, []int{adoptions, 0, 0}, []int{stats.Streams, stats.PendingMarks, stats.PendingWaits})
		require.Less(t, grown, int64(256<<10))
	})
}

func liveHeap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

// A seat keeps one, for the last context that it was given.
const listener = "github.com/gpuring/gpuring/internal/wait.listen"
