package gpu

import (
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
)

// pendingMark is a mark that has not been seen done. Its event is the authority: a
// word or a bell only says when to look. It is under Stream.mu.
type pendingMark struct {
	event      driver.Event
	estimator  *estimator
	told       int64 // as in description
	launchedAt int64 // 0 if its work was not queued through the stream
	recordedAt int64
	awaitedAt  int64 // 0 until somebody waits

	waiters loop.List      // callbacks and channels
	callers *blockedCaller // the first of a list
	waits   [2]int32       // how many of both each cursor looks for
	blocked int32          // callers under the plan "block", who need no cursor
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

// result returns how a mark ended, if that is known. It takes no lock.
func (s *Stream) result(seq uint64) (ended bool, err error) {
	if reached(s.done.Load(), seq) {
		return true, nil
	}
	if err = s.err(); err != nil && reached(s.done.Load(), seq) {
		return true, nil // just before the failure
	}
	return err != nil, err
}

// finish ends the marks up to seq, which was seen done at now, perhaps in a round
// of a poll set.
func (s *Stream) finish(seq uint64, now int64, by *pollSet) {
	d := s.dev
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.done.Load() + 1
	if s.err() != nil || !reached(seq, first) {
		return
	}
	end := ending{by: by, now: now}
	learnt := first - 1
	for i := range s.cursors {
		if c := &s.cursors[i]; c.waits > 0 && c.begun && reached(seq, c.seq) && c.seq != learnt {
			learnt = c.seq
			c.done(now, &end.callbacks)
		}
	}

	s.done.Store(seq) // first, so that whoever gets a result finds Poll agreeing
	waited := d.tally.waited.Batch()
	for n := first; n != seq+1; n++ {
		m := s.pending(n)
		if s.recycle(m); m.waits != [2]int32{} {
			waited.Observe(now - m.awaitedAt)
			end.settle(m)
		}
	}
	waited.Flush()
	s.movedAt, s.stalled = now, false
	if reached(seq, s.sought) {
		s.sought = seq
	}
	end.conclude(s)
}

// fail ends every pending mark, and every wait on a word, with err, for good.
func (s *Stream) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err() != nil {
		return
	}
	s.failure.Store(&err)
	close(s.dead)
	end := ending{err: err}
	for seq := s.done.Load(); seq != s.last; {
		seq++
		end.settle(s.pending(seq))
	}
	s.sought, s.stalled = s.done.Load(), false
	end.conclude(s)
	for w := range s.words {
		w.waits.Fail(err)
	}
	s.words = nil
}

// The rest needs Stream.mu.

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
func (e *ending) conclude(s *Stream) {
	d := s.dev
	for kind, n := range e.waits {
		if n == 0 {
			continue
		}
		if d.loop.Waits[loop.MarkWait].Add(uint64(n)); e.err == nil {
			d.tally.served[kind].Add(uint64(n))
		} else {
			d.tally.failed.Add(uint64(n))
		}
		s.cursors[kind].drop(n)
	}
	d.loop.Run(&e.callbacks)
}

func (s *Stream) pending(seq uint64) *pendingMark { return &s.marks[seq&uint64(len(s.marks)-1)] }

func (s *Stream) push(next pendingMark) {
	done := s.done.Load()
	if old := s.marks; s.last-done == uint64(len(old)) {
		s.marks = make([]pendingMark, max(8, 2*len(old)))
		for seq := done + 1; seq != s.last+1; seq++ {
			*s.pending(seq) = old[seq&uint64(len(old)-1)]
		}
	}
	s.last++
	*s.pending(s.last) = next
}

func (s *Stream) recycle(m *pendingMark) {
	kind := m.estimator.eventKind()
	s.events[kind] = append(s.events[kind], m.event)
}

// seek notes that somebody wants to know of a pending mark, which puts the
// stream under the watchdog.
func (s *Stream) seek(seq uint64, now int64) *pendingMark {
	if s.sought == s.done.Load() {
		s.movedAt = now
	}
	if reached(seq, s.sought) {
		s.sought = seq
	}
	m := s.pending(seq)
	if m.awaitedAt == 0 {
		m.awaitedAt = now
	}
	s.dev.watchdog.arm()
	return m
}
