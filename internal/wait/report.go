package wait

import (
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/plan"
)

// report is what OnReport is owed for one mark. With no estimator that is nothing.
type report struct {
	estimator *Estimator
	plan.Report
}

// tell calls OnReport, for a caller that holds nothing which another wait needs.
func (g *Group) tell(r *report) {
	if g.OnReport != nil && r.estimator != nil {
		g.Loop.Guard(func() { g.OnReport(r.estimator.Point, r.Report) })
	}
}

// immediate counts and reports on a wait that found its stream idle.
func (g *Group) immediate(e *Estimator) {
	g.Loop.Waits[loop.MarkWait].Add(1)
	g.Tally.Served[bySeat].Add(1)
	g.Tally.Waited.Observe(0)
	e.mu.Lock()
	r := report{e, e.estimate.Idle(&e.Band)}
	e.mu.Unlock()
	if e.Band.Park != plan.Block {
		e.Tally.count(&r.Report)
	}
	g.tell(&r)
}

// loopReport is a report on its way to the loop.
type loopReport struct {
	loop.Waiter
	report report
}

// owe leaves a mark's report to one of its own blocked callers, or else to the loop,
// ahead of its callbacks. It needs Track.mu.
func (g *Group) owe(m *pendingMark, r report, callbacks *loop.List) {
	if m.callers != nil {
		m.callers.report = r
		return
	}
	g.mu.Lock()
	queued, _ := Pop(&g.spareReports)
	g.mu.Unlock()
	if queued == nil {
		queued = g.newLoopReport()
	}
	queued.report = r
	callbacks.Settle(&queued.Waiter, nil)
}

func (g *Group) newLoopReport() *loopReport {
	queued := new(loopReport)
	queued.Fn = func(error) {
		r := queued.report
		g.mu.Lock()
		g.spareReports = append(g.spareReports, queued)
		g.mu.Unlock()
		g.tell(&r)
	}
	return queued
}
