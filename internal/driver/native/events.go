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
	sleeper C.gn_event  // recorded right after it, or 0
	on      *stream     // if calls on the event depend on that
	number  uint64      // among the records on it
	sync    *legacySync // in place of all that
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
	ev, st := d.events.find(e), d.streamOf(s)
	if ev == nil {
		return errs.New(gpuring.ErrInvalid, "%#x is no event of this device", e)
	}
	ev.recording.Lock()
	defer ev.recording.Unlock()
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
		return d.finishHIPRecord(ev, st, raw)
	}
	ev.note(record{vendorEvent: made})
	return nil
}

// admit admits a call on the vendor's event, until end. Otherwise the record is done,
// or its stream is disowned. The caller has taken the lock of that stream, if any.
func (r *record) admit() (admitted bool, err error) {
	if r.on == nil || r.number > r.on.done && !r.on.ended {
		return true, nil
	}
	defer r.on.mu.RUnlock()
	if r.number <= r.on.done || r.seenDone() {
		return false, nil
	}
	return false, errDisowned
}

func (r *record) begin() (admitted bool, err error) {
	if r.on != nil {
		r.on.mu.RLock()
	}
	return r.admit()
}

func (r *record) end() {
	if r.on != nil {
		r.on.mu.RUnlock()
	}
}

var errDisowned = errs.New(gpuring.ErrClosed, "the stream that the event was recorded on is closed")

func (d *device) Query(e driver.Event) (bool, error) {
	if !d.indirect.Load() {
		return d.finished(C.gn_query(d.c, C.gn_event(e), 0))
	}
	r := d.lastRecord(e)
	if r.sync != nil {
		return d.querySync(r.sync)
	}
	if r.on != nil && !r.on.mu.TryRLock() { // a close or a capture may wait behind a call that blocks
		return false, nil
	}
	if admitted, err := r.admit(); !admitted {
		return err == nil, err
	}
	defer r.end()
	if r.onEnginesStream() {
		return d.queryEnginesStream(r)
	}
	return d.finished(C.gn_query(r.at, r.raw, d.guarded(r.on)))
}

func (d *device) SyncEvent(e driver.Event) error {
	r := d.lastRecord(e)
	switch {
	case r.sleeper != 0:
		if err := d.syncSleeper(r); err != nil || !r.onEnginesStream() {
			return err
		}
	case r.sync != nil:
		<-r.sync.returned
	case d.vendor == CUDA:
		return d.check(C.gn_event_sync(r.at, r.raw, 0))
	}
	// The vendor's call would spin, or hold on to what its owner may destroy.
	const shortestNap, longestNap = 50 * time.Microsecond, 2 * time.Millisecond
	for nap := shortestNap; ; nap = min(2*nap, longestNap) {
		if done, err := d.Query(e); done || err != nil {
			return err
		}
		time.Sleep(nap)
	}
}

func (d *device) After(s driver.Stream, e driver.Event) error {
	r := d.lastRecord(e)
	if r.sync != nil {
		return errs.New(gpuring.ErrInvalid, "no stream can wait for a sync")
	}
	if r.seenDone() {
		return d.Uncaptured(s)
	}
	if admitted, err := r.begin(); err != nil {
		return err
	} else if !admitted {
		return d.Uncaptured(s)
	}
	defer r.end()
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
