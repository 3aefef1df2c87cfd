package gpu

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/plan"
)

// PointStats is what waiting has cost at the points of one name. It only grows.
// It counts each watched mark that ended with its work done, and each Sync of an
// idle stream, but no blocked caller under the plan "block".
type PointStats struct {
	Name     string // "" for marks with no point
	Waits    uint64
	CPU      time.Duration // the sum of plan.Report.CPU
	Lateness Lateness

	// The waits that may have been late, by plan.Cause.
	Surprises, LateWakeups, BusyLoops, Bells uint64
}

// Lateness is a histogram of plan.Report.Lateness, which is an upper bound on how
// long after the end of its work a wait saw that.
type Lateness struct {
	Counts [len(latenessBounds) + 1]uint64 // up to each of LatenessBounds, and above the last
	Sum    time.Duration
}

var latenessBounds = [...]time.Duration{
	2e3, 5e3, 10e3, 20e3, 30e3, 50e3, 75e3, 100e3, 150e3, 200e3, 300e3, 500e3, 1e6, 2e6, 5e6, 10e6, 20e6, 50e6, 100e6,
}

// LatenessBounds returns the most that each bucket of a Lateness counts, from
// 2 µs to 100 ms. The last bucket has no bound.
func LatenessBounds() []time.Duration { return slices.Clone(latenessBounds[:]) }

// Quantile returns the least bound that the share q of the waits stayed within.
// That is 0 if there were none, and the longest duration if no bound will do.
func (l Lateness) Quantile(q float64) time.Duration {
	var all, within uint64
	for _, n := range l.Counts {
		all += n
	}
	if all == 0 {
		return 0
	}
	for i, bound := range latenessBounds {
		if within += l.Counts[i]; within > 0 && float64(within)/float64(all) >= min(q, 1) {
			return bound
		}
	}
	return math.MaxInt64
}

// PointStats returns the statistics of each name that has had a wait, in order.
// The first is always that of "". It makes no driver call, and works after Close.
func (d *Device) PointStats() []PointStats {
	all := make([]PointStats, 1)
	d.tally.unnamed.addTo(&all[0])
	for _, t := range d.pointTallies() {
		s := PointStats{Name: t.name}
		if t.addTo(&s); s.Waits > 0 {
			all = append(all, s)
		}
	}
	slices.SortFunc(all, func(a, b PointStats) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

func (d *Device) pointTallies() []*pointTally {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.tally.named))
}

// pointTally is behind the PointStats of one name.
type pointTally struct {
	name      string
	counts    [len(latenessBounds) + 1]atomic.Uint64
	late, cpu atomic.Int64
	causes    [plan.SlowBell + 1]atomic.Uint64
	warned    atomic.Bool
}

// maxPassingNames bounds the names that have statistics of their own, but no point
// that the device keeps. Further ones count as "".
const maxPassingNames = 256

// tallyFor needs Device.mu.
func (d *Device) tallyFor(name string, kept bool) *pointTally {
	t := d.tally.named[name]
	switch {
	case t != nil:
		return t
	case name == "" || !kept && len(d.tally.named)-len(d.points) >= maxPassingNames:
		return &d.tally.unnamed
	case d.tally.named == nil:
		d.tally.named = map[string]*pointTally{}
	}
	t = &pointTally{name: name}
	d.tally.named[name] = t
	return t
}

func (t *pointTally) count(r *plan.Report) {
	bucket, _ := slices.BinarySearch(latenessBounds[:], r.Lateness)
	t.counts[bucket].Add(1)
	t.late.Add(int64(r.Lateness))
	t.cpu.Add(int64(r.CPU))
	if r.Cause != plan.OnTime {
		t.causes[r.Cause].Add(1)
	}
}

func (t *pointTally) addTo(s *PointStats) {
	for i := range t.counts {
		n := t.counts[i].Load()
		s.Waits, s.Lateness.Counts[i] = s.Waits+n, s.Lateness.Counts[i]+n
	}
	s.Lateness.Sum += time.Duration(t.late.Load())
	s.CPU += time.Duration(t.cpu.Load())
	s.Surprises += t.causes[plan.Surprise].Load()
	s.LateWakeups += t.causes[plan.LateWakeup].Load()
	s.BusyLoops += t.causes[plan.BusyLoop].Load()
	s.Bells += t.causes[plan.SlowBell].Load()
}

// warnUnmet has the loop warn of an objective that is out of reach, once for each name.
func (d *Device) warnUnmet(e *estimator, u predict.Unmet) {
	if e.tally.warned.Swap(true) {
		return
	}
	var parts []string
	if u.Late > 0 {
		parts = append(parts, fmt.Sprintf("late_us=%d (99 in 100 waits are within about %d µs)", e.band.Late.Microseconds(), u.Late.Microseconds()))
	}
	if u.CPU > 0 {
		parts = append(parts, fmt.Sprintf("cpu=%g (waiting takes about %.3f of a core)", e.band.CPU, u.CPU))
	}
	where := "marks with no point"
	if e.point != "" {
		where = fmt.Sprintf("point %q", e.point)
	}
	err := errs.New(gpuring.ErrPlan, "%v cannot meet the objective %s on this host, for %s", d, strings.Join(parts, " or "), where)
	_ = d.loop.Send(func() { d.loop.Warn(err) }) // a closed loop has nobody left to tell
}
