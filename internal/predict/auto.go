package predict

import (
	"cmp"
	"time"

	"github.com/gpuring/gpuring/plan"
)

// autoState is what a wait under auto takes from its point at the start, and has
// to give back at the end.
type autoState struct {
	goal     goal
	lesson   lesson
	price    int64
	scale    int64 // the usual length, as far as surprises go
	size     int64 // the length of this wait or of the usual one, whichever is more
	returned int64 // the wait before this one
	hostWork int64 // between that and this work
	cautious bool  // every sleep has to be short
	alone    bool  // a late look holds up the GPU, and the thread has little else to watch
	cold     bool  // there was a deep sleep
}

func (w *Wait) beginAuto(now int64, work Work, e *Estimate) {
	e.learn()
	l := &w.lesson
	work.Returned = cmp.Or(work.Returned, e.returned) // a stream may serve for one wait only
	l.start = min(cmp.Or(work.Launched, w.start), w.start)
	l.origins = [origins]int64{w.start, min(cmp.Or(work.Launched, work.Returned, w.start), w.start)}
	if (work.Expect > 0 || work.Rows > 0) && e.told == nil {
		e.told = new(toldEstimate)
	}
	if l.told = work.Expect; l.told == 0 && work.Rows > 0 {
		l.rows, l.told = work.Rows, e.told.rows.length(work.Rows)
	}
	e.foretell(&w.forecast, l, now)

	w.goal = goalOf(w.band)
	w.price = e.objective.price(w.goal)
	w.cautious = e.objective.owed > 0 || w.goal.late > 0 && e.waits < settledAfter
	w.scale, w.returned = max(e.scale, firstScale), min(cmp.Or(work.Returned, now), now)
	if work.Rested > 0 {
		w.hostWork = min(max(l.start-work.Rested, 0), mostHostWork)
	}
	if w.size = e.scale; w.forecast.count > 0 {
		w.size = max(w.size, w.forecast.spans[w.forecast.likely].from-w.start)
	} else if e.waits == 0 {
		w.size = shortStep
	}
}

// doneAuto leaves the wait's lesson with e, and returns its guess of the end.
func (w *Wait) doneAuto(now int64, e *Estimate) int64 {
	r, l := &w.report, &w.lesson
	l.pending, l.done, l.end = min(w.seenAt, now), now, w.likelyEnd(now)
	r.Sample, e.returned = time.Duration(l.end-w.start), now
	if !w.pended { // what is learnt is the length of work that has to be waited for
		r.Sample = 0
		return l.end
	}
	late := now - l.pending
	if r.Sampled, r.Exact = true, late <= shallow; !r.Exact {
		r.Outcome = plan.Late
	}
	e.learn()
	e.lesson = *l
	slept := min(w.due, now) - l.pending
	if r.Armed && w.goal.late >= bellLate { // an earlier end would have rung, and cut the sleep short
		slept = min(slept, bellLate)
		late = min(late, bellLate+max(now-w.due, 0))
	}
	hidden := slept > cmp.Or(w.goal.late, tolerated(now-w.start)) && (w.goal.late > 0 || w.alone && e.waits >= settledAfter)
	e.objective.settle(w.goal, late, w.cpu*int64(w.streams), now-w.returned, hidden)
	return l.end
}

// likelyEnd returns the mean of the ends that are foretold between the last two looks.
func (w *Wait) likelyEnd(now int64) int64 {
	lo, f := w.seenAt, &w.forecast
	if now-lo <= 2*leastNap {
		return (lo + now) / 2
	}
	p := min(f.surprise*min(now-lo, w.scale)/(w.scale+now-w.start), certain) + 1
	unit := max(64, (now-lo)>>36) // keeps products within 64 bits
	sum := p * ((now - lo) / 2 / unit)
	for i := range f.count {
		s := &f.spans[i]
		if from, to := max(s.from, lo), min(s.to, now); from < to {
			q := s.density * (to - from) >> 32
			p, sum = p+q, sum+q*(((from+to)/2-lo)/unit)
		}
	}
	return lo + sum/p*unit
}
