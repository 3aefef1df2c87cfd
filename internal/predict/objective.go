package predict

import (
	"math"
	"time"

	"github.com/gpuring/gpuring/plan"
)

const (
	million = 1_000_000

	// Prices are in 4096ths. Under plain auto, a hundredth of the speed is worth a
	// tenth of a core.
	priceUnit  = 4096
	plainPrice = 10 * priceUnit

	usualLate = 50 * us // with no objective, a wait that is later is given a cause

	// A forecast is trusted if it has few surprises, and none of the last so many
	// waits ended in a sleep that relied on one. So at most one in that many is late like that.
	mostSurprise  = certain / 64
	cautiousWaits = 256

	// The price halves for each thriftSpan's worth of CPU that was overspent.
	thriftSpan = 16 * ms
	thriftUnit = 256
	mostThrift = 14 * thriftUnit

	// It doubles for each wait that was too late, and comes back over thriftUnit
	// waits. So it settles where about one in that many is.
	mostHaste = 4 * thriftUnit

	// Objectives are reviewed after so many waits, or sooner after so many misses.
	reviewWaits  = 1000
	reviewMisses = 20

	// CPU time is judged over at least so many waits since the price came down to
	// its least. Before that it is settling, and single cheap waits lift it again.
	reviewThrifty = 250
)

// goal is the objectives of a band. Each is 0 if it is not set.
type goal struct{ late, cpu int64 } // cpu is in millionths of a core

func goalOf(band *plan.Band) goal {
	return goal{int64(band.Late), int64(math.Round(band.CPU * million))}
}

// objective is how a point is doing against its goal.
type objective struct {
	owed   int64 // cautious waits
	thrift int64 // halvings of the price, in thriftUnit
	haste  int64 // and doublings

	// Since the last review.
	waits, misses int64
	reached       int64 // tends to the 99th percentile of lateness

	// Since the price came down to its least.
	thrifty        int64 // waits
	spent, allowed int64
}

// price returns how much CPU time is worth spending to be a nanosecond less late.
func (o *objective) price(g goal) int64 {
	price := int64(plainPrice)
	if g.late > plainLate { // an objective that allows more than plain auto lowers the price
		price = price * plainLate / g.late
	}
	halvings := o.thrift - o.haste + mostHaste
	price <<= mostHaste / thriftUnit
	price -= price * (halvings % thriftUnit) / (2 * thriftUnit)
	return max(price>>(halvings/thriftUnit), 1)
}

// trust takes a wait whose last sleep was, or was not, within what is tolerated.
func (o *objective) trust(within bool) {
	if o.owed = max(o.owed-1, 0); !within {
		o.owed = cautiousWaits
	}
}

// settle takes a wait that was at most so late and took so much CPU time, out of elapsed.
func (o *objective) settle(g goal, late, cpu, elapsed int64) {
	o.waits++
	if o.haste = max(o.haste-1, 0); g.late > 0 && late > g.late {
		o.misses++
		o.haste += thriftUnit + max(o.thrift-o.haste, 0)/2 // lateness wins
	}
	if o.reached = max(o.reached, g.late); late > o.reached {
		o.reached += min(late-o.reached, o.reached/4)
	} else {
		o.reached -= o.reached / 444 // 99 of these undo one step up
	}
	if g.cpu > 0 {
		// An eighth is left for errors in the count.
		allowed := elapsed / us * g.cpu / (million / us)
		over := (cpu - allowed*7/8) * thriftUnit / max(allowed, thriftSpan*g.cpu/million)
		o.thrift = min(max(o.thrift+min(over, 2*thriftUnit), 0), mostThrift)
		if o.thrifty > 0 || o.thrift == mostThrift {
			o.thrifty, o.spent, o.allowed = o.thrifty+1, o.spent+cpu, o.allowed+allowed
		}
	}
	o.haste = min(o.haste, o.thrift+mostHaste)
}

// Unmet is what was reached of the objectives that are out of reach. A field is 0
// for one that holds, or is not set.
type Unmet struct {
	Late time.Duration // about the 99th percentile
	CPU  float64
}

// Review is for after each Done. Every few hundred waits it reports an objective
// that is out of reach.
func (e *Estimate) Review(band *plan.Band) (u Unmet, unmet bool) {
	o := &e.objective
	if o.waits < reviewWaits && o.misses < reviewMisses {
		return u, false
	}
	g := goalOf(band)
	if o.misses*100 > o.waits {
		u.Late = time.Duration(max(o.reached, g.late+us))
	}
	if o.thrifty >= reviewThrifty {
		if o.spent > o.allowed {
			u.CPU = float64(o.spent*1000/max(o.allowed, 1)*g.cpu/1000) / million
		}
		o.thrifty, o.spent, o.allowed = 0, 0, 0
	}
	o.waits, o.misses = 0, 0
	return u, u != Unmet{}
}
