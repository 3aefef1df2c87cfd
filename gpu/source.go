package gpu

import (
	"errors"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/wait"
)

// source is a Stream as its track sees it: a wait.Source, wait.Ringer, wait.Lender and wait.Syncer.
type source Stream

// The raw handles of the default streams, which nobody can destroy.
const legacyHandle, perThreadHandle = 1, 2

func (s *Stream) initTrack() {
	t := &s.track
	switch t.Source = (*source)(s); {
	case s.kind == wholeDevice:
		t.Kind = wait.Context
	case s.kind == adoptedEvent:
		t.Kind, t.Lender = wait.Event, (*source)(s)
	case s.raw == perThreadHandle:
		t.Kind = wait.PerThread
	case s.adopted() && s.handle != legacyHandle: // the default stream of a program's own context ends with that
		t.Lender = (*source)(s)
	}
	if t.Kind == wait.Stream && s.raw == legacyHandle && s.dev.syncer != nil {
		t.Syncer = (*source)(s)
	}
	if s.dev.info.Bells && s.kind != adoptedEvent {
		t.Ringer = (*source)(s)
	}
	t.Init(&s.dev.waits)
}

func (s *source) Done(e driver.Event) (done bool, err error) {
	if e == 0 {
		return (*Stream)(s).idle()
	}
	err = (*Stream)(s).borrow(func() (err error) { // on HIP this reads the event's stream
		done, err = s.dev.driver.Query(e)
		return err
	})
	if err != nil {
		s.unanswered(err)
	}
	return done && err == nil, err
}

// unanswered takes the error of a query or sync of one of the stream's events.
func (s *source) unanswered(err error) {
	switch gpuring.CodeOf(err) {
	case gpuring.ErrCapturing: // it is refused until the capture ends
	case gpuring.ErrForeignStream, gpuring.ErrClosed: // its context is destroyed, or it is closed
		s.track.Fail(err)
	default: // the mark's state cannot be known, so its memory is never safe
		s.dev.lose(err)
	}
}

// idle reports whether s is known to have no work, and poisons the device if the
// driver knows of a fault. It does not wait for another who asks: that may be blocked.
func (s *Stream) idle() (idle bool, err error) {
	select {
	case <-s.asking:
		defer func() { s.asking <- struct{}{} }()
	default:
		return false, nil
	}
	d := s.dev
	if err = s.err(); err != nil {
		return false, err
	}
	slot, ok := d.waits.Limiter.Enter(wait.QuestionSlots, d.loop.Now())
	if !ok {
		return false, nil
	}
	defer d.waits.Limiter.Leave(slot)
	launches := s.launches.Load()
	err = s.borrow(func() (err error) {
		if s.kind == adoptedEvent {
			idle, err = d.driver.Query(s.event)
		} else if idle, err = d.driver.QueryStream(s.handle); idle {
			s.cover(launches)
		}
		return err
	})
	if s.kind == adoptedEvent && err != nil && s.answered { // a handle that is no event fails at once, and harms nothing else
		(*source)(s).unanswered(err)
	}
	s.answered = s.answered || err == nil
	return idle && err == nil, d.checked(err)
}

func (s *source) Block(e driver.Event) {
	// Some HIP runtimes refuse the call while any thread captures.
	err := s.dev.driver.SyncEvent(e)
	for ; errors.Is(err, gpuring.ErrCapturing) && s.track.Err() == nil; err = s.dev.driver.SyncEvent(e) {
		time.Sleep(time.Millisecond)
	}
	if err != nil {
		s.unanswered(err)
	}
}

func (s *source) Record(e *wait.Estimator) error {
	if s.track.Syncer != nil && s.track.Lender == nil {
		s.Clear() // while this is held up the mark is open, and so each look asks the stream
	}
	_, err := (*Stream)(s).record(e, nil, nil)
	return err
}

func (s *source) Syncs() int {
	here, _ := s.dev.syncer.Syncs(s.handle)
	return here
}

// Clear makes an event. One stream does so at a time, lest those that are held up take a thread each.
func (s *source) Clear() {
	select {
	case s.dev.clearing <- struct{}{}:
		defer func() { <-s.dev.clearing }()
	case <-s.track.Failed():
		return
	}
	_ = s.dev.untimed(func() error { // the record meets any error again
		e, err := s.dev.driver.NewEvent(driver.PlainEvent)
		if err != nil {
			return err
		}
		return s.dev.driver.DestroyEvent(e)
	})
}

func (s *source) Detach() {
	_ = s.dev.untimed(func() error { return s.dev.driver.Detach(s.handle) }) // the wait has failed anyway
}

// MayRing keeps auto from a side stream that would share a hardware queue with another
// stream, and hold that up.
func (s *source) MayRing() bool {
	d := s.dev
	streams := int(d.queued.Load()) + d.options.EngineStreams
	if !s.sided.Load() {
		streams++
	}
	return streams <= d.info.Queues && (d.options.EngineStreams > 0 || d.adopted.Load() == 0)
}

func (s *source) Ring(e driver.Event, b driver.Bell, asked bool) error {
	d := s.dev
	return d.call(func(drv driver.Driver) error {
		s.sideMu.Lock()
		defer s.sideMu.Unlock()
		s.sided.Store(true) // first, so that a Close which this has not seen sees that
		err := s.track.Err()
		if err == nil && s.side == 0 {
			// Counted first, lest two streams both take the last queue.
			if err = errNoQueue; int(d.queued.Add(1))+d.options.EngineStreams <= d.info.Queues || asked {
				s.side, err = d.takeSide(asked)
			}
			if err != nil {
				d.queued.Add(-1)
			}
		}
		if s.sided.Store(s.side != 0); err != nil {
			return err
		}
		return drv.Ring(s.side, e, b)
	})
}
