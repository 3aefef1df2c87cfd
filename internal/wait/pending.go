package wait

import (
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
)

// pendingMark is a mark that has not been seen done. A word or a bell only says when
// to look. It is under Track.mu.
type pendingMark struct {
	Description
	event      driver.Event // 0 while it is open
	kind       driver.EventKind
	opened     uint64 // Track.opens, as it was last joined
	recordedAt int64
	awaitedAt  int64 // 0 until somebody waits

	explicit  bool // it was made by Record
	abandoned bool // its waits were given up; if explicit, at any time
	wasted    bool // it is counted as such
	refused   bool // waits on it have failed
	unmade    bool // MarkEvent failed, so the next may have its number

	waiters loop.List      // callbacks and channels
	callers *blockedCaller // the first of a list
	waits   [2]int32       // how many of both each cursor looks for
	blocked int32          // callers under the plan "block", who need no cursor
}

func (m *pendingMark) count() int { return int(m.waits[byLoop] + m.waits[bySeat] + m.blocked) }

func (m *pendingMark) has(w *loop.Waiter) (found bool) {
	var all loop.List
	for next := m.waiters.Pop(); next != nil; next = m.waiters.Pop() {
		all.Push(next)
		found = found || next == w
	}
	m.waiters = all
	return found
}

func (m *pendingMark) add(c *blockedCaller) {
	if c.prev, c.next = nil, m.callers; c.next != nil {
		c.next.prev = c
	}
	m.callers = c
}

func (m *pendingMark) remove(c *blockedCaller) {
	if c.next != nil {
		c.next.prev = c.prev
	}
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		m.callers = c.next
	}
}

// Known returns how a mark ended, if that is known. It takes no lock.
func (t *Track) Known(seq uint64) (ended bool, err error) {
	if reached(t.done.Load(), seq) {
		return true, nil
	}
	if err = t.Err(); err != nil && reached(t.done.Load(), seq) {
		return true, nil // just before the failure
	}
	return err != nil, err
}

// Fail ends every pending mark, and every wait on a word, with err, for good.
func (t *Track) Fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.Err() != nil {
		return
	}
	t.failure.Store(&err)
	close(t.dead)
	t.changed.Broadcast()
	end := ending{err: err}
	for seq := t.done.Load(); seq != t.last; {
		seq++
		end.settle(t.pending(seq))
	}
	t.sought, t.stalled = t.done.Load(), false
	end.conclude(t)
	for w := range t.words {
		w.waits.Fail(err)
	}
	t.words = nil
}

// The rest needs Track.mu.

// end ends the marks up to seq, and reports whether there were any. That was seen done at
// now, perhaps in a round of a poll set, by a question that was put at that count of opens.
func (t *Track) end(seq, asOf uint64, now int64, by *pollSet) bool {
	g, first := t.group, t.done.Load()+1
	if t.Err() == nil && reached(seq, first) && t.pending(seq).opened > asOf {
		seq--
	}
	if t.Err() != nil || !reached(seq, first) {
		return false
	}
	if t.inUse() {
		t.missed = true
		return false
	}
	end := ending{by: by, now: now}
	learnt := first - 1
	for i := range t.cursors {
		if c := &t.cursors[i]; c.waits > 0 && c.begun && reached(seq, c.seq) && c.seq != learnt {
			learnt = c.seq
			c.done(now, &end.callbacks)
		}
	}

	t.done.Store(seq) // first, so that whoever gets a result finds Poll agreeing
	waited := g.Tally.Waited.Batch()
	for n := first; n != seq+1; n++ {
		m := t.pending(n)
		t.abandon(m, false)
		if t.recycle(m); m.waits != [2]int32{} {
			waited.Observe(now - m.awaitedAt)
			end.settle(m)
		}
	}
	waited.Flush()
	if t.Peers.wasted.Load() != 0 {
		t.Peers.wasted.Store(0)
	}
	t.movedAt, t.stalled = now, false
	if reached(seq, t.sought) {
		t.sought = seq
	}
	end.conclude(t)
	return true
}

// ending is the waits of one stream that end together.
type ending struct {
	err       error
	by        *pollSet
	now       int64
	callbacks loop.List
	waits     [2]int
}

// settle gives the waits of one mark their result.
func (e *ending) settle(m *pendingMark) {
	for w := m.waiters.Pop(); w != nil; w = m.waiters.Pop() {
		e.callbacks.Settle(w, e.err)
	}
	for c := m.callers; c != nil; c = c.next {
		if k := c.seat; k != nil && e.by == &k.pollSet && k.served == 0 && m.waits[bySeat] == 1 && k.mayLend(c, e.now) {
			k.borrower = c
		}
		c.err = e.err
		c.ended.Store(true)
		c.rouse()
	}
	for kind, n := range m.waits {
		if e.waits[kind] += int(n); e.by != nil && e.by.kind == kind {
			e.by.served += int(n)
		}
	}
	m.callers, m.waits = nil, [2]int32{}
}

// conclude counts the waits, moves the cursors on, and hands the loop its callbacks.
func (e *ending) conclude(t *Track) {
	g := t.group
	for kind, n := range e.waits {
		if n == 0 {
			continue
		}
		if g.Loop.Waits[loop.MarkWait].Add(uint64(n)); e.err == nil {
			g.Tally.Served[kind].Add(uint64(n))
		} else {
			g.Tally.Failed.Add(uint64(n))
		}
		t.cursors[kind].drop(n)
	}
	g.Loop.Run(&e.callbacks)
}

func (t *Track) watched() bool { return t.cursors[byLoop].waits+t.cursors[bySeat].waits > 0 }

func (t *Track) pending(seq uint64) *pendingMark { return &t.marks[seq&uint64(len(t.marks)-1)] }

func (t *Track) push() {
	done := t.done.Load()
	if old := t.marks; t.last-done == uint64(len(old)) {
		t.marks = make([]pendingMark, max(8, 2*len(old)))
		for seq := done + 1; seq != t.last+1; seq++ {
			*t.pending(seq) = old[seq&uint64(len(old)-1)]
		}
	}
	t.last++
	*t.pending(t.last) = pendingMark{}
}

func (t *Track) recycle(m *pendingMark) {
	if m.event != 0 {
		t.events[m.kind], m.event = append(t.events[m.kind], m.event), 0
	}
}

// seek notes that somebody wants to know of a pending mark, which puts the
// stream under the watchdog.
func (t *Track) seek(seq uint64, now int64) *pendingMark {
	if t.sought == t.done.Load() {
		t.movedAt = now
	}
	if reached(seq, t.sought) {
		t.sought = seq
	}
	m := t.pending(seq)
	if t.abandon(m, m.abandoned && m.explicit); m.awaitedAt == 0 {
		m.awaitedAt = now
	}
	t.group.Awaited()
	return m
}
