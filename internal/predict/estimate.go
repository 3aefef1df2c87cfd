package predict

import "github.com/gpuring/gpuring/plan"

const (
	window    = 16          // the most samples that +predict can ask for
	mostScale = 60_000 * ms // keeps products within 64 bits
	scaleGain = 4           // a point's mean length forgets even the longest wait within 50
)

// MaxExpect is the longest length that may be told.
const MaxExpect = 24 * 3600 * 1000 * ms

// Work is what is known of the work of one wait. Times that are not known are 0.
type Work struct {
	Start    int64 // its mark was made, or the work before it ended, whichever was later
	Launched int64 // the same for its first launch
	Returned int64 // the stream's last wait ended
	Rested   int64 // the same for the last one that found its work pending
	Awaited  int64 // somebody began to wait for it
	Rows     int
	Expect   int64 // its length, as the caller has it
}

// The end of the work may keep a steady distance from its mark, or from
// something earlier, so each has a track. Two more are for work whose length was
// told, or follows from its rows. They learn what is left after that length.
const origins = 2

// lesson is what one wait showed.
type lesson struct {
	origins [origins]int64
	start   int64 // of the work, as far as that is known
	told    int64
	rows    int
	pending int64 // the work was last seen pending
	done    int64 // and first seen done; 0 if there is no lesson
	end     int64 // the best guess between the two
}

// Estimate is what is known of the waits of one point and band. The zero value
// knows nothing. The caller keeps two goroutines from using it at once.
type Estimate struct {
	// The end of a wait is in a hurry, so it leaves its lesson to the next start.
	lesson    lesson
	waits     int64
	scale     int64 // the mean length
	returned  int64 // the last wait
	objective objective
	tracks    [origins]track
	told      *toldEstimate // nil until a length or rows are given

	samples [window]int64 // of +predict
	count   int           // ever added
}

type toldEstimate struct {
	waits  int64
	tracks [origins]track
	rows   rowTable
}

func (e *Estimate) learn() {
	l := &e.lesson
	if l.done == 0 {
		return
	}
	e.waits++
	e.scale += (min((l.pending+l.done)/2-l.origins[0], mostScale) - e.scale) / min(e.waits, scaleGain)
	for i, origin := range l.origins {
		e.tracks[i].learn(l.pending-origin, l.done-origin, l.done-origin, e.waits)
	}
	if t := e.told; l.told > 0 {
		t.waits++
		for i, origin := range l.origins {
			t.tracks[i].learn(l.pending-origin-l.told, l.done-origin-l.told, l.done-origin, t.waits)
		}
	}
	if l.rows > 0 {
		e.told.rows.learn(l)
	}
	l.done = 0
}

// firstTold takes the first length that is told on trust.
var firstTold = track{surprise: certain, count: 1, modes: [maxModes]mode{{seen: 1, spread: 2 * leastReach}}}

// foretell fills f from the track that has done best of late.
func (e *Estimate) foretell(f *forecast, l *lesson) {
	f.count, f.surprise, f.scale = 0, certain, max(e.scale, shortStep)
	i := better(&e.tracks)
	plain := &e.tracks[i]
	if l.told > 0 {
		j := better(&e.told.tracks)
		if e.waits == 0 {
			firstTold.foretell(f, l.origins[0]+l.told, l.told)
			return
		}
		if told := &e.told.tracks[j]; e.told.waits > 0 && told.score <= plain.score {
			told.foretell(f, l.origins[j]+l.told, l.told)
			return
		}
	}
	if e.waits > 0 {
		plain.foretell(f, l.origins[i], plain.last)
	}
}

// better returns the origin that has foretold ends better.
func better(tracks *[origins]track) int {
	if tracks[1].score < tracks[0].score {
		return 1
	}
	return 0
}

func (e *Estimate) add(sample int64) {
	e.samples[e.count%window] = max(sample, 0)
	e.count++
}

// least returns the least of the last n samples. There must be one.
func (e *Estimate) least(n int) int64 {
	least := e.samples[(e.count-1)%window]
	for i := 2; i <= min(n, e.count); i++ {
		least = min(least, e.samples[(e.count-i)%window])
	}
	return least
}

// Length returns the usual length of the work, if any wait has shown it.
func (e *Estimate) Length(band *plan.Band) (ns int64, ok bool) {
	if band.Predict.Window > 0 && e.count > 0 {
		return e.least(band.Predict.Window), true
	}
	e.learn()
	t := &e.tracks[0]
	if t.count == 0 {
		return 0, false
	}
	var odds [maxModes]int64
	t.odds(&odds)
	best := 0
	for i := range t.count {
		if odds[i] > odds[best] {
			best = i
		}
	}
	return max(t.modes[best].length, 0), true
}
