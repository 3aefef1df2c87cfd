package native

// #include "native.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/sys"
)

// legacyStream is what it takes to wait for the legacy default stream of one CUDA
// context. The driver's own sync covers the earlier work of that stream and of every
// blocking one, and orders nothing. No call that lets its caller sleep does all that:
//
//	an event on the stream       makes later work of blocking streams wait for each other
//	a query of the stream        never says done while any of them is kept fed
//	an event on a blocking one   covers the default stream's own work alone
//
// So the last says when to begin querying, and if the query then finds work, one
// thread makes the driver's own sync. But while the program goes on feeding the default
// stream, it orders the others itself, and the event is recorded there.
type legacyStream struct {
	at       C.gn_device
	making   sync.Mutex
	follower C.gn_stream // a blocking stream with no work; 0 until it is made
	probe    C.gn_event  // of whoever has set syncing

	records, synced atomic.Uint64 // on the follower; and how many of them a sync has covered
	syncing         atomic.Bool
	fedUntil        atomic.Int64
}

// fedFor is how long a default stream counts as fed, once later work was found on it.
const fedFor = int64(time.Second)

func (d *device) Prepare(s driver.Stream) (err error) {
	if at, raw := d.locate(s); d.vendor == CUDA && raw == C.GN_STREAM_LEGACY {
		_, err = d.legacyOf(at)
	}
	return err
}

func (d *device) legacyOf(at C.gn_device) (*legacyStream, error) {
	if d.legacy.find(at) == nil {
		d.legacy.LoadOrStore(at, &legacyStream{at: at})
	}
	l := d.legacy.find(at)
	l.making.Lock()
	defer l.making.Unlock()
	if l.follower != 0 {
		return l, nil
	}
	follower := C.gn_stream_new(at, 0)
	if err := d.check(follower); err != nil {
		return nil, err
	}
	probe := C.gn_event_new(at, C.GN_EVENT_NO_TIMING)
	if err := d.check(probe); err != nil {
		C.gn_stream_destroy(at, follower.value)
		return nil, err
	}
	C.gn_stream_sync(at, follower.value) // a new stream may have work of the driver's, which is no lag
	l.follower, l.probe = follower.value, probe.value
	return l, nil
}

// destroy does nothing if the context is gone.
func (l *legacyStream) destroy() {
	if l.follower != 0 {
		C.gn_event_destroy(l.at, l.probe)
		C.gn_stream_destroy(l.at, l.follower)
	}
}

// followerLags records e on the follower, and reports whether the default stream has work.
func (l *legacyStream) followerLags(e C.gn_event) bool {
	return C.gn_record(l.at, l.follower, e, 0, 0).status == C.GN_OK && C.gn_query(l.at, e, 0).status == C.GN_NOT_READY
}

func (d *device) RecordSync(s driver.Stream, e driver.Event, word, value uint64, fed bool) error {
	at, raw := d.locate(s)
	ev := d.events.find(e)
	if st := d.streamOf(s); d.vendor != CUDA || raw != C.GN_STREAM_LEGACY || ev == nil || st != nil && (st.kind != adoptedStream || at.thread != 0) {
		return d.Record(s, e, word, value)
	}
	d.indirect.Store(true)
	if err := d.Uncaptured(s); err != nil {
		return err
	}
	l, err := d.legacyOf(at)
	if err != nil {
		return err
	}
	ev.recording.Lock()
	defer ev.recording.Unlock()
	made, err := d.eventIn(ev, at)
	if err != nil {
		return err
	}
	r := record{vendorEvent: made}
	if fed = fed || sys.Now() < l.fedUntil.Load(); !fed || !l.followerLags(made.raw) {
		raw, r.legacy, r.number = l.follower, l, l.records.Add(1)
	}
	if err = d.check(C.gn_record(at, raw, made.raw, C.gn_addr(word), C.uint64_t(value))); err == nil {
		ev.note(r)
	}
	return err
}

// queryLegacy is the rest of a query, once the record on the follower is done.
func (d *device) queryLegacy(l *legacyStream, number uint64) (bool, error) {
	// The sync will tell as soon as a query would, which blocks if the stream's queue has filled.
	if syncing, synced := l.syncing.Load(), l.synced.Load() >= number; syncing || synced {
		return synced, nil
	}
	idle, err := d.finished(C.gn_stream_query(l.at, C.GN_STREAM_LEGACY))
	if !idle && err == nil && !l.syncing.Swap(true) {
		d.syncing.RLock()
		go func() {
			defer d.syncing.RUnlock()
			defer l.syncing.Store(false)
			if l.followerLags(l.probe) {
				l.fedUntil.Store(sys.Now() + fedFor)
			}
			// The next query meets any failure again.
			if covered := l.records.Load(); C.gn_stream_sync(l.at, C.GN_STREAM_LEGACY).status == C.GN_OK {
				l.synced.Store(covered)
			}
		}()
	}
	return idle, err
}
