package wait

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
)

// Word is the waits of a gpu.Word, which has the comments of its methods.
type Word struct {
	waits     loop.WordWaits
	track     *Track
	estimator *Estimator
	p         *uint64
	parked    sync.Mutex // held by a hardware park, which reads p without waits.Mu
	asking    atomic.Bool
	askFn     func()

	// Under waits.Mu.
	begun     bool // wait is about the lowest awaited value
	wait      predict.Wait
	step      predict.Step
	seen      uint64
	reachedAt int64 // when a wait last ended well
	askedAt   int64 // when the word last moved, or the stream was asked
	idleSince int64 // since when the stream has been found idle and the word still; or 0
}

// wordBackstop is how long an awaited word may be still before its stream is asked
// about faults, unless a flag plan says otherwise. It also bounds each sleep.
const wordBackstop = int64(10 * time.Millisecond)

// Init ties w to a track. With no named point it learns its own pace.
func (w *Word) Init(t *Track, e *Estimator) error {
	if e.Point == "" {
		e = &Estimator{Band: e.Band}
	}
	w.track, w.estimator, w.askFn = t, e, (*wordReader)(w).ask
	return w.waits.Init(t.group.Loop, (*wordReader)(w), 0)
}

// Open gives w its memory.
func (w *Word) Open(p *uint64) {
	t := w.track
	t.mu.Lock()
	defer t.mu.Unlock()
	if w.p = p; t.Err() == nil { // otherwise its first reading fails
		if t.words == nil {
			t.words = map[*Word]struct{}{}
		}
		t.words[w] = struct{}{}
	}
}

func (w *Word) Load() uint64 {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	return w.waits.Observe()
}

func (w *Word) Store(value uint64) error {
	g := &w.waits
	g.Mu.Lock()
	defer g.Mu.Unlock()
	if g.Observe(); g.Err() == nil {
		atomic.StoreUint64(w.p, value)
		g.Observe()
	}
	return g.Err()
}

func (w *Word) Reach(value uint64) loop.Op {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	w.waits.Observe()
	return w.waits.Reach(value)
}

// Close returns once the memory is no longer read.
func (w *Word) Close() {
	w.waits.Fail(loop.ErrWordClosed)
	w.track.mu.Lock()
	delete(w.track.words, w)
	w.track.mu.Unlock()
	w.parked.Lock()
	defer w.parked.Unlock()
}

// wordReader is a Word as its waits see it.
type wordReader Word

func (w *wordReader) Read(uint64) (uint64, error) {
	err := w.track.Err() // first, so that all the word got to before a failure counts
	return atomic.LoadUint64(w.p), err
}

func (w *wordReader) Retarget(reached bool) {
	if reached && w.begun {
		w.estimator.mu.Lock()
		_, w.reachedAt = w.wait.Done(w.track.group.Loop.Now(), &w.estimator.estimate)
		w.estimator.mu.Unlock()
	}
	w.begun = false
	if _, awaited := w.waits.Lowest(); awaited {
		w.waits.Watch.At(0)
	} else {
		w.idleSince = 0
	}
}

// pace returns when the step that a wait beginning now is for began, and its usual
// length. A kernel that streams does not pause while its last value is used.
func (w *wordReader) pace(now int64) (start, length int64, known bool) {
	length, known = w.estimator.length()
	if known && now-w.reachedAt < length {
		return w.reachedAt, length, true
	}
	return now, length, known
}

func (w *wordReader) Predict(target uint64) (int64, bool) {
	now := w.track.group.Loop.Now()
	if lowest, _ := w.waits.Lowest(); w.begun {
		from, to := w.wait.Expected()
		return from, lowest == target && from <= to
	}
	start, length, known := w.pace(now)
	return start + length, known
}

func (w *wordReader) begin(now int64) {
	start, _, _ := w.pace(now)
	t := w.estimator
	t.mu.Lock()
	w.wait.Begin(now, predict.Work{Start: start}, &t.Band, &t.estimate, predict.Means{Word: t.Band.Park == plan.Flag})
	t.mu.Unlock()
	w.begun, w.step = true, predict.Step{}
	if from, to := w.wait.Expected(); from <= to && to-from <= sharp {
		w.waits.Watch.Expect(from)
	}
}

func (w *wordReader) Look(now int64) {
	if w.advance(now) && !w.asking.Swap(true) {
		w.track.group.Elsewhere(w.askFn)
	}
}

// ask asks the stream about faults, and gives up on a word that nothing will move.
func (w *wordReader) ask() {
	defer w.asking.Store(false)
	g, d := &w.waits, w.track.group
	idle, err := w.track.Source.Done(0)
	if gpuring.CodeOf(err) == gpuring.ErrForeignStream { // its context is destroyed
		w.track.Fail(err)
	}
	now := d.Loop.Now()
	g.Mu.Lock()
	defer g.Mu.Unlock()
	seen := g.Observe()
	target, awaited := g.Lowest()
	switch still := time.Duration(now - w.idleSince); {
	case !idle || !awaited || seen != w.seen:
		w.idleSince = 0
	case w.idleSince == 0:
		w.idleSince = now
	case still >= d.StallAfter:
		g.GiveUp(errs.New(gpuring.ErrStalled, "%v stream %d has had no work for %v, and its word stands at %d, short of %d",
			d.Name, w.track.ID, still.Round(time.Millisecond), seen, target))
	}
}

// advance takes one step of the wait, and reports whether to ask the stream.
func (w *wordReader) advance(now int64) (ask bool) {
	g, d := &w.waits, w.track.group
	g.Mu.Lock()
	defer g.Mu.Unlock()
	if w.begun && w.step.Watch && d.HardwarePark && !d.Loop.Virtual() && d.onLoop.count.Load() == 0 && g.Watch.Alone() {
		seen, until := w.seen, w.step.At
		w.parked.Lock()
		g.Mu.Unlock()
		hwpark.Wait(w.p, seen, until-now)
		w.parked.Unlock()
		g.Mu.Lock()
		now = d.Loop.Now()
	}
	if _, awaited := g.Lowest(); !awaited {
		return false
	}
	if !w.begun {
		w.begin(now)
	}
	w.wait.Wake(now, false)
	if seen := g.Observe(); seen != w.seen {
		w.seen, w.askedAt, w.idleSince = seen, now, 0
	}
	if !w.begun { // reached, or failed
		return false
	}
	if w.step = w.wait.Pending(now, d.onLoop.conditions(false)); w.step.Watch || w.step.At <= now {
		g.Watch.At(0)
	} else {
		g.Watch.At(min(w.step.At, now+wordBackstop))
	}
	backstop := wordBackstop
	if w.estimator.Band.Park == plan.Flag {
		backstop = int64(w.estimator.Band.Backstop)
	}
	if ask = now-w.askedAt >= backstop; ask {
		w.askedAt = now
	}
	return ask
}
