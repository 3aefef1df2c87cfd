package wait

import (
	"errors"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
)

// errBlocks is how beginWait says that a mark has the plan "block".
var errBlocks = errors.New("the mark is waited for in the driver")

// block is Wait under the plan "block": the vendor's own blocking call.
func (t *Track) block(seq uint64, began int64) (owed report, err error) {
	g := t.group
	t.mu.Lock()
	defer t.mu.Unlock()
	if g.Limiter.EnterUntimed() { // it closes only after every track has failed
		defer g.Limiter.LeaveUntimed()
	}
	var estimator *Estimator
	if ended, _ := t.Known(seq); !ended {
		estimator = t.pending(seq).Estimator
	}
	asOf := t.opens
	_, _ = t.withEvent(seq, func(event driver.Event) error {
		t.Source.Block(event)
		return nil
	})
	for t.inUse() && t.Err() == nil {
		t.awaitUnused()
	}
	now := g.Loop.Now()
	t.blocked--
	t.end(seq, asOf, now, nil)

	g.Loop.Waits[loop.MarkWait].Add(1)
	if _, err := t.Known(seq); err != nil {
		g.Tally.Failed.Add(1)
		return owed, err
	}
	g.Tally.Served[bySeat].Add(1)
	g.Tally.Waited.Observe(now - began)
	return report{estimator, predict.Blocked(began, now)}, nil
}
