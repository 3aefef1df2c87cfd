package predict

import (
	"cmp"
	"math"
	"time"

	"github.com/gpuring/gpuring/plan"
)

// Means are the signals that a wait can have beside its event.
type Means struct{ Word, Bell bool }

// Conditions are the circumstances of one step.
type Conditions struct {
	Lateness *Lateness
	Streams  int  // watched by the same thread
	Fed      bool // more work is queued behind the awaited work
	MaySpin  bool // there is a core to spare

	// Turnover is the mean time between the wake-ups of other threads that the
	// runtime makes on behalf of this one, or 0.
	Turnover int64
}

// Step is what to do until the next call of Wake.
type Step struct {
	At    int64 // call Wake then; a time that has come means without pause
	Watch bool  // watch the word meanwhile, and call Wake as soon as it arrives
	Arm   bool  // first arm the bell, and give the result to Armed
}

// Wait is one wait. Its driver calls Begin, and then in turn Wake, the query
// that Wake may ask for, and Pending, until a query says done: then Done.
// Calling Wake sooner than a Step says is allowed. So is a time that is earlier
// than the last, as two threads that overlap may give; it counts as the last.
type Wait struct {
	progress
	forecast forecast // large, so Begin clears only its count
}

// progress is the part of a Wait that Begin clears.
type progress struct {
	band  *plan.Band
	means Means
	least int64 // the prediction of +predict, or -1

	began     int64 // the wait
	start     int64 // the work
	seenAt    int64 // the work was last seen pending
	lookedAt  int64 // the same, also by its word
	asleepAt  int64 // the current sleep began; 0 when awake
	wakeAt    int64 // the predicted sleep ends
	parkEnd   int64
	pended    bool  // the work was seen pending
	queried   bool  // by the last Wake
	woke      bool  // the last Wake ended the predicted sleep
	signalled bool  // at the last Wake
	due       int64 // the next look
	cpu       int64 // spent so far
	streams   int   // shared the thread at the last look
	report    plan.Report
	autoState
}

// backoff replaces a spin where there is no core to spare.
const backoff = 20 * us

// Begin starts a wait. It keeps band.
func (w *Wait) Begin(now int64, work Work, band *plan.Band, e *Estimate, means Means) {
	w.progress, w.forecast.count = progress{}, 0
	w.band, w.means, w.least = band, means, -1
	w.began, w.start = now, min(work.Start, now)
	w.seenAt, w.lookedAt = w.start, min(max(cmp.Or(work.Awaited, now), w.start), now)
	w.due, w.streams = w.lookedAt, 1
	w.report.Park = band.Park
	if band.Park == plan.Auto || band.Park == plan.Block {
		w.beginAuto(now, work, e)
	} else if p := &band.Predict; p.Window > 0 && e.count > 0 {
		w.least, w.start = e.least(p.Window), now
		if sleep := min(w.least-int64(p.Margin), int64(p.MaxSleep)); sleep >= int64(p.MinSleep) && sleep > 0 {
			w.wakeAt = now + sleep
		}
	}
}

// Wake reports whether to query the event now. Signalled says that the word
// has arrived, or that the bell rang.
func (w *Wait) Wake(now int64, signalled bool) (query bool) {
	now = max(now, w.lookedAt, w.began)
	slept := w.asleepAt != 0
	if slept {
		w.report.Slept += time.Duration(now - w.asleepAt)
		w.asleepAt = 0
	}
	w.woke = slept && w.seenAt < w.wakeAt
	w.queried, w.signalled = true, signalled
	if w.report.Armed && w.band.Park != plan.Auto && !signalled && !w.woke {
		if now-w.seenAt >= int64(w.band.Backstop) {
			w.report.Backstops++
		} else if w.band.Park == plan.Flag {
			w.queried = false
		}
	}
	if w.queried {
		w.report.Queries++
	}
	return w.queried
}

// Armed takes the result of a Step's Arm.
func (w *Wait) Armed(ok bool) { w.report.Armed, w.means.Bell = ok, ok }

// Pending returns the next step of a wait whose work is not known to be done.
func (w *Wait) Pending(now int64, c Conditions) Step {
	now = max(now, w.lookedAt, w.began)
	if w.pended && w.due <= w.lookedAt {
		w.cpu += min(now-w.lookedAt, spinFor) / int64(w.streams) // any more was spent on something else
	}
	if c.Turnover > 0 && w.pended {
		w.cpu += min(now-w.lookedAt, 3*c.Turnover) * c.Lateness.cost(deep) / c.Turnover / int64(w.streams)
	}
	if w.lookedAt = now; w.queried {
		w.seenAt, w.pended = now, true
	}
	step := w.step(now, c)
	w.due, w.streams = now, max(c.Streams, 1)
	if step.At > now && !step.Watch {
		w.asleepAt, w.due = now, step.At
		w.cpu += wakeCost(step.At-now, c)
	}
	return step
}

func (w *Wait) step(now int64, c Conditions) Step {
	park := w.band.Park
	switch {
	case park == plan.Auto || park == plan.Block: // a loop never blocks
		return w.auto(now, c)
	case park == plan.Bell && w.means.Bell && !w.report.Armed:
		return Step{At: now, Arm: true}
	case park == plan.Flag:
		w.report.Armed = w.means.Word
	}
	switch {
	case now < w.wakeAt:
		return Step{At: w.wakeAt}
	case park == plan.Bell && w.report.Armed:
		return Step{At: w.seenAt + int64(w.band.Backstop)}
	case park == plan.Bell:
		return Step{At: now + min(max((now-w.began)/32, 2*backoff), 10*ms)}
	case !c.MaySpin:
		return Step{At: now + backoff}
	case w.report.Armed:
		if now >= w.parkEnd {
			w.parkEnd = now + int64(w.band.ParkFor)
			w.report.Parks++
		}
		return Step{At: min(w.parkEnd, w.seenAt+int64(w.band.Backstop)), Watch: true}
	}
	return Step{At: now}
}

// Done ends the wait, whose work was seen done at now, and teaches e what it
// found. It returns the report and the best guess of when the work ended.
func (w *Wait) Done(now int64, e *Estimate) (report plan.Report, end int64) {
	now = max(now, w.lookedAt, w.began)
	if w.asleepAt != 0 { // somebody else saw it
		w.Wake(now, true)
		w.report.Queries--
	}
	r := &w.report
	r.Waited = time.Duration(now - w.began)
	switch {
	case !w.pended:
		r.Outcome = plan.Immediate
	case w.woke:
		r.Outcome = plan.Late
	default:
		r.Outcome = plan.Parked
	}
	if w.report.Armed && !w.signalled { // a backstop found it, so the word says nothing
		w.lookedAt = w.seenAt
	}
	r.Lateness, r.CPU = time.Duration(max(now-w.lookedAt, 0)), time.Duration(w.cpu)
	r.Cause = w.cause(now)
	if w.band.Park == plan.Auto || w.band.Park == plan.Block {
		end = w.doneAuto(now, e)
		return *r, end
	}
	if w.band.Predict.Window > 0 {
		r.Sampled, r.Exact = true, r.Outcome != plan.Late
		switch r.Outcome {
		case plan.Parked:
			r.Sample = r.Waited
		case plan.Late:
			r.Sample = min(r.Waited, time.Duration(w.least)) / 2
		default:
		}
		e.add(int64(r.Sample))
	}
	return *r, now
}

func (w *Wait) cause(now int64) plan.Cause {
	switch late := now - w.lookedAt; {
	case late <= cmp.Or(int64(w.band.Late), usualLate):
		return plan.OnTime
	case now-w.due > late/2:
		return plan.LateWakeup
	case w.report.Armed && w.signalled && w.band.Park != plan.Flag:
		return plan.SlowBell
	}
	return plan.Surprise
}

// Blocked is the report of a wait that was one blocking call.
func Blocked(began, now int64) plan.Report {
	return plan.Report{Park: plan.Block, Outcome: plan.Blocked, Waited: time.Duration(now - began), Blocks: 1}
}

// Idle returns the report of a wait for a stream that had no work, and learns from it.
func (e *Estimate) Idle(band *plan.Band) plan.Report {
	if band.Park == plan.Block {
		return Blocked(0, 0)
	}
	sampled := band.Predict.Window > 0
	if sampled {
		e.add(0)
	}
	return plan.Report{Park: band.Park, Outcome: plan.Immediate, Queries: 1, Sampled: sampled, Exact: sampled}
}

// Latest returns the last of the ends that are foretold, or 0.
func (w *Wait) Latest() int64 {
	_, latest := w.Expected()
	for core := 1; core < w.forecast.count; core += 2 {
		latest = max(latest, w.forecast.spans[core].to)
	}
	return latest
}

// Expected returns the span in which the work should end, or an empty one.
func (w *Wait) Expected() (from, to int64) {
	const grace = 25 * us
	if w.least >= 0 {
		return w.start + w.least, w.start + w.least + grace
	}
	f := &w.forecast
	if f.count == 0 {
		return math.MaxInt64, 0
	}
	return f.spans[f.likely].from, f.spans[f.likely].to + grace
}
