package gpu

import (
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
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
// If it does not return, a fuse hands the seat to another waiter. That stream
// loses much of its trust, and the desk pauses its loans, since callers tend to
// leave together and each would cost the others a fuse. Staying away without the
// seat delays nobody, and costs less trust.
//
// Callers that are not lent the seat contend for the driver, and so look slower
// than they would be with it. Hence they are judged by their better returns, and
// the desk finds out by trying whether they all fit its thread.
const (
	promptGap = int64(60 * time.Microsecond)  // between two waits of a prompt caller
	lendFor   = int64(500 * time.Microsecond) // the longest that the seat stays empty
	lendPause = 10 * lendFor                  // after a recall; doubled if the next comes soon
	mostPause = 32 * lendPause
	trusted   = int32(8)    // prompt returns that earn a loan, or make up for staying away once
	forfeit   = 4 * trusted // and for a recall
	lapsBusy  = 4           // so many loans to each caller, with never an idle round, are too much for one thread
)

// promptness is how soon the callers of one stream come back to Wait.
type promptness struct {
	arrivedAt atomic.Int64
	leftAt    atomic.Int64
	gap       atomic.Int64 // falls quickly and rises slowly
	stay      atomic.Int64 // the length of a wait, smoothed
	score     atomic.Int32
}

func (p *promptness) arrive(now int64) {
	arrived, left := p.arrivedAt.Swap(now), p.leftAt.Swap(0)
	if left == 0 {
		return
	}
	away, gap, stay := now-left, p.gap.Load(), p.stay.Load()
	if away < gap {
		p.gap.Store((gap + away) / 2)
	} else {
		p.gap.Store(gap + min(away-gap, promptGap)/16)
	}
	p.stay.Store(stay + (left-arrived-stay)/4)
	change := int32(1)
	if away > lendFor/2 {
		change = -trusted
	} else if away > 2*promptGap {
		change = -trusted / 2
	}
	p.rate(change)
}

func (p *promptness) rate(change int32) {
	p.score.Store(min(max(p.score.Load()+change, -forfeit), 2*forfeit))
}

// fits reports whether so many others like these callers could take turns with
// them on one thread.
func (p *promptness) fits(others int64) bool {
	gap := p.gap.Load()
	return p.score.Load() >= trusted && gap <= promptGap && gap*others <= p.stay.Load()
}

// loan is the state of a desk's seat while it is lent.
type loan struct {
	borrower    atomic.Pointer[promptness] // nil unless the seat is lent
	pausedUntil atomic.Int64               // 0 if there is no pause

	// The seat holder's.
	fuse              *sys.Fuse // made for the first loan
	noFuse            bool
	lentAt            int64
	busy              int32 // loans since the last idle round
	busySince         int64
	recalledAt, pause int64 // the last recall, and the pause that it began
}

// mayLend reports whether the round should end, to lend the seat to the one
// caller that it has served.
func (k *watch) mayLend() bool {
	if k.served != 1 || k.desk == nil || k.desk.loan.noFuse || k.dev.loop.Naive() || k.desk.loan.paused() {
		return false
	}
	others := int64(k.count.Load())
	return others > 0 && k.lastServed.prompt.fits(others)
}

// count notes a loan, and pauses further ones if the callers keep the thread
// from ever catching up. The pause is long beside the time that this took to see.
func (l *loan) count(now int64, callers int32) {
	if l.busy++; l.busy == 1 {
		l.busySince = now
	} else if l.busy > lapsBusy*callers {
		l.busy = 0
		l.pausedUntil.Store(now + min(8*(now-l.busySince), 40*lendPause))
	}
}

// recalled pauses loans. Each recall has held up the other waiters, so where they
// keep coming the pauses grow.
func (l *loan) recalled(now int64) {
	if now-l.recalledAt < 2*l.pause {
		l.pause = min(2*l.pause, mostPause)
	} else {
		l.pause = lendPause
	}
	l.recalledAt = now
	l.pausedUntil.Store(now + l.pause)
}

// paused is for the seat's holder.
func (l *loan) paused() bool {
	until := l.pausedUntil.Load()
	if until != 0 && sys.Now() >= until {
		l.pausedUntil.Store(0)
		return false
	}
	return until != 0
}

// lend lends the seat to the caller that was just served. The lender may then
// sleep in a berth; lend reports whether it has been handed the seat there.
func (k *desk) lend(g guest) (seat bool) {
	l := &k.loan
	if l.fuse == nil {
		var err error
		if l.fuse, err = sys.NewFuse(k.recall); err != nil {
			l.noFuse = true
			k.pass()
			return false
		}
	}
	now, others, unroused := sys.Now(), k.count.Load(), k.unroused
	k.unroused, l.lentAt = nil, now
	l.count(now, others+1)
	k.berths.visit(now, now+lendFor)

	var b *berth
	if k.berths.admit(g, now, int64(others)) {
		b = k.berths.book(g, unroused)
	}
	fuse := l.fuse
	l.borrower.Store(&k.lastServed.prompt)
	now = sys.Now() // from here on, whenever the fuse runs out, it finds the loan
	fuse.Within(now, now+2*promptGap, now+lendFor)
	if b != nil {
		return b.sleep(g.stream)
	}
	if unroused != nil {
		unroused.rouseGuest()
	}
	return false
}

// claim takes a seat that is lent.
func (k *desk) claim() bool { return k.loan.borrower.Load() != nil && k.loan.borrower.Swap(nil) != nil }

func (k *desk) recall() {
	if borrower := k.loan.borrower.Swap(nil); borrower != nil {
		borrower.rate(-forfeit)
		k.loan.recalled(sys.Now())
		k.seat <- struct{}{}
	}
	k.berths.rouseAll()
}

// beforeSleep keeps the fuse from waking its thread for nothing.
func (k *desk) beforeSleep(now, until int64) {
	switch l := &k.loan; {
	case l.fuse == nil:
	case until-l.lentAt > 10*lendFor:
		k.berths.rouseAll()
		l.fuse.PutOut()
	default:
		l.fuse.Within(now, until+2*promptGap, until+lendFor)
	}
}
