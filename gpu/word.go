package gpu

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// Word is 64 bits of pinned memory that a kernel counts up while it runs. The
// kernel writes its data, makes a system-wide fence, and then stores to Addr; a
// wait that the store ends sees that data. A GPU's store wakes nobody, so the loop
// reads an awaited word on the plan's schedule, and any other not at all.
type Word struct {
	waits     loop.WordWaits
	stream    *Stream
	estimator *estimator
	buffer    Buffer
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

var errPerThreadWord = errs.New(gpuring.ErrUnsupported,
	"no other thread can ask a per-thread stream about faults, so a wait on its word might never end: use a created stream")

// NewWord returns a word, at 0, for the kernels of s. The options choose its plan
// as they do a mark's; with no Point it learns its own pace. It fails as AllocHost
// does, with gpuring.ErrNoLoop, and on a per-thread stream with gpuring.ErrUnsupported.
func (s *Stream) NewWord(options ...MarkOption) (*Word, error) {
	described, err := s.describe(options)
	if err == nil {
		err = s.err()
	}
	if err == nil && !s.takesWork() {
		err = errTakesNoWork
	}
	if err != nil {
		return nil, err
	}
	if local, _ := s.check(); local {
		return nil, errPerThreadWord
	}
	at := described.estimator
	if at.point == "" {
		at = &estimator{band: at.band}
	}
	w := &Word{stream: s, estimator: at}
	w.askFn = (*wordReader)(w).ask
	if err := w.waits.Init(s.dev.loop, (*wordReader)(w), 0); err != nil {
		return nil, err
	}
	if w.buffer, err = s.dev.AllocHost(64); err != nil { // a cache line of its own
		return nil, err
	}
	w.p = (*uint64)(unsafe.Pointer(&w.buffer.host[0]))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err() == nil { // otherwise its first reading fails
		if s.words == nil {
			s.words = map[*Word]struct{}{}
		}
		s.words[w] = struct{}{}
	}
	return w, nil
}

// Addr returns the device address, to pass to a kernel.
func (w *Word) Addr() uint64 { return w.buffer.addr }

// Load returns the word's value, or once its waits have failed for good, the last
// value seen.
func (w *Word) Load() uint64 {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	return w.waits.Observe()
}

// Store sets the word from the host, as before a new launch. It fails with the
// error that has ended the word's waits for good.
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

// Reach returns the Op that ends once the word is seen at value or past it, with
// wrap-around, so the word may skip values. An Op that has ended stays so.
//
// If the device is poisoned, or it, the stream or the word is closed, the Op ends
// with that error at once. It ends with gpuring.ErrStalled if the stream has
// no work and the word stands still for Options.StallAfter; later Ops are served
// as usual. Its limits are those of reactor.Word.Reach.
func (w *Word) Reach(value uint64) reactor.Op {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	w.waits.Observe()
	return reactor.Op(w.waits.Reach(value))
}

// Close ends the word's waits with gpuring.ErrClosed, and frees it as Buffer.Free
// does: the GPU must be done with it. It may be called again.
func (w *Word) Close() error {
	w.waits.Fail(loop.ErrWordClosed)
	w.stream.mu.Lock()
	delete(w.stream.words, w)
	w.stream.mu.Unlock()
	w.parked.Lock()
	defer w.parked.Unlock()
	return w.buffer.Free()
}

// wordReader is a Word as its waits see it.
type wordReader Word

func (w *wordReader) Read(uint64) (uint64, error) {
	err := w.stream.err() // first, so that all the word got to before a failure counts
	return atomic.LoadUint64(w.p), err
}

func (w *wordReader) Retarget(reached bool) {
	if reached && w.begun {
		w.estimator.mu.Lock()
		_, w.reachedAt = w.wait.Done(w.stream.dev.loop.Now(), &w.estimator.estimate)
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
	now := w.stream.dev.loop.Now()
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
	w.wait.Begin(now, predict.Work{Start: start}, &t.band, &t.estimate, predict.Means{Word: t.band.Park == plan.Flag})
	t.mu.Unlock()
	w.begun, w.step = true, predict.Step{}
	if from, to := w.wait.Expected(); from <= to && to-from <= sharp {
		w.waits.Watch.Expect(from)
	}
}

func (w *wordReader) Look(now int64) {
	if w.advance(now) && !w.asking.Swap(true) {
		w.stream.dev.elsewhere(w.askFn)
	}
}

// ask asks the stream about faults, and gives up on a word that nothing will move.
func (w *wordReader) ask() {
	defer w.asking.Store(false)
	g, d := &w.waits, w.stream.dev
	idle, err := w.stream.idle(nil)
	if gpuring.CodeOf(err) == gpuring.ErrForeignStream { // its context is destroyed
		w.stream.fail(err)
	}
	now := d.loop.Now()
	g.Mu.Lock()
	defer g.Mu.Unlock()
	seen := g.Observe()
	target, awaited := g.Lowest()
	switch still := time.Duration(now - w.idleSince); {
	case !idle || !awaited || seen != w.seen:
		w.idleSince = 0
	case w.idleSince == 0:
		w.idleSince = now
	case still >= d.options.StallAfter:
		g.GiveUp(errs.New(gpuring.ErrStalled, "%v has had no work for %v, and its word stands at %d, short of %d",
			w.stream, still.Round(time.Millisecond), seen, target))
	}
}

// advance takes one step of the wait, and reports whether to ask the stream.
func (w *wordReader) advance(now int64) (ask bool) {
	g, d := &w.waits, w.stream.dev
	g.Mu.Lock()
	defer g.Mu.Unlock()
	if w.begun && w.step.Watch && d.options.HardwarePark && !d.loop.Virtual() && d.onLoop.count.Load() == 0 && g.Watch.Alone() {
		seen, until := w.seen, w.step.At
		w.parked.Lock()
		g.Mu.Unlock()
		hwpark.Wait(w.p, seen, until-now)
		w.parked.Unlock()
		g.Mu.Lock()
		now = d.loop.Now()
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
	if w.estimator.band.Park == plan.Flag {
		backstop = int64(w.estimator.band.Backstop)
	}
	if ask = now-w.askedAt >= backstop; ask {
		w.askedAt = now
	}
	return ask
}
