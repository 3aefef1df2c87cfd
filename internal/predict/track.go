package predict

import "math/bits"

const (
	history  = 64 // waits, one bit of mode.seen each
	maxModes = 16
	maxDepth = 8 // so many waits before this one are compared with the past

	// A length belongs to a mode if it is within leastReach, plus one part in
	// modeReach. That is narrow enough to keep batch sizes apart.
	leastReach = 4 * us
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

	// A running mean moves by one part in gain. A mode's length moves by half.
	gain = 8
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
	count    int
	modes    [maxModes]mode
}

func abs(x int64) int64 { return max(x, -x) }

func ones(x uint64) int64 { return int64(bits.OnesCount64(x)) }

// learn takes the nth wait, whose work ended between lo and hi after the origin,
// and ran for about size.
func (t *track) learn(lo, hi, size, n int64) {
	var match *mode
	var distance int64
	for i := 0; i < t.count; {
		m := &t.modes[i]
		if m.seen <<= 1; m.seen == 0 {
			t.count--
			*m = t.modes[t.count]
			continue
		}
		d := max(lo-m.length, m.length-hi, 0)
		if d <= leastReach+size/modeReach && (match == nil || 2*d+m.spread < 2*distance+match.spread) {
			match, distance = m, d
		}
		i++
	}

	doubt, surprise := size, certain
	if match == nil {
		t.last = (lo + hi) / 2
		*t.room() = mode{seen: 1, length: t.last, spread: (hi-lo)/4 + size/newSpread + leastSpread}
	} else {
		doubt, surprise = (distance+match.spread)*min(n, history)/(ones(match.seen)+1), 0
		t.last = match.follow(lo, hi)
	}
	t.surprise += (surprise - t.surprise) / min(n, gain)
	t.score += (256*int64(bits.Len64(uint64(doubt+us))) - t.score) / min(n, gain)
}

// room returns a place for a mode, if need be that of the one seen longest ago.
func (t *track) room() *mode {
	if t.count < maxModes {
		t.count++
		return &t.modes[t.count-1]
	}
	oldest := &t.modes[0]
	for i := range t.modes {
		if m := &t.modes[i]; m.seen&-m.seen > oldest.seen&-oldest.seen {
			oldest = m
		}
	}
	return oldest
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
	m.spread = max(m.spread+(miss-m.spread)/min(ones(m.seen), gain), leastSpread)
	m.trend += off / gain
	m.length += off/2 + m.trend
	return length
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
	alike := ^uint64(0) // the past waits whose lead-up was like this one's
	for depth := 0; depth <= maxDepth; depth++ {
		var counts [maxModes]int64
		var then uint64
		var kinds, n int64
		for i := range modes {
			if modes[i].seen>>depth&1 != 0 {
				then = modes[i].seen
			}
			if seen := modes[i].seen & alike; seen != 0 {
				counts[i] = ones(seen)
				kinds, n = kinds+1, n+counts[i]
			}
		}
		doubt := max(kinds*kinds, 1) * int64(min(depth, 1))
		unit := certain / max(n+doubt, 1)
		for i := range modes {
			odds[i] = (counts[i]*certain + doubt*odds[i]) * unit / certain
		}
		if alike &= then >> (depth + 1); kinds <= 1 || alike&(alike-1) == 0 {
			return
		}
	}
}

// foretell fills f. The work began at origin, and lasts about size.
func (t *track) foretell(f *forecast, origin, size int64) {
	var odds [maxModes]int64
	t.odds(&odds)
	f.count, f.surprise = 0, t.surprise/2+leastSurprise // half of all surprises are near misses
	f.add(origin+t.last, leastReach+max(size, 0)/nearMiss, f.surprise)
	best := int64(-1)
	for i := range t.count {
		m, p := &t.modes[i], odds[i]*(certain-t.surprise/2)/certain
		if p > best {
			best, f.likely = p, f.count
		}
		f.add(origin+m.length, m.spread*coreSpreads, p-p/tailShare)
		f.add(origin+m.length, m.spread*tailSpreads, p/tailShare)
	}
}
