package wait

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/plan"
)

// Estimator is what is learnt for one band of one point.
type Estimator struct {
	Point string
	Band  plan.Band
	Tally *PointTally

	mu       sync.Mutex
	estimate predict.Estimate
}

func (e *Estimator) length() (ns int64, known bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.estimate.Length(&e.Band)
}

// LatenessBounds is the most that each of a PointTally's counts is of, but for the last.
var LatenessBounds = [...]time.Duration{
	2e3, 5e3, 10e3, 20e3, 30e3, 50e3, 75e3, 100e3, 150e3, 200e3, 300e3, 500e3, 1e6, 2e6, 5e6, 10e6, 20e6, 50e6, 100e6,
}

// PointTally adds up the reports of the points of one name.
type PointTally struct {
	Counts    [len(LatenessBounds) + 1]atomic.Uint64
	Late, CPU atomic.Int64
	Causes    [plan.SlowBell + 1]atomic.Uint64
	warned    atomic.Bool
}

func (t *PointTally) count(r *plan.Report) {
	bucket, _ := slices.BinarySearch(LatenessBounds[:], r.Lateness)
	t.Counts[bucket].Add(1)
	t.Late.Add(int64(r.Lateness))
	t.CPU.Add(int64(r.CPU))
	if r.Cause != plan.OnTime {
		t.Causes[r.Cause].Add(1)
	}
}

// warnUnmet has the loop warn of an objective that is out of reach, once for each name.
func (g *Group) warnUnmet(e *Estimator, u predict.Unmet) {
	if e.Tally.warned.Swap(true) {
		return
	}
	var parts []string
	if u.Late > 0 {
		parts = append(parts, fmt.Sprintf("late_us=%d (99 in 100 waits are within about %d µs)", e.Band.Late.Microseconds(), u.Late.Microseconds()))
	}
	if u.CPU > 0 {
		parts = append(parts, fmt.Sprintf("cpu=%g (waiting takes about %.3f of a core)", e.Band.CPU, u.CPU))
	}
	where := "marks with no point"
	if e.Point != "" {
		where = fmt.Sprintf("point %q", e.Point)
	}
	err := errs.New(gpuring.ErrPlan, "%v cannot meet the objective %s on this host, for %s", g.Name, strings.Join(parts, " or "), where)
	_ = g.Loop.Send(func() { g.Loop.Warn(err) }) // a closed loop has nobody left to tell
}
