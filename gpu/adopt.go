package gpu

import (
	"cmp"
	"time"

	"github.com/gpuring/gpuring"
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

var errTakesNoWork = errs.New(gpuring.ErrInvalid, "a stream from AdoptEvent or AllStreams takes only marks")

// Adopt serves a stream that was made elsewhere, in any context of the device, from
// its raw handle. The handle is used only during a call on the stream or a wait for one
// of its marks, so the owner may destroy its stream at any other time, after a timeout too.
// Only work that is queued through the Stream needs a mark, or Close, before that.
// Poison and Close end waits even in a hung driver, as a fault does after StuckAfter: then
// keep it until Close has returned.
//
// 0 and 1 are the default stream, and 2 is the per-thread one, which needs a caller
// that has locked its thread. They are those of the thread's current context if that
// is on this device, and else of the primary one. Marking them under another context
// of the device, or 2 on another thread, fails with gpuring.ErrForeignStream.
//
// Adopt itself fails with that code for a stream of another device, and while the
// program has loaded another vendor library that the handle may belong to.
func (d *Device) Adopt(raw uintptr) (*Stream, error) {
	return d.addStream(adoptedStream, func(s *Stream) (err error) {
		s.handle, err = d.driver.Adopt(raw)
		return err
	})
}

// AdoptEvent serves an event of the program's own, from its raw handle, as a stream
// that takes only marks: each ends when the event is done. One that was never
// recorded is done. If it is recorded again, its pending marks follow the new record.
//
// The event is queried only during a call or a wait, so it may be destroyed at any other
// time. The exceptions are those of Adopt.
// All adopted events of a device share one point, for marks that name none.
func (d *Device) AdoptEvent(raw uintptr) (*Stream, error) {
	return d.addStream(adoptedEvent, func(s *Stream) (err error) {
		s.event, err = d.driver.AdoptEvent(raw)
		return err
	})
}

// AllStreams returns a stream that takes only marks. Each covers what
// cudaDeviceSynchronize would: the work queued so far on every stream of a context,
// which is found as Adopt finds that of 0. Like that call, a mark fails while any of
// those streams captures a graph, with gpuring.ErrCapturing, and destroys the capture.
//
// It fails with gpuring.ErrUnsupported on HIP, and on drivers older than CUDA 12.5.
func (d *Device) AllStreams() (*Stream, error) {
	return d.addStream(wholeDevice, func(s *Stream) (err error) {
		s.handle, err = d.driver.AdoptContext()
		return err
	})
}

// ownPoint returns the point of a new stream. Programs make an event for each step,
// so one event's waits would teach nothing.
func (d *Device) ownPoint(kind streamKind) *Point {
	if kind != adoptedEvent {
		return newPoint(d, "", d.options.Plan, &d.unnamed)
	}
	if d.eventPoint.Load() == nil {
		d.eventPoint.CompareAndSwap(nil, newPoint(d, "", d.options.Plan, &d.unnamed))
	}
	return d.eventPoint.Load()
}

// check makes sure, on the caller's own thread, that an adopted handle still means
// this stream.
func (s *Stream) check() error {
	if err := s.err(); err != nil || !s.adopted() || s.kind == adoptedEvent {
		return err
	}
	if err := s.dev.untimed(func() error { return s.dev.driver.Check(s.handle) }); err != nil {
		return cmp.Or(s.err(), err) // a Close may have ended the adoption
	}
	return nil
}

// borrow makes a driver call that may use the stream's handle, on behalf of a wait. The owner may
// destroy that as soon as a fault has ended the wait, so the last such call is what ends it.
func (s *Stream) borrow(call func() error) error {
	if s.track.Lender == nil {
		return call()
	}
	s.borrowed.Add(1)
	defer func() {
		if s.borrowed.Add(-1) == 0 && s.dev.Err() != nil {
			s.track.Fail(s.dev.Err())
		}
	}()
	if err := s.dev.Err(); err != nil {
		return err
	}
	return call()
}

// failIfStuck bounds the wait for borrow. After a fault even a call that was blocked returns, unless the driver is stuck.
func (s *Stream) failIfStuck(err error) {
	select {
	case <-s.track.Failed():
	case <-time.After(s.dev.options.StuckAfter):
		s.track.Fail(err)
	}
}
