package gpu

import (
	"errors"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
)

// errBlocks is how beginWait says that a mark has the plan "block".
var errBlocks = errors.New("the mark is waited for in the driver")

// block is Wait under the plan "block": the vendor's own blocking call.
func (s *Stream) block(seq uint64, began int64) (owed report, err error) {
	d := s.dev
	if !d.limiter.enterUntimed() {
		_, err := s.result(seq) // the limiter closes only after every stream has failed
		return owed, err
	}
	defer d.limiter.leaveUntimed()
	s.mu.Lock()
	if ended, err := s.result(seq); ended {
		s.mu.Unlock()
		return owed, err
	}
	m := s.seek(seq, began)
	m.blocked++
	s.blocked++
	estimator := m.estimator
	s.mu.Unlock()

	_, _ = s.withEvent(seq, func(event driver.Event) error {
		// Some HIP runtimes refuse the call while any thread captures.
		err := d.driver.SyncEvent(event)
		for ; errors.Is(err, gpuring.ErrCapturing) && s.err() == nil; err = d.driver.SyncEvent(event) {
			time.Sleep(time.Millisecond)
		}
		if err != nil {
			s.unanswered(err)
		}
		return nil
	})
	now := d.loop.Now()
	s.mu.Lock()
	s.blocked--
	s.mu.Unlock()
	s.finish(seq, now, nil)

	d.loop.Waits[loop.MarkWait].Add(1)
	if _, err := s.result(seq); err != nil {
		d.tally.failed.Add(1)
		return owed, err
	}
	d.tally.served[bySeat].Add(1)
	d.tally.waited.Observe(now - began)
	return report{estimator, predict.Blocked(began, now)}, nil
}
