package loop

import (
	"container/heap"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// MaxWordWaits is the most pending waits on one word.
const MaxWordWaits = 1 << 20

var errWordWaits = errs.New(gpuring.ErrLimit, "%d waits are pending on this word, which is the most", MaxWordWaits)

// WordReader is the word behind a WordWaits. But for Look, which is as in Watched, its
// methods are called under WordWaits.Mu.
type WordReader interface {
	Look(now int64)
	// Read returns the word's position, given the last. An error ends the waits
	// for good, after that position has been served. Then Read is called no more.
	Read(last uint64) (uint64, error)
	// Retarget says that the lowest awaited position is another, or none.
	Retarget(reached bool)
	// Predict returns when the word should get to a position that it is short of.
	Predict(target uint64) (at int64, ok bool)
}

// WordWaits keeps the waits for a word to reach positions, which it compares with
// wrap-around. Reading the word costs the same however many waits stay pending.
type WordWaits struct {
	Mu    sync.Mutex
	Watch Watch // held while any wait is pending

	word    WordReader
	era     *era
	failure error
	waits   int
	levels  levels
	byValue map[uint64]*level
	spare   []*level
}

// era is a span of time in which the word never stepped back. It is the Source
// of the Ops made in it, whose ids are positions. That is how an Op stays ended
// when the word is reset, without an allocation for each.
type era struct {
	of   *WordWaits
	high uint64
	err  error // ends what this era and earlier ones have not reached
	next *era
}

// level is the waits for one position.
type level struct {
	target  uint64
	index   int
	waiters List
	count   int
}

// levels is a heap with the nearest target first.
type levels []*level

func reached(position, target uint64) bool { return int64(position-target) >= 0 }

func (q *levels) Len() int           { return len(*q) }
func (q *levels) Less(i, j int) bool { return !reached((*q)[i].target, (*q)[j].target) }

func (q *levels) Swap(i, j int) {
	s := *q
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (q *levels) Push(x any) {
	v := x.(*level)
	v.index, *q = len(*q), append(*q, v)
}

func (q *levels) Pop() any {
	s, n := *q, len(*q)-1
	v := s[n]
	s[n], *q = nil, s[:n]
	return v
}

// Init binds g to a word that is at that position.
func (g *WordWaits) Init(l *Loop, word WordReader, position uint64) error {
	g.word, g.era, g.byValue = word, &era{of: g, high: position}, map[uint64]*level{}
	return g.Watch.Init(l, g)
}

// Look is for the Watch.
func (g *WordWaits) Look(now int64) { g.word.Look(now) }

// Fail ends the waits that the word has not reached, and all later ones. Once it
// returns, the word is never read again.
func (g *WordWaits) Fail(err error) {
	g.Mu.Lock()
	defer g.Mu.Unlock()
	g.Observe()
	g.fail(err)
}

// The methods down to drop need Mu.

// Observe reads the word, ends the waits that it has reached, and returns its
// position. Once the word has failed that is the last position seen.
func (g *WordWaits) Observe() uint64 {
	// Close fails only the held words. The others learn of it here.
	if err := g.Watch.hub.err(); err != nil && g.waits == 0 {
		g.fail(err)
	}
	g.read()
	return g.era.high
}

// Reach returns the Op of a position. Observe must have been called just before.
func (g *WordWaits) Reach(target uint64) Op { return Op{g.era, target} }

// Err returns why the word has failed, or nil.
func (g *WordWaits) Err() error { return g.failure }

// Lowest returns the nearest awaited position, if there is one.
func (g *WordWaits) Lowest() (target uint64, awaited bool) {
	if len(g.levels) == 0 {
		return 0, false
	}
	return g.levels[0].target, true
}

// GiveUp ends with err every Op made so far that the word has not reached.
// Later Ops are served as usual.
func (g *WordWaits) GiveUp(err error) {
	g.era.err = err
	g.newEra(g.era.high)
	g.settle(err)
}

func (g *WordWaits) read() {
	if g.failure != nil {
		return
	}
	position, err := g.word.Read(g.era.high)
	if !reached(position, g.era.high) {
		g.newEra(position)
	}
	g.era.high = position
	g.settle(nil)
	if err != nil {
		g.fail(err)
	}
}

func (g *WordWaits) newEra(position uint64) {
	next := &era{of: g, high: position}
	g.era.next, g.era = next, next
}

func (g *WordWaits) fail(err error) {
	if g.failure == nil {
		g.failure, g.era.err = err, err
		g.settle(err)
	}
}

// settle ends the waits that are reached, or with an error all of them.
func (g *WordWaits) settle(err error) {
	l, before := g.Watch.hub.loop, g.waits
	var callbacks List
	for len(g.levels) > 0 && (err != nil || reached(g.era.high, g.levels[0].target)) {
		v := g.levels[0]
		g.waits -= v.count
		l.Waits[WordWait].Add(uint64(v.count))
		for w := v.waiters.Pop(); w != nil; w = v.waiters.Pop() {
			callbacks.Settle(w, err)
		}
		g.drop(v)
	}
	if g.waits != before {
		l.Run(&callbacks)
		g.retarget(err == nil)
	}
}

func (g *WordWaits) retarget(reached bool) {
	if g.waits == 0 {
		g.Watch.Release()
	}
	g.word.Retarget(reached)
}

// spareLevels bounds the memory that a burst of waits leaves behind.
const spareLevels = 1024

func (g *WordWaits) drop(v *level) {
	heap.Remove(&g.levels, v.index)
	delete(g.byValue, v.target)
	if v.count = 0; len(g.spare) < spareLevels {
		g.spare = append(g.spare, v)
	}
}

// result needs Mu.
func (e *era) result(target uint64) (ended bool, err error) {
	for ; e != nil; e = e.next {
		if reached(e.high, target) {
			return true, nil
		}
		if e.err != nil {
			return true, e.err
		}
	}
	return false, nil
}

func (e *era) Loop() *Loop { return e.of.Watch.hub.loop }

func (e *era) Poll(target uint64) (bool, error) {
	e.of.Mu.Lock()
	defer e.of.Mu.Unlock()
	e.of.Observe()
	return e.result(target)
}

func (e *era) Predict(target uint64) (int64, bool) {
	e.of.Mu.Lock()
	defer e.of.Mu.Unlock()
	if ended, _ := e.result(target); ended {
		return 0, false
	}
	return e.of.word.Predict(target)
}

func (e *era) Subscribe(target uint64, w *Waiter) error {
	g := e.of
	g.Mu.Lock()
	defer g.Mu.Unlock()
	g.Observe()
	if ended, err := e.result(target); ended {
		e.Loop().Deliver(w, err)
		return nil
	}
	if g.waits >= MaxWordWaits {
		return errWordWaits
	}
	if g.waits == 0 {
		if err := g.Watch.Hold(); err != nil {
			return err
		}
	}
	v := g.byValue[target]
	if v == nil {
		if n := len(g.spare) - 1; n >= 0 {
			v, g.spare = g.spare[n], g.spare[:n]
		} else {
			v = new(level)
		}
		v.target, g.byValue[target] = target, v
		heap.Push(&g.levels, v)
	}
	v.waiters.Push(w)
	v.count++
	g.waits++
	if v.index == 0 && v.count == 1 {
		g.retarget(false)
		g.read() // a producer may have looked for waiters just too soon
	}
	return nil
}

func (e *era) Unsubscribe(target uint64, w *Waiter) bool {
	g := e.of
	g.Mu.Lock()
	defer g.Mu.Unlock()
	if ended, _ := e.result(target); ended {
		return false
	}
	v := g.byValue[target]
	v.waiters.Remove(w)
	g.waits--
	if v.count--; v.count == 0 {
		lowest := v.index == 0
		if g.drop(v); lowest {
			g.retarget(false)
		}
	}
	return true
}
