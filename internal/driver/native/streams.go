package native

// #include "native.h"
import "C"

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

type streamKind int

const (
	madeStream    streamKind = iota // by NewStream
	adoptedStream                   // by Adopt
	adoptedContext
)

// stream is what a driver.Stream stands for. One that we made is known by the
// vendor's handle, and an adopted one by a number of its own. Any other handle is
// the vendor's, in the primary context.
type stream struct {
	kind streamKind
	at   C.gn_device
	raw  C.uintptr_t

	records atomic.Uint64 // numbers the records on it
	relay   *stream       // see moveToRelay; under relayMu
	relayMu sync.Mutex
	syncs   atomic.Int32 // calls of SyncEvent on its events

	// Of an engine's stream on HIP: see queryEnginesStream.
	seen    atomic.Uint64 // the records up to this one were found done
	readers atomic.Int32  // queries and bells under way

	// A call on an event holds mu, shared, if it reads the vendor's object: on HIP
	// any such call does. A query never waits for one that may block.
	mu    sync.RWMutex
	ended bool   // the vendor's object may be destroyed
	done  uint64 // the records up to this one are known to be done
}

var (
	errUnlocked = errs.New(gpuring.ErrForeignStream,
		"handle 2 is the per-thread default stream, which is another stream on every thread: call runtime.LockOSThread first, or pass a created stream")
	errNoContextRecord = errs.New(gpuring.ErrUnsupported,
		"waiting for a whole device needs cuCtxRecordEvent, which only drivers for CUDA 12.5 and later have: wait for each stream instead")
)

// The handles of adoptions count up from one that is no address, and are
// never used again.
const firstOwnHandle, ownHandleBits = 0x8ad0 << 48, 48

var ownHandles atomic.Uint64

// streamOf returns nil for a handle that is the vendor's. No thread can use an
// adoption that has ended.
func (d *device) streamOf(s driver.Stream) *stream {
	if !d.indirect.Load() {
		return nil
	}
	st := d.streams.find(s)
	if st == nil && (s^firstOwnHandle)>>ownHandleBits == 0 {
		st = &stream{kind: adoptedStream, at: d.c, raw: C.GN_STREAM_LEGACY, ended: true}
		st.at.thread = math.MaxUint64
	}
	return st
}

// locate returns where the calls on s are made, and the vendor's handle.
func (d *device) locate(s driver.Stream) (C.gn_device, C.gn_stream) {
	if st := d.streamOf(s); st != nil {
		return st.at, st.raw
	}
	return d.c, C.gn_stream(s)
}

func (d *device) newStream() (*stream, error) {
	d.destroyDrained(false)
	r := C.gn_stream_new(d.c)
	if err := d.check(r); err != nil {
		return nil, err
	}
	return &stream{kind: madeStream, at: d.c, raw: r.value}, nil
}

func (d *device) NewStream() (driver.Stream, error) {
	st, err := d.newStream()
	if err != nil {
		return 0, err
	}
	d.streams.Store(driver.Stream(st.raw), st)
	return driver.Stream(st.raw), nil
}

func (d *device) DestroyStream(s driver.Stream) error {
	if st := d.streams.take(s); st != nil && d.vendor == HIP {
		return d.destroyWhenDrained(st)
	}
	return d.check(C.gn_stream_destroy(d.c, C.gn_stream(s)))
}

func (d *device) adopted(st *stream) driver.Stream {
	d.indirect.Store(true)
	s := driver.Stream(firstOwnHandle + ownHandles.Add(1))
	d.streams.Store(s, st)
	return s
}

func (d *device) find(kind streamKind, raw C.uintptr_t) (*stream, error) {
	if raw == C.GN_STREAM_PER_THREAD && !sys.LockedToThread() {
		return nil, errUnlocked
	}
	if err := d.checkSole(); err != nil {
		return nil, err
	}
	at := d.c
	if err := d.check(C.gn_locate(d.c, raw, &at)); err != nil {
		return nil, err
	}
	return &stream{kind: kind, at: at, raw: raw}, nil
}

func (d *device) Adopt(raw uintptr) (driver.Stream, error) {
	if st := d.streams.find(driver.Stream(raw)); st != nil && st.kind == madeStream {
		return driver.Stream(raw), d.check(C.gn_alive(d.c))
	}
	st, err := d.find(adoptedStream, C.uintptr_t(max(raw, C.GN_STREAM_LEGACY)))
	switch {
	case err != nil:
		return 0, errs.New(gpuring.CodeOf(err), "cannot adopt stream %#x on %v device %d: %w", raw, d.vendor, d.info.Ordinal, err)
	case st.at == d.c && (d.vendor == CUDA || st.raw == C.GN_STREAM_LEGACY):
		return driver.Stream(st.raw), nil
	}
	return d.adopted(st), nil
}

func (d *device) AdoptEvent(raw uintptr) (driver.Event, error) {
	if raw == 0 {
		return 0, errs.New(gpuring.ErrInvalid, "the event's handle is 0")
	}
	if err := d.checkSole(); err != nil {
		return 0, err
	}
	return driver.Event(raw), d.check(C.gn_alive(d.c))
}

func (d *device) AdoptContext() (driver.Stream, error) {
	if d.api.context_record == nil {
		return 0, errNoContextRecord
	}
	st, err := d.find(adoptedContext, C.GN_STREAM_LEGACY)
	if err != nil {
		return 0, err
	}
	return d.adopted(st), nil
}

func (d *device) Raw(s driver.Stream) uintptr {
	_, raw := d.locate(s)
	return uintptr(raw)
}

func (d *device) Check(s driver.Stream) error {
	if st := d.streams.find(s); st != nil && st.kind == madeStream {
		return nil
	}
	at, raw := d.locate(s)
	if raw <= C.GN_STREAM_PER_THREAD {
		if err := d.checkSole(); err != nil {
			return err
		}
	}
	return d.check(C.gn_locate_again(d.c, raw, at))
}

func (d *device) Disown(s driver.Stream) {
	if st := d.streams.find(s); st != nil && st.kind != madeStream {
		d.streams.Delete(s)
		st.mu.Lock()
		st.ended = true
		st.mu.Unlock()
		d.dropRelay(st)
	}
}

func (d *device) Uncaptured(s driver.Stream) error {
	at, raw := d.locate(s)
	return d.check(C.gn_stream_uncaptured(at, raw))
}

func (d *device) QueryStream(s driver.Stream) (bool, error) {
	st := d.streamOf(s)
	switch {
	case st == nil:
		return d.finished(C.gn_stream_query(d.c, C.gn_stream(s)))
	case st.kind == adoptedContext: // the driver has no such query
		return false, nil
	}
	covered := st.records.Load()
	idle, err := d.finished(C.gn_stream_query(st.at, st.raw))
	if idle && st.kind == adoptedStream {
		st.see(covered)
	}
	return idle && st.readers.Load() == 0, err
}

func (d *device) SyncStream(s driver.Stream) error {
	at, raw := d.locate(s)
	return d.check(C.gn_stream_sync(at, raw))
}
