package wait

import (
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

// Waiting without an event.
//
// On CUDA's default stream a mark of Begin gets a thread that sleeps in the driver's own sync,
// in place of an event. That ends although the stream is kept fed, but it wakes late. So a wait
// that has the stream to itself asks that at each look too. A query may block, so unless the
// mark is direct, a helper makes its looks, and the poll set's thread only watches for their end.

// Syncer is the Source of such a stream.
type Syncer interface {
	// Syncs counts the threads that marks of its context have taken, without blocking.
	Syncs() int
}

// A thread outlasts a wait that is given up. With so many at work a mark gets none until
// one returns, and so may cover later work. Those whose callers queue such work get more.
const mostSyncs, mostFedSyncs = 8, 32

// LatestSync is how long a Timed mark may go without its thread. If it is given up before
// that, and then awaited again, it covers later work.
const LatestSync = time.Duration(surelyDoubted)

const (
	mostAside = 4 // helpers of a group; one whose wait was given up stays until its sleep ends
	watchFor  = int64(20 * time.Microsecond)
)

// All but lookAside need Track.mu.

func (t *Track) synced(m *pendingMark) bool { return t.Syncer != nil && !m.explicit }

func (t *Track) threadFree() bool {
	syncs := t.Syncer.Syncs()
	return syncs < mostSyncs || t.fed && syncs < mostFedSyncs
}

// goesAside reports whether a helper is to make the looks of a cursor that has begun.
func (c *cursor) goesAside(now int64) bool {
	t := c.track
	m := t.pending(c.seq)
	if !t.synced(m) || t.direct || t.shared > 0 || c.seq != t.last || m.Band.Park != plan.Auto ||
		t.group.Loop.Virtual() || c.aside == nil && t.group.aside.Load() >= mostAside {
		return false
	}
	return m.event == 0 || now < c.wait.Latest()+soonestDoubted
}

// watch takes the place of a look that goes aside. Near the expected end it wakes when the helper
// does, if there are cores for both. Else it comes now and then, and has the mark recorded in time,
// since the helper may be blocked.
func (c *cursor) watch(now int64, by *pollSet) {
	t, seq := c.track, c.seq
	if c.aside == nil {
		c.aside = &loop.Alarm{Waker: sys.NewSleeper(), Crowded: float64(max(Seated(), 1)+1) >= t.group.cpus}
		t.group.aside.Add(1)
		go c.lookAside(c.aside)
	}
	at := now + int64(WaitDoubt)
	if from, to := c.wait.Expected(); now < to && !c.aside.Crowded && c.set.conditions(false).MaySpin {
		at = min(at, max(c.step.At, from-sharp))
	}
	if t.syncAt > now {
		at = min(at, t.syncAt)
	}
	c.set.schedule(c, at)
	if asOf := t.opens; t.pending(seq).event != 0 && t.query(seq) {
		t.end(seq, asOf, now, by)
	} else if t.recordingAt == 0 && t.wantsEvent() {
		t.doubt()
	}
	if at <= now { // a spin that kept taking the lock would put the helper to sleep
		t.mu.Unlock()
		for ended := false; !ended && sys.Now()-now < watchFor; {
			ended, _ = t.Known(seq)
		}
		t.mu.Lock()
	}
}

// lookAside makes looks for as long as the cursor has that alarm.
func (c *cursor) lookAside(alarm *loop.Alarm) {
	t := c.track
	never := func() int64 { return sys.Never }
	sleep := func(ns int64, handoff bool) { alarm.Waker.Sleep(ns, handoff) }
	current := func() bool { return c.waits > 0 && c.begun && c.aside == alarm }
	defer t.group.aside.Add(-1)
	t.mu.Lock()
	defer t.mu.Unlock()
	for current() {
		now, seq := t.group.Loop.Now(), c.seq
		if !c.goesAside(now) {
			c.aside = nil
			c.lookSoon()
			return
		}
		c.wait.Wake(now, false)
		if t.pending(seq).event != 0 {
			t.peek(seq, now)
		}
		if current() {
			t.ask(nil)
		}
		if !current() {
			return
		}
		c.step = c.wait.Pending(now, c.set.conditions(false))
		until := c.step.At
		t.mu.Unlock()
		alarm.Sleep(sys.Now(), until, never, sleep)
		t.mu.Lock()
	}
}
