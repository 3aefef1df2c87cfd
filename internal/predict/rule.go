// Package predict runs a plan: it says when a wait should next look whether its
// work is done. The package is pure: time goes in, as nanoseconds, and steps come
// out.
//
// Under auto there is one rule: sleep for as long as the expected lateness, at its
// price, stays under the cost of waking. If no sleep is that short, spin.
//
//	rule.go       the rule
//	forecast.go   when the work may end, and so how late a look would be
//	track.go      how that is learnt from earlier waits
//	host.go       what sleeping costs here, as measured
//	objective.go  the price
//
// docs/plans.md says what each term buys. preload/src/rule.c makes the same
// decisions to the last bit, so all arithmetic is on integers.
package predict

const (
	us = int64(1000)
	ms = 1000 * us

	// A shorter step has its price raised in proportion, since there a single late
	// timer shows in the speed. It is also the length presumed where none is known.
	shortStep = 600 * us

	spinFor = 5 * us // a decision to spin stands for so long

	// The forecast may be wrong, so a sleep is no longer than the lateness that is
	// tolerated. That grows with a wait's age: soon to oldLate, and then slowly.
	plainLate    = 300 * us
	oldLate      = 850 * us
	youngShare   = 128
	oldShare     = 4096
	longestAhead = 2600 * us // a trusted forecast allows this, well before its first end
	backstop     = 80 * ms   // a fault must be noticed within 100 ms

	// After a deep sleep, the program's next work is slower by two fifths of that sleep's
	// cost, and by one part in coldShare until the caches are warm again.
	coldShare = 8
	warmAfter = 1 * ms

	rivals = 3 // threads that may be owed as much time as this one has used
)

// auto returns the next step of a wait under auto.
func (w *Wait) auto(now int64, c Conditions) Step {
	if now < w.spinUntil && c.MaySpin {
		return Step{At: now}
	}
	host, age, first := c.Lateness, now-w.start, w.tolerated == 0
	size := max(w.size, age, us)
	price := w.price * shortStep / min(size, shortStep)
	if discount := c.discount(); discount > 1 {
		price = max(w.price/discount, 1)
	}
	price = host.crowded(price)
	o := w.forecast.outlook(now, age)

	w.tolerated = max(plainLate*plainPrice/min(price, plainPrice), min(age/youngShare, oldLate), age/oldShare)
	most := w.tolerated
	if late := w.goal.late; late > 0 {
		w.tolerated = late
		most = max(late-late/8-host.late(kindOf(late))/2, us) // the rest is for the timer and the looks
	}
	if w.lead = most/2 + host.margin(deep, price); w.trusting {
		most = max(most, min(o.ahead-w.lead, longestAhead))
	}
	most = min(most, backstop, max(size, host.leastNap()))

	w.spinUntil = 0
	if step, ok := w.byBell(&o, host, most, price); ok {
		return step
	}
	if c.shared() {
		return w.onGrid(&o, c, most, price)
	}
	sleep := w.sleep(&o, c, most, price, first)
	if sleep == 0 {
		w.spinUntil = now + spinFor
	}
	return Step{At: now + sleep}
}

// sleep returns the next sleep, of most at the longest, or 0 to spin.
func (w *Wait) sleep(o *outlook, c Conditions, most, price int64, first bool) int64 {
	host := c.Lateness
	cost, margin := host.cost(nap), host.margin(nap, price)
	full := min(most, shallow) + margin
	reach := o.reach(full, cost*priceUnit/price)
	if reach == full && most >= deepFrom {
		if sleep := w.deepSleep(o, host, most, price); sleep > 0 {
			if first && host.queueing(w.size)*price/priceUnit > cost {
				// A thread that has used its share of a core waits for the others' turns at
				// its next wake-up. That costs least while the GPU is still busy. So the
				// first sleep is only long enough for the others to catch up.
				return min(sleep, max(rivals*(o.now-w.returned), host.leastNap()))
			}
			return sleep
		}
	}
	if least := host.leastNap(); !c.MaySpin || c.Fed && most > least {
		return max(reach-margin, min(least, most))
	}
	if reach-margin >= host.leastNap() {
		return reach - margin
	}
	// So short a nap has to cost less than spinning for as long.
	sleep := max(reach-margin, cost)
	if _, late := o.late(sleep + margin); sleep <= most && cost+late/o.left*price/priceUnit < sleep+host.late(nap) {
		return sleep
	}
	if first && reach > worthANap {
		host.forgive()
	}
	return 0
}

// deepSleep returns a sleep that is better than naps for the same time, or 0.
func (w *Wait) deepSleep(o *outlook, host *Lateness, most, price int64) int64 {
	cost, margin := max(host.cost(deep), host.cost(nap)), host.margin(deep, price)
	sleep := o.reach(most+margin, cost*priceUnit/price) - margin
	if sleep < deepFrom {
		return 0
	}
	if !w.cold { // the first makes the next work slower, and further ones add nothing to that
		// Where most waits are shorter than this one, their naps would turn cold too.
		left := min(max(w.forecast.scale, o.now-w.start), mostScale)
		if o.ahead >= 0 {
			left = min(left, max(o.ahead, sleep))
		}
		saved := left/shallow*host.cost(nap) - left*cost/sleep
		if slower := host.ifCold(cost*2/5 + w.hostWork/coldShare); saved <= slower*price/priceUnit {
			return 0
		}
	}
	w.cold = true
	return sleep
}
