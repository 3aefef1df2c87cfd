package native

/*
#cgo noescape gn_query
#cgo nocallback gn_query
#cgo noescape gn_record
#cgo nocallback gn_record
#cgo noescape gn_elapsed
#cgo nocallback gn_elapsed
#include "native.h"
*/
import "C"

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// event is what a driver.Event stands for. A vendor's event can be recorded only in
// its own context, so there is one for each context that it has been recorded in.
type event struct {
	flags   C.uint
	sleeper C.gn_event // see hipState

	recording sync.Mutex    // held across the calls that record it
	copies    []vendorEvent // the primary context's first; under recording

	mu   sync.Mutex
	last record
}

type vendorEvent struct {
	at  C.gn_device
	raw C.gn_event
}

// record is an event's last record.
type record struct {
	vendorEvent
	sleeper C.gn_event // recorded right after it, or 0
	on      *stream    // if calls on the event depend on that
	number  uint64     // among the records on it
}

func (e *event) note(r record) {
	e.mu.Lock()
	e.last = r
	e.mu.Unlock()
}

func (e *event) lastRecord() record {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.last
}

func (d *device) lastRecord(e driver.Event) record {
	if ev := d.events.find(e); ev != nil {
		return ev.lastRecord()
	}
	return record{vendorEvent: vendorEvent{d.c, C.gn_event(e)}}
}

func (d *device) NewEvent(kind driver.EventKind) (driver.Event, error) {
	ev := &event{flags: C.GN_EVENT_NO_TIMING}
	switch {
	case kind == driver.ProxyEvent:
		e := driver.Event(firstOwnHandle + ownHandles.Add(1))
		d.indirect.Store(true)
		d.events.Store(e, ev)
		return e, nil
	case kind == driver.TimingEvent:
		ev.flags = C.GN_EVENT_TIMING
	case kind == driver.BlockingEvent && d.vendor == CUDA:
		ev.flags |= C.GN_EVENT_BLOCKING
	case kind != driver.PlainEvent && kind != driver.BlockingEvent:
		return 0, errs.New(gpuring.ErrInvalid, "unknown event kind %d", kind)
	}
	made, err := d.eventIn(ev, d.c)
	if err != nil {
		return 0, err
	}
	if kind == driver.BlockingEvent && d.hip.sleeps {
		r := C.gn_event_new(d.c, C.GN_EVENT_BLOCKING)
		if err := d.check(r); err != nil {
			C.gn_event_destroy(d.c, made.raw)
			return 0, err
		}
		ev.sleeper = r.value
	}
	ev.last.vendorEvent = made
	d.events.Store(driver.Event(made.raw), ev)
	return driver.Event(made.raw), nil
}

// eventIn returns the vendor's event for a context, which it makes at first use.
func (d *device) eventIn(ev *event, at C.gn_device) (vendorEvent, error) {
	at.thread = 0
	for _, made := range ev.copies {
		if made.at == at {
			return made, nil
		}
	}
	ev.copies = slices.DeleteFunc(ev.copies, func(old vendorEvent) bool { return C.gn_alive(old.at).status == C.GN_GONE })
	r := C.gn_event_new(at, ev.flags)
	if err := d.check(r); err != nil {
		return vendorEvent{}, err
	}
	made := vendorEvent{at, r.value}
	ev.copies = append(ev.copies, made)
	return made, nil
}

func (d *device) DestroyEvent(e driver.Event) error {
	if ev := d.events.take(e); ev != nil {
		ev.recording.Lock()
		defer ev.recording.Unlock()
		if ev.copies == nil { // a proxy
			return nil
		}
		for _, made := range ev.copies[1:] {
			C.gn_event_destroy(made.at, made.raw) // its context may be gone
		}
		if ev.sleeper != 0 {
			C.gn_event_destroy(d.c, ev.sleeper)
		}
	}
	return d.check(C.gn_event_destroy(d.c, C.gn_event(e)))
}

func (d *device) Record(s driver.Stream, e driver.Event, word, value uint64) error {
	if !d.indirect.Load() {
		return d.check(C.gn_record(d.c, C.gn_stream(s), C.gn_event(e), C.gn_addr(word), C.uint64_t(value)))
	}
	return d.record(s, e, word, value, false)
}

// record is Record. With outlive, e can be queried after s is destroyed.
func (d *device) record(s driver.Stream, e driver.Event, word, value uint64, outlive bool) error {
	ev, st := d.events.find(e), d.streamOf(s)
	if ev == nil {
		return errs.New(gpuring.ErrInvalid, "%#x is no event of this device", e)
	}
	ev.recording.Lock()
	defer ev.recording.Unlock()
	if st != nil && st.kind == adoptedEvent {
		// A handle that is no event, or a captured one, fails here and not in a wait.
		_, err := d.queryProgramsEvent(st)
		if err == nil {
			ev.note(record{vendorEvent: vendorEvent{st.at, st.raw}, on: st, number: st.records.Add(1)})
		}
		return err
	}

	at, raw := d.c, C.gn_stream(s)
	if st != nil {
		at, raw = st.at, st.raw
	}
	made, err := d.eventIn(ev, at)
	switch {
	case err != nil:
		return err
	case st != nil && st.kind == adoptedContext:
		err = d.check(C.gn_record_context(at, made.raw))
	default:
		err = d.check(C.gn_record(at, raw, made.raw, C.gn_addr(word), C.uint64_t(value)))
	}
	if err != nil {
		return err
	}
	if d.vendor == HIP {
		return d.finishHIPRecord(ev, st, raw, outlive)
	}
	ev.note(record{vendorEvent: made})
	return nil
}

// begin admits a call on the vendor's event, until end. Otherwise it says whether
// the record is known to be done.
func (r *record) begin() (admitted, done bool) {
	if r.on == nil {
		return true, false
	}
	r.on.mu.RLock()
	return r.beginLocked()
}

// beginQuery is begin, but takes the work to be pending while a stream is being closed
// or captured: that may wait behind a call that blocks.
func (r *record) beginQuery() (admitted, done bool) {
	if r.on == nil || r.ofProgramsEvent() {
		return r.begin()
	}
	if !r.on.mu.TryRLock() {
		return false, false
	}
	return r.beginLocked()
}

func (r *record) beginLocked() (admitted, done bool) {
	if done = r.number <= r.on.done; done || r.on.ended {
		r.on.mu.RUnlock()
		return false, done
	}
	return true, false
}

func (r *record) end() {
	if r.on != nil {
		r.on.mu.RUnlock()
	}
}

func (r *record) ofProgramsEvent() bool { return r.on != nil && r.on.kind == adoptedEvent }

func (d *device) Query(e driver.Event) (bool, error) {
	if !d.indirect.Load() {
		return d.finished(C.gn_query(d.c, C.gn_event(e), 0))
	}
	r := d.lastRecord(e)
	if admitted, done := r.beginQuery(); !admitted {
		return done, nil
	}
	if r.ofProgramsEvent() {
		return d.queryAdmitted(r.on)
	}
	defer r.end()
	if r.onEnginesStream() {
		return d.queryEnginesStream(r)
	}
	return d.finished(C.gn_query(r.at, r.raw, d.guarded(r.on)))
}

func (d *device) queryProgramsEvent(st *stream) (bool, error) {
	if admitted, _ := (&record{on: st, number: math.MaxUint64}).begin(); !admitted {
		return false, errDisowned
	}
	return d.queryAdmitted(st)
}

// queryAdmitted queries a program's event, and ends the admission. Taking the lock
// waits out other queries, so the event may be destroyed once it is reported done.
func (d *device) queryAdmitted(st *stream) (bool, error) {
	covered := st.records.Load()
	done, err := d.finished(C.gn_query(st.at, st.raw, 0))
	if st.mu.RUnlock(); done {
		st.mu.Lock()
		st.done = max(st.done, covered)
		st.mu.Unlock()
	}
	return done, err
}

var errDisowned = errs.New(gpuring.ErrClosed, "the stream that the event was recorded on is closed")

func (d *device) SyncEvent(e driver.Event) error {
	r := d.lastRecord(e)
	switch {
	case r.sleeper != 0:
		if err := d.syncSleeper(r); err != nil || !r.onEnginesStream() {
			return err
		}
	case d.vendor == CUDA && !r.ofProgramsEvent():
		return d.check(C.gn_event_sync(r.at, r.raw, 0))
	}
	// The vendor's call would spin, or hold on to what its owner may destroy.
	const shortestNap, longestNap = 50 * time.Microsecond, 2 * time.Millisecond
	for nap := shortestNap; ; nap = min(2*nap, longestNap) {
		admitted, done := r.begin()
		if admitted {
			r.end()
		} else if !done {
			return errDisowned
		}
		if done, err := d.Query(e); done || err != nil {
			return err
		}
		time.Sleep(nap)
	}
}

func (d *device) After(s driver.Stream, e driver.Event) error {
	r := d.lastRecord(e)
	if r.seenDone() {
		return d.Uncaptured(s)
	}
	admitted, done := r.begin()
	switch {
	case done:
		return d.Uncaptured(s)
	case !admitted:
		return errDisowned
	case r.ofProgramsEvent(): // the caller keeps it alive, so its queries need not wait for this call
		r.end()
	default:
		defer r.end()
	}
	if r.at.primary == 0 {
		if err := d.check(C.gn_alive(r.at)); err != nil {
			return err
		}
	}
	at, raw := d.locate(s)
	return d.check(C.gn_stream_wait(at, raw, r.raw))
}

func (d *device) Elapsed(from, to driver.Event) (time.Duration, error) {
	var ms C.float
	first, second := d.lastRecord(from), d.lastRecord(to)
	if err := d.check(C.gn_elapsed(first.at, first.raw, second.raw, &ms)); err != nil {
		return 0, err
	}
	return time.Duration(math.Round(float64(ms) * float64(time.Millisecond))), nil
}
