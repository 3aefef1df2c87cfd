package wait

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/timerwheel"
)

// pollSet is the tracks of one group that one thread looks at: the loop, or the
// leader of a seat.
type pollSet struct {
	group   *Group
	kind    int
	seat    *seat // nil for the loop's
	alarm   *loop.Alarm
	bell    driver.Bell // writes the alarm's eventfd
	unheard *sys.Waker  // or this one, if the alarm has none
	belled  atomic.Bool // the bell has been used
	next    atomic.Int64
	count   atomic.Int32 // len(cursors)

	mu      sync.Mutex
	cursors []*cursor
	wheel   timerwheel.Wheel[*cursor]

	// The thread's.
	due         []*cursor      // taken from the wheel
	looked      int            // those after so many are still owed a look
	behindSince int64          // when they were taken
	served      int            // waits that this round has ended
	borrower    *blockedCaller // the one of them, if the seat should be lent to it
	eagerAt     int64
	retryAt     int64 // the driver seemed stuck, so no look is due before this
	rang        bool  // a bell was taken, and its looks are still owed
}

func (k *pollSet) init(g *Group, alarm *loop.Alarm) (err error) {
	k.group, k.alarm = g, alarm
	k.next.Store(sys.Never)
	if g.NewBell == nil {
		return nil
	}
	waker := alarm.Waker
	if waker == nil { // a virtual or naive loop never sleeps, but a bell must write somewhere
		if waker, err = sys.NewWaker(); err != nil {
			return errs.New(gpuring.ErrIO, "making an eventfd for the bell: %w", err)
		}
		k.unheard = waker
	}
	if k.bell, err = g.NewBell(waker.FD()); err != nil && k.unheard != nil {
		k.unheard.Close()
	}
	return err
}

func (k *pollSet) closeBell() {
	if k.bell != nil {
		k.bell.Close()
	}
	if k.unheard != nil {
		k.unheard.Close()
	}
}

// schedule has the cursor looked at then. It needs the cursor's Track.mu.
func (k *pollSet) schedule(c *cursor, at int64) {
	k.mu.Lock()
	if c.member == 0 {
		k.cursors = append(k.cursors, c)
		c.member = len(k.cursors)
		k.count.Store(int32(len(k.cursors)))
	}
	c.from, c.to = sys.Never, 0
	if c.begun {
		c.from, c.to = c.wait.Expected()
	}
	k.wheel.Set(&c.timer, loop.TickPassed(at))
	if at < k.next.Load() {
		k.next.Store(loop.NextOf(&k.wheel))
	}
	k.mu.Unlock()
	k.alarm.RingBy(at)
}

// remove needs the cursor's Track.mu.
func (k *pollSet) remove(c *cursor) {
	k.mu.Lock()
	if c.member != 0 {
		last, _ := Pop(&k.cursors)
		if last != c {
			k.cursors[c.member-1], last.member = last, c.member
		}
		c.member = 0
		k.count.Store(int32(len(k.cursors)))
		if k.wheel.Cancel(&c.timer) {
			k.next.Store(loop.NextOf(&k.wheel))
		}
	}
	k.mu.Unlock()
}

func (k *pollSet) all() []*cursor {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.cursors)
}

// eagerEvery is the least time, for each cursor, between two looks at all cursors.
const eagerEvery = int64(5 * time.Microsecond)

// round looks at the cursors that are due. After a bell, or if eager, all are.
func (k *pollSet) round(now int64, eager bool) {
	k.served, k.borrower = 0, nil
	rang := k.belled.Load() && k.bell.Take() || k.rang
	if eager = eager && now >= k.eagerAt && k.count.Load() > 0 && k.looked == len(k.due); eager {
		k.eagerAt = now + int64(k.count.Load())*eagerEvery
	}
	if !rang && !eager && k.dueAt() > now {
		return
	}
	g := k.group
	slot, ok := 0, false
	if !g.Loop.Virtual() && g.Limiter.Oldest(QuerySlots, now) >= WaitDoubt {
		if !g.alone.Load() { // this thread has more to lose by hanging
			go g.Alone(g.catchUp)
		}
	} else {
		slot, ok = g.Limiter.Enter(QuerySlots, now)
	}
	if k.rang = rang && !ok; !ok {
		if k.retryAt = now + limiterRetry; k.count.Load() == 0 {
			k.looked, k.rang = len(k.due), false
		}
		return
	}
	defer g.Limiter.Leave(slot)

	if rang || eager || k.looked == len(k.due) {
		k.takeDue(now, rang || eager)
	}
	for ; k.looked < len(k.due) && (rang || k.served < roundBatch && k.borrower == nil); k.looked++ {
		if k.looked%8 == 7 {
			now = g.Loop.Now()
		}
		k.due[k.looked].look(now, k, rang)
	}
	if k.served != 1 {
		k.borrower = nil // several callers are runnable anyway
	}
}

// limiterRetry is how long a set's thread sleeps while it keeps out of a stuck driver.
const limiterRetry = int64(time.Millisecond)

// roundBatch ends a round early, so that the waits it has ended run soon, and
// while their memory is in the cache.
const roundBatch = 256

// dueAt returns when the thread next has a cursor to look at.
func (k *pollSet) dueAt() int64 {
	if k.looked < len(k.due) || k.rang {
		return k.retryAt
	}
	return max(k.next.Load(), k.retryAt)
}

func (k *pollSet) takeDue(now int64, all bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.due, k.looked, k.behindSince = k.due[:0], 0, now
	if all {
		k.due = append(k.due, k.cursors...)
		for _, c := range k.due {
			k.wheel.Cancel(&c.timer)
		}
	}
	for t := k.wheel.Pop(loop.TickPassed(now)); t != nil; t = k.wheel.Pop(loop.TickPassed(now)) {
		k.due = append(k.due, t.Value)
	}
	k.next.Store(loop.NextOf(&k.wheel))
}

func (k *pollSet) conditions(fed bool) predict.Conditions {
	g := k.group
	c := predict.Conditions{Streams: max(int(k.count.Load()), 1), Fed: fed, MaySpin: true}
	if !g.Loop.Virtual() {
		c.Lateness, c.Turnover = &loop.Lateness, loop.Turnover
		c.MaySpin = g.cpus >= 1.5 && float64(Seated()) <= max(g.cpus/2, 1)
	}
	return c
}

// mayBlock reports whether the thread may enter a query of t that blocks, since it keeps
// no deadline for another track.
func (k *pollSet) mayBlock(t *Track) bool {
	if k.seat == nil {
		return k.group.Loop.Virtual()
	}
	leader := k.seat.leader.Load()
	return leader != nil && (leader.track == t || leader.deadline == sys.Never)
}

// mayPark reports whether the thread has nothing else to look at.
func (k *pollSet) mayPark() bool { return k.count.Load() == 1 && !k.group.Loop.Virtual() }

// sharp is the widest span of expected ends that filler is held back for.
const sharp = int64(250 * time.Microsecond)

// expected returns when the first of the watched marks should end.
func (k *pollSet) expected(now int64) int64 {
	first := int64(sys.Never)
	if k.count.Load() == 0 {
		return first
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, c := range k.cursors {
		if now < c.to && c.to-c.from <= sharp {
			first = min(first, max(c.from, now))
		}
	}
	return first
}
