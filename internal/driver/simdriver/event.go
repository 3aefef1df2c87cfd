package simdriver

import (
	"encoding/binary"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// event is a position in a stream: its slot, and above that the number of
// operations that must retire. So a plain record queues nothing, and any number
// of them finish at once. The zero position is always done.
type event struct {
	position atomic.Uint64
	kind     atomic.Int32 // 1 + its driver.EventKind, or 0 if it is not live
}

func (e *event) is(kind driver.EventKind) bool { return e.kind.Load() == int32(kind)+1 }

func (s *stream) position(count uint64) uint64 { return count<<slotBits | uint64(s.index) }

func (d *Driver) locate(e *event) (s *stream, count uint64) {
	position := e.position.Load()
	return d.streams.at(uintptr(position & slotMask)), position >> slotBits
}

func (d *Driver) event(call string, handle driver.Event) (*event, error) {
	if e := d.events.at(uintptr(handle - 1)); e != nil && e.kind.Load() != 0 {
		return e, nil
	}
	return nil, refuse(call, invalidHandle, "no event %#x", handle)
}

// NewEvent makes an event, which is done until it is recorded.
func (d *Driver) NewEvent(kind driver.EventKind) (driver.Event, error) {
	if err := d.enter("NewEvent"); err != nil {
		return 0, err
	}
	if kind < driver.PlainEvent || kind > driver.TimingEvent {
		return 0, invalid("NewEvent", "no event kind %d", kind)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var index uint32
	if last := len(d.oldEvents) - 1; last >= 0 {
		index, d.oldEvents = d.oldEvents[last], d.oldEvents[:last]
	} else {
		_, index = d.events.add()
	}
	d.events.at(uintptr(index)).kind.Store(int32(kind) + 1)
	d.liveEvents++
	return driver.Event(index + 1), nil
}

// DestroyEvent returns at once, even if the event is pending.
func (d *Driver) DestroyEvent(handle driver.Event) error {
	return d.release("DestroyEvent", func() error {
		e, err := d.event("DestroyEvent", handle)
		if err != nil {
			return err
		}
		e.kind.Store(0)
		e.position.Store(0)
		delete(d.stamps, e)
		d.oldEvents = append(d.oldEvents, uint32(handle-1))
		d.liveEvents--
		return nil
	})
}

// Record records an event and, if word is not 0, queues a store after it.
func (d *Driver) Record(handle driver.Stream, eventHandle driver.Event, word, value uint64) error {
	s, err := d.submitTo("Record", handle)
	if err != nil {
		return err
	}
	e, err := d.event("Record", eventHandle)
	if err != nil {
		return err
	}
	if s.capturing.Load() {
		return capturing("Record")
	}
	if s.whole.Load() {
		if err := d.followAll(s); err != nil {
			return err
		}
	}
	if e.is(driver.TimingEvent) {
		d.mu.Lock()
		position := s.position(s.queued.Load() + 1)
		e.position.Store(position)
		delete(d.stamps, e)
		d.enqueue(s, op{kind: opStamp, a: position, ref: e})
		d.unlock()
	} else if position := s.position(s.queued.Load()); e.position.Load() != position {
		e.position.Store(position)
	}
	if word == 0 {
		return nil
	}
	if delay, drop := d.fate(false); !drop {
		d.mu.Lock()
		d.enqueue(s, op{kind: opWord, a: word, b: value, c: delay})
		d.unlock()
	}
	return nil
}

// followAll makes s wait for the work of every other stream.
func (d *Driver) followAll(s *stream) error {
	d.mu.Lock()
	defer d.unlock()
	for other := range d.streams.all {
		if other.capturing.Load() {
			return errs.New(gpuring.ErrCapturing, "Record: a stream of the device is capturing a graph")
		}
	}
	for other := range d.streams.all {
		if count := other.queued.Load(); other != s && other.retired.Load() < count {
			d.enqueue(s, op{kind: opWait, a: count, ref: other})
		}
	}
	return nil
}

// After makes a stream wait for an event. A capturing stream gives ErrCapturing.
func (d *Driver) After(handle driver.Stream, eventHandle driver.Event) error {
	s, err := d.submitTo("After", handle)
	if err != nil {
		return err
	}
	e, err := d.event("After", eventHandle)
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.unlock()
	if s.capturing.Load() {
		return capturing("After")
	}
	other, count := d.locate(e)
	d.enqueue(s, op{kind: opWait, a: count, ref: other})
	return nil
}

func (d *Driver) fate(bell bool) (delay uint64, drop bool) {
	fn := d.signals.Load()
	if fn == nil {
		return 0, false
	}
	late, drop := (*fn)(bell)
	return uint64(max(late, 0)), drop
}

// Query reports whether an event is done. It never waits for a Go function.
func (d *Driver) Query(handle driver.Event) (bool, error) {
	if err := d.enter("Query"); err != nil {
		return false, err
	}
	e, err := d.event("Query", handle)
	if err != nil {
		return false, err
	}
	s, count := d.locate(e)
	return d.reached("Query", s, count)
}

// SyncEvent sleeps on a blocking event, and spins on any other.
func (d *Driver) SyncEvent(handle driver.Event) error {
	if err := d.enter("SyncEvent"); err != nil {
		return err
	}
	e, err := d.event("SyncEvent", handle)
	if err != nil {
		return err
	}
	s, count := d.locate(e)
	if !e.is(driver.BlockingEvent) {
		return d.spin("SyncEvent", s, count)
	}
	if done, err := d.reached("SyncEvent", s, count); done || err != nil {
		return err
	}
	wake := d.watch(s, count)
	<-wake
	d.mu.Lock()
	d.spareWakes = append(d.spareWakes, wake)
	d.unlock()
	return d.health("SyncEvent")
}

// Elapsed is the time between two finished timing events, exact to the
// nanosecond however late they were looked at.
func (d *Driver) Elapsed(from, to driver.Event) (time.Duration, error) {
	if err := d.enter("Elapsed"); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.unlock()
	var times [2]int64
	for i, handle := range [...]driver.Event{from, to} {
		e, err := d.event("Elapsed", handle)
		if err != nil {
			return 0, err
		}
		s, count := d.locate(e)
		if !e.is(driver.TimingEvent) || count == 0 {
			return 0, refuse("Elapsed", invalidHandle, "event %#x is no recorded timing event", handle)
		}
		d.catchUp(s, d.now())
		var done bool
		if times[i], done = d.stamps[e]; !done {
			return 0, refuse("Elapsed", notReady, "event %#x is pending", handle)
		}
	}
	return time.Duration(times[1] - times[0]), nil
}

type bell struct {
	rung atomic.Bool
	mu   sync.Mutex // keeps a write from outliving Close
	fd   int
}

func (b *bell) Take() bool { return b.rung.Swap(false) }

func (b *bell) Close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fd = -1
}

var one = binary.NativeEndian.AppendUint64(nil, 1)

func (b *bell) ring() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.fd >= 0 && !b.rung.Swap(true) {
		_, _ = unix.Write(b.fd, one) // a full counter is a wake-up already
	}
}

// NewBell makes a bell, on a lost device too.
func (d *Driver) NewBell(eventFD int) (driver.Bell, error) {
	if err := d.intercepted("NewBell"); err != nil {
		return nil, err
	}
	if eventFD < 0 {
		return nil, invalid("NewBell", "no descriptor %d", eventFD)
	}
	return &bell{fd: eventFD}, nil
}

// Ring queues a callback that rings b, after an event if one is given. A
// capturing stream gives ErrCapturing.
func (d *Driver) Ring(handle driver.Stream, after driver.Event, b driver.Bell) error {
	s, err := d.submitTo("Ring", handle)
	if err != nil {
		return err
	}
	if _, ok := b.(*bell); !ok {
		return invalid("Ring", "the bell is not a simulated device's")
	}
	ops := make([]op, 0, 2)
	if after != 0 {
		e, err := d.event("Ring", after)
		if err != nil {
			return err
		}
		other, count := d.locate(e)
		ops = append(ops, op{kind: opWait, a: count, ref: other})
	}
	if s.capturing.Load() {
		return capturing("Ring")
	}
	if delay, drop := d.fate(true); !drop {
		ops = append(ops, op{kind: opBell, c: delay, ref: b})
	}
	d.mu.Lock()
	defer d.unlock()
	d.enqueue(s, ops...)
	return nil
}
