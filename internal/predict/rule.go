package predict

import "math/bits"

// The rule: sleep for as long as the expected lateness, at its price, stays under
// the cost of waking. If no sleep is that short, spin.

const (
	leastNap = 5 * us // asking for less ends no sooner

	newtonSteps = 24 // each at least halves the distance, so these are enough

	// A sleep is bounded whatever the odds, since they may be wrong.
	longest      = 2600 * us // before an end that is foretold
	longestBlind = 850 * us  // where none is: such a wait is under a millisecond late
	backstop     = 80 * ms   // a fault skips the bell, and must still be noticed within 100 ms

	// These bounds grow to one part in so many of a wait's age, up to mostSleep.
	foretoldShare  = 32
	blindAgeShare  = 4096
	toleratedShare = 128 // the same for plainLate, without an end
	mostSleep      = 10 * ms

	mostWary      = 3        // times the usual overshoot is allowed for at a high price
	mostOvershoot = 200 * us // on a host that is later than this, spinning for longer is no cure
	coldStart     = 40       // the work after a deep sleep loses so many hundredths of that sleep's cost
	mostHostWork  = 1 * ms   // caches are warm again after so much work
	coldSlowdown  = 8        // until then it also takes one part in so many longer

	napsFrom = 16 // at a price that much below the plain one, CPU time is all that counts

	// The price is divided by these where a late look costs less.
	fedDiscount  = 32 // the GPU has more to do
	manyDiscount = 4  // the grid makes looks late anyway, or cores are scarce

	// A shorter step has its price raised in proportion, since there a single late
	// timer shows in the speed.
	shortStep = 600 * us
	mostRaise = 16

	bellLate = 400 * us // a host callback takes about this long to wake a thread
	longWait = 16 * ms  // a bell is not worth its calls in a shorter wait

	fewStreams  = 2  // up to so many streams on one thread are worth spinning for
	someStreams = 16 // up to so many look on someGrid, and more on manyGrid
	someGrid    = 40 * us
	manyGrid    = 64 * us
	leastGrid   = 8 * us // a grid is halved, down to about this,
	gridShare   = 20     // until it is at most one part in so many of a step
)

// outlook is a forecast as it stands at one moment, given that the work is pending.
type outlook struct {
	now   int64
	spans []span
	any   span  // "any time"
	left  int64 // the probability of all that
	blind bool  // most of it is "any time"
}

func (w *Wait) outlook(now int64) outlook {
	f := &w.forecast
	// The longer the work has run, the longer it is likely to go on.
	horizon := w.scale + now - w.start
	p := max(f.surprise*w.scale/horizon, 1)
	o := outlook{now: now, spans: f.spans[:f.count], any: span{now, now + horizon, p << 32 / horizon}, left: p}
	for i := range o.spans {
		if s := &o.spans[i]; s.to > now {
			o.left += s.density * (s.to - max(s.from, now)) >> 32
		}
	}
	o.blind = o.left < 2*p
	return o
}

// late returns the probability of an end by then, and the sum over those ends of
// their probability times their distance from then.
func (o *outlook) late(then int64) (p, late int64) {
	p = o.any.density * (min(then, o.any.to) - o.now) >> 32
	late = p * (then - (o.now+min(then, o.any.to))/2)
	for i := range o.spans {
		s := &o.spans[i]
		if from, to := max(s.from, o.now), min(s.to, then); from < to {
			q := s.density * (to - from) >> 32
			p, late = p+q, late+q*(then-(from+to)/2)
		}
	}
	return p, late
}

// reach returns how far off the next look may be, up to most, for an expected
// lateness of allowed. Lateness is convex in that, so Newton's method comes down
// to it from above.
func (o *outlook) reach(most, allowed int64) int64 {
	for range newtonSteps {
		p, late := o.late(o.now + most)
		if late <= allowed*o.left || p <= 0 {
			break
		}
		step := min((late-allowed*o.left)/p, most)
		if most -= step; step < us+most/32 {
			break
		}
	}
	return most
}

// remaining returns the mean time to the end.
func (o *outlook) remaining() int64 {
	sum := o.any.density * (o.any.to - o.now) >> 32 * ((o.any.to - o.now) / us)
	for i := range o.spans {
		if s := &o.spans[i]; s.to > o.now {
			from := max(s.from, o.now)
			sum += s.density * (s.to - from) >> 32 * (((from+s.to)/2 - o.now) / us)
		}
	}
	return sum / o.left * us
}

func (w *Wait) auto(now int64, c Conditions) Step {
	host, age := c.Lateness, now-w.start
	shared := c.Streams > fewStreams
	w.alone = !c.Fed && !shared
	price := w.price
	switch {
	case c.Fed:
		price = max(price/fedDiscount, 1)
	case shared || !c.MaySpin && w.goal.late == 0:
		price = max(price/manyDiscount, 1)
	default:
		price = price * shortStep / min(max(w.size, age, shortStep/mostRaise), shortStep)
	}
	o := w.outlook(now)

	most := max(longest, age/foretoldShare)
	if o.blind {
		most = max(longestBlind, age/blindAgeShare)
	}
	most = max(min(most, mostSleep), w.goal.late/2)
	if w.goal.cpu > 0 { // it may cost half of the speed, and no more
		most = min(max(most, 2*host.spent(deepSleep)*million/w.goal.cpu), max(w.size, age, 4*firstNapLate))
	}
	most = min(most, backstop)
	limit := backstop
	if w.goal.late > 0 {
		// The objective holds from the earliest end that is foretold, or with
		// caution, throughout.
		limit = w.goal.late - w.goal.late/8 // the rest is for the looks
		limit -= min(host.Of(limit)/2, mostOvershoot)
		if !w.cautious {
			limit += max(w.forecast.earliest()-now, 0)
		}
		limit = min(limit, backstop)
	} else if w.cautious && w.alone {
		limit = min(limit, tolerated(age))
	}

	if w.means.Bell && limit >= 2*bellLate {
		if step, ok := w.byBell(&o, host, price); ok {
			return step
		}
	}
	sleep := w.sleep(&o, c, min(most, limit), price)
	if sleep == 0 {
		return Step{At: now}
	}
	at := now + sleep
	if shared {
		// Looks that fall on one grid share their wake-ups. Each grid is a part of
		// the next finer one.
		grid := manyGrid
		if c.Streams <= someStreams {
			grid = someGrid
		}
		for grid > leastGrid && grid > min(max(w.scale, age)/gridShare, limit/2) {
			grid /= 2
		}
		if limit == backstop {
			at += grid / 2
		}
		at = max(at/grid, now/grid+1) * grid
	}
	return Step{At: at}
}

// wakeCost returns the CPU time that a sleep costs its wait. Many streams share
// the thread's wake-ups, of which there is about one for each tick of the grid.
func wakeCost(sleep int64, c Conditions) int64 {
	if c.Streams <= fewStreams {
		return c.Lateness.spent(c.Lateness.kind(sleep))
	}
	nap := c.Lateness.cost(warmNap)
	return min(nap, lookCost+nap*sleep/(manyGrid*int64(c.Streams)))
}

// tolerated returns how late plain auto may often be, in a wait of that age.
func tolerated(age int64) int64 { return max(plainLate, age/toleratedShare) }

// sleep returns the next sleep, of most at the longest, or 0 to spin.
func (w *Wait) sleep(o *outlook, c Conditions, most, price int64) int64 {
	host := c.Lateness
	napCost := host.cost(host.kind(shallow))
	allowed := napCost * priceUnit / price
	// The higher the price, the rarer the overshoot that is allowed for.
	wary := min(int64(bits.Len64(uint64(max(price/plainPrice, 1)))), mostWary)
	overshoot := min(host.Of(shallow)*wary, mostOvershoot)
	if c.Streams > fewStreams { // the thread is awake for the others, so it is never cold
		return max(o.reach(most+overshoot/2, allowed)-overshoot/2, leastNap)
	}

	full := min(shallow, most) + overshoot
	reach := o.reach(full, allowed)
	if reach == full && most >= deepFrom {
		if deep := w.deep(o, host, most, price); deep > 0 {
			return deep
		}
	}
	nap := max(reach-overshoot, leastNap)
	if nap >= 2*napCost || !c.MaySpin || c.Fed && most > 2*napCost {
		return max(nap, min(2*napCost, most))
	}
	// So short a nap has to pay for itself.
	if _, late := o.late(o.now + nap + overshoot); nap <= most && napCost+late/o.left*price/priceUnit < nap+overshoot/2 {
		return nap
	}
	if w.report.Queries == 1 && reach > 4*firstNapLate {
		host.forgive()
	}
	return 0
}

// deep returns a sleep that is better than naps for the same time, or 0.
func (w *Wait) deep(o *outlook, host *Lateness, most, price int64) int64 {
	napCost := host.cost(warmNap)
	// Deep sleeps are few and their readings vary, so what is presumed counts as much.
	cost := (max(host.cost(deepSleep), napCost) + deepInNaps*napCost) / 2
	margin := 2 * min(host.Of(most), mostOvershoot) // for the naps that land on the end
	if o.blind {
		margin = 0
	}
	sleep := o.reach(most+margin, cost*priceUnit/price) - margin
	if sleep < deepFrom {
		return 0
	}
	if !w.cold {
		// The work after a wait is slower for a deep sleep in it, however many. How
		// much more the wake-up itself costs tells how cold this host gets.
		slower := cost*coldStart/100 + w.hostWork/coldSlowdown*(cost-napCost)/cost
		// Where most waits are shorter than this one, their naps would turn cold too.
		left := min(o.remaining(), max(w.scale, o.now-w.start))
		if saved := left/shallow*napCost - (left/sleep+1)*cost; saved <= slower*price/priceUnit && price > plainPrice/napsFrom {
			return 0
		}
	}
	w.cold = true
	return sleep
}

// byBell returns the step of a wait that leaves surprises to a bell: one whose
// end is far off, or that is so old that the bell's delay does not count.
func (w *Wait) byBell(o *outlook, host *Lateness, price int64) (Step, bool) {
	armed, age := w.report.Armed, o.now-w.start
	old := tolerated(age) >= bellLate
	if !old && (w.size-age < longest || !armed && w.size-age < longWait) {
		return Step{}, false
	}
	foretold := *o
	foretold.any.density = 0
	if from, to := w.Expected(); old && from < to && to-from > longWait { // too vague to aim at
		foretold.spans = nil
	}
	far := foretold.reach(backstop+longestBlind, host.cost(deepSleep)*priceUnit/price) - longestBlind
	switch {
	case far < longest || !armed && far < longWait || !old && far == backstop && o.blind:
		return Step{}, false
	case !armed:
		return Step{At: o.now, Arm: true}, true
	}
	w.cold = true
	return Step{At: o.now + far}, true
}
