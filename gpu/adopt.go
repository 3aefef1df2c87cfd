package gpu

import (
	"cmp"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// streamKind says what a Stream stands for.
type streamKind int

const (
	madeStream streamKind = iota
	adoptedStream
	adoptedEvent
	wholeDevice
)

func (s *Stream) adopted() bool { return s.kind != madeStream }

func (s *Stream) takesWork() bool { return s.kind <= adoptedStream }

// eventKind returns the kind of event that s has where a plan asks for that one.
func (s *Stream) eventKind(asked driver.EventKind) driver.EventKind {
	if s.kind == adoptedEvent {
		return driver.ProxyEvent
	}
	return asked
}

var errTakesNoWork = errs.New(gpuring.ErrInvalid, "a stream from AdoptEvent or AllStreams takes only marks")

// Adopt serves a stream that was made elsewhere, in any context of the device, from
// its raw handle. The owner must keep it alive until Close.
//
// 0 and 1 are the default stream, and 2 is the per-thread one, which needs a caller
// that has locked its thread. They are those of the thread's current context if that
// is on this device, and else of the primary one. Marking them under another context
// of the device, or 2 on another thread, fails with gpuring.ErrForeignStream.
//
// Adopt itself fails with that code for a stream of another device, and while the
// program has loaded another vendor library that the handle may belong to.
func (d *Device) Adopt(raw uintptr) (*Stream, error) {
	return d.addStream(adoptedStream, func() (driver.Stream, error) { return d.driver.Adopt(raw) })
}

// AdoptEvent serves an event of the program's own, from its raw handle, as a stream
// that takes only marks: each ends when the event is done. One that was never
// recorded is done. If it is recorded again, its pending marks follow the new record.
//
// The event is queried only while a mark is pending, so it may be destroyed once all
// have been seen done. After a timeout or a failure, keep it until Close has returned.
// All adopted events of a device share one point, for marks that name none.
func (d *Device) AdoptEvent(raw uintptr) (*Stream, error) {
	return d.addStream(adoptedEvent, func() (driver.Stream, error) { return d.driver.AdoptEvent(raw) })
}

// AllStreams returns a stream that takes only marks. Each covers what
// cudaDeviceSynchronize would: the work queued so far on every stream of a context,
// which is found as Adopt finds that of 0. Like that call, a mark fails while any of
// those streams captures a graph, with gpuring.ErrCapturing, and destroys the capture.
//
// It fails with gpuring.ErrUnsupported on HIP, and on drivers older than CUDA 12.5.
func (d *Device) AllStreams() (*Stream, error) {
	return d.addStream(wholeDevice, d.driver.AdoptContext)
}

// ownPoint returns the point of a new stream. Programs make an event for each step,
// so one event's waits would teach nothing.
func (d *Device) ownPoint(kind streamKind) *Point {
	if kind != adoptedEvent {
		return newPoint(d, "", d.options.Plan, &d.tally.unnamed)
	}
	if d.eventPoint.Load() == nil {
		d.eventPoint.CompareAndSwap(nil, newPoint(d, "", d.options.Plan, &d.tally.unnamed))
	}
	return d.eventPoint.Load()
}

// check makes sure, on the caller's own thread, that an adopted handle still means
// this stream. With local, its mark is made on this thread.
func (s *Stream) check() (local bool, err error) {
	if err = s.err(); err != nil || !s.adopted() {
		return false, err
	}
	d := s.dev
	if !d.limiter.enterUntimed() { // it takes no slot, since it must never wait for one
		return false, s.err()
	}
	defer d.limiter.leaveUntimed()
	if local, err = d.driver.Check(s.handle); err != nil {
		err = cmp.Or(s.err(), d.checked(err)) // a Close may have ended the adoption
	}
	return local, err
}
