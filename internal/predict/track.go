package predict

import "math/bits"

// preload/src/rule.c does the same as this file, auto.go, rule.go, host.go and
// objective.go, to the last bit. So all arithmetic is on integers.

const (
	certain    = int64(1) << 24 // the probability 1
	negligible = certain / 256  // a mode that is less likely counts as "any time"

	history  = 64 // waits, one bit of mode.seen each
	maxModes = 16
	maxDepth = 12 // so many waits before this one are compared with the past

	// A length belongs to a mode if it is within leastReach, plus one part in
	// modeReach. That is narrow enough to keep batch sizes apart.
	leastReach = 10 * us
	modeReach  = 16

	// A mode ends within coreSpreads of its length, but for one part in tailShare,
	// which is within tailSpreads. A new one's spread is one part in newSpread.
	coreSpreads = 2
	tailSpreads = 5
	tailShare   = 5
	newSpread   = 256
	leastSpread = us / 2 // looks are not closer together than this

	// An end is taken to be within so many spreads of what the looks allow. That is
	// over twice the spread, so looks that say nothing widen a mode.
	missSpreads = 3

	// So much probability always stays on "any time", and as much on a near miss,
	// which is within one part in nearMiss of the last length.
	leastSurprise = certain / 256
	nearMiss      = 4

	// Each running mean moves by one part in so many. Lengths move fast, since
	// they drift. The figures hardly change with half or twice any of these.
	lengthGain = 2
	spreadGain = 8 // also of trends and surprises
	trendDecay = 64
	scoreGain  = 16 // also of a point's mean length
)

// mode is one length that waits come back to, or follow as it drifts.
type mode struct {
	seen   uint64 // bit i is set if the wait i before the last had this mode
	length int64  // expected next time
	spread int64  // the mean error of that
	trend  int64  // the change from one time to the next
}

// track is what is known of the time from one origin to the end of the work.
type track struct {
	score    int64 // how badly it has foretold ends of late: 256 times the bits that it lacked
	surprise int64 // the probability of an end that no mode foretells
	last     int64 // the last length
	change   int64 // and how far that was from the one before
	count    int
	modes    [maxModes]mode
}

func abs(x int64) int64 { return max(x, -x) }

func ones(x uint64) int64 { return int64(bits.OnesCount64(x)) }

// learn takes the nth wait, whose work ended between lo and hi after the origin,
// and ran for about size.
func (t *track) learn(lo, hi, size, n int64) {
	reach := leastReach + size/modeReach
	var match *mode
	var least, distance int64
	kept := 0
	for i := range t.count {
		if t.modes[i].seen <<= 1; t.modes[i].seen == 0 {
			continue
		}
		m := &t.modes[kept]
		if kept != i {
			*m = t.modes[i]
		}
		kept++
		if d := max(lo-m.length, m.length-hi, 0); d <= reach {
			// Of two that fit as well, the one seen more often is taken.
			if misfit := (2*d + m.spread) * history / (history/8 + ones(m.seen)); match == nil || misfit < least {
				match, least, distance = m, misfit, d
			}
		}
	}
	t.count = kept

	length, doubt, surprise := (lo+hi)/2, size, certain
	if match == nil {
		t.add(length, (hi-lo)/4+size/newSpread+leastSpread)
	} else {
		doubt, surprise = (distance+match.spread)*min(n, history)/(ones(match.seen)+1), 0
		length = match.follow(lo, hi)
	}
	t.last, t.change = length, length-t.last
	t.surprise += (surprise - t.surprise) / min(n, spreadGain)
	t.score += (256*int64(bits.Len64(uint64(doubt+us))) - t.score) / min(n, scoreGain)
}

// add makes a mode, if need be in place of the one seen longest ago.
func (t *track) add(length, spread int64) {
	m := mode{seen: 1, length: length, spread: spread}
	if change := length - t.last; abs(change-t.change) < abs(change)/2 { // three lengths in a line
		m.trend = (change + t.change) / 2
		m.length += m.trend
		m.spread += abs(change-t.change) / 2
	}
	at := t.count
	if at < maxModes {
		t.count++
	} else {
		at = 0
		for i := range t.modes {
			if bits.TrailingZeros64(t.modes[i].seen) > bits.TrailingZeros64(t.modes[at].seen) {
				at = i
			}
		}
	}
	t.modes[at] = m
}

// follow moves the mode towards an end between lo and hi, and returns the most
// likely one. A wait that says little widens the mode, so the next looks closer.
func (m *mode) follow(lo, hi int64) int64 {
	lo, hi = lo-m.length, hi-m.length
	lo, hi = max(lo, min(hi, 0)-missSpreads*m.spread), min(hi, max(lo, 0)+missSpreads*m.spread)
	off := (lo + hi) / 2
	miss := abs(off)
	if lo < 0 && hi > 0 {
		miss = (hi-lo)/4 + miss/2
	}
	length := m.length + off
	m.seen |= 1
	n := ones(m.seen)
	m.spread = max(m.spread+(miss-m.spread)/min(n, spreadGain), leastSpread)
	m.trend += off/spreadGain - m.trend/trendDecay
	m.length += off/lengthGain + m.trend
	return length
}

// longestOfLate returns the length of the longest mode of the last recentWaits.
func (t *track) longestOfLate() int64 {
	longest := leastReach
	for i := range t.count {
		if m := &t.modes[i]; bits.TrailingZeros64(m.seen) < recentWaits {
			longest = max(longest, m.length)
		}
	}
	return longest
}

// odds gives each mode its probability of coming next. It starts from how often
// each came, and then leans on what followed the same one, two or more
// modes before, as far as that was always the same.
func (t *track) odds(odds *[maxModes]int64) {
	modes := t.modes[:t.count]
	if len(modes) == 1 {
		odds[0] = certain
		return
	}
	var total int64
	for i := range modes {
		odds[i] = ones(modes[i].seen)
		total += odds[i]
	}
	unit := certain / total
	for i := range modes {
		odds[i] *= unit
	}
	alike := ^uint64(0) // the past waits whose lead-up was like this one's
	for depth := range maxDepth {
		var then uint64
		for i := range modes {
			if modes[i].seen>>depth&1 != 0 {
				then = modes[i].seen
			}
		}
		before := ones(alike)
		alike &= then >> (depth + 1)
		if n := ones(alike); n < 2 {
			return
		} else if depth > 0 && n >= before-1 { // no more than the oldest has dropped out
			continue
		}
		var kinds, n int64
		for i := range modes {
			kinds += min(ones(modes[i].seen&alike), 1)
			n += ones(modes[i].seen & alike)
		}
		doubt := max(kinds*kinds, 1)
		unit := certain / (n + doubt)
		for i := range modes {
			odds[i] = (ones(modes[i].seen&alike)*certain + doubt*odds[i]) * unit / certain
		}
		if kinds <= 1 {
			return
		}
	}
}

// span is a stretch of time over which some probability is spread evenly.
type span struct {
	from, to int64
	density  int64 // probability per nanosecond, times 2³²
}

func newSpan(middle, radius, probability int64) span {
	return span{middle - radius, middle + radius, probability << 31 / radius}
}

// forecast is the distribution of the time at which a wait's work ends.
type forecast struct {
	surprise int64 // the probability of "any time"
	likely   int   // the span that is the core of the likeliest mode
	count    int
	spans    [2*maxModes + 1]span
}

// earliest returns the earliest end that is foretold, or 0.
func (f *forecast) earliest() (at int64) {
	for i, s := range f.spans[:f.count] {
		if i == 0 || s.from < at {
			at = s.from
		}
	}
	return at
}

// foretell fills f, and reports whether any mode may still end after now.
func (t *track) foretell(f *forecast, origin, now, size int64) (ahead bool) {
	var odds [maxModes]int64
	t.odds(&odds)
	f.count, f.likely, f.surprise = 0, 0, t.surprise/2+leastSurprise
	var best int64
	for i := range t.count {
		m, p := &t.modes[i], odds[i]*(certain-t.surprise/2)/certain
		middle, tail := origin+m.length, m.spread*tailSpreads
		if p < negligible || middle+tail <= now {
			continue
		}
		if p > best {
			best, f.likely = p, f.count
		}
		f.spans[f.count] = newSpan(middle, m.spread*coreSpreads, p-p/tailShare)
		f.spans[f.count+1] = newSpan(middle, tail, p/tailShare)
		f.count += 2
	}
	if f.count == 0 {
		return false
	}
	// Half of all surprises are taken to be near misses.
	f.spans[f.count] = newSpan(origin+t.last, leastReach+max(size, 0)/nearMiss, t.surprise/2+leastSurprise)
	f.count++
	return true
}
