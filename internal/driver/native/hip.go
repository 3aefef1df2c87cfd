package native

// #include "native.h"
import "C"

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
)

// hipState is what it takes for HIP to keep the contract of package driver.
//
//	ROCm's source                                 here
//	destroying a stream waits for its work        it is destroyed once it has drained
//	an event points to the stream of its last     no call is made on the event while that
//	record; a query or sync breaks a capture      stream captures, or once it may be gone;
//	there, and reads it even if it is freed       records that must go on move to a relay
//	an engine may free its stream once a wait     a record is not done while a query or a
//	has ended                                     bell is under way, and gets none after
//	a sync holds the lock that a query needs,     a blocking event has a second one, the
//	and sleeps only for the bare blocking flag    sleeper, which only the sync uses
type hipState struct {
	checksCapture bool // a query or sync looks at the event's stream
	sleeps        bool // the blocking flag is honoured

	mu       sync.Mutex
	draining []*stream // destroyed for their callers, oldest first
}

func (h *hipState) init(version int) {
	const rocm62 = 602
	h.checksCapture, h.sleeps = version/100_000 >= rocm62, version/100_000 != rocm62
}

// guarded returns the stream whose capture a call on one of its events would break, or 0.
func (d *device) guarded(on *stream) C.gn_stream {
	if on == nil || !d.hip.checksCapture {
		return 0
	}
	return on.raw
}

func (r *record) onEnginesStream() bool { return r.on != nil && r.on.kind == adoptedStream }

// seenDone reports whether the stream of a record may be gone, though it is still adopted.
func (r *record) seenDone() bool { return r.onEnginesStream() && r.on.seen.Load() >= r.number }

func (st *stream) see(done uint64) {
	for seen := st.seen.Load(); seen < done; seen = st.seen.Load() {
		st.seen.CompareAndSwap(seen, done)
	}
}

// queryEnginesStream is the query of an admitted record. Of the calls that overlap,
// only the last to leave can report it done.
func (d *device) queryEnginesStream(r record) (done bool, err error) {
	st := r.on
	if st.readers.Add(1); !r.seenDone() {
		done, err = d.finished(C.gn_query(r.at, r.raw, d.guarded(st)))
	}
	if done {
		st.see(r.number)
	}
	// Read first: a call that enters after this one has left must find it too.
	done = r.seenDone()
	return st.readers.Add(-1) == 0 && done && err == nil, err
}

// finishHIPRecord follows the record of ev on a stream, which is nil if we keep no
// track of it. It needs ev.recording.
func (d *device) finishHIPRecord(ev *event, st *stream, raw C.gn_stream) error {
	r := record{vendorEvent: ev.copies[0], on: st}
	if st != nil {
		r.number = st.records.Add(1)
		// No other thread can ask whether a per-thread stream captures, or has ended.
		if st.at.thread != 0 {
			ev.note(record{vendorEvent: r.vendorEvent, on: &stream{ended: true}, number: 1}) // if the move fails
			return d.moveToRelay(ev, st)
		}
	}
	var err error
	if ev.sleeper != 0 {
		if err = d.check(C.gn_record(d.c, raw, ev.sleeper, 0, 0)); err == nil {
			r.sleeper = ev.sleeper
		}
	}
	ev.note(r)
	return err
}

// moveToRelay records ev again, on a stream of ours that first waits for its record
// on st. It needs ev.recording.
func (d *device) moveToRelay(ev *event, st *stream) (err error) {
	st.relayMu.Lock()
	defer st.relayMu.Unlock()
	if st.relay == nil {
		if st.relay, err = d.newStream(); err != nil {
			return err
		}
	}
	made, relay := ev.copies[0], st.relay
	if err = d.check(C.gn_stream_wait(d.c, relay.raw, made.raw)); err == nil {
		err = d.check(C.gn_record(d.c, relay.raw, made.raw, 0, 0))
	}
	if err == nil {
		ev.note(record{vendorEvent: made, on: relay, number: relay.records.Add(1)})
	}
	return err
}

func (d *device) dropRelay(st *stream) {
	st.relayMu.Lock()
	relay := st.relay
	st.relay = nil
	st.relayMu.Unlock()
	if relay != nil {
		_ = d.destroyWhenDrained(relay) // nobody knows of it
	}
}

// beginHIPCapture first takes the stream's pending events off it, so that their
// waits can end while it captures.
func (d *device) beginHIPCapture(st *stream, mode C.gn_mode) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := d.movePending(st); err != nil {
		return err
	}
	return d.check(C.gn_capture_begin(st.at, st.raw, mode))
}

func (d *device) Detach(s driver.Stream) error {
	st := d.streams.find(s)
	if d.vendor != HIP || st == nil || st.kind != adoptedStream {
		return nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return d.movePending(st)
}

// movePending moves the unfinished records of st to its relay. It needs st.mu.
func (d *device) movePending(st *stream) error {
	type numbered struct {
		*event
		number uint64
	}
	var recorded []numbered
	for _, value := range d.events.Range {
		if r := value.(*event).lastRecord(); r.on == st && r.number > st.done && !r.seenDone() {
			recorded = append(recorded, numbered{value.(*event), r.number})
		}
	}
	slices.SortFunc(recorded, func(a, b numbered) int { return cmp.Compare(a.number, b.number) })
	for _, e := range recorded {
		var err error
		e.recording.Lock()
		if r := e.lastRecord(); r.on == st {
			var done bool
			if done, err = d.finished(C.gn_query(r.at, r.raw, st.raw)); done {
				st.done = r.number
			} else if err == nil {
				err = d.moveToRelay(e.event, st)
			}
		}
		if e.recording.Unlock(); err != nil {
			return err
		}
	}
	return nil
}

// syncSleeper keeps a stream of ours from being destroyed meanwhile. It does not
// hold the stream's lock, which would keep Disown waiting for the work.
func (d *device) syncSleeper(r record) error {
	switch admitted, err := r.begin(); {
	case !admitted:
		return err
	case r.seenDone():
		r.end()
		return nil
	case r.on != nil:
		r.on.syncs.Add(1)
		defer r.on.syncs.Add(-1)
	}
	r.end()
	return d.check(C.gn_event_sync(r.at, r.sleeper, d.guarded(r.on)))
}

func (d *device) destroyWhenDrained(st *stream) error {
	d.dropRelay(st)
	d.destroyDrained(false)
	gone, err := d.destroyIfDrained(st)
	if !gone {
		d.hip.keep(st)
	}
	return err
}

func (h *hipState) keep(st *stream) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.draining = append(h.draining, st)
}

// destroyDrained looks at all the draining streams, or at the next few: enough to
// keep up with those that are added.
func (d *device) destroyDrained(all bool) {
	h := &d.hip
	h.mu.Lock()
	n := len(h.draining)
	if !all {
		n = min(n, 4)
	}
	next := h.draining[:n:n]
	h.draining = h.draining[n:]
	h.mu.Unlock()
	for _, st := range next {
		if gone, _ := d.destroyIfDrained(st); !gone {
			h.keep(st)
		}
	}
}

// destroyIfDrained gives up on a stream whose state cannot be learnt.
func (d *device) destroyIfDrained(st *stream) (gone bool, err error) {
	idle, err := d.finished(C.gn_stream_query(d.c, st.raw))
	if errors.Is(err, gpuring.ErrCapturing) {
		if r := C.gn_capture_end(d.c, st.raw); r.status == C.GN_OK {
			C.gn_graph_destroy(d.c, r.value)
		}
		idle, err = d.finished(C.gn_stream_query(d.c, st.raw))
	}
	if err != nil {
		return true, err
	}
	if !idle || !st.mu.TryLock() {
		return false, nil
	}
	defer st.mu.Unlock()
	if st.done = math.MaxUint64; st.syncs.Load() > 0 {
		return false, nil
	}
	return true, d.check(C.gn_stream_destroy(d.c, st.raw))
}
