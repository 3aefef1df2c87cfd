package gpu

import (
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/plan"
)

// Mark returns a mark that covers the work queued so far, and nothing later.
// It fails with gpuring.ErrLimit while MaxMarks marks are unfinished, and with
// gpuring.ErrCapturing, leaving the capture whole, while s captures a graph.
func (s *Stream) Mark(options ...MarkOption) (Mark, error) {
	return s.markAfter(options, nil)
}

func (s *Stream) markAfter(options []MarkOption, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	described, err := s.describe(options)
	if err == nil {
		_, err = s.check()
	}
	if err != nil {
		return Mark{}, err
	}
	return s.record(nil, described, work)
}

// record makes a mark. It runs work, if there is any, once the mark is sure of its event.
func (s *Stream) record(done <-chan struct{}, described description, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	callSlot, now, err := s.begin(done)
	if err != nil {
		return Mark{}, err
	}
	d, seq, estimator := s.dev, s.last+1, described.estimator
	defer s.end(callSlot)

	var word uint64
	if estimator.band.Park == plan.Flag && d.info.Words && s.takesWork() {
		if word, err = s.flagWord(); err != nil {
			return Mark{}, d.checked(err)
		}
	}
	event, err := s.takeEvent(estimator.eventKind(), now)
	if err != nil {
		return Mark{}, d.checked(err)
	}
	if work != nil {
		s.launching(now)
		err = d.checked(s.runUncaptured(work))
		now = d.loop.Now()
	}
	if err == nil {
		err = d.checked(d.driver.Record(s.handle, event, word, seq))
	}
	if err == nil && word != 0 {
		s.lastWorded = seq
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	next := pendingMark{event: event, estimator: estimator, told: described.told, recordedAt: now}
	if s.unmarked.Load() {
		next.launchedAt = s.launchedAt
	}
	if err == nil {
		err = s.err()
		s.unmarked.Store(err != nil)
	}
	if err != nil {
		s.recycle(&next)
		return Mark{}, err
	}
	s.push(next)
	return Mark{s, seq}, nil
}

// launching notes when the work of the next mark began. It needs the right to submit.
func (s *Stream) launching(now int64) {
	if !s.unmarked.Load() {
		s.launchedAt = now
	}
}

// runUncaptured needs the right to submit.
func (s *Stream) runUncaptured(work func(driver.Driver, driver.Stream) error) error {
	if !s.takesWork() {
		return errTakesNoWork
	}
	if err := s.dev.driver.Uncaptured(s.handle); err != nil {
		return err
	}
	defer s.unmarked.Store(true)
	return work(s.dev.driver, s.handle)
}

// flagWord returns the device address of the stream's word.
func (s *Stream) flagWord() (uint64, error) {
	if s.word.host == nil {
		if err := s.dev.checkWords(); err != nil {
			return 0, err
		}
		word, err := s.dev.spareWord()
		if err != nil {
			return 0, err
		}
		s.lastWorded = s.last
		atomic.StoreUint64(word.host, s.last)
		s.mu.Lock()
		s.word = word
		s.mu.Unlock()
	}
	return s.word.addr, nil
}

// takeEvent returns an event for one more mark, if the limit allows one.
func (s *Stream) takeEvent(kind driver.EventKind, now int64) (driver.Event, error) {
	// Marks that nobody awaits are found done only here. Looking each time their
	// number doubles keeps both the queries and the events few.
	limit := uint64(s.dev.options.MaxMarks)
	if pending := s.last - s.done.Load(); pending >= limit || pending >= 8 && pending&(pending-1) == 0 {
		s.catchUp(now, nil)
		if err := s.err(); err != nil {
			return 0, err
		}
		if s.last-s.done.Load() >= limit {
			return 0, errs.New(gpuring.ErrLimit, "%v has %d unfinished marks, which is the most: wait for one first", s, limit)
		}
	}
	s.mu.Lock()
	free := s.events[kind]
	for i := len(free) - 1; i >= 0; i-- {
		if e := free[i]; s.inCalls[e] == 0 {
			free[i] = free[len(free)-1]
			s.events[kind] = free[:len(free)-1]
			s.mu.Unlock()
			return e, nil
		}
	}
	s.mu.Unlock()
	return s.dev.spareEvent(s.eventKind(kind))
}
