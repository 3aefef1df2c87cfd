//go:build cgo

package main

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
)

// mark has the layout of gpuring_mark.
type mark struct{ stream, sequence uint64 }

var core = bridge.Into((*gpu.Device)(nil))

type stream struct {
	*gpu.Stream
	handle    uint64
	owner     *device
	callers   callers
	handovers handovers
	deferred  deferredMarks
	expect    atomic.Int64 // the next mark's length, or 0

	// The range of the sequence numbers that C has been given, which wrap. A mark
	// is plain data there, so one outside the range is refused.
	mu             sync.Mutex
	marks          loop.Source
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

// idle returns a mark that has ended, if s has no work. Its last mark may be pending all
// the same, on a stream that was destroyed and whose handle the driver has reused.
func (s *stream) idle(h hints) (op loop.Op, idle bool, err error) {
	m, idle, err := core.Idle(s.Stream, h.options())
	if op = loop.Op(m.Op()); idle {
		idle, _ = awaited{op: op}.poll()
	}
	return op, idle, err
}

// recordNow records on this thread, which need not be the caller's.
func (s *stream) recordNow(h hints) (loop.Op, error) {
	m, err := core.Record(s.Stream, h.options())
	return loop.Op(m.Op()), err
}

// marking is how a call gets its mark.
type marking int

const (
	always     marking = iota // it records, on the caller's thread
	unlessIdle                // the same, but an idle stream gives a mark that has ended
	promptly                  // the same, on another thread
)

// mark marks the work queued so far, and stores the mark in out unless that is nil.
func (s *stream) mark(how marking, h hints, out *mark) (a awaited, err error) {
	local, err := core.Check(s.Stream)
	switch {
	case err != nil:
	case how == promptly && !local:
		a, err = s.handOver(h)
	case how == always:
		a.op, err = s.recordNow(h)
	default:
		var idle bool
		if a.op, idle, err = s.idle(h); err == nil && !idle {
			a.op, err = s.recordNow(h)
		}
	}
	if err == nil && out != nil {
		*out = mark{s.handle, s.number(a)}
	}
	return a, err
}

// number returns the sequence number by which C knows a mark.
func (s *stream) number(a awaited) uint64 {
	if a.deferred != nil {
		return s.deferred.number(a.deferred)
	}
	source, seq := a.op.Source()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.marks == nil:
		s.marks, s.oldest, s.newest = source, seq, seq
	case int64(seq-s.newest) > 0:
		s.newest = seq
	case int64(seq-s.oldest) < 0:
		s.oldest = seq
	}
	return seq
}

// find is the inverse of number.
func (s *stream) find(seq uint64) (awaited, error) {
	s.mu.Lock()
	source, given := s.marks, seq-s.oldest <= s.newest-s.oldest
	s.mu.Unlock()
	if source != nil && given {
		return awaited{op: loop.NewOp(source, seq)}, nil
	}
	if a, ok := s.deferred.find(seq); ok {
		return a, nil
	}
	return awaited{}, errs.New(gpuring.ErrBadHandle, "%v has given no mark %#x", s, seq)
}

// record is mark for a call that does not wait.
func (s *stream) record(how marking, point uint64, rows int, out *mark) error {
	h, err := s.takeHints(point, rows)
	if err == nil {
		_, err = s.mark(how, h, out)
	}
	return err
}

// sync marks and waits, within the timeout unless that is negative.
func (s *stream) sync(point uint64, rows int, timeout time.Duration, out *mark) error {
	if timeout < 0 {
		return s.syncBy(unlessIdle, point, rows, timeout, out)
	}
	return s.syncBy(promptly, point, rows, timeout, out)
}

func (s *stream) syncBy(how marking, point uint64, rows int, timeout time.Duration, out *mark) error {
	h, err := s.takeHints(point, rows)
	if err != nil {
		return err
	}
	c := s.callers.enter(timeout)
	defer s.callers.leave(c)
	if out == nil && (how == promptly || timeout < 0) { // Sync hands over as it needs to, but gives no mark
		return c.result(s.Sync(c, h.options()...))
	}
	a, err := s.mark(how, h, out)
	if err != nil {
		return err
	}
	return c.result(a.wait(c))
}

func (s *stream) wait(seq uint64, timeout time.Duration) error {
	a, err := s.find(seq)
	if err != nil {
		return err
	}
	c := s.callers.enter(timeout)
	defer s.callers.leave(c)
	return c.result(a.wait(c))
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
