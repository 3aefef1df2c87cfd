package gpu

import (
	"context"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// Mark returns a mark that covers the work queued so far, and nothing later. It records
// an event, so on the legacy default stream it orders the blocking streams, as a launch does.
// It fails with gpuring.ErrLimit while MaxMarks marks are unfinished, and with
// gpuring.ErrCapturing, leaving the capture whole, while s captures a graph.
func (s *Stream) Mark(options ...MarkOption) (Mark, error) {
	return s.markAfter(options, nil)
}

// Sync waits for the work queued so far, as the driver's own synchronisation does, and
// otherwise as Mark.Wait does. It returns at once if the stream is idle, orders no
// streams, and is not held up while another thread frees memory or copies to pageable
// memory. However often it times out, it uses nothing up.
func (s *Stream) Sync(ctx context.Context, options ...MarkOption) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	how := wait.Untimed
	if _, timed := ctx.Deadline(); timed || ctx.Done() != nil && (len(s.submit) == 0 || s.dev.waits.Blocked()) {
		how = wait.Timed
	}
	m, err := s.beginSync(options, how)
	if err != nil {
		return err
	}
	return s.track.Wait(ctx, m.seq)
}

func (s *Stream) beginSync(options []MarkOption, how wait.Manner) (Mark, error) {
	described, err := s.prepare(options)
	if err != nil {
		return Mark{}, err
	}
	return s.marked(s.track.Begin(described, how))
}

func (s *Stream) prepare(options []MarkOption) (wait.Description, error) {
	described, err := s.describe(options)
	if err != nil {
		return described, err
	}
	if s.unmarked() {
		described.LaunchedAt = s.launchedAt.Load()
	}
	return described, s.check()
}

func (s *Stream) marked(seq uint64, err error) (Mark, error) {
	if err != nil {
		return Mark{}, err
	}
	return Mark{s, seq}, nil
}

// markAfter makes a mark. It runs work, if there is any, once the mark is sure of its event.
func (s *Stream) markAfter(options []MarkOption, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	described, err := s.prepare(options)
	switch {
	case err != nil:
		return Mark{}, err
	case work != nil && !s.takesWork():
		return Mark{}, errTakesNoWork
	case s.kind == adoptedEvent:
		return s.marked(s.track.MarkEvent(described))
	}
	return s.marked(s.record(described.Estimator, &described, work))
}

// record is Track.Record with the driver's calls.
func (s *Stream) record(e *wait.Estimator, described *wait.Description, work func(driver.Driver, driver.Stream) error) (uint64, error) {
	slot, now, err := s.begin()
	if err != nil {
		return 0, err
	}
	defer s.end(slot)
	d, kind, word := s.dev, driver.PlainEvent, uint64(0)
	synced := described == nil && s.track.Syncer != nil
	if e.Band.Park == plan.Block {
		kind = driver.BlockingEvent
	} else if e.Band.Park == plan.Flag && d.info.Words && s.takesWork() && !synced {
		if word, err = s.flagWord(); err != nil {
			return 0, d.checked(err)
		}
	}
	event, err := s.track.Spare(kind, now)
	if event == 0 && err == nil {
		event, err = d.spareEvent(kind)
	}
	if err != nil {
		return 0, d.checked(err)
	}
	if work != nil {
		if err = d.checked(d.driver.Uncaptured(s.handle)); err == nil {
			err = s.run(work, now)
		}
		if err != nil {
			s.track.Return(event, kind)
			return 0, err
		}
		described.LaunchedAt, now = s.launchedAt.Load(), d.loop.Now()
	}
	return s.track.Record(described, now, event, kind, func(seq uint64) (err error) {
		switch {
		case synced:
			err = s.borrow(func() error { return d.syncer.StartSync(s.handle, event) })
		case described == nil:
			err = s.borrow(func() error { return d.driver.Record(s.handle, event, word, seq) })
		default:
			err = d.driver.Record(s.handle, event, word, seq)
		}
		if err == nil {
			if s.covered.Store(s.launches.Load()); word != 0 {
				s.worded = seq
			}
		}
		return d.checked(err)
	})
}

// flagWord returns the device address of the stream's word.
func (s *Stream) flagWord() (addr uint64, err error) {
	if s.word.host == nil {
		if err = s.dev.checkWords(); err == nil {
			s.word, err = s.dev.spareWord()
		}
		if err == nil {
			s.worded = s.track.SetWord(s.word.host)
		}
	}
	return s.word.addr, err
}
