package wait

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// MaxSeats is the most seats in one group, each of which can take a thread.
const MaxSeats = 64

// occupiedSeats counts the seats that have callers, over all devices.
var occupiedSeats atomic.Int32

// Seated returns that count.
func Seated() int { return int(occupiedSeats.Load()) }

// seat is a poll set that blocked callers run themselves, because waking a
// goroutine from the loop's locked thread takes longer than many a kernel.
//
// One of its callers, the leader, sleeps and looks on its own thread for all of
// them. The others are parked. The leader wakes them and yields, so they run on its
// thread at once.
type seat struct {
	pollSet
	ownAlarm loop.Alarm
	occupied sync.WaitGroup

	// These change under mu. With callers that wait and no leader, the seat is lent.
	callers []*blockedCaller
	size    atomic.Int32 // len(callers)
	leader  atomic.Pointer[blockedCaller]

	loan     loan
	listener cancelListener // the leader's
}

// seatGroup is the seats for one kind of caller. They are made as needed.
type seatGroup struct {
	seats atomic.Pointer[[]*seat] // replaced under Group.mu
}

func (sg *seatGroup) all() []*seat {
	if seats := sg.seats.Load(); seats != nil {
		return *seats
	}
	return nil
}

// allSeats returns the seats, and once every track has failed, all there will be.
func (g *Group) allSeats() []*seat {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Concat(g.sharedSeats.all(), g.ownSeats.all())
}

// seatFor puts c in a seat. It needs Track.mu.
func (t *Track) seatFor(c *blockedCaller, now int64) (*seat, error) {
	g := t.group
	if cursor := &t.cursors[bySeat]; cursor.waits > 0 {
		cursor.set.seat.join(c, false)
		return cursor.set.seat, nil
	}
	// Parking a caller that is locked to its thread would free no thread.
	if t.habits.ownsThread(now) && !g.seatsGiven || g.Loop.Naive() {
		return g.ownSeats.join(c, MaxSeats)
	}
	// A few streams get a seat each, which is the most prompt. More share one, and
	// so share its wake-ups. But first, a seat that is lent waits for this caller.
	shared := g.sharedSeats.all()
	i := slices.IndexFunc(shared, func(k *seat) bool { return k.size.Load() > 0 && k.leader.Load() == nil })
	if i < 0 {
		i = slices.IndexFunc(shared, func(k *seat) bool { return k.count.Load() >= 2 })
	}
	if i >= 0 {
		shared[i].join(c, false)
		return shared[i], nil
	}
	return g.sharedSeats.join(c, g.Seats)
}

// join puts c in an empty seat, or with so many taken, in the least crowded.
func (sg *seatGroup) join(c *blockedCaller, limit int) (*seat, error) {
	for {
		seats := sg.all()
		var least *seat
		for i := range seats {
			k := seats[(i+c.track.ID)%len(seats)] // a stream tends to keep its seat
			if k.size.Load() == 0 && k.join(c, true) {
				return k, nil
			}
			if least == nil || k.size.Load() < least.size.Load() {
				least = k
			}
		}
		if len(seats) >= limit {
			least.join(c, false)
			return least, nil
		}
		if err := sg.grow(c.track.group, len(seats)); err != nil {
			return nil, err
		}
	}
}

// grow adds a seat, unless the group has grown from that size already.
func (sg *seatGroup) grow(g *Group, size int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(sg.all()) > size {
		return nil
	}
	waker, err := sys.NewWaker()
	if err != nil {
		return errs.New(gpuring.ErrIO, "making an eventfd to wait on: %w", err)
	}
	k := new(seat)
	k.ownAlarm.Waker = waker
	if err := k.init(g, &k.ownAlarm); err != nil {
		waker.Close()
		return err
	}
	k.kind, k.seat = bySeat, k
	sg.seats.Store(new(append(slices.Clone(sg.all()), k)))
	return nil
}

// join adds a caller, which leads if nobody does.
func (k *seat) join(c *blockedCaller, onlyIfEmpty bool) (joined bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.callers) == 0 {
		k.occupied.Add(1)
		occupiedSeats.Add(1)
	} else if onlyIfEmpty {
		return false
	}
	c.place, k.callers = len(k.callers), append(k.callers, c)
	k.size.Add(1)
	k.leader.CompareAndSwap(nil, c)
	return true
}

// leave takes a caller out, and finds another leader if it was that.
func (k *seat) leave(c *blockedCaller) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if last, _ := Pop(&k.callers); last != c {
		k.callers[c.place], last.place = last, c.place
	}
	if k.leader.Load() == c {
		k.appoint()
	}
	if k.size.Add(-1) == 0 {
		occupiedSeats.Add(-1)
		k.occupied.Done()
	}
}

// appoint makes the newest caller that still waits the leader, since its wait is
// likely to end last. It reports whether there is one. It needs mu.
func (k *seat) appoint() bool {
	for _, c := range slices.Backward(k.callers) {
		if !c.ended.Load() {
			k.leader.Store(c)
			signal(c.wake)
			return true
		}
	}
	k.leader.Store(nil)
	return false
}

// close is for a failed group, whose callers all have their results.
func (k *seat) close() {
	k.occupied.Wait()
	if k.loan.timer != nil {
		k.loan.timer.Close()
	}
	k.listener.close()
	k.closeBell()
	k.ownAlarm.Waker.Close()
}
