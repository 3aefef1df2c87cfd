//go:build cgo

package main

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// Recording a mark takes a microsecond, but beside another thread's free or pageable
// copy the driver holds it up for as long as a kernel runs. So a caller that has
// promised to return hands the record over to another thread. It waits for that
// thread a little, so that the mark covers no work that it queues later. If the
// record is still held up, it leaves with a deferred mark, which stands for the real one.
//
// Each overdue record on a device halves the wait, so that many in a row hold up
// an event loop little longer than one does.
const (
	mostPatience  = 10 * time.Millisecond
	leastPatience = 100 * time.Microsecond
)

// handovers is a stream's state for all that.
type handovers struct {
	mu      sync.Mutex
	spare   []*handover
	overdue int       // records that their callers have left behind
	next    *deferred // is recorded after those, for all who came meanwhile
}

// handover is one caller's record on its way. It is reused unless it was overdue.
type handover struct {
	stream *stream
	hints  hints
	began  atomic.Int64
	answer chan answer
	timer  *time.Timer
	runFn  func()
	left   *deferred // what the caller has left with; under handovers.mu
}

type answer struct {
	awaited
	err error
}

// handOver is stream.mark for a caller that must not be held up by the driver.
func (s *stream) handOver(hints hints) (awaited, error) {
	h := s.takeHandover()
	h.hints = hints
	h.began.Store(0)
	patience := max(mostPatience>>s.owner.overdue.Load(), leastPatience)
	go h.runFn()
	h.await(patience)

	s.handovers.mu.Lock()
	defer s.handovers.mu.Unlock()
	select {
	case a := <-h.answer:
		s.handovers.spare = append(s.handovers.spare, h)
		return a.awaited, a.err
	default:
		h.left = s.newDeferred(hints)
		s.countOverdue(1)
		return awaited{deferred: h.left}, nil
	}
}

func (s *stream) takeHandover() *handover {
	s.handovers.mu.Lock()
	defer s.handovers.mu.Unlock()
	if n := len(s.handovers.spare); n > 0 {
		h := s.handovers.spare[n-1]
		s.handovers.spare = s.handovers.spare[:n-1]
		return h
	}
	h := &handover{stream: s, answer: make(chan answer, 1), timer: time.NewTimer(time.Hour)}
	h.runFn = h.run
	return h
}

// countOverdue needs handovers.mu.
func (s *stream) countOverdue(change int) {
	s.handovers.overdue += change
	s.owner.overdue.Add(int32(change))
}

// await returns once there is an answer, or the other thread has worked for so long.
// The time that it takes to start does not count: that is not the driver's doing.
func (h *handover) await(patience time.Duration) {
	defer h.timer.Stop()
	for len(h.answer) == 0 {
		left := patience
		if began := h.began.Load(); began != 0 {
			left -= time.Duration(sys.Now() - began)
		}
		switch {
		case left <= 0:
			return
		case left < time.Millisecond: // less than a timer can keep
			runtime.Gosched()
		default:
			h.timer.Reset(left)
			select {
			case a := <-h.answer:
				h.answer <- a
			case <-h.timer.C:
			}
		}
	}
}

func (h *handover) run() {
	s, state := h.stream, &h.stream.handovers
	h.began.Store(sys.Now())
	var op loop.Op
	var queued bool
	err := contain(func() (err error) {
		var idle bool
		if op, idle, err = s.idle(h.hints); idle || err != nil {
			return err
		}
		if queued = h.queueBehindOverdue(); !queued {
			op, err = s.recordNow(h.hints)
		}
		return err
	})
	if queued {
		return
	}
	state.mu.Lock()
	left := h.left
	if left == nil {
		h.answer <- answer{awaited{op: op}, err}
	}
	state.mu.Unlock()
	if left == nil {
		return
	}
	left.resolve(op, err)
	for d := s.afterOverdue(); d != nil; d = s.afterOverdue() {
		err = contain(func() (err error) {
			op, err = s.recordNow(d.hints)
			return err
		})
		d.resolve(op, err)
	}
}

// afterOverdue follows an overdue record. If that was the last, it returns the mark
// that was queued behind, whose record is overdue in its turn.
func (s *stream) afterOverdue() *deferred {
	state := &s.handovers
	state.mu.Lock()
	defer state.mu.Unlock()
	if next := state.next; next != nil && state.overdue == 1 {
		state.next = nil
		return next
	}
	s.countOverdue(-1)
	return nil
}

// queueBehindOverdue answers with the mark that will be recorded after the stream's
// overdue records, if there are any. So waits that keep timing out leave nothing more behind.
func (h *handover) queueBehindOverdue() bool {
	state := &h.stream.handovers
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.overdue == 0 || h.left != nil {
		return false
	}
	if state.next == nil {
		state.next = h.stream.newDeferred(h.hints)
	}
	h.answer <- answer{awaited: awaited{deferred: state.next}}
	return true
}
