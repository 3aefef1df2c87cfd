package gpu

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/wait"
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
	Counts [len(wait.LatenessBounds) + 1]uint64 // up to each of LatenessBounds, and above the last
	Sum    time.Duration
}

// LatenessBounds returns the most that each bucket of a Lateness counts, from
// 2 µs to 100 ms. The last bucket has no bound.
func LatenessBounds() []time.Duration { return slices.Clone(wait.LatenessBounds[:]) }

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
	for i, bound := range wait.LatenessBounds {
		if within += l.Counts[i]; within > 0 && float64(within)/float64(all) >= min(q, 1) {
			return bound
		}
	}
	return math.MaxInt64
}

// PointStats returns the statistics of each name that has had a wait, in order.
// The first is always that of "". It makes no driver call, and works after Close.
func (d *Device) PointStats() []PointStats {
	d.mu.Lock()
	tallies := maps.Clone(d.tallies)
	d.mu.Unlock()
	all := []PointStats{{}}
	all[0].add(&d.unnamed)
	for _, name := range slices.Sorted(maps.Keys(tallies)) {
		s := PointStats{Name: name}
		if s.add(tallies[name]); s.Waits > 0 {
			all = append(all, s)
		}
	}
	return all
}

// maxPassingNames bounds the names that have statistics of their own, but no point
// that the device keeps. Further ones count as "".
const maxPassingNames = 256

// tallyFor needs Device.mu.
func (d *Device) tallyFor(name string, kept bool) *wait.PointTally {
	if d.tallies[name] == nil {
		if name == "" || !kept && len(d.tallies)-len(d.points) >= maxPassingNames {
			return &d.unnamed
		}
		d.tallies[name] = new(wait.PointTally)
	}
	return d.tallies[name]
}

func (s *PointStats) add(t *wait.PointTally) {
	for i := range t.Counts {
		n := t.Counts[i].Load()
		s.Waits, s.Lateness.Counts[i] = s.Waits+n, s.Lateness.Counts[i]+n
	}
	s.Lateness.Sum += time.Duration(t.Late.Load())
	s.CPU += time.Duration(t.CPU.Load())
	s.Surprises += t.Causes[plan.Surprise].Load()
	s.LateWakeups += t.Causes[plan.LateWakeup].Load()
	s.BusyLoops += t.Causes[plan.BusyLoop].Load()
	s.Bells += t.Causes[plan.SlowBell].Load()
}
