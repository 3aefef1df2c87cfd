package gpu

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/timerwheel"
)

// watch is the lanes of one device that one thread looks after: the loop, or
// the holder of a desk's seat.
type watch struct {
	dev     *Device
	desk    *desk // nil for the loop's
	alarm   *loop.Alarm
	bell    driver.Bell // writes the alarm's eventfd
	unheard *sys.Waker  // or this one, if the alarm has none
	belled  atomic.Bool // the bell has been used
	next    atomic.Int64
	count   atomic.Int32           // len(lanes)
	leading atomic.Pointer[Stream] // what the seat's holder itself waits for
	poked   atomic.Bool            // the seat's holder may have its result

	mu    sync.Mutex
	lanes []*lane
	wheel timerwheel.Wheel[*lane]

	// The thread's.
	due        []*lane // taken from the wheel; those from cursor on are still owed a look
	cursor     int
	served     int // waiters that it has given results
	lastServed *Stream
	unroused   *Stream // it was served in a berth, and may be lent the seat there
	eagerAt    int64
	retryAt    int64 // the gate was full, so no look is due before this
	rang       bool  // a bell was taken, and its looks are still owed
}

func (k *watch) init(d *Device, alarm *loop.Alarm) (err error) {
	k.dev, k.alarm = d, alarm
	k.next.Store(sys.Never)
	if !d.info.Bells {
		return nil
	}
	waker := alarm.Waker
	if waker == nil { // a virtual or naive loop never sleeps, but a bell must write somewhere
		if waker, err = sys.NewWaker(); err != nil {
			return errs.New(gpuring.ErrIO, "making an eventfd for the bell: %w", err)
		}
		k.unheard = waker
	}
	if k.bell, err = d.driver.NewBell(waker.FD()); err != nil && k.unheard != nil {
		k.unheard.Close()
	}
	return err
}

func (k *watch) closeBell() {
	if k.bell != nil {
		k.bell.Close()
	}
	if k.unheard != nil {
		k.unheard.Close()
	}
}

// schedule has the lane looked at then. It needs the lane's Stream.mu.
func (k *watch) schedule(ln *lane, at int64) {
	k.mu.Lock()
	if ln.member == 0 {
		k.lanes = append(k.lanes, ln)
		ln.member = len(k.lanes)
		k.count.Store(int32(len(k.lanes)))
	}
	ln.from, ln.to = sys.Never, 0
	if ln.begun {
		ln.from, ln.to = ln.wait.Expected()
	}
	k.wheel.Set(&ln.timer, loop.TickPassed(at))
	if at < k.next.Load() {
		k.next.Store(loop.NextOf(&k.wheel))
	}
	k.mu.Unlock()
	k.alarm.RingBy(at)
}

// remove needs the lane's Stream.mu.
func (k *watch) remove(ln *lane) {
	k.mu.Lock()
	if ln.member != 0 {
		last, _ := pop(&k.lanes)
		if last != ln {
			k.lanes[ln.member-1], last.member = last, ln.member
		}
		ln.member = 0
		k.count.Store(int32(len(k.lanes)))
		if k.wheel.Cancel(&ln.timer) {
			k.next.Store(loop.NextOf(&k.wheel))
		}
	}
	k.mu.Unlock()
}

func (k *watch) poke() {
	k.poked.Store(true)
	k.alarm.RingBy(0)
}

// eagerEvery is the least time, for each lane, between two looks at all lanes.
const eagerEvery = int64(5 * time.Microsecond)

// round looks at the lanes that are due. After a bell, or if eager, all are.
func (k *watch) round(now int64, eager bool) {
	rang := k.belled.Load() && k.bell.Take() || k.rang
	if eager = eager && now >= k.eagerAt && k.count.Load() > 0 && k.cursor == len(k.due); eager {
		k.eagerAt = now + int64(k.count.Load())*eagerEvery
	}
	if !rang && !eager && k.dueAt() > now {
		return
	}
	d := k.dev
	slot, ok := d.gate.enter(querySlots, now)
	if k.rang = rang && !ok; !ok {
		if k.retryAt = now + gateRetry; d.Err() != nil { // no lane has a waiter left
			k.cursor, k.rang = len(k.due), false
		}
		return
	}
	defer d.gate.leave(slot)

	if rang || eager || k.cursor == len(k.due) {
		k.takeDue(now, rang || eager)
	}
	for k.served = 0; k.cursor < len(k.due) && (rang || k.served < roundBatch && !k.mayLend()); k.cursor++ {
		if k.cursor%8 == 7 {
			now = d.loop.Now()
		}
		k.due[k.cursor].look(now, k, rang)
	}
}

// gateRetry is how long a watch sleeps when a stuck driver holds every slot.
const gateRetry = int64(time.Millisecond)

// roundBatch ends a round early, so that the waiters it has served run soon, and
// while their memory is in the cache.
const roundBatch = 256

// dueAt returns when the thread next has a lane to look at.
func (k *watch) dueAt() int64 {
	if k.cursor < len(k.due) || k.rang {
		return k.retryAt
	}
	return max(k.next.Load(), k.retryAt)
}

func (k *watch) takeDue(now int64, all bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.due, k.cursor = k.due[:0], 0
	if all {
		k.due = append(k.due, k.lanes...)
		for _, ln := range k.due {
			k.wheel.Cancel(&ln.timer)
		}
	}
	for t := k.wheel.Pop(loop.TickPassed(now)); t != nil; t = k.wheel.Pop(loop.TickPassed(now)) {
		k.due = append(k.due, t.Value)
	}
	k.next.Store(loop.NextOf(&k.wheel))
}

// mayPark reports whether the thread has nothing else to look at.
func (k *watch) mayPark() bool { return k.count.Load() == 1 && !k.dev.loop.Virtual() }

// sharp is the widest span of expected ends that filler is held back for.
const sharp = int64(250 * time.Microsecond)

// expected returns when the first of the watched marks should end.
func (k *watch) expected(now int64) int64 {
	first := int64(sys.Never)
	if k.count.Load() == 0 {
		return first
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, ln := range k.lanes {
		if now < ln.to && ln.to-ln.from <= sharp {
			first = min(first, max(ln.from, now))
		}
	}
	return first
}
