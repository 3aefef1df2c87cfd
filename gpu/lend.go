package gpu

import (
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/host"
)

// Lending the seat.
//
// Whenever two goroutines are runnable, the scheduler wakes another thread for
// one of them, and that thread wakes a third. With many streams this costs more
// CPU than everything else together. But an engine's goroutine mostly launches
// its next step and is back in Wait within microseconds. So when a desk serves
// such a caller it wakes nobody else: the seat stays empty, and the caller picks
// it up again on its return, on the same thread.
//
// If it does not return, a fuse hands the seat to another waiter. That stream is
// not trusted again for a while, and the desk pauses its loans, since callers
// tend to leave together and each would cost the others a fuse.
const (
	promptGap = int64(60 * time.Microsecond)  // between two waits of a prompt caller
	lendFor   = int64(500 * time.Microsecond) // the longest that the seat stays empty
	lendPause = 10 * lendFor                  // after a recall
	lendShare = int64(768)                    // of 1024: the most of one thread's time that the callers may need
	trusted   = int32(8)                      // prompt returns that earn a loan
)

// promptness is how soon the callers of one stream come back to Wait.
type promptness struct {
	arrivedAt atomic.Int64
	leftAt    atomic.Int64
	share     atomic.Int64 // of their time that they spend away, in 1024ths, smoothed
	score     atomic.Int32
}

func (p *promptness) arrive(now int64) {
	arrived, left := p.arrivedAt.Swap(now), p.leftAt.Swap(0)
	if left == 0 {
		return
	}
	share := p.share.Load()
	p.share.Store(share + (min(now-left, promptGap)*1024/max(now-arrived, 1)-share)/4)
	switch score, gap := p.score.Load(), now-left; {
	case gap <= promptGap:
		p.score.Store(min(score+1, 4*trusted))
	case gap <= lendFor/2:
		p.score.Store(max(score-trusted/2, -4*trusted))
	default:
		p.score.Store(-4 * trusted)
	}
}

// loan is the state of a desk's seat while it is lent.
type loan struct {
	out         atomic.Bool
	pausedUntil atomic.Int64 // 0 if there is no pause

	// The seat holder's.
	fuse   *host.Fuse // made for the first loan
	noFuse bool
	lentAt int64
}

// mayLend reports whether the round should end, to lend the seat to the one
// caller that it has served.
func (k *watch) mayLend() bool {
	if k.served != 1 || k.desk == nil || k.desk.loan.noFuse || k.dev.loop.Naive() || k.desk.loan.paused() {
		return false
	}
	// Loans run the callers one at a time, so together they must fit one thread.
	p, others := &k.lastServed.prompt, int64(k.count.Load())
	return others > 0 && p.score.Load() >= trusted && p.share.Load()*others <= lendShare
}

// paused is for the seat's holder.
func (l *loan) paused() bool {
	until := l.pausedUntil.Load()
	if until != 0 && host.Now() >= until {
		l.pausedUntil.Store(0)
		return false
	}
	return until != 0
}

// leave gives up the seat: as a loan if that is allowed, or else to the waiter
// that has waited longest.
func (k *desk) leave(now int64, lend bool) {
	l := &k.loan
	if lend && l.fuse == nil {
		var err error
		l.fuse, err = host.NewFuse(k.recall)
		l.noFuse = err != nil
	}
	fuse := l.fuse
	if !lend || fuse == nil {
		k.seat <- struct{}{}
		return
	}
	l.lentAt = now
	l.out.Store(true)
	now = host.Now() // from here on, whenever the fuse runs out, it finds the loan
	fuse.Within(now, now+2*promptGap, now+lendFor)
}

// claim takes a seat that is lent.
func (k *desk) claim() bool { return k.loan.out.Load() && k.loan.out.Swap(false) }

func (k *desk) recall() {
	if k.claim() {
		k.loan.pausedUntil.Store(host.Now() + lendPause)
		k.seat <- struct{}{}
	}
}

// beforeSleep keeps the fuse from waking its thread for nothing.
func (l *loan) beforeSleep(now, until int64) {
	switch {
	case l.fuse == nil:
	case until-l.lentAt > 10*lendFor:
		l.fuse.PutOut()
	default:
		l.fuse.Within(now, until+2*promptGap, until+lendFor)
	}
}
