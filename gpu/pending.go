package gpu

import (
	"errors"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/plan"
)

// slot is one pending mark. Its event is the authority: a word or a bell only
// says when to look.
type slot struct {
	event      driver.Event
	site       *site
	recordedAt int64
	awaitedAt  int64 // 0 until somebody waits
	waiters    loop.List
	byLane     [2]int32 // how many of them each lane serves
}

// The methods down to settle need Stream.mu.

func (s *Stream) slot(seq uint64) *slot { return &s.slots[seq&uint64(len(s.slots)-1)] }

func (s *Stream) push(next slot) {
	done := s.done.Load()
	if old := s.slots; s.last-done == uint64(len(old)) {
		s.slots = make([]slot, max(8, 2*len(old)))
		for seq := done + 1; seq != s.last+1; seq++ {
			*s.slot(seq) = old[seq&uint64(len(old)-1)]
		}
	}
	s.last++
	*s.slot(s.last) = next
}

func (s *Stream) recycle(t *slot) {
	kind := t.site.eventKind()
	s.events[kind] = append(s.events[kind], t.event)
}

// settle gives the waiters of one mark their result, and counts them.
func (s *Stream) settle(t *slot, err error, callbacks *loop.List, counts *[2]int) {
	for w := t.waiters.Pop(); w != nil; w = t.waiters.Pop() {
		callbacks.Settle(w, err)
	}
	for i, n := range t.byLane {
		counts[i] += int(n)
	}
	t.byLane = [2]int32{}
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

// query asks the driver about an event. The caller is inside the gate and
// holds no lock.
//
// The event may meanwhile have been recycled for a later mark. That is safe: it
// happens only once the mark that it was read from has its result.
func (s *Stream) query(e driver.Event) (done bool) {
	done, err := s.dev.driver.Query(e)
	// Some HIP runtimes refuse queries while any thread captures. After any other
	// failure the mark's state cannot be known, so its memory is never safe.
	if err != nil && !errors.Is(err, gpuring.ErrCapturing) {
		s.dev.lose(err)
	}
	return done && err == nil
}

// finish ends the marks up to seq, which was seen done at now, perhaps by a watch.
func (s *Stream) finish(seq uint64, now int64, by *watch) {
	var owed account
	s.complete(seq, now, by, &owed)
	s.dev.report(&owed)
}

// account is what OnReport is owed. Its site is nil if that is nothing.
type account struct {
	site   *site
	report plan.Report
}

// complete is finish, but leaves the report to its caller.
func (s *Stream) complete(seq uint64, now int64, by *watch, owed *account) {
	d := s.dev
	s.mu.Lock()
	first := s.done.Load() + 1
	if s.err() != nil || !reached(seq, first) {
		s.mu.Unlock()
		return
	}
	var watched *site
	var watchedSeq uint64
	for i := range s.lanes {
		if ln := &s.lanes[i]; ln.waiters > 0 && ln.begun && reached(seq, ln.seq) && (watched == nil || ln.seq != watchedSeq) {
			watched, watchedSeq = s.slot(ln.seq).site, ln.seq
			watched.mu.Lock()
			owed.report, s.lastEnd = ln.wait.Done(now, &watched.estimate)
			watched.mu.Unlock()
		}
	}

	s.done.Store(seq) // first, so that whoever gets a result finds Poll agreeing
	var callbacks loop.List
	var counts [2]int
	waited := d.tally.waited.Batch()
	for n := first; n != seq+1; n++ {
		t := s.slot(n)
		s.recycle(t)
		if !t.waiters.Empty() {
			waited.Observe(now - t.awaitedAt)
			s.settle(t, nil, &callbacks, &counts)
		}
	}
	waited.Flush()
	s.movedAt, s.stalled = now, false
	if reached(seq, s.sought) {
		s.sought = seq
	}
	for i, n := range counts {
		if n > 0 {
			d.tally.served[i].Add(uint64(n))
			d.loop.Waits[loop.MarkWait].Add(uint64(n))
			s.lanes[i].served(n, by)
		}
	}
	d.loop.Run(&callbacks)
	s.mu.Unlock()
	owed.site = watched
}

func (d *Device) report(a *account) {
	if d.options.OnReport != nil && a.site != nil {
		d.loop.Guard(func() { d.options.OnReport(a.site.point, a.report) })
	}
}

// catchUpBatch bounds the marks that end under one hold of a stream's lock.
const catchUpBatch = 512

// catchUp finishes the marks that are done, up to a batch. The caller is inside
// the gate and holds no lock.
func (s *Stream) catchUp(now int64, by *watch) { s.finish(s.lastDone(), now, by) }

// lastDone finds the end of that batch by bisection.
func (s *Stream) lastDone() uint64 {
	s.mu.Lock()
	done := s.done.Load()
	open := min(s.last-done, catchUpBatch) // marks after done whose state is unknown
	s.mu.Unlock()
	for step := open; open > 0; step = (open + 1) / 2 {
		s.mu.Lock()
		if ended, _ := s.result(done + step); ended {
			s.mu.Unlock()
			break
		}
		event := s.slot(done + step).event
		s.mu.Unlock()
		if s.query(event) {
			done, open = done+step, open-step
		} else {
			open = step - 1
		}
	}
	return done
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
	var callbacks loop.List
	var counts [2]int
	for seq := s.done.Load(); seq != s.last; {
		seq++
		s.settle(s.slot(seq), err, &callbacks, &counts)
	}
	s.sought, s.stalled = s.done.Load(), false
	for i, n := range counts {
		if n > 0 {
			s.dev.tally.failed.Add(uint64(n))
			s.dev.loop.Waits[loop.MarkWait].Add(uint64(n))
			s.lanes[i].served(n, nil)
		}
	}
	s.dev.loop.Run(&callbacks)
	for w := range s.words {
		w.gauge.Fail(err)
	}
	s.words = nil
}

// seek notes that somebody wants to know of a pending mark, which puts the
// stream under the watchdog. It needs Stream.mu.
func (s *Stream) seek(seq uint64, now int64) *slot {
	if s.sought == s.done.Load() {
		s.movedAt = now
	}
	if reached(seq, s.sought) {
		s.sought = seq
	}
	t := s.slot(seq)
	if t.awaitedAt == 0 {
		t.awaitedAt = now
	}
	s.dev.dog.arm()
	return t
}

// subscribe adds a waiter to a pending mark, on the lane that w.Tag names. It
// reports whether the lane has a new mark to watch. It needs Stream.mu.
func (s *Stream) subscribe(seq uint64, w *loop.Waiter, now int64, on *watch) (fresh bool) {
	t, ln := s.seek(seq, now), &s.lanes[w.Tag]
	t.waiters.Push(w)
	t.byLane[w.Tag]++
	if ln.waiters++; ln.waiters == 1 {
		ln.watch = on
	} else if reached(seq, ln.seq) {
		return false
	}
	ln.seq, ln.begun = seq, false
	return true
}

func (s *Stream) unsubscribe(seq uint64, w *loop.Waiter) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ended, _ := s.result(seq); ended {
		return false
	}
	t := s.slot(seq)
	t.waiters.Remove(w)
	t.byLane[w.Tag]--
	s.lanes[w.Tag].left(1)
	s.dev.tally.cancelled.Add(1)
	return true
}
