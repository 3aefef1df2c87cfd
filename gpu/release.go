package gpu

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/wait"
)

// owned is what a device has taken from its driver, apart from what its open
// streams hold. It is under Device.mu.
type owned struct {
	resources map[*resource]struct{}
	events    [driver.BlockingEvent + 1][]driver.Event // spare, by kind
	wordPages [][]byte
	words     []flagWord // spare
	orphans   []orphan   // in the order in which they will be looked at

	unmarked bool // the end of some work can be found only by waiting for the whole device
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
	end    driver.Event // or 0
	spare  func()       // takes that back
	word   flagWord
	worded *uint64 // what that is yet to hold, if its store is behind end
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

// lingering is held, shared, while a closed device that had work left calls its driver.
var lingering sync.RWMutex

// release gives back what a closed device holds, as far as that is safe. It calls closed
// once that is done, or is left until the device's work ends.
func (d *Device) release(closed func()) {
	defer closed()
	d.waits.Close()
	if gpuring.CodeOf(d.Err()) == gpuring.ErrDeviceLost {
		_ = d.driver.Close(true)
		return
	}
	for _, s := range d.allStreams() {
		s.retire(false)
	}
	d.watchdog.release()
	d.dropSpareSides()

	// An event behind finished work, or a word, needs a moment more.
	busy := func() bool { return d.reclaim() || d.syncing() }
	for naps := 0; busy() && naps < 20 && !d.loop.Virtual(); naps++ {
		time.Sleep(time.Millisecond)
	}
	o := &d.owned
	if _, stops := d.driver.(driver.Collected); !stops && (busy() || o.unmarked) {
		closed()
		lingering.RLock()
		defer lingering.RUnlock()
		for nap := time.Millisecond; busy(); nap = min(2*nap, 250*time.Millisecond) {
			lingering.RUnlock()
			time.Sleep(nap)
			lingering.RLock()
		}
		o.unmarked = o.unmarked && d.awaitAllWork() != nil
	}
	leak := o.unmarked || len(o.orphans) > 0 || d.checkWords() != nil
	for _, orphan := range o.orphans {
		orphan.spare()
	}
	for _, e := range slices.Concat(o.events[:]...) {
		_ = d.driver.DestroyEvent(e)
	}
	if leak {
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

// syncing reports whether a wait on a default stream has left a thread in the driver.
func (d *Device) syncing() (anywhere bool) {
	if d.syncer != nil {
		_, anywhere = d.syncer.Syncs(legacyHandle)
	}
	return anywhere
}

// awaitAllWork frees a buffer, since that waits for every stream of the context, and
// unlike its sync destroys no capture. A free also waits for another context's copy of its memory.
func (d *Device) awaitAllWork() error {
	addr, err := d.driver.Alloc(1)
	if err != nil {
		return err
	}
	return d.driver.Free(addr)
}

// checkWords fails if the device has flag words and is lost: a reset unmaps them.
func (d *Device) checkWords() error {
	d.mu.Lock()
	pages := len(d.owned.wordPages)
	d.mu.Unlock()
	if pages > 0 {
		if err := d.driver.Uncaptured(legacyHandle); errors.Is(err, gpuring.ErrDeviceLost) {
			return err
		}
	}
	return nil
}

// spareEvent returns an event that no stream holds. The caller is inside the limiter.
func (d *Device) spareEvent(kind driver.EventKind) (driver.Event, error) {
	d.mu.Lock()
	e, ok := wait.Pop(&d.owned.events[kind])
	d.mu.Unlock()
	if ok {
		return e, nil
	}
	return d.driver.NewEvent(kind)
}

// spareWord returns a word that no stream writes. The caller is inside the limiter.
func (d *Device) spareWord() (flagWord, error) {
	d.mu.Lock()
	word, ok := wait.Pop(&d.owned.words)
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

// takeBack keeps an event until the device is released, since a query of it may be in
// flight. One that a driver call still depends on must not be recorded again.
func (d *Device) takeBack(e driver.Event, kind driver.EventKind, busy bool) {
	if busy {
		d.keep(&resource{dev: d, free: func(drv driver.Driver) error { return drv.DestroyEvent(e) }})
	} else if e != 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.owned.events[kind] = append(d.owned.events[kind], e)
	}
}

// retire hands back what a failed stream holds, and notes where its work ends. Own says
// that this is the stream's own Close, until which its owner keeps it for work that has no
// mark. The caller is inside the limiter with the right to submit, or has closed the limiter.
func (s *Stream) retire(own bool) {
	d, drv, o := s.dev, s.dev.driver, &s.dev.owned
	s.retired = true
	d.mu.Lock()
	delete(d.streams, s.ID())
	// The context outlives an adopted stream's work, so that matters only if it may use something of ours.
	matters := s.takesWork() && (!s.adopted() || s.word.host != nil || len(o.resources) > 0)
	d.mu.Unlock()

	left, marked := orphan{spare: func() {}, word: s.word}, s.adopted() && !s.unmarked()
	open := s.track.Drain(func(e driver.Event, kind driver.EventKind, busy, newest bool) {
		if newest && matters && marked {
			left.end, left.spare = e, func() { d.takeBack(e, kind, busy) }
		} else {
			d.takeBack(e, kind, busy)
		}
	})
	var err error
	switch {
	case !matters || marked:
		left.worded = new(s.worded)
	case s.track.Lender != nil && (open || !own):
		d.keepOrphan(orphan{spare: func() {}, word: s.word, worded: new(s.worded)}, nil)
		err = errStreamClosed // its owner may have destroyed it
	default:
		if left.end, err = d.spareEvent(driver.PlainEvent); err == nil {
			left.spare = func() { d.takeBack(left.end, driver.PlainEvent, false) }
			err = drv.Record(s.handle, left.end, 0, 0)
		}
	}
	if own && matters && err == nil {
		err = drv.Detach(s.handle)
	}
	if matters {
		d.keepOrphan(left, err)
	}

	if own && s.adopted() && s.sided.Load() { // its Close must not block, and this can
		r := &resource{dev: d, free: s.dropSide}
		d.keep(r)
		d.waits.Elsewhere(func() { _ = r.close() })
	} else if s.sided.Load() {
		_ = s.dropSide(drv)
	}
	if s.adopted() {
		drv.Disown(s.handle)
		d.adopted.Add(-1)
	} else {
		_ = drv.DestroyStream(s.handle)
		d.queued.Add(-1)
	}
}

func (s *Stream) dropSide(driver.Driver) error {
	s.sideMu.Lock()
	defer s.sideMu.Unlock()
	if s.side == 0 {
		return nil
	}
	s.dev.queued.Add(-1)
	return s.dev.keepSide(spareSide{s.side, true})
}

// keepOrphan keeps work that may still run. With an error no event tells its end,
// so its word is never reused.
func (d *Device) keepOrphan(left orphan, err error) {
	if err != nil {
		left.spare()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.owned.unmarked = d.owned.unmarked || err != nil; err == nil {
		d.owned.orphans = append(d.owned.orphans, left)
	}
}

// reclaim takes back what closed streams are done with, and reports whether there is
// more. It stops at the second that still runs: so it is quick, and none holds up the others.
func (d *Device) reclaim() bool {
	o := &d.owned
	d.mu.Lock()
	defer d.mu.Unlock()
	for left, running := len(o.orphans), 0; left > 0 && len(o.orphans) > 0 && running < 2; left-- {
		next := o.orphans[0]
		o.orphans = o.orphans[1:]
		d.mu.Unlock()
		done, err := d.over(next)
		if done {
			next.spare()
		} else {
			d.keepOrphan(next, err)
			running++
		}
		if d.mu.Lock(); done && next.word.host != nil {
			o.words = append(o.words, next.word)
		}
	}
	return len(o.orphans) > 0
}

// over reports whether an orphan's work is done, or went with its context.
func (d *Device) over(o orphan) (done bool, err error) {
	if done = o.end == 0; !done {
		done, err = d.driver.Query(o.end)
	}
	switch code := gpuring.CodeOf(err); {
	case err != nil && (code == gpuring.ErrForeignStream || code == gpuring.ErrCapturing):
		return code == gpuring.ErrForeignStream, nil
	case done && o.word.host != nil && o.worded != nil:
		err = d.checkWords()
		return err == nil && atomic.LoadUint64(o.word.host) == *o.worded, err
	}
	return done, err
}
