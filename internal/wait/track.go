package wait

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
)

// Source is the stream behind a track. It fails the track itself when a question
// about an event can never be answered.
type Source interface {
	// Done reports whether an event is done, or with 0, all the work that is queued. The
	// second may block while another thread is blocked in a launch on the stream.
	Done(e driver.Event) (bool, error)
	// Block is Done that returns only when the event is done, or the track has failed.
	Block(e driver.Event)
	// Record calls Track.Record for the open mark. It may block for as long as work runs.
	Record(e *Estimator) error
}

// Kind is what a track's marks stand for.
type Kind int

// The kinds.
const (
	Stream    Kind = iota
	PerThread      // a stream that only its own thread can ask or record on
	Event          // a program's event: Done(0) asks it and never blocks, and nothing is recorded
	Context        // all streams: Done(0) never says so
)

// Track is the marks of one stream, by sequence number, and their waits. It is a
// loop.Source. Set its first fields, and call Init.
type Track struct {
	Source Source
	Ringer Ringer // nil if there are no bells
	Lender Lender // nil unless the stream's owner may destroy it
	Syncer Syncer // nil unless it is CUDA's default stream
	Peers  *Peers
	Kind   Kind
	ID     int

	group *Group
	dead  chan struct{} // closed once failure is set

	// Marks after done, up to last, are pending. Both change under mu, and neither
	// once failure is set.
	done    atomic.Uint64
	failure atomic.Pointer[error]

	mu           sync.Mutex
	last         uint64
	marks        []pendingMark        // a ring
	events       [2][]driver.Event    // spare, by kind
	inCalls      map[driver.Event]int // events that driver calls depend on, so that they must not be recorded again
	blocked      int                  // callers inside Source.Block
	word         *uint64              // that the stream writes after each event; set once
	words        map[*Word]struct{}   // that are open; WordWaits.Mu is taken after mu
	cursors      [2]cursor
	habits       habits
	spareCallers []*blockedCaller
	forecast     forecast
	bell         bellState
	opening
	handover

	lastEnd  int64  // when the last watched mark ended
	returned int64  // when the last wait ended
	rested   int64  // and the last that found its work pending
	sought   uint64 // the newest mark that was ever awaited, or done
	movedAt  int64  // when a mark last ended, or sought last left done
	stalled  bool
}

// firstSeq makes every track's sequence numbers wrap early in its life, so
// that code which cannot bear that fails in any test.
const firstSeq = math.MaxUint64 - 20

// reached reports whether a counter has got to seq, across a wrap.
func reached(counter, seq uint64) bool { return int64(counter-seq) >= 0 }

// Init makes t a track of g.
func (t *Track) Init(g *Group) {
	t.group, t.dead, t.last, t.sought = g, make(chan struct{}), firstSeq, firstSeq
	t.done.Store(firstSeq)
	for i := range t.cursors {
		c := &t.cursors[i]
		c.track, c.timer.Value = t, c
	}
	t.changed.L, t.helpFn, t.bell.queueFn = &t.mu, t.help, t.queueBell
}

// Err returns why the track has failed, or nil.
func (t *Track) Err() error {
	if err := t.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Failed is closed once Err is not nil.
func (t *Track) Failed() <-chan struct{} { return t.dead }

// SetWord names the flag word, and returns the value that it has stored there.
func (t *Track) SetWord(word *uint64) uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.word = word
	atomic.StoreUint64(word, t.done.Load())
	return t.done.Load()
}

// Loop and Kin are for package loop, as are Subscribe and Unsubscribe.
func (t *Track) Loop() *loop.Loop { return t.group.Loop }
func (t *Track) Kin() any         { return t.group }

func (t *Track) Subscribe(seq uint64, w *loop.Waiter) error {
	g := t.group
	if g.Loop.Naive() {
		return g.Loop.Refusal()
	}
	now := g.Loop.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	if ended, err := t.outcome(seq); ended {
		g.Loop.Deliver(w, err)
		return nil
	}
	t.pending(seq).waiters.Push(w)
	if c := &t.cursors[byLoop]; c.add(seq, &g.onLoop, now) {
		c.lookSoon()
	}
	return nil
}

func (t *Track) Unsubscribe(seq uint64, w *loop.Waiter) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ended, _ := t.Known(seq); ended || t.pending(seq).refused && !t.pending(seq).has(w) {
		return false
	}
	t.pending(seq).waiters.Remove(w)
	t.cursors[byLoop].cancel(seq)
	t.giveUp(seq)
	return true
}

// Status is a snapshot of a track. An open mark that nobody wants is not among its marks.
type Status struct {
	Marks, Waits    int
	OldestWait      time.Duration // since its oldest unfinished mark was first awaited
	Sought, Stalled bool          // an awaited mark is unfinished; and Judge has found it so for long
	Still           time.Duration // how long that has made no progress
	Watched         bool          // a poll set looks at it
}

// Status returns a snapshot.
func (t *Track) Status() Status { return t.Judge(0) }

// Judge is Status that first says whether the track is stalled, unless after is 0.
// Stalled is then the earlier verdict.
func (t *Track) Judge(after time.Duration) Status {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, done := t.group.Loop.Now(), t.done.Load() // under the lock, lest a late verdict undo a newer one
	s := Status{Waits: t.blocked + t.cursors[byLoop].waits + t.cursors[bySeat].waits, Stalled: t.stalled, Watched: t.watched()}
	if t.Err() == nil {
		s.Marks = int(t.last - done)
	}
	if t.isOpen(t.last) && t.pending(t.last).abandoned { // nothing will ever say that it is done
		if s.Marks--; after > 0 && t.sought == t.last {
			t.sought--
		}
	}
	if after > 0 && t.Kind == Event && !s.Watched { // nor may anything ask
		t.sought = done
	}
	if s.Sought = t.sought != done; s.Sought {
		s.Still = time.Duration(now - t.movedAt)
	}
	for seq := done; seq != t.sought && s.OldestWait == 0; seq++ {
		if at := t.pending(seq + 1).awaitedAt; at != 0 {
			s.OldestWait = time.Duration(max(now-at, 1))
		}
	}
	if after > 0 {
		t.stalled = s.Still >= after
	}
	return s
}

// EachAwaited calls fn, under the track's lock, for each mark that has waits.
func (t *Track) EachAwaited(fn func(point string, waits int, since time.Duration)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := t.group.Loop.Now()
	for seq := t.done.Load(); seq != t.sought; seq++ {
		if m := t.pending(seq + 1); m.count() > 0 {
			fn(m.Point, m.count(), time.Duration(now-m.awaitedAt))
		}
	}
}

// Drain gives up the events of a failed track, and reports whether its last mark was open.
// A driver call depends on those that are busy. The newest is the last that was recorded, if a mark is pending.
func (t *Track) Drain(take func(e driver.Event, kind driver.EventKind, busy, newest bool)) (open bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var newest driver.Event
	for seq := t.done.Load(); seq != t.last; seq++ {
		m := t.pending(seq + 1)
		newest, open = t.newest, m.event == 0
		t.recycle(m)
	}
	for kind, events := range t.events {
		for _, e := range events {
			take(e, driver.EventKind(kind), t.inCalls[e] > 0, e == newest)
		}
	}
	t.last, t.marks, t.events = t.done.Load(), nil, [2][]driver.Event{}
	return open
}
