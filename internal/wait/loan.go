package wait

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// Lending a seat.
//
// Whenever two goroutines are runnable, Go's scheduler wakes another thread for one
// of them, and that thread wakes a third. With many streams this costs more CPU than
// all else together. But an engine's goroutine mostly launches its next step and is
// back in Wait within microseconds. So a leader that has ended the wait of such a
// caller parks, and appoints nobody. The caller runs on the same thread, and leads
// when it comes back. If it does not come back, a timer appoints a leader.
const (
	promptGap     = int64(120 * time.Microsecond) // between two waits of a prompt caller, at most
	promptReturns = 8                             // earn a loan
	absence       = 2 * promptReturns             // returns make up for one that is not prompt
	longestLoan   = int64(500 * time.Microsecond) // and so the most that a loan delays the other callers

	// Callers tend to stay away together, and each would delay the rest. So loans
	// pause after a recall, for twice as long each time while recalls keep coming.
	leastPause = 10 * longestLoan
	mostPause  = 32 * leastPause

	// Asking whether a caller is locked to its thread takes microseconds.
	askLockedEvery = int64(time.Second)
)

// habits is how the blocked callers of one stream behave. It is under Track.mu.
type habits struct {
	leftAt  int64 // 0 once the next has arrived
	away    int64 // between two waits; it falls at once and rises slowly
	prompt  int   // returns, less absences; at most enough to pay for one
	locked  bool
	askedAt int64
}

func (h *habits) arrive(now int64) {
	if h.leftAt == 0 {
		return
	}
	// Callers that are not lent the seat contend for the driver, and so look slower than
	// they would be with it. Hence they are judged by their better returns.
	away := max(now-h.leftAt, 0) // another caller may have left since now was read
	h.away, h.leftAt = min(away, cmp.Or(h.away, away)*9/8+1), 0
	if away > promptGap {
		h.prompt = max(h.prompt-absence, 0)
	} else {
		h.prompt = min(h.prompt+1, promptReturns+absence)
	}
}

// ownsThread reports whether the stream's callers are locked to their threads, as
// all from C and Python are. A stale answer only costs speed.
func (h *habits) ownsThread(now int64) bool {
	if h.askedAt == 0 || now-h.askedAt >= askLockedEvery {
		h.locked, h.askedAt = sys.LockedToThread(), now
	}
	return h.locked
}

// earnLoan reports whether a caller that has waited so long should be lent the seat.
// All of the seat's callers, if they are like it, must fit one thread.
func (h *habits) earnLoan(waited, others int64) bool {
	return h.prompt >= promptReturns && !h.locked && others > 0 && h.away*others <= waited
}

// loan is what a seat needs to be lent.
type loan struct {
	pausedUntil atomic.Int64

	// The leader's.
	timer    recallTimer // made for the first loan
	recallAt int64       // when the timer is set for; 0 if it is not
	lentAt   int64

	recalledAt, pause int64 // under the seat's mu
}

// recallTimer is a sys.Timer, or on a virtual clock the loop's.
type recallTimer interface {
	Set(at int64) error
	Stop() bool
	Close()
}

// mayLend is for the leader, which has just ended the wait of c. A thread that has
// fallen behind its looks has more callers than fit it. It needs Track.mu.
func (k *seat) mayLend(c *blockedCaller, now int64) bool {
	return c.track.habits.earnLoan(now-c.began, int64(k.size.Load())-1) &&
		now-k.behindSince < longestLoan/2 && now >= k.loan.pausedUntil.Load() && !k.group.Loop.Naive()
}

// lend gives up the lead to whoever calls Wait next, and reports whether it could.
func (k *seat) lend() bool {
	l := &k.loan
	if l.timer == nil {
		if l.timer = k.newRecallTimer(); l.timer == nil {
			l.pausedUntil.Store(sys.Never)
			return false
		}
	}
	k.mu.Lock() // so a timer that has yet to fire finds the seat lent
	defer k.mu.Unlock()
	l.lentAt = k.group.Loop.Now()
	l.recallAfter(l.lentAt)
	k.leader.Store(nil)
	return true
}

func (k *seat) newRecallTimer() recallTimer {
	if l := k.group.Loop; l.Virtual() {
		return virtualTimer{l.NewTimer(func(error) { k.recall() })}
	}
	if timer, err := sys.NewTimer(k.recall); err == nil {
		return timer
	}
	return nil
}

// recallAfter makes sure that the timer fires soon after a caller that left then
// should be back. Setting it is a system call, so any such time will do.
func (l *loan) recallAfter(leftAt int64) {
	if l.recallAt < leftAt+promptGap || l.recallAt > leftAt+longestLoan {
		l.recallAt = leftAt + longestLoan
		_ = l.timer.Set(l.recallAt) // only a closing reactor refuses, and that ends all waits
	}
}

// putOffRecall keeps the timer from waking its thread while the leader sleeps.
func (k *seat) putOffRecall(now, until int64) {
	switch l := &k.loan; {
	case l.recallAt == 0 || until <= now:
	case until-l.lentAt > leastPause:
		l.recallAt = 0
		l.timer.Stop()
	default:
		l.recallAfter(until)
	}
}

func (k *seat) recall() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.leader.Load() == nil && k.appoint() {
		k.loan.recalled(k.group.Loop.Now())
	}
}

func (l *loan) recalled(now int64) {
	if now-l.recalledAt < 2*l.pause {
		l.pause = min(2*l.pause, mostPause)
	} else {
		l.pause = leastPause
	}
	l.recalledAt = now
	l.pausedUntil.Store(now + l.pause)
}

type virtualTimer struct{ *loop.Timer }

func (t virtualTimer) Close() { t.Stop() }
