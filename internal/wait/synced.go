package wait

import (
	"cmp"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
)

// Waiting without an event.
//
// On CUDA's default stream a mark of Begin gets a thread that sleeps in the driver's own sync,
// in place of an event. That ends although the stream is kept fed, but it wakes late. So while
// the work may be ending, each look asks the stream too. A query may block, so a helper makes it.

// Syncer is the Source of such a stream.
type Syncer interface {
	// Syncs counts the threads that marks have taken, without blocking.
	Syncs() int
}

// asking is a track's state for all that. It is under Track.mu, but for answers.
type asking struct {
	syncAt   int64 // if not 0, the open mark should have ended by then, and gets no thread before
	askUntil int64 // a helper that asks the stream goes on with that
	answers  atomic.Uint64
}

const (
	// A thread outlasts a wait that is given up. With so many at work a mark gets none until
	// one returns, and so may cover later work. Those whose callers queue such work get more.
	mostSyncs, mostFedSyncs = 8, 32

	answerPatience = int64(300 * time.Microsecond) // enough to wake a helper
	betweenLooks   = int64(20 * time.Microsecond)  // more than in any spin
)

// LatestSync is how long a Timed mark may go without its thread. If it is given up before
// that, and then awaited again, it covers later work.
const LatestSync = time.Duration(surelyDoubted + soonestDoubted)

// All of this needs Track.mu.

func (t *Track) synced(m *pendingMark) bool { return t.Syncer != nil && !m.explicit }

func (t *Track) maySync() bool {
	syncs := t.Syncer.Syncs()
	return t.group.Loop.Now() >= t.syncAt && (syncs < mostSyncs || t.fed && syncs < mostFedSyncs)
}

// askAside is the rest of a look, and reports whether that need not doubt the mark. It has a helper
// ask the stream, and lets go of the lock to stay a little for the answer. A look that did not would
// take finished work for pending, and each wait would then sleep longer than the last.
func (c *cursor) askAside(now int64, first bool) bool {
	t := c.track
	from, to := c.wait.Expected()
	switch {
	case !t.synced(t.pending(c.seq)) || t.direct || c.seq != t.last || now >= to+soonestDoubted:
		return false
	case first && from-now > answerPatience:
		return true
	}
	// To yield, a locked thread sleeps. So it spins instead, and the helper stays for its next look.
	spins := (c.set.kind == byLoop || t.habits.locked) && t.group.cpus >= 1.5
	before, until := t.answers.Load(), min(cmp.Or(t.askingAt, sys.Never), sys.Now())+answerPatience
	if spins {
		t.askUntil = until
	}
	t.doubt()
	t.mu.Unlock()
	for t.answers.Load() == before && sys.Now() < until {
		if !spins {
			runtime.Gosched()
		}
	}
	if t.mu.Lock(); spins {
		t.askUntil = sys.Now() + betweenLooks
	}
	return true
}

func (t *Track) keepAsking() {
	for t.askUntil != 0 && sys.Now() < t.askUntil && t.watched() && !t.wantsEvent() {
		t.changed.Broadcast()
		t.askingAt = sys.Now()
		t.ask(nil)
	}
}
