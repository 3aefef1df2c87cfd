package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// racers outnumber the seats, so that some callers of Wait are parked, and the
// streams, so that they meet on one stream's marks.
const racers = 12

// The first three plans sleep, which leaves a core to whoever releases held work.
var racePlans = []string{"auto", "auto", "bell:backstop_us=2000", "poll", "flag:backstop_us=200", "flag:backstop_us=200+predict:margin_us=5,min_sleep_us=1,max_sleep_us=100", "block"}

// arena is one reactor and one device, on which goroutines race until it ends.
type arena struct {
	t       *testing.T
	name    string
	reactor *reactor.Reactor
	tasks   *fill.Executor // nil on the naive backend
	dev     *gpu.Device
	streams []*gpu.Stream
	all     *gpu.Stream
	holds   bool
	prompt  bool // the racers only launch and Sync
	ending  atomic.Bool
	score   *score
}

type score struct {
	races, done, cancelled, ended, byLoop, byCallers atomic.Int64
}

func newArena(t *testing.T, round int, score *score) *arena {
	// The lengths have no common factor, so every combination comes up.
	backend := []string{"io-uring", "epoll", "io-uring", "epoll", "naive"}[round%5]
	style := round % len(racePlans)
	seats := []int{1, 2, -1}[round%3]
	a := &arena{t: t, score: score, holds: style < 3}
	a.reactor = must(reactor.New(reactor.Options{Backend: backend, Logger: quiet, OnWarning: func(err error) {
		if errors.Is(err, gpuring.ErrPanic) {
			t.Error(err)
		}
	}}))
	a.name = fmt.Sprintf("round %d (%s, %s, %d seats)", round, a.reactor.Backend(), racePlans[style], seats)
	if backend != "naive" {
		a.tasks = must(fill.New(a.reactor, fill.Options{}))
	}
	a.dev = must(sim.OpenWith(a.reactor, 0, gpu.Options{Plan: must(plan.Parse(racePlans[style])), Seats: seats}))
	core.Group(a.dev).Awaited = func() {} // with no watchdog to end it, a wait that loses its wake-up hangs
	a.all = must(a.dev.AllStreams())
	for range 4 {
		a.streams = append(a.streams, must(a.dev.NewStream()))
	}
	a.streams[3] = must(a.dev.Adopt(a.streams[3].Handle()))
	return a
}

// run has the racers run so many races, and calls midway with some still to go.
func (a *arena) run(races int, seed uint64, midway func()) {
	var left atomic.Int64
	left.Store(int64(races))
	var group sync.WaitGroup
	for i := range racers {
		group.Go(func() {
			r := &racer{arena: a, rand: rand.New(rand.NewPCG(seed, uint64(i))), results: make(chan struct{}, 8)}
			r.stuck = time.AfterFunc(hang, func() { panic("no progress: a race never ended in " + a.name) })
			defer r.stuck.Stop()
			for n := left.Add(-1); n >= 0 && !a.t.Failed(); n = left.Add(-1) {
				if n == racers {
					midway()
				}
				r.stuck.Reset(hang)
				if a.prompt {
					r.step(a.streams[i%len(a.streams)])
				} else {
					r.race()
				}
				a.score.races.Add(1)
			}
		})
	}
	group.Wait()
}

// end takes away, in one of four ways, what the racers are using.
func (a *arena) end(way int) {
	a.ending.Store(true)
	var err error
	switch way % 4 {
	case 0:
		err = a.reactor.Close(context.Background())
	case 1:
		err = a.dev.Close(context.Background())
	case 2:
		err = sim.Fault(a.dev)
	default:
		err = a.all.Close()
		for _, s := range a.streams {
			err = errors.Join(err, s.Close())
		}
	}
	if err != nil {
		a.t.Errorf("%s: %v", a.name, err)
	}
}

func (a *arena) close() {
	stats := a.dev.Stats()
	require.Zero(a.t, stats.PendingWaits, a.name)
	a.score.byLoop.Add(int64(stats.ServedByLoop))
	a.score.byCallers.Add(int64(stats.ServedByCallers))
	ctx, cancel := context.WithTimeout(context.Background(), hang)
	defer cancel()
	require.NoError(a.t, a.reactor.Close(ctx), a.name)
}

type racer struct {
	*arena
	rand    *rand.Rand
	results chan struct{}
	stuck   *time.Timer
}

// work is what one race waits for.
type work struct {
	mark     gpu.Mark
	leave    func()
	notUntil time.Time
	held     atomic.Bool
}

// race queues work, and sets its end against the cancelling of up to three waits
// for it. Cancelled work is left running, so the next race reuses waiters, lanes
// and events while its signals are still to come.
func (r *racer) race() {
	s := r.streams[r.rand.IntN(len(r.streams))]
	w, release, err := r.queue(s)
	defer w.leave()
	if err != nil {
		release()
		r.judge(nil, false, err)
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	if r.rand.IntN(8) == 0 {
		cancel()
		ctx, cancel = context.WithTimeout(context.Background(), time.Duration(r.rand.Int64N(int64(100*us))))
	}
	defer cancel()

	moves := [...]func(){release, cancel, runtime.Gosched}
	if r.rand.IntN(3) == 0 {
		moves[1] = func() { _, _ = w.mark.Poll() } // nothing rescues this race's waits
	}
	r.rand.Shuffle(len(moves), func(i, j int) { moves[i], moves[j] = moves[j], moves[i] })
	go func() {
		for _, move := range moves {
			move()
		}
		r.results <- struct{}{}
	}()
	owed := 1
	for range 1 + r.rand.IntN(3) {
		if r.await(ctx, w) {
			owed++
		}
	}
	for range owed {
		<-r.results
	}
}

// step is an engine's step. Callers that come straight back are lent the seat,
// and now and then one is cancelled, or stays away with it.
func (r *racer) step(s *gpu.Stream) {
	ctx := context.Background()
	switch r.rand.IntN(100) {
	case 0:
		time.Sleep(time.Duration(r.rand.Int64N(int64(ms))))
	case 1, 2, 3:
		var cancel func()
		ctx, cancel = context.WithCancel(ctx)
		go cancel()
	}
	length := time.Duration(r.rand.Int64N(int64(ms)))
	w := &work{notUntil: time.Now().Add(length)}
	err := sim.Work(s, length)
	if err == nil {
		err = s.Sync(ctx)
	}
	r.judge(w, ctx.Err() != nil, err)
}

func (r *racer) queue(s *gpu.Stream) (w *work, release func(), err error) {
	w, release = &work{leave: func() {}}, func() {}
	if r.holds && r.rand.IntN(2) == 0 {
		var open func()
		if open, err = sim.Hold(s); err == nil {
			w.held.Store(true)
			release = func() { w.held.Store(false); open() }
		}
	} else {
		length := time.Duration(r.rand.Int64N(int64(60 * us)))
		w.notUntil = time.Now().Add(length)
		err = sim.Work(s, length)
	}
	if err == nil {
		w.mark, w.leave, err = r.mark(s)
	}
	return w, release, err
}

// await waits in one form, and reports whether a callback is still to come.
func (r *racer) await(ctx context.Context, w *work) (owed bool) {
	form := r.rand.IntN(10)
	if r.reactor.Backend() == "naive" {
		form %= 4
	}
	var calls atomic.Int32
	callback := func(err error) {
		if calls.Add(1) > 1 {
			r.t.Errorf("two results for one callback in %s", r.name)
			return
		}
		if form == 6 && err != nil && !errors.Is(err, gpuring.ErrDoNotReuse) {
			r.t.Errorf("a release hook got %v in %s", err, r.name)
		}
		r.judge(w, form < 6 && ctx.Err() != nil, err)
		r.results <- struct{}{}
	}
	var err error
	switch form {
	case 0, 1, 2:
		err = w.mark.Wait(ctx)
		deadline, timed := ctx.Deadline()
		r.judge(w, ctx.Err() != nil || timed && !time.Now().Before(deadline), err)
		return false
	case 3:
		if ended, err := w.mark.Poll(); ended {
			r.judge(w, false, err)
		}
		return false
	case 4, 5:
		err = w.mark.Op().OnDoneContext(ctx, callback)
	case 6:
		err = w.mark.OnRelease(callback)
	case 8, 9:
		r.awaitSelect(ctx, w)
		return false
	default:
		_, err = reactor.WaitAny(ctx, r.reactor.After(time.Hour), w.mark.Op())
		r.judge(w, ctx.Err() != nil, err)
		return false
	}
	if err != nil {
		calls.Add(1) // it must never run now
		r.judge(w, false, err)
	}
	return err == nil
}

// judge checks one result.
func (a *arena) judge(w *work, interrupted bool, err error) {
	switch {
	case err == nil && (w.held.Load() || time.Now().Before(w.notUntil)):
		a.t.Errorf("early completion in %s", a.name)
	case err == nil:
		a.score.done.Add(1)
	case interrupted && (errors.Is(err, gpuring.ErrCancelled) || errors.Is(err, gpuring.ErrTimeout)):
		a.score.cancelled.Add(1)
	case a.ending.Load() && (errors.Is(err, gpuring.ErrClosed) || errors.Is(err, gpuring.ErrDeviceLost)):
		a.score.ended.Add(1)
	default:
		a.t.Errorf("an error with no cause in %s: %v", a.name, err)
	}
}

func (s *score) report(t *testing.T) {
	t.Logf("%d races: %d results done, %d cancelled, %d closed or lost; %d waits served by the loop, %d by callers",
		s.races.Load(), s.done.Load(), s.cancelled.Load(), s.ended.Load(), s.byLoop.Load(), s.byCallers.Load())
	require.Positive(t, min(s.done.Load(), s.cancelled.Load(), s.byLoop.Load(), s.byCallers.Load()), "the races were one-sided")
}

func TestRaces(t *testing.T) {
	var score score
	var warm int64
	perRound := min(max(*races/35, 100), 1000)
	for round := 0; score.races.Load() < int64(*races) && !t.Failed(); round++ {
		a := newArena(t, round, &score)
		a.run(perRound, uint64(round), func() { a.end(round) })
		a.close()
		if round == 10 || warm == 0 {
			warm = liveHeap()
		}
	}
	score.report(t)
	require.Positive(t, score.ended.Load(), "no race met a Close or a fault")
	requireFlat(t, warm, liveHeap())
}

func TestRacesOfPromptCallers(t *testing.T) {
	var score score
	for round := 0; round < 3 || score.races.Load() < int64(*races/10) && !t.Failed(); round++ {
		a := newArena(t, round, &score)
		for a.prompt = true; len(a.streams) < racers; {
			a.streams = append(a.streams, must(a.dev.NewStream()))
		}
		a.run(1000, uint64(round), func() { a.end(round) })
		a.close()
	}
	score.report(t)
}

func TestRacesOfOneLongLifeKeepMemoryFlat(t *testing.T) {
	var score score
	a := newArena(t, 0, &score)
	a.run(2000, 1, func() {})
	warm := liveHeap()
	a.run(max(*races/10, 4000), 2, func() {})
	end := liveHeap()
	a.close()
	score.report(t)
	requireFlat(t, warm, end)
}
