package predict

const certain = int64(1) << 24 // the probability 1

// span is a stretch of time over which some probability is spread evenly.
type span struct {
	from, to int64
	density  int64 // probability per nanosecond, times 2³²
}

// forecast is the distribution of the time at which a wait's work ends.
type forecast struct {
	surprise int64 // the probability of "any time"
	scale    int64 // which reaches about so far
	likely   int   // the span that is the core of the likeliest mode
	count    int
	spans    [1 + 2*maxModes]span // the near misses, and then each mode's core and tail
}

func (f *forecast) add(middle, radius, probability int64) {
	f.spans[f.count] = span{middle - radius, middle + radius, probability << 31 / radius}
	f.count++
}

// outlook is a forecast as it stands at one moment, given that the work is pending.
type outlook struct {
	now   int64
	spans []span
	any   span  // "any time"
	left  int64 // the probability of all that
	ahead int64 // the time until a mode may end, or -1 if all are past
}

func (f *forecast) outlook(now, age int64) outlook {
	// The longer the work has run, the longer it is likely to go on.
	horizon := f.scale + age
	p := max(f.surprise*f.scale/horizon, 1)
	o := outlook{now: now, spans: f.spans[:f.count], any: span{now, now + horizon, p << 32 / horizon}, left: p, ahead: -1}
	for i := range o.spans {
		if s := &o.spans[i]; s.to > now {
			from := max(s.from, now)
			if o.left += s.density * (s.to - from) >> 32; i > 0 && (o.ahead < 0 || from-now < o.ahead) {
				o.ahead = from - now
			}
		}
	}
	return o
}

// late is for a look after so long. It returns the probability of an end before
// that, and the sum over those ends of their probability times their lateness.
func (o *outlook) late(after int64) (p, late int64) {
	then := o.now + after
	add := func(s *span) {
		if s.from < then && s.to > o.now {
			from, to := max(s.from, o.now), min(s.to, then)
			q := s.density * (to - from) >> 32
			p, late = p+q, late+q*(then-(from+to)/2)
		}
	}
	add(&o.any)
	for i := range o.spans {
		add(&o.spans[i])
	}
	return p, late
}

// reach returns how far off the next look may be, up to most, for an expected
// lateness of allowed. Lateness is convex in that, so Newton's method comes down
// to it from above.
func (o *outlook) reach(most, allowed int64) int64 {
	for {
		p, late := o.late(most)
		if late <= allowed*o.left {
			return most
		}
		step := min((late-allowed*o.left)/p, most)
		if most -= step; step < us+most/32 {
			return most
		}
	}
}
