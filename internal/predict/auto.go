package predict

import (
	"cmp"
	"time"

	"github.com/gpuring/gpuring/plan"
)

// autoState is what a wait under auto takes from its point at the start, and has
// to give back at the end.
type autoState struct {
	goal      goal
	lesson    lesson
	price     int64
	size      int64 // the length of this wait or of the usual one, whichever is more
	returned  int64 // the wait before this one
	hostWork  int64 // between that and this work
	tolerated int64 // the lateness, at the last decision; 0 before the first
	lead      int64 // by which a longer sleep is to end before the first end that is foretold
	spinUntil int64
	trusting  bool // in the forecast, enough for sleeps that are longer than what is tolerated
	cold      bool // there was a deep sleep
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
	f := &w.forecast
	e.foretell(f, l)

	w.goal = goalOf(w.band)
	w.price = e.objective.price(w.goal)
	w.trusting = e.objective.owed == 0 && f.surprise <= mostSurprise
	w.returned = min(cmp.Or(work.Returned, now), now)
	if work.Rested > 0 {
		w.hostWork = min(max(l.start-work.Rested, 0), warmAfter)
	}
	if w.size = shortStep; f.count > 0 {
		w.size = max(e.scale, f.spans[f.likely].from-w.start)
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
	if r.Armed && w.tolerated >= bellLate { // an earlier end would have rung, and cut the sleep short
		slept = min(slept, bellLate)
		late = min(late, bellLate+max(now-w.due, 0))
	}
	e.objective.trust(slept <= w.tolerated || now-w.due > w.lead) // a late timer is not the forecast's fault
	if w.goal != (goal{}) {
		e.objective.settle(w.goal, late, w.cpu*int64(w.streams), now-w.returned)
	}
	return l.end
}

// likelyEnd returns the likeliest end that is foretold, if that lies between the
// last two looks, or else their middle.
func (w *Wait) likelyEnd(now int64) int64 {
	if f := &w.forecast; f.count > 0 {
		if s := &f.spans[f.likely]; s.from < now && s.to > w.seenAt {
			return (max(s.from, w.seenAt) + min(s.to, now)) / 2
		}
	}
	return (w.seenAt + now) / 2
}
