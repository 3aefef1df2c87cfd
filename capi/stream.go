//go:build cgo

package main

import (
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
)

// mark has the layout of gpuring_mark.
type mark struct{ stream, sequence uint64 }

type stream struct {
	*gpu.Stream
	handle  uint64
	owner   *device
	callers callers

	// The range of the sequence numbers that C has been given, which wrap. A mark
	// is plain data there, so one outside the range is refused.
	mu             sync.Mutex
	marks          loop.Source
	oldest, newest uint64
}

func (*stream) kind() string { return "stream" }

// markOptions fills room, which keeps the options off the heap.
func markOptions(room *[2]gpu.MarkOption, handle uint64) ([]gpu.MarkOption, error) {
	if handle == 0 {
		return room[:1], nil
	}
	p, err := find[*point](handle)
	if err != nil {
		return nil, err
	}
	room[1] = p.Point
	return room[:], nil
}

func (s *stream) record(point uint64, rows int, out *mark) (gpu.Mark, error) {
	options, err := markOptions(&[2]gpu.MarkOption{gpu.Rows(rows)}, point)
	if err != nil {
		return gpu.Mark{}, err
	}
	m, err := s.Mark(options...)
	if err != nil {
		return m, err
	}
	source, seq := loop.Op(m.Op()).Source()
	s.mu.Lock()
	switch {
	case s.marks == nil:
		s.marks, s.oldest, s.newest = source, seq, seq
	case int64(seq-s.newest) > 0:
		s.newest = seq
	case int64(seq-s.oldest) < 0:
		s.oldest = seq
	}
	s.mu.Unlock()
	*out = mark{s.handle, seq}
	return m, nil
}

// op is the inverse of record.
func (s *stream) op(seq uint64) (loop.Op, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.marks == nil || seq-s.oldest > s.newest-s.oldest {
		return loop.Op{}, errs.New(gpuring.ErrBadHandle, "%v has given no mark %#x", s, seq)
	}
	return loop.NewOp(s.marks, seq), nil
}

func (s *stream) sync(point uint64, rows int, timeout time.Duration, out *mark) error {
	c := s.callers.enter(timeout)
	defer s.callers.leave(c)
	if out != nil {
		m, err := s.record(point, rows, out)
		if err != nil {
			return err
		}
		return c.result(m.Wait(c))
	}
	options, err := markOptions(&[2]gpu.MarkOption{gpu.Rows(rows)}, point)
	if err != nil {
		return err
	}
	return c.result(s.Sync(c, options...))
}

func (s *stream) wait(seq uint64, timeout time.Duration) error {
	op, err := s.op(seq)
	if err != nil {
		return err
	}
	c := s.callers.enter(timeout)
	defer s.callers.leave(c)
	return c.result(op.Wait(c))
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
