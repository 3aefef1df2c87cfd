package gpu

import (
	"sync"

	"github.com/gpuring/gpuring/internal/swap"
	"github.com/gpuring/gpuring/internal/sys"
)

// Berths.
//
// Even one runnable goroutine makes the scheduler wake a spare thread, which finds
// nothing to do. On many streams that adds 40% to the CPU. So where loans are
// frequent, a lender sleeps in a berth, which is a swap.Cell. When its own turn
// comes, the lender of that moment changes places with it, and the scheduler hears
// of neither.
//
// A guest sees nothing from its berth, so others rouse it: the berth's keeper, a
// goroutine, then takes its place. That is always safe, since the guest goes on to
// wait as any caller does. The seat's holder rouses those whose contexts end. While
// there are guests the loan's fuse is lit, and rouses all when it runs out; so a
// holder that is stuck cannot strand them.
const (
	frequent    = 2 * lendFor // between loans, at most
	maxBerths   = 256
	censusEvery = 2 * lendFor // of the scheduler's processors

	// A guest whose deadline is this near is left to the runtime's timer.
	nearDeadline = 2 * cancelEvery
)

// berth holds a guest, or else its keeper.
type berth struct {
	of   *berths
	cell *swap.Cell
	call chan struct{} // to the keeper, while it is out

	// Under berths.mu.
	guest  guest
	place  int // in berths.taken
	roused bool
	seat   bool // the guest was roused to take it
}

// berths are those of one desk. Only the holder of its seat enters one.
type berths struct {
	// It is held across each swap, and so unlocked by the goroutine that resumes.
	// It is taken after Stream.mu.
	mu          sync.Mutex
	taken, free []*berth
	closed      bool

	// The seat holder's.
	visitedAt  int64
	processors sys.Processors
	censusAt   int64
	crowded    bool
}

// admit reports whether a lender should sleep in a berth. Swaps leave the timers
// and the run queue of their processor to an idle one. With none idle, loans must go
// through the scheduler, which then has no thread to wake anyway.
func (bs *berths) admit(g guest, now, others int64) bool {
	if len(g.waiter.Ch) > 0 || g.stream.prompt.stay.Load() > others*frequent || g.interruptedBy(now+nearDeadline) || !swap.Allowed() {
		return false
	}
	if now-bs.censusAt >= censusEvery {
		bs.censusAt, bs.crowded = now, bs.processors.AllBusy()
	}
	return !bs.crowded
}

// book finds a berth for a lender: the borrower's, if that is in one, or else a free
// one. Unless it returns nil, the caller must go on to sleep, and holds mu till then.
func (bs *berths) book(g guest, borrower *Stream) (b *berth) {
	s := g.stream
	s.mu.Lock() // whoever gives the result later finds s.berth
	defer s.mu.Unlock()
	if len(g.waiter.Ch) > 0 || s.berth.Load() != nil {
		return nil
	}
	bs.mu.Lock()
	if borrower == nil {
		b = bs.vacant()
	} else if in := borrower.berth.Load(); in != nil && in.of == bs && in.holds(borrower) {
		b = in
	}
	if b == nil {
		bs.mu.Unlock()
		return nil
	}
	b.guest = g
	s.berth.Store(b)
	return b
}

// vacant, holds and rouse need berths.mu.

func (bs *berths) vacant() *berth {
	if len(bs.taken) == maxBerths {
		return nil
	}
	b, ok := pop(&bs.free)
	if !ok {
		b = &berth{of: bs, call: make(chan struct{}, 1)}
		b.cell = swap.New(b.keep)
	}
	b.place, bs.taken = len(bs.taken), append(bs.taken, b)
	return b
}

func (b *berth) holds(s *Stream) bool { return b.guest.stream == s && !b.roused }

func (b *berth) rouse() {
	if !b.roused {
		b.roused = true
		b.call <- struct{}{}
	}
}

// sleep follows book, and reports whether the guest has been handed the seat.
func (b *berth) sleep(s *Stream) (seat bool) {
	b.cell.Swap()
	seat, b.seat = b.seat, false
	s.berth.Store(nil)
	b.of.mu.Unlock()
	return seat
}

// keep is the life of the keeper, which begins when the first guest lets it out.
func (b *berth) keep() {
	for bs := b.of; !bs.closed; b.cell.Swap() {
		bs.mu.Unlock()
		<-b.call
		bs.mu.Lock()
		if last, _ := pop(&bs.taken); last != b {
			bs.taken[b.place], last.place = last, b.place
		}
		if b.guest, b.roused = (guest{}), false; bs.closed {
			return
		}
		bs.free = append(bs.free, b)
	}
}

// rouseGuest rouses the stream's caller that is in a berth, if there is one.
func (s *Stream) rouseGuest() {
	if b := s.berth.Load(); b != nil {
		b.of.mu.Lock()
		defer b.of.mu.Unlock()
		if b.holds(s) {
			b.rouse()
		}
	}
}

func (bs *berths) rouseAll() {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	for _, b := range bs.taken {
		b.rouse()
	}
}

// visit is for the seat's holder, which will be away until then. It sees to it that
// no guest's context goes unheeded for more than cancelEvery.
func (bs *berths) visit(now, until int64) {
	if until-bs.visitedAt <= cancelEvery {
		return
	}
	bs.visitedAt = now
	bs.mu.Lock()
	defer bs.mu.Unlock()
	for _, b := range bs.taken {
		if until-now > cancelEvery || b.guest.interruptedBy(now+nearDeadline) {
			b.rouse()
		}
	}
}

// handSeat gives the seat to a guest, if there is one.
func (bs *berths) handSeat() bool {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	for _, b := range bs.taken {
		if !b.roused {
			b.seat = true
			b.rouse()
			return true
		}
	}
	return false
}

// close ends the keepers. It is for the seat's last holder.
func (bs *berths) close() {
	var unlocked sync.WaitGroup
	unlocked.Go(func() {
		bs.mu.Lock()
		defer bs.mu.Unlock()
		bs.closed = true
		for _, b := range bs.taken {
			b.rouse()
		}
		for _, b := range bs.free {
			b.cell.Swap()
		}
	})
	unlocked.Wait()
}
