package predict

import (
	"math"
	"time"

	"github.com/gpuring/gpuring/plan"
)

// The constants of auto. docs/architecture.md gives the reasoning as a whole.
const (
	guard     = 3 * us    // be awake this long before the earliest expected end
	spinPast  = 25 * us   // and spin this long past the latest
	shortStep = 100 * us  // below this length, even the few sleeps that overshoot cost 1% of the steps,
	wideGuard = 20 * us   // so this is the guard
	leastNap  = 10 * us   // a shorter sleep costs more CPU than it saves
	shallow   = 180 * us  // a sleep up to this ends punctually, on a warm core
	landing   = 60 * us   // a deeper one ends at least this long before its aim
	longest   = 2600 * us // bounds a sleep, so that work which got shorter is noticed
	deepFrom  = 700 * us  // below this, shallow sleeps in a row are cheaper than a deep one
	warmUpTo  = 2500 * us // below this length, the slow launch after a deep sleep shows
	longWait  = 8 * ms    // from here on a bell is as prompt as naps, and cheaper
	mostNap   = 10 * ms
	backstop  = 80 * ms // a fault skips the bell, and must still be noticed within 100 ms
	fewLanes  = 2       // up to so many streams on one thread are worth spinning for
	someLanes = 16      // up to so many look on someGrid, and more on manyGrid
	someGrid  = 40 * us
	manyGrid  = 64 * us
)

// napAfter is the nap of a wait that has had no end in sight for t. Lateness
// grows with the nap and CPU with the number of naps; the root balances them.
func napAfter(t int64) int64 {
	return min(max(root(t), t/32, leastNap), mostNap)
}

// Nap returns how much of a sleep to take in one go.
func Nap(sleep int64) int64 {
	if sleep <= shallow || sleep >= deepFrom {
		return sleep
	}
	return sleep / ((sleep + shallow - 1) / shallow)
}

func root(t int64) int64 { return int64(math.Sqrt(float64(max(t, 0)) * float64(us))) }

func (w *Wait) auto(now int64, c Conditions) Step {
	g, age := w.guess, now-w.start
	spread := g.high - g.low
	early, late := g.low-spread/6, g.high+spread/2
	if g.samples < window/2 {
		early -= g.low / int64(g.samples*g.samples*g.samples+1)
	}
	if w.means.Bell && !w.report.Armed && (early-age >= 2*longWait || age-late >= longWait || age >= longWait && late-early >= 2*longWait) {
		return Step{At: now, Arm: true}
	}

	budget := min(40*us+g.mid/16, 200*us)
	spin := c.MaySpin && !c.Fed && c.Streams <= fewLanes && g.samples > 0 && late-early <= budget
	w.relaxed, w.fed = !spin, c.Fed
	width := late - early
	nap := max(root(width*3/10), width/160, leastNap)
	if c.Fed {
		// The GPU has more to do, so a late look costs it nothing.
		nap = max(nap, min(g.mid/12, 200*us))
		early += nap / 2
	}

	var sleep int64
	switch left := early - age; {
	case spin && age < late+spinPast:
		if left -= guard; g.mid < shortStep {
			left -= wideGuard - guard
		}
		sleep = taper(left, budget, g.mid < warmUpTo, c.Lateness)
	case left > nap:
		sleep = max(left-c.Lateness.Of(Nap(left))/2, left/2)
	case g.samples == 0:
		// A point's first wait may as well be a long one, and its lateness counts once.
		sleep = w.unlessBell(min(2*napAfter(age), mostNap))
	case age < late:
		// Old, long samples must not set the nap of work that has got short.
		sleep = w.unlessBell(min(nap, 4*napAfter(age)))
	default:
		sleep = w.unlessBell(max(napAfter(age-late), min(nap, mostNap)))
	}
	if w.report.Armed {
		sleep = min(sleep, backstop)
	} else if bound := min(max(longest, age/32), mostNap); sleep > bound {
		sleep = min(bound, sleep/2)
	}

	at := now + sleep
	if c.Streams > fewLanes {
		// Looks that fall on one grid share their wake-ups. Each grid is a part of
		// the next finer one.
		grid := manyGrid
		if c.Streams <= someLanes {
			grid = someGrid
		}
		for grid > 8*us && grid > max(g.mid, age)/20 {
			grid /= 2
		}
		at = max((at+grid/2)/grid, now/grid+1) * grid
	}
	return Step{At: at}
}

// unlessBell returns the nap, or the backstop where the bell would be as prompt.
func (w *Wait) unlessBell(nap int64) int64 {
	if w.report.Armed && nap >= longWait/64 {
		return backstop
	}
	return nap
}

// taper returns the next of the sleeps that together end just before left has
// passed, or 0 to spin. It never leaves more than budget to the spin. With
// warm, all of them are shallow.
func taper(left, budget int64, warm bool, l *Lateness) int64 {
	if left > shallow && (warm || left < deepFrom) {
		// The naps are equal, and the last is planned from its predecessor's end.
		return left/((left+shallow-1)/shallow) - min(l.Of(shallow)/2, left/8)
	}
	if left > shallow {
		return max(left-max(2*l.Of(left), landing), left/3)
	}
	if sleep := left - min(l.Of(left), budget); sleep >= leastNap {
		return sleep
	}
	return 0
}

// autoSample learns from a wait whose work ended between w.seenAt and now, and
// returns its guess of when.
func (w *Wait) autoSample(now int64, e *Estimate) (end int64) {
	g, r := w.guess, &w.report
	seen, age := w.seenAt-w.start, now-w.start
	gap := age - seen
	tight := 5 * us
	if r.Outcome != plan.Immediate && (w.relaxed || age > g.high+spinPast) {
		tight = max(3*napAfter(age), 100*us)
	}

	var sample int64
	switch {
	case r.Outcome != plan.Immediate && gap <= tight:
		sample, r.Exact = seen+gap/2, true
		e.misses = 0
	case r.Armed && seen > 0 && (g.samples == 0 || age < g.low || seen > g.low):
		sample = max(seen, age-ms/2) // the bell rang
	case g.samples == 0 || age < g.low-max(landing/2, g.low/64):
		// The work got shorter, by an unknown amount: assume the most.
		sample = seen
	case seen > g.low || r.Outcome == plan.Immediate || age > g.high+max(2*shallow, g.high/8):
		// This thread came late, which says nothing about the work.
		if seen <= g.high {
			return w.start + min(max(g.mid, seen), age)
		}
		sample = seen
	default:
		// Done on waking, about when expected. Look sooner next time, by more
		// each time, until a wait sees the work pending again.
		e.misses++
		misses := e.misses
		if w.fed {
			misses -= 3
		}
		if misses <= 0 {
			return w.start + min(g.mid, age)
		}
		sample = max(min(age, g.low)-2*us<<min(misses, 20), seen)
	}
	if !r.Exact && r.Outcome == plan.Parked {
		r.Outcome = plan.Late
	}
	r.Sampled, r.Sample = true, time.Duration(sample)
	e.learn(sample)
	return w.start + sample
}
