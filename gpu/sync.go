package gpu

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

// Sync waits for the work queued so far. It is Mark and then Mark.Wait, except that
// it returns at once if the stream is idle, and that a deadline also bounds the Mark.
//
// The driver holds up a Mark while another thread frees memory, or copies to
// pageable memory. So if ctx has a deadline, another goroutine makes the mark, and
// may still be inside the driver when Sync has timed out. An adopted stream must
// then live until its Close has returned.
func (s *Stream) Sync(ctx context.Context, options ...MarkOption) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	described, err := s.describe(options)
	if err != nil {
		return err
	}
	local, err := s.check()
	if err != nil {
		return err
	}
	d, done := s.dev, ctx.Done()
	_, timed := ctx.Deadline()
	var first marking
	if done != nil && !local && (timed && !d.loop.Virtual() && d.loop.MayBlock() == nil || s.mayBeBlocked()) {
		first = s.markElsewhere(done, described)
	} else {
		first = s.markUnlessIdle(done, described)
	}
	switch d.tell(&first.owed); {
	case first.err == nil:
		return s.wait(ctx, first.seq)
	case errors.Is(first.err, errInterrupted):
		return errs.Interrupted(ctx.Err())
	}
	return first.err
}

// mayBeBlocked reports whether a driver call on s is under way, or any has lasted long.
func (s *Stream) mayBeBlocked() bool {
	d := s.dev
	return len(s.submit) == 0 || d.limiter.oldest(allSlots, d.loop.Now()) >= waitDoubt
}

// marking is the outcome of the first half of Sync.
type marking struct {
	seq  uint64
	owed report
	err  error
}

func (s *Stream) markUnlessIdle(done <-chan struct{}, described description) marking {
	if first, idle := s.endIfIdle(done, described.estimator); idle {
		return first
	}
	m, err := s.record(done, described, nil)
	return marking{seq: m.seq, err: err}
}

// endIfIdle stands in for a mark if the stream is idle. Its seq is the last mark's.
func (s *Stream) endIfIdle(done <-chan struct{}, e *estimator) (first marking, idle bool) {
	d := s.dev
	s.mu.Lock()
	first.seq = s.last
	s.mu.Unlock()
	now := d.loop.Now()
	if idle, _ = s.idle(done); !idle { // the mark meets any error again
		return first, false
	}
	// An event can read as pending for a moment after its stream has read as idle.
	if ended, _ := s.poll(first.seq); !ended {
		return first, true
	}
	d.loop.Waits[loop.MarkWait].Add(1)
	d.tally.served[bySeat].Add(1)
	d.tally.waited.Observe(0)
	s.mu.Lock()
	s.returned = now
	s.mu.Unlock()
	e.mu.Lock()
	first.owed = report{e, e.estimate.Idle(&e.band)}
	e.mu.Unlock()
	if e.band.Park != plan.Block {
		e.tally.count(&first.owed.Report)
	}
	return first, true
}

// idle reports whether s is known to have no work, and poisons the device if the
// driver knows of a fault. The driver answers at once about a stream that is idle.
func (s *Stream) idle(done <-chan struct{}) (bool, error) {
	if err := s.take(s.asking, done); err != nil {
		return false, err
	}
	defer func() { s.asking <- struct{}{} }()
	d := s.dev
	slot, ok := d.limiter.enter(questionSlots, d.loop.Now())
	if !ok {
		return false, nil
	}
	defer d.limiter.leave(slot)
	unmarked := s.unmarked.Swap(false)
	idle, err := d.driver.QueryStream(s.handle)
	if idle = d.checked(err) == nil && idle; unmarked && !idle {
		s.unmarked.Store(true)
	}
	return idle, err
}

// handover is markUnlessIdle on another goroutine. The limiter bounds the threads of
// those that stay behind in the driver.
type handover struct {
	stream    *Stream
	done      <-chan struct{}
	described description
	startedAt atomic.Int64
	result    chan marking
	runFn     func()
}

func (s *Stream) markElsewhere(done <-chan struct{}, described description) (first marking) {
	s.mu.Lock()
	h, _ := pop(&s.spareHandovers)
	s.mu.Unlock()
	if h == nil {
		h = &handover{stream: s, result: make(chan marking, 1)}
		h.runFn = h.run
	}
	h.done, h.described = done, described
	h.startedAt.Store(0)
	go h.runFn()

	// A driver that is not blocked still gets to answer, however early the deadline.
	var recheck <-chan time.Time
	for {
		select {
		case first = <-h.result:
			s.mu.Lock()
			if h.done = nil; len(s.spareHandovers) < keptCallers {
				s.spareHandovers = append(s.spareHandovers, h)
			}
			s.mu.Unlock()
			return first
		case <-s.dead:
			return marking{err: s.err()}
		case <-done:
			done, recheck = nil, time.Tick(time.Millisecond)
		case <-recheck:
			if at := h.startedAt.Load(); at != 0 && sys.Now()-at >= int64(waitDoubt) && len(h.result) == 0 {
				return marking{err: errInterrupted}
			}
		}
	}
}

func (h *handover) run() {
	h.startedAt.Store(sys.Now())
	h.result <- h.stream.markUnlessIdle(h.done, h.described)
}
