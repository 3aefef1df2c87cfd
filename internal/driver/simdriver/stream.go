package simdriver

import (
	"runtime"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// A stream's handle is its device's serial number, how often its slot was used,
// and the slot, in fields of slotBits each. So stale and foreign ones are told.
const (
	slotBits = 20
	slotMask = 1<<slotBits - 1
)

const (
	defaultStream   driver.Stream = 1
	perThreadStream uintptr       = 2
)

func (d *Driver) lookup(handle driver.Stream) *stream {
	if handle <= defaultStream {
		return d.streams.at(0)
	}
	if s := d.streams.at(uintptr(handle) & slotMask); s != nil && s.handle.Load() == uintptr(handle) {
		return s
	}
	return nil
}

func (d *Driver) stream(call string, handle driver.Stream) (*stream, error) {
	if s := d.lookup(handle); s != nil {
		return s, nil
	}
	return nil, refuse(call, invalidHandle, "no stream %#x", handle)
}

func (d *Driver) addStream() *stream {
	s, index := d.streams.add()
	s.index = index
	s.due.Store(sys.Never)
	return s
}

// reuseStream returns a destroyed stream that has drained, or nil.
func (d *Driver) reuseStream() *stream {
	if len(d.oldStreams) == 0 {
		return nil
	}
	s := d.oldStreams[0]
	d.oldStreams = d.oldStreams[1:]
	d.catchUp(s, d.now())
	if s.head == nil && (s.late == nil || s.late.head == nil) {
		return s
	}
	d.oldStreams = append(d.oldStreams, s)
	return nil
}

// NewStream makes a stream.
func (d *Driver) NewStream() (driver.Stream, error) {
	if err := d.enter("NewStream"); err != nil {
		return 0, err
	}
	return d.openStream("NewStream", false)
}

func (d *Driver) openStream(call string, whole bool) (driver.Stream, error) {
	d.mu.Lock()
	defer d.unlock()
	s := d.reuseStream()
	if s == nil {
		if d.streams.len > slotMask {
			return 0, refuse(call, outOfMemory, "the device has %d streams", slotMask)
		}
		s = d.addStream()
	}
	s.uses++
	s.handle.Store(d.serial<<(2*slotBits) | s.uses&slotMask<<slotBits | uintptr(s.index))
	if s.whole.Store(whole); !whole {
		d.liveStreams++
	}
	return driver.Stream(s.handle.Load()), nil
}

// Adopt accepts 0, 1 and this device's live streams.
func (d *Driver) Adopt(raw uintptr) (driver.Stream, error) {
	if err := d.enter("Adopt"); err != nil {
		return 0, err
	}
	if raw == perThreadStream {
		return 0, errs.New(gpuring.ErrForeignStream, "stream 2 is the per-thread stream, which no other thread can serve")
	}
	if d.lookup(driver.Stream(raw)) == nil {
		return 0, errs.New(gpuring.ErrForeignStream, "%#x is no stream of simulated device %d", raw, d.ordinal)
	}
	return max(driver.Stream(raw), defaultStream), nil
}

// AdoptEvent accepts this device's own events.
func (d *Driver) AdoptEvent(raw uintptr) (driver.Event, error) {
	if err := d.enter("AdoptEvent"); err != nil {
		return 0, err
	}
	if _, err := d.event("AdoptEvent", driver.Event(raw)); err != nil {
		return 0, errs.New(gpuring.ErrInvalid, "%#x is no event of simulated device %d", raw, d.ordinal)
	}
	return driver.Event(raw), nil
}

// AdoptContext returns a stream whose records wait for all the others.
func (d *Driver) AdoptContext() (driver.Stream, error) {
	if err := d.enter("AdoptContext"); err != nil {
		return 0, err
	}
	return d.openStream("AdoptContext", true)
}

// Detach has nothing to do: an event outlives its stream.
func (d *Driver) Detach(driver.Stream) error { return nil }

// Disown ends an adoption.
func (d *Driver) Disown(handle driver.Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := d.lookup(handle); s != nil && s.whole.Swap(false) {
		s.handle.Store(0)
		d.oldStreams = append(d.oldStreams, s)
	}
}

// Raw returns the handle itself.
func (d *Driver) Raw(handle driver.Stream) uintptr { return uintptr(handle) }

// Check finds nothing: a handle means the same on every thread.
func (d *Driver) Check(driver.Stream) error { return nil }

// DestroyStream returns at once; pending work still runs.
func (d *Driver) DestroyStream(handle driver.Stream) error {
	return d.release("DestroyStream", func() error {
		s := d.lookup(handle)
		if s == nil || s.index == 0 {
			return refuse("DestroyStream", invalidHandle, "no stream %#x to destroy", handle)
		}
		s.handle.Store(0)
		s.capturing.Store(false)
		s.captured = nil
		d.oldStreams = append(d.oldStreams, s)
		d.liveStreams--
		return nil
	})
}

// reached reports whether s has retired count operations. It reads the clock
// only if s is running, and locks only if s has something to do.
func (d *Driver) reached(call string, s *stream, count uint64) (bool, error) {
	due := s.due.Load()
	if s.retired.Load() >= count {
		return true, nil
	}
	if due == sys.Never && !s.waiting.Load() {
		return false, nil
	}
	if now := d.now(); now >= due || due == sys.Never {
		d.mu.Lock()
		d.catchUp(s, now)
		d.unlock()
	}
	if err := d.health(call); err != nil {
		return false, err
	}
	return s.retired.Load() >= count, nil
}

// watch returns a channel that gets a value when s has retired count operations,
// or when a failure is reported.
func (d *Driver) watch(s *stream, count uint64) chan struct{} {
	d.mu.Lock()
	defer d.unlock()
	var wake chan struct{}
	if n := len(d.spareWakes); n > 0 {
		wake, d.spareWakes = d.spareWakes[n-1], d.spareWakes[:n-1]
	} else {
		wake = make(chan struct{}, 1)
	}
	if f := d.failure.Load(); s.retired.Load() >= count || f != nil && !f.silent {
		wake <- struct{}{}
	} else {
		d.await(s, waiter{count: count, wake: wake})
	}
	return wake
}

// spin waits as a vendor's synchronisation does by default.
func (d *Driver) spin(call string, s *stream, count uint64) error {
	if d.virtual != nil {
		d.watch(s, count) // tells the clock that there is something to wait for
	}
	for {
		if err := d.health(call); err != nil {
			return err
		}
		if done, err := d.reached(call, s, count); done || err != nil {
			return err
		}
		if d.virtual != nil || s.due.Load() == sys.Never {
			runtime.Gosched() // the end is up to another goroutine
		}
	}
}

// inspect begins a call that asks about a whole stream.
func (d *Driver) inspect(call string, handle driver.Stream) (*stream, error) {
	if err := d.enter(call); err != nil {
		return nil, err
	}
	s, err := d.stream(call, handle)
	if err == nil && s.capturing.Load() {
		return nil, capturing(call)
	}
	return s, err
}

// Uncaptured fails with ErrCapturing if the stream is capturing.
func (d *Driver) Uncaptured(handle driver.Stream) error {
	_, err := d.inspect("Uncaptured", handle)
	return err
}

// QueryStream reports whether all work on the stream is done.
func (d *Driver) QueryStream(handle driver.Stream) (bool, error) {
	s, err := d.inspect("QueryStream", handle)
	if err != nil || s.whole.Load() {
		return false, err
	}
	return d.reached("QueryStream", s, s.queued.Load())
}

// SyncStream spins until the work queued so far is done.
func (d *Driver) SyncStream(handle driver.Stream) error {
	s, err := d.inspect("SyncStream", handle)
	if err != nil {
		return err
	}
	return d.spin("SyncStream", s, s.queued.Load())
}

// enqueue queues or captures ops. The caller holds d.mu.
func (d *Driver) enqueue(s *stream, ops ...op) {
	if s.capturing.Load() {
		s.captured = append(s.captured, ops...)
		return
	}
	now := d.now()
	d.catchUp(s, now) // so that old work does not call for the thread
	for _, o := range ops {
		d.push(s, o, now)
	}
	d.catchUp(s, now)
}

func (d *Driver) submit(call string, handle driver.Stream, o op, bad error) error {
	s, err := d.submitTo(call, handle)
	if err != nil {
		return err
	}
	if bad != nil {
		return bad
	}
	d.mu.Lock()
	defer d.unlock()
	d.enqueue(s, o)
	return nil
}

// Work queues work that lasts for length and uses no CPU. A negative length
// gives ErrInvalid.
func (d *Driver) Work(s driver.Stream, length time.Duration) error {
	var bad error
	if length < 0 {
		bad = errs.New(gpuring.ErrInvalid, "work cannot last %v", length)
	}
	return d.submit("Work", s, op{kind: opWork, a: uint64(length)}, bad)
}

// Run queues fn, which holds up its stream until it returns. The device runs one
// Go function at a time; meanwhile other streams move only when they are
// queried or given work. A panic or Goexit in fn faults the device with 719.
func (d *Driver) Run(s driver.Stream, fn func()) error {
	var bad error
	if fn == nil {
		bad = errs.New(gpuring.ErrInvalid, "the function to run is nil")
	}
	return d.submit("Run", s, op{kind: opRun, ref: fn}, bad)
}

// Hold queues work that lasts until release is called, which may be done more
// than once, and after Close. A capturing stream gives ErrCapturing.
func (d *Driver) Hold(handle driver.Stream) (release func(), err error) {
	s, err := d.submitTo("Hold", handle)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.unlock()
	if s.capturing.Load() {
		return nil, capturing("Hold")
	}
	h := new(hold)
	d.enqueue(s, op{kind: opHold, ref: h})
	return func() {
		d.mu.Lock()
		defer d.unlock()
		if h.released {
			return
		}
		h.released, h.at = true, d.now()
		if s.head != nil && s.head.ref == h {
			d.schedule(s, h.at)
			d.catchUp(s, h.at)
		}
	}, nil
}
