package predict

import (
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
}

// Step is what to do until the next call of Wake.
type Step struct {
	At    int64 // call Wake then; a time that has come means without pause
	Watch bool  // watch the word meanwhile, and call Wake as soon as it arrives
	Arm   bool  // first arm the bell, and give the result to Armed
}

// Wait is one wait. Its driver calls Begin, and then in turn Wake, the query
// that Wake may ask for, and Pending, until a query says done: then Done.
// Calling Wake sooner than a Step says is allowed.
type Wait struct {
	band  *plan.Band
	means Means
	guess guess

	began    int64 // the wait
	start    int64 // the work
	seenAt   int64 // the work was last seen pending
	asleepAt int64 // the current sleep began; 0 when awake
	wakeAt   int64 // the predicted sleep ends
	parkEnd  int64
	pended   bool // the work was seen pending
	queried  bool // by the last Wake
	woke     bool // the last Wake ended the predicted sleep
	relaxed  bool // auto's last step did not aim to be there before the end
	fed      bool
	report   plan.Report
}

// backoff replaces a spin where there is no core to spare.
const backoff = 20 * us

// Begin starts a wait, at now, for work that began to run at start. It keeps band.
func (w *Wait) Begin(now, start int64, band *plan.Band, e *Estimate, means Means) {
	*w = Wait{}
	w.band, w.means, w.guess = band, means, e.guess
	w.began, w.start = now, min(start, now)
	w.seenAt = w.start
	w.report.Park = band.Park
	if p := &band.Predict; p.Window > 0 && e.count > 0 {
		w.guess = guess{low: e.least(p.Window), samples: 1}
		w.guess.mid = w.guess.low
		w.start = now
		if sleep := min(w.guess.low-int64(p.Margin), int64(p.MaxSleep)); sleep >= int64(p.MinSleep) && sleep > 0 {
			w.wakeAt = now + sleep
		}
	}
}

// Wake reports whether to query the event now. Signalled says that the word
// has arrived, or that the bell rang.
func (w *Wait) Wake(now int64, signalled bool) (query bool) {
	slept := w.asleepAt != 0
	if slept {
		w.report.Slept += time.Duration(now - w.asleepAt)
		w.asleepAt = 0
	}
	w.woke = slept && w.seenAt < w.wakeAt
	w.queried = true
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
	if w.queried {
		w.seenAt, w.pended = now, true
	}
	step := w.step(now, c)
	if step.At > now && !step.Watch {
		w.asleepAt = now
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
		return Step{At: now + napAfter(now-w.began)}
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
	if w.band.Park == plan.Auto || w.band.Park == plan.Block {
		end = w.autoSample(now, e)
		return *r, end
	}
	if w.band.Predict.Window > 0 {
		r.Sampled, r.Exact = true, r.Outcome != plan.Late
		switch r.Outcome {
		case plan.Parked:
			r.Sample = r.Waited
		case plan.Late:
			r.Sample = min(r.Waited, time.Duration(w.guess.low)) / 2
		default:
		}
		e.add(int64(r.Sample))
	}
	return *r, now
}

// Blocked is the report of a wait that was one blocking call.
func Blocked(began, now int64) plan.Report {
	return plan.Report{Park: plan.Block, Outcome: plan.Blocked, Waited: time.Duration(now - began), Blocks: 1}
}

// Expected returns the span in which the work should end, or an empty one.
func (w *Wait) Expected() (from, to int64) {
	g := w.guess
	if g.samples == 0 {
		return math.MaxInt64, 0
	}
	return w.start + g.low, w.start + max(g.mid, g.high+(g.high-g.low)/2) + spinPast
}

// Length returns the usual length of the work, if any wait has shown it.
func (e *Estimate) Length(band *plan.Band) (ns int64, ok bool) {
	if e.count == 0 {
		return 0, false
	}
	if band.Predict.Window > 0 {
		return e.least(band.Predict.Window), true
	}
	return e.guess.mid, true
}
