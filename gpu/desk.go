package gpu

import (
	"slices"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// maxSeats is the most desks of a device, and their number on the naive backend.
const maxSeats = 64

// desk is a watch that callers of Wait run themselves, because waking a
// goroutine from the loop's locked thread takes longer than many a kernel.
//
// The caller that holds the seat sleeps and spins on its own thread, for all the
// desk's lanes. The others are parked: the holder wakes them and yields, so they
// run on its thread at once. When its own wait ends, it passes the seat on.
// Prompt callers take short cuts: see lend.go and berth.go.
type desk struct {
	watch
	ownAlarm loop.Alarm
	seat     chan struct{} // holds one token while the seat is free
	loan     loan
	berths   berths
	ear      ear

	// Method values, made once.
	nextFn  func() int64
	sleepFn func(int64, bool)
}

func newDesk(d *Device) (*desk, error) {
	waker, err := sys.NewWaker()
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "making an eventfd to wait on: %w", err)
	}
	k := &desk{seat: make(chan struct{}, 1)}
	k.ownAlarm.Waker = waker
	if err := k.init(d, &k.ownAlarm); err != nil {
		waker.Close()
		return nil, err
	}
	k.desk = k
	k.seat <- struct{}{}
	k.sleepFn = func(ns int64, handoff bool) { waker.Sleep(ns, handoff) }
	k.nextFn = func() int64 {
		if k.poked.Load() {
			return 0
		}
		return k.dueAt()
	}
	return k, nil
}

func (k *desk) close() {
	<-k.seat
	if k.loan.fuse != nil {
		k.loan.fuse.Close()
	}
	k.berths.close()
	k.ear.close()
	k.closeBell()
	k.ownAlarm.Waker.Close()
}

// allDesks returns the desks, and once the device has failed, all there will be.
func (d *Device) allDesks() []*desk {
	d.mu.Lock()
	defer d.mu.Unlock()
	return *d.desks.Load()
}

// pickDesk returns the desk for one more stream. A few streams get one each,
// which is the most prompt. More share one, so that they share wake-ups.
func (d *Device) pickDesk() (*desk, error) {
	desks := *d.desks.Load()
	var least *desk
	for _, k := range desks {
		if n := k.count.Load(); n >= 2 && !d.loop.Naive() || k.loan.borrower.Load() != nil {
			return k, nil
		} else if least == nil || n < least.count.Load() {
			least = k
		}
	}
	if least != nil && (least.count.Load() == 0 || len(desks) >= d.options.Seats) {
		return least, nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if desks = *d.desks.Load(); len(desks) >= d.options.Seats {
		return desks[0], nil
	}
	if err := d.Err(); err != nil {
		return nil, err
	}
	k, err := newDesk(d)
	if err == nil {
		more := append(slices.Clone(desks), k)
		d.desks.Store(&more)
	}
	return k, err
}

// sit is for a caller that has taken the seat. It returns once that is given up,
// and the caller is in no berth. It reports whether the caller's context has ended.
func (k *desk) sit(g guest) (interrupted bool) {
	for {
		if lend, interrupted := k.lead(g); !lend || !k.lend(g) {
			return interrupted
		}
	}
}

// lead runs the desk until the caller has its result, the seat is to be lent, or
// its context ends. It passes the seat on unless that is to be lent.
func (k *desk) lead(g guest) (lend, interrupted bool) {
	seated.Add(1)
	k.leading.Store(g.stream)
	now := sys.Now()
	k.alarm.Worked(now)
	defer func() {
		k.leading.Store(nil)
		seated.Add(-1)
		if !lend {
			k.pass()
		}
	}()

	for ; ; now = sys.Now() {
		if k.poked.Load() {
			k.poked.Store(false)
		}
		k.served = 0
		k.round(now, false)
		switch ended := len(g.waiter.Ch) > 0; {
		case ended && k.lastServed != g.stream:
			return false, false // two are runnable anyway
		case k.mayLend():
			return true, false
		case ended:
			return false, false
		case g.interruptedBy(now):
			return false, true
		case k.served > 0:
			k.rouseServed()
			k.alarm.Yield(now)
			continue
		}
		k.loan.busy = 0
		until := min(k.dueAt(), g.deadline)
		if g.done != nil && until-now > cancelEvery && !k.ear.hears(g.done, &k.watch, now) {
			until = now + cancelEvery
		}
		if until > now {
			k.berths.visit(now, until)
			k.beforeSleep(now, until)
			k.alarm.Sleep(sys.Now(), until, k.nextFn, k.sleepFn)
		}
	}
}

// pass gives the seat to a caller in a berth, or else to the one parked longest.
func (k *desk) pass() {
	k.rouseServed()
	if !k.berths.handSeat() {
		k.seat <- struct{}{}
	}
}

// rouseServed is for a round that has ended in no loan.
func (k *desk) rouseServed() {
	if s := k.unroused; s != nil {
		k.unroused = nil
		s.rouseGuest()
	}
}
