package wait

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

const patience = 30 * time.Second

var gone = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	require.Eventually(t, holds, patience, 200*time.Microsecond, what)
}

func inBackground(fn func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- fn() }()
	return result
}

func receive(t *testing.T, result <-chan error) error {
	t.Helper()
	until(t, "the wait ended", func() bool { return len(result) > 0 })
	return <-result
}

func (f *fake) begin(t *testing.T, how Manner) uint64 {
	t.Helper()
	seq, err := f.Begin(f.described(), how)
	require.NoError(t, err)
	return seq
}

func (f *fake) untilQuiet(t *testing.T) {
	t.Helper()
	until(t, "the helpers ended", func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.askingAt == 0 && f.recordingAt == 0
	})
}

// paced is a track on virtual time.
type paced struct {
	*fake
	t *testing.T
	r *reactor.Reactor
}

func newPaced(t *testing.T) paced {
	r, g := newGroup(t, true, 0)
	return paced{newFake(g, Stream), t, r}
}

// step awaits work of that length, and returns how late its end was seen.
func (p paced) step(length time.Duration, mark func() uint64) (late time.Duration) {
	finish := p.work()
	result := loop.NewOp(&p.Track, mark()).Chan()
	require.NoError(p.t, p.r.Advance(length))
	require.Empty(p.t, result)
	for finish(); len(result) == 0; late += 10 * time.Microsecond {
		require.Less(p.t, late, time.Second)
		require.NoError(p.t, p.r.Advance(10*time.Microsecond))
	}
	require.NoError(p.t, <-result)
	return late
}

func (p paced) explicit() uint64 { return p.mark(p.t) }

func (p paced) untimed() uint64 {
	defer p.untilQuiet(p.t)
	return p.begin(p.t, Untimed)
}

func TestAWaitThatEndsAsExpectedAsksOneQuestion(t *testing.T) {
	for _, length := range []time.Duration{50 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
		p := newPaced(t)
		steps := func(mark func() uint64) {
			for range 2 * promptWaits {
				p.step(length, mark)
			}
		}
		steps(p.explicit)
		clear(p.calls)
		steps(p.explicit)
		require.Zero(t, p.count("stream"), length)
		steps(p.untimed)
		clear(p.calls)
		steps(p.untimed)
		require.Zero(t, p.count("record")+p.count("event"), length)
	}
}

func TestWaitsOfSeveralKnownLengthsAreNotDoubted(t *testing.T) {
	p, random := newPaced(t), rand.New(rand.NewPCG(1, 2))
	for i := range 200 {
		if i == 100 {
			clear(p.calls)
		}
		p.step([]time.Duration{1, 1, 1, 6}[random.IntN(4)]*time.Millisecond, p.explicit)
	}
	require.Zero(t, p.count("stream"))
}

func TestAnEventThatLagsMakesOneWaitALittleLate(t *testing.T) {
	p := newPaced(t)
	for range 20 {
		p.step(time.Millisecond, p.explicit)
	}
	p.lagging = true
	require.Less(t, p.step(time.Millisecond, p.explicit), 3*time.Millisecond)
	for range 20 {
		p.step(time.Millisecond, p.explicit)
	}
	require.Less(t, p.step(time.Millisecond, p.explicit), 50*time.Microsecond)

	p.lagging = false
	p.step(time.Millisecond, p.explicit)
	clear(p.calls)
	p.step(time.Millisecond, p.explicit)
	require.Zero(t, p.count("stream"))
}

func TestAMarkWithNoEventGetsOneOnceItIsDoubted(t *testing.T) {
	p := newPaced(t)
	for range 2 * promptWaits {
		p.step(time.Millisecond, p.untimed)
	}
	clear(p.calls)
	finish := p.work()
	result := loop.NewOp(&p.Track, p.untimed()).Chan()
	require.Zero(t, p.count("record"))
	require.NoError(t, p.r.Advance(5*time.Millisecond))
	p.work() // never ends
	finish()
	require.NoError(t, p.r.Advance(5*time.Millisecond))
	require.NoError(t, receive(t, result))
	p.untimed()
	require.Equal(t, 2, p.count("record"), "the stream may be kept fed")
}

// The driver's answer was true of the first caller's work, and not of the second's.
func TestAnAnswerDoesNotCountForWhoJoinedAfterItsQuestion(t *testing.T) {
	for _, call := range []string{"stream", "record"} {
		_, g := newGroup(t, false, 0)
		f, finish := newFake(g, Stream), func() {}
		if call == "record" {
			finish = f.work()
		}
		resume := f.holdUp(t, call)
		first := f.begin(t, Timed)
		until(t, "the call had its answer", func() bool { return f.count(call) == 1 })
		finishLater := f.work()
		require.Equal(t, first, f.begin(t, Timed))
		resume()
		finish()
		f.untilQuiet(t)
		ended, err := f.Poll(first)
		require.False(t, ended, call, err)
		finishLater()
		require.NoError(t, f.Wait(t.Context(), first))
	}
}

func TestAWaitEndsThoughItsRecordIsHeldUp(t *testing.T) {
	for _, how := range []Manner{Untimed, Timed, Later} {
		_, g := newGroup(t, false, 0)
		f := newFake(g, Stream).lent()
		resume, finish := f.holdUp(t, "clear"), f.work()
		require.ErrorIs(t, f.sync(gone, how), gpuring.ErrCancelled)
		result := inBackground(func() error { return f.sync(t.Context(), how) })
		until(t, "the wait began", func() bool { return f.Status().Waits == 1 })
		finish()
		require.NoError(t, receive(t, result))

		f.work()
		require.ErrorIs(t, f.sync(gone, how), gpuring.ErrCancelled)
		resume()
		f.untilQuiet(t)
		require.Zero(t, f.count("record"), "nobody wanted it any more")
		status := f.Judge(time.Nanosecond)
		require.False(t, status.Sought || f.Status().Stalled, "nothing can show its progress")
	}
}

func TestTheLastWaitStaysWhileALentStreamIsInUse(t *testing.T) {
	for _, ending := range []string{"done", "cancelled", "unsubscribed"} {
		_, g := newGroup(t, false, 0)
		f := newFake(g, Stream).lent()
		resume, finish := f.holdUp(t, "stream"), f.work()
		seq := f.mark(t)
		ctx, cancel := context.WithCancel(t.Context())
		result := inBackground(func() error {
			if ending == "unsubscribed" {
				_, err := loop.WaitAny(ctx, 1, func(int) loop.Op { return loop.NewOp(&f.Track, seq) })
				return err
			}
			return f.Wait(ctx, seq)
		})
		until(t, "the wait was doubted", func() bool { return f.count("stream") == 1 })
		if ending == "done" {
			finish()
		} else {
			cancel()
		}
		until(t, "it stayed", func() bool {
			f.mu.Lock()
			defer f.mu.Unlock()
			return f.missed || f.leaving > 0
		})
		require.Empty(t, result, ending)
		resume()
		require.Equal(t, ending == "done", receive(t, result) == nil, ending)
		require.Equal(t, ending == "done", f.count("detach") == 0, ending)
		cancel()
	}
}

func TestAMarkWhoseWaitWasGivenUpNoLongerNeedsItsStream(t *testing.T) {
	p := newPaced(t)
	p.step(time.Second, func() uint64 {
		seq := p.explicit()
		w := &loop.Waiter{Ch: make(chan error, 1)}
		require.NoError(t, p.Subscribe(seq, w))
		require.True(t, p.Unsubscribe(seq, w))
		return seq
	})
	require.Zero(t, p.count("stream"))
}

func TestARecordThatFailsEndsItsWaitsAndNoOthers(t *testing.T) {
	_, g := newGroup(t, false, 0)
	f, refusal, fail := newFake(g, Stream), errs.New(gpuring.ErrDriver, "refused"), make(chan error)
	finishEarlier := f.work()
	earlier := loop.NewOp(&f.Track, f.mark(t)).Chan()
	finish := f.work()
	f.on("record", func() error { return <-fail })
	seq, w := f.begin(t, Later), &loop.Waiter{Ch: make(chan error, 1)}
	require.NoError(t, f.Subscribe(seq, w))
	blocked := inBackground(func() error { return f.Wait(t.Context(), seq) })
	until(t, "all waited", func() bool { return f.Status().Waits == 3 })
	fail <- refusal
	require.ErrorIs(t, receive(t, blocked), refusal)
	require.ErrorIs(t, receive(t, w.Ch), refusal)
	require.False(t, f.Unsubscribe(seq, w))
	require.Empty(t, earlier)

	f.on("record", nil)
	seq = f.begin(t, Timed)
	finishEarlier()
	require.NoError(t, receive(t, earlier))
	finish()
	require.NoError(t, f.Wait(t.Context(), seq))
}

func TestACaptureRefusesANewWaitAndOutlastsNoOldOne(t *testing.T) {
	_, g := newGroup(t, false, 0)
	f := newFake(g, Stream).lent()
	f.holdUp(t, "clear")
	finish := f.work()
	old := loop.NewOp(&f.Track, f.begin(t, Later)).Chan()
	f.on("stream", func() error { return gpuring.ErrCapturing })
	until(t, "a new wait was refused", func() bool { return gpuring.CodeOf(f.sync(gone, Timed)) == gpuring.ErrCapturing })
	require.Empty(t, old)
	f.on("stream", nil)
	finish()
	require.NoError(t, receive(t, old))
}

func TestACaptureThatHasEndedRefusesNoLaterWait(t *testing.T) {
	_, g := newGroup(t, false, 0)
	f := newFake(g, Stream).lent()
	finish := f.work()
	answer := make(chan struct{})
	f.on("stream", func() error { <-answer; return gpuring.ErrCapturing })
	early := inBackground(func() error { _, err := f.Begin(f.described(), Untimed); return err })
	until(t, "the stream was asked during the capture", func() bool { return f.count("stream") == 1 })

	// That answer arrives after the later wait has had its own.
	f.on("stream", nil)
	f.on("clear", sync.OnceValue(func() error { close(answer); return <-early }))
	seq := f.begin(t, Timed)
	finish()
	require.NoError(t, f.Wait(t.Context(), seq))
}

func TestWaitsThatAreGivenUpLeaveFewMarksAndRecords(t *testing.T) {
	for _, kind := range []Kind{Stream, PerThread, Event, Context} {
		_, g := newGroup(t, false, 0)
		g.RecordsQueue = true
		f := newFake(g, kind)
		finish := f.work()
		for range 1000 {
			require.ErrorIs(t, f.sync(gone, Timed), gpuring.ErrCancelled)
		}
		f.untilQuiet(t)
		require.LessOrEqual(t, f.Status().Marks, mostAbandoned+1, kind)
		require.LessOrEqual(t, len(f.positions), mostAbandoned+1, kind)
		if kind != PerThread {
			require.Less(t, f.count("record"), 2*mostWasted, kind)
		}

		records := f.count("record")
		result := inBackground(func() error { return f.sync(t.Context(), Timed) })
		if kind != Event { // a wait that lasts still gets its event, and so ends though the stream is fed
			until(t, "it was recorded", func() bool { return f.count("record") > records })
			f.work()
		}
		finish()
		require.NoError(t, receive(t, result), kind)
	}
}

// Callers race with the work, with each other and with their own cancellation, over a driver that dawdles.
func TestNoWaitEndsEarlyAndNoneLeavesAUseBehind(t *testing.T) {
	for seed, seats := range []int{0, 1, -1} {
		_, g := newGroup(t, false, seats)
		f := newFake(g, Stream).lent()
		var callers, done, cancelled atomic.Int32
		for _, call := range []string{"stream", "record", "event", "clear"} {
			f.on(call, func() error {
				runtime.Gosched()
				assert.True(t, callers.Load() > 0 || call == "event" || call == "clear", "the stream was used after the last wait")
				return nil
			})
		}
		var group sync.WaitGroup
		for i := range 3 {
			group.Go(func() {
				random := rand.New(rand.NewPCG(uint64(seed), uint64(i)))
				for range 400 {
					finish := f.work()
					var position, finished int
					f.locked(func() { position = f.queued })
					time.AfterFunc(time.Duration(random.IntN(300))*time.Microsecond, func() { finish(); f.work()() })
					ctx, cancel := context.WithTimeout(t.Context(), []time.Duration{0, 100 * time.Microsecond, patience}[random.IntN(3)])
					callers.Add(1)
					err := f.sync(ctx, Manner(random.IntN(3)))
					callers.Add(-1)
					f.locked(func() { finished = f.finished })
					if deadline, _ := ctx.Deadline(); err == nil {
						done.Add(1)
						assert.GreaterOrEqual(t, finished, position, "an early end")
					} else {
						cancelled.Add(1)
						assert.ErrorIs(t, err, gpuring.ErrTimeout)
						assert.Greater(t, time.Since(deadline), time.Duration(-1))
					}
					if cancel(); random.IntN(2) == 0 {
						time.Sleep(100 * time.Microsecond)
					}
				}
			})
		}
		began := time.Now()
		group.Wait()
		require.Less(t, time.Since(began), patience, "a wait was lost")
		require.Positive(t, min(done.Load(), cancelled.Load()))
	}
}

func TestOnlyAnEventsMarkThatFailedGivesUpItsNumber(t *testing.T) {
	_, g := newGroup(t, true, 0)
	f := newFake(g, Event)
	f.work()
	mark := func() uint64 {
		seq, err := f.MarkEvent(f.described())
		require.NoError(t, err)
		return seq
	}
	first := mark()
	f.mu.Lock()
	f.giveUp(first) // as a wait does that is refused on the loop
	f.mu.Unlock()
	require.Equal(t, first+1, mark())

	f.on("stream", func() error { return errs.New(gpuring.ErrCapturing, "a capture") })
	for range 3 {
		_, err := f.MarkEvent(f.described())
		require.ErrorIs(t, err, gpuring.ErrCapturing)
	}
	f.on("stream", nil)
	require.Equal(t, first+2, mark())
}
