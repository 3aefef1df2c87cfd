//go:build cgo

package main

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/wait"
)

// mark has the layout of gpuring_mark.
type mark struct{ stream, sequence uint64 }

var core = bridge.Into((*gpu.Device)(nil))

type stream struct {
	*gpu.Stream
	handle uint64
	owner  *device
	done   atomic.Pointer[chan struct{}] // of the waits that begin now; a cancel closes and replaces it
	expect atomic.Int64                  // the next mark's length, or 0

	// The range of the sequence numbers that C has been given, which wrap. A mark
	// is plain data there, so one outside the range is refused.
	mu             sync.Mutex
	marked         bool
	oldest, newest uint64
}

func (*stream) kind() string { return "stream" }

// hints are what a caller says of a mark's work.
type hints struct {
	point  *gpu.Point // or nil
	rows   int
	expect time.Duration // or 0
}

func (s *stream) setExpected(length time.Duration) error {
	if length < 0 || int64(length) > predict.MaxExpect {
		return errs.New(gpuring.ErrInvalid, "work cannot be expected to take %v: give 0 to 24 hours", length)
	}
	s.expect.Store(int64(length))
	return nil
}

// takeHints uses up the stream's expected length.
func (s *stream) takeHints(handle uint64, rows int) (hints, error) {
	h := hints{rows: rows, expect: time.Duration(s.expect.Swap(0))}
	if handle != 0 {
		p, err := find[*point](handle)
		if err != nil {
			return h, err
		}
		h.point = p.Point
	}
	return h, nil
}

// options is small enough to be inlined, which keeps them off the heap.
func (h hints) options() []gpu.MarkOption {
	options := []gpu.MarkOption{h.point, gpu.Rows(h.rows), gpu.Expect(h.expect)}
	if h.point == nil {
		return options[1:]
	}
	return options
}

// give returns a mark's number, and lets C know of it unless out is nil.
func (s *stream) give(m gpu.Mark, out *mark) uint64 {
	_, seq := loop.Op(m.Op()).Source()
	if out == nil {
		return seq
	}
	*out = mark{s.handle, seq}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !s.marked:
		s.marked, s.oldest, s.newest = true, seq, seq
	case int64(seq-s.newest) > 0:
		s.newest = seq
	case int64(seq-s.oldest) < 0:
		s.oldest = seq
	}
	return seq
}

// track returns the track of a mark that C has been given.
func (s *stream) track(seq uint64) (*wait.Track, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.marked || seq-s.oldest > s.newest-s.oldest {
		return nil, errs.New(gpuring.ErrBadHandle, "%v has given no mark %#x", s, seq)
	}
	return core.Track(s.Stream), nil
}

// record marks the work queued so far. With async the driver cannot hold it up.
func (s *stream) record(async bool, point uint64, rows int, out *mark) (err error) {
	h, err := s.takeHints(point, rows)
	var m gpu.Mark
	switch {
	case out == nil:
		return errNoResult
	case err != nil:
	case async:
		m, err = core.BeginSync(s.Stream, h.options(), wait.Later)
	default:
		m, err = s.Mark(h.options()...)
	}
	if err == nil {
		s.give(m, out)
	}
	return err
}

// sync marks and waits, within the timeout unless that is negative. A slice is no deadline.
func (s *stream) sync(point uint64, rows int, timeout time.Duration, slice bool, out *mark) error {
	h, err := s.takeHints(point, rows)
	if err != nil {
		return err
	}
	done, deadline := s.limits(timeout)
	how := wait.Timed
	if (timeout < 0 || slice) && !core.Group(s.Device()).Blocked() {
		how = wait.Untimed
	} else if out != nil && timeout >= 0 && timeout < wait.LatestSync {
		how = wait.Later
	}
	m, err := core.BeginSync(s.Stream, h.options(), how)
	if err != nil {
		return err
	}
	return s.await(s.give(m, out), done, deadline)
}

func (s *stream) wait(seq uint64, timeout time.Duration) error {
	if _, err := s.track(seq); err != nil {
		return err
	}
	done, deadline := s.limits(timeout)
	return s.await(seq, done, deadline)
}

// limits returns what ends a call that begins now. A negative timeout is none.
func (s *stream) limits(timeout time.Duration) (done <-chan struct{}, deadline int64) {
	if timeout < 0 {
		return *s.done.Load(), sys.Never
	}
	return *s.done.Load(), sys.Add(sys.Now(), timeout)
}

func (s *stream) await(seq uint64, done <-chan struct{}, deadline int64) error {
	if ended, err := core.Track(s.Stream).WaitUntil(seq, done, deadline); ended {
		return err
	}
	select {
	case <-done:
		return errs.Interrupted(context.Canceled)
	default:
		return errs.Interrupted(context.DeadlineExceeded)
	}
}

// cancel ends the calls that are under way.
func (s *stream) cancel() error {
	close(*s.done.Swap(new(make(chan struct{}))))
	return nil
}

func (s *stream) close() error {
	if err := withdraw(s, s.handle); err != nil {
		return err
	}
	s.owner.mu.Lock()
	delete(s.owner.streams, s)
	s.owner.mu.Unlock()
	return s.Close()
}
