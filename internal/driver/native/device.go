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
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// device implements driver.Driver, whose comments hold for its methods. Streams
// and events are here; memory, kernels and graphs are in work.go.
type device struct {
	library
	c      C.gn_device
	info   driver.Info
	closed atomic.Bool

	imagesMu sync.Mutex
	images   map[driver.Module]unsafe.Pointer // C copies, kept while the module is loaded
}

func (d *device) Info() driver.Info { return d.info }

func (d *device) NewStream() (driver.Stream, error) {
	r := C.gn_stream_new(d.c)
	return driver.Stream(r.value), d.check(r)
}

func (d *device) Adopt(raw uintptr) (driver.Stream, error) {
	raw = max(raw, C.GN_STREAM_LEGACY)
	if raw == C.GN_STREAM_PER_THREAD {
		return 0, errs.New(gpuring.ErrForeignStream,
			"handle 2 is the per-thread default stream, which is another stream on every thread; pass a created stream")
	}
	switch r := C.gn_stream_check(d.c, C.gn_stream(raw)); r.status {
	case C.GN_OK:
		return driver.Stream(raw), nil
	case C.GN_FOREIGN:
		return 0, errs.New(gpuring.ErrForeignStream,
			"stream %#x belongs to another context or device than the primary context of %v device %d", raw, d.vendor, d.info.Ordinal)
	default:
		return 0, d.failure(r)
	}
}

func (d *device) Check(s driver.Stream) (local bool, err error) {
	_, err = d.Adopt(uintptr(s))
	return false, err
}

func (d *device) DestroyStream(s driver.Stream) error {
	return d.check(C.gn_stream_destroy(d.c, C.gn_stream(s)))
}

func (d *device) Uncaptured(s driver.Stream) error {
	return d.check(C.gn_stream_uncaptured(d.c, C.gn_stream(s)))
}

func (d *device) QueryStream(s driver.Stream) (bool, error) {
	return d.finished(C.gn_stream_query(d.c, C.gn_stream(s)))
}

func (d *device) SyncStream(s driver.Stream) error {
	return d.check(C.gn_stream_sync(d.c, C.gn_stream(s)))
}

func (d *device) NewEvent(kind driver.EventKind) (driver.Event, error) {
	var flags C.uint
	switch kind {
	case driver.PlainEvent:
		flags = C.GN_EVENT_NO_TIMING
	case driver.BlockingEvent:
		flags = C.GN_EVENT_NO_TIMING | C.GN_EVENT_BLOCKING
	case driver.TimingEvent:
		flags = C.GN_EVENT_TIMING
	default:
		return 0, errs.New(gpuring.ErrInvalid, "unknown event kind %d", kind)
	}
	r := C.gn_event_new(d.c, flags)
	return driver.Event(r.value), d.check(r)
}

func (d *device) DestroyEvent(e driver.Event) error {
	return d.check(C.gn_event_destroy(d.c, C.gn_event(e)))
}

func (d *device) Record(s driver.Stream, e driver.Event, word, value uint64) error {
	return d.check(C.gn_record(d.c, C.gn_stream(s), C.gn_event(e), C.gn_addr(word), C.uint64_t(value)))
}

func (d *device) Query(e driver.Event) (bool, error) {
	return d.finished(C.gn_query(d.c, C.gn_event(e)))
}

func (d *device) SyncEvent(e driver.Event) error {
	return d.check(C.gn_event_sync(d.c, C.gn_event(e)))
}

func (d *device) Elapsed(from, to driver.Event) (time.Duration, error) {
	var ms C.float
	if err := d.check(C.gn_elapsed(d.c, C.gn_event(from), C.gn_event(to), &ms)); err != nil {
		return 0, err
	}
	return time.Duration(math.Round(float64(ms) * float64(time.Millisecond))), nil
}

// Close releases once only: a second release would take the engine's reference.
func (d *device) Close(leak bool) error {
	if d.closed.Swap(true) || leak {
		return nil
	}
	return d.check(C.gn_close(d.c))
}
