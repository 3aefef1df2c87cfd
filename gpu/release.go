package gpu

import (
	"errors"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
)

// owned is what a device has taken from its driver, apart from what its open
// streams hold. It is under Device.mu.
type owned struct {
	resources map[*resource]struct{}
	events    [driver.ProxyEvent + 1][]driver.Event // spare, by kind
	wordPages [][]byte
	words     []flagWord // spare
	orphans   []orphan   // in the order in which they will be looked at

	leak     bool // the GPU may touch memory at a time that we cannot know
	released bool // the device is closed, and only host buffers are left
}

// resource is a buffer, a module or a graph.
type resource struct {
	dev   *Device
	free  func(driver.Driver) error
	host  bool // Go code may hold its memory, so only its own Free ends it
	freed atomic.Bool
}

// flagWord is a word of pinned memory that a stream writes.
type flagWord struct {
	host *uint64
	addr uint64
}

// orphan is the work that a closed stream left behind.
type orphan struct {
	end  driver.Event
	word flagWord
}

// own runs a driver call that makes a resource, and returns how to free it.
func (d *Device) own(host bool, create func(driver.Driver) (free func(driver.Driver) error, err error)) (*resource, error) {
	r := &resource{dev: d, host: host}
	err := d.call(func(drv driver.Driver) (err error) {
		if r.free, err = create(drv); err == nil {
			d.keep(r)
		}
		return err
	})
	return r, err
}

// keep takes r over. The caller is inside the limiter, so Close has not passed it.
func (d *Device) keep(r *resource) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.owned.resources[r] = struct{}{}
}

// close frees r. Where the device has failed, its release does that or leaks r.
func (r *resource) close() error {
	if r == nil || r.freed.Swap(true) {
		return nil
	}
	d, ran := r.dev, false
	err := d.call(func(drv driver.Driver) error {
		ran = true
		d.mu.Lock()
		delete(d.owned.resources, r)
		d.mu.Unlock()
		return r.free(drv)
	})
	switch {
	case d.Err() != nil:
		d.sweep()
		return nil
	case !ran:
		r.freed.Store(false)
	}
	return err
}

// sweep frees what a released device no longer needs, and at last its context.
func (d *Device) sweep() {
	d.sweeping.Lock()
	defer d.sweeping.Unlock()
	d.mu.Lock()
	o := &d.owned
	if !o.released {
		d.mu.Unlock()
		return
	}
	var doomed []*resource
	for r := range o.resources {
		if !r.host || r.freed.Load() {
			doomed = append(doomed, r)
			delete(o.resources, r)
		}
	}
	last := len(o.resources) == 0
	o.released = !last
	d.mu.Unlock()
	for _, r := range doomed {
		_ = r.free(d.driver) // there is nobody to tell, and nothing else to do
	}
	if last {
		_ = d.driver.Close(false)
	}
}

// release gives back what a closed device holds, as far as that is safe.
func (d *Device) release() {
	d.limiter.close()
	for _, k := range d.allSeats() {
		k.close()
	}
	if gpuring.CodeOf(d.Err()) == gpuring.ErrDeviceLost {
		_ = d.driver.Close(true)
		return
	}
	streams, o := d.allStreams(), &d.owned
	for _, s := range streams {
		if s.adopted() { // first, since its owner may have destroyed it
			_ = d.driver.Disown(s.handle, 0)
		}
	}
	idle := !o.leak && d.checkWords() == nil && d.idle(streams)
	for _, s := range streams {
		s.dismantle()
	}
	d.watchdog.release()
	for _, orphan := range o.orphans {
		_ = d.driver.DestroyEvent(orphan.end)
	}
	for _, events := range o.events {
		for _, e := range events {
			_ = d.driver.DestroyEvent(e)
		}
	}
	if !idle {
		_ = d.driver.Close(true)
		return
	}
	for _, page := range o.wordPages {
		_ = d.driver.FreeHost(page)
	}
	d.mu.Lock()
	o.released = true
	d.mu.Unlock()
	d.sweep()
}

// idle reports whether the GPU is done with all that was queued through d.
func (d *Device) idle(streams []*Stream) bool {
	// What we queue behind a finished mark, a word or the end of an orphan, needs
	// a moment more.
	grace := 20
	eventually := func(holds func() bool) bool {
		for ; grace > 0 && !holds(); grace-- {
			time.Sleep(time.Millisecond)
		}
		return grace > 0
	}
	for _, s := range streams {
		if !s.takesWork() {
			continue
		}
		if s.last != s.done.Load() && !d.over(s.pending(s.last).event) {
			return false
		}
		if !eventually(func() bool {
			if s.adopted() { // its owner may have destroyed it, so the driver must not be asked
				return !s.unmarked.Load() && (s.word.host == nil || atomic.LoadUint64(s.word.host) == s.lastWorded)
			}
			idle, err := d.driver.QueryStream(s.handle)
			return idle && err == nil
		}) {
			return false
		}
	}
	for _, o := range d.owned.orphans {
		if !eventually(func() bool { return d.over(o.end) }) {
			return false
		}
	}
	return true
}

// over reports whether the work before e is done, or went with its context.
func (d *Device) over(e driver.Event) bool {
	done, err := d.driver.Query(e)
	return done && err == nil || errors.Is(err, gpuring.ErrForeignStream)
}

// checkWords fails if the device has flag words and is lost: a reset unmaps them.
func (d *Device) checkWords() error {
	const defaultStream = 1
	d.mu.Lock()
	pages := len(d.owned.wordPages)
	d.mu.Unlock()
	if pages > 0 {
		if err := d.driver.Uncaptured(defaultStream); errors.Is(err, gpuring.ErrDeviceLost) {
			return err
		}
	}
	return nil
}

// spareEvent returns an event that no stream holds. The caller is inside the limiter.
func (d *Device) spareEvent(kind driver.EventKind) (driver.Event, error) {
	d.mu.Lock()
	e, ok := pop(&d.owned.events[kind])
	d.mu.Unlock()
	if ok {
		return e, nil
	}
	return d.driver.NewEvent(kind)
}

// spareWord returns a word that no stream writes. The caller is inside the limiter.
func (d *Device) spareWord() (flagWord, error) {
	d.mu.Lock()
	word, ok := pop(&d.owned.words)
	d.mu.Unlock()
	if ok {
		return word, nil
	}
	page, addr, err := d.driver.AllocHost(4096)
	if err != nil {
		return flagWord{}, err
	}
	at := func(i int) flagWord { return flagWord{(*uint64)(unsafe.Pointer(&page[i])), addr + uint64(i)} }
	d.mu.Lock()
	defer d.mu.Unlock()
	d.owned.wordPages = append(d.owned.wordPages, page)
	for i := len(page) - 8; i > 0; i -= 8 {
		d.owned.words = append(d.owned.words, at(i))
	}
	return at(0), nil
}

// orphan notes where the work of a closing stream ends. The caller is inside the limiter.
func (d *Device) orphan(s *Stream) {
	d.reclaim()
	if !s.takesWork() || s.adopted() && !s.unmarked.Load() && s.word.host == nil && s.last == s.done.Load() {
		return
	}
	end, err := d.spareEvent(driver.PlainEvent)
	if err == nil && s.adopted() {
		err = d.driver.Disown(s.handle, end)
	} else if err == nil {
		err = d.driver.Record(s.handle, end, 0, 0)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	o := &d.owned
	if err == nil {
		o.orphans = append(o.orphans, orphan{end, s.word})
		return
	}
	o.leak = true // and its word may be written at any time, so it is never reused
	if end != 0 {
		o.events[driver.PlainEvent] = append(o.events[driver.PlainEvent], end)
	}
}

// reclaim takes back what closed streams are done with. It looks at them in turn, and
// stops at the second that still runs: so it is quick, and none holds up the rest.
func (d *Device) reclaim() {
	o := &d.owned
	d.mu.Lock()
	for left, running := len(o.orphans), 0; left > 0 && len(o.orphans) > 0 && running < 2; left-- {
		next := o.orphans[0]
		o.orphans = o.orphans[1:]
		d.mu.Unlock()
		done := d.over(next.end)
		if d.mu.Lock(); !done {
			o.orphans = append(o.orphans, next)
			running++
			continue
		}
		if o.events[driver.PlainEvent] = append(o.events[driver.PlainEvent], next.end); next.word.host != nil {
			o.words = append(o.words, next.word)
		}
	}
	d.mu.Unlock()
}

// dismantle hands back what a failed stream holds. The caller is inside the
// gate with the right to submit, or has closed the limiter.
func (s *Stream) dismantle() {
	d := s.dev
	s.sideMu.Lock()
	for _, handle := range []driver.Stream{s.side, s.ownHandle()} {
		if handle != 0 {
			_ = d.driver.DestroyStream(handle)
			d.queued.Add(-1)
		}
	}
	s.side = 0
	s.sideMu.Unlock()
	if s.adopted() {
		_ = d.driver.Disown(s.handle, 0)
		d.adopted.Add(-1)
	}

	// Events outlive the stream, since a query of one may still be in flight.
	s.mu.Lock()
	defer s.mu.Unlock()
	for seq := s.done.Load(); seq != s.last; {
		seq++
		s.recycle(s.pending(seq))
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for kind, events := range s.events {
		kind := s.eventKind(driver.EventKind(kind))
		for _, e := range events {
			if s.inCalls[e] > 0 { // it must not be recorded again
				d.owned.resources[&resource{dev: d, free: func(drv driver.Driver) error { return drv.DestroyEvent(e) }}] = struct{}{}
			} else {
				d.owned.events[kind] = append(d.owned.events[kind], e)
			}
		}
	}
	s.marks, s.events = nil, [2][]driver.Event{}
	delete(d.streams, s.id)
}

func pop[T any](stack *[]T) (top T, ok bool) {
	n := len(*stack)
	if n == 0 {
		return top, false
	}
	top, *stack = (*stack)[n-1], (*stack)[:n-1]
	return top, true
}
