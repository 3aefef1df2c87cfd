package gpu

import (
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/plan"
)

// report is what OnReport is owed for one mark. With no estimator that is nothing.
type report struct {
	estimator *estimator
	plan.Report
}

// tell calls OnReport, for a caller that holds nothing which another wait needs.
func (d *Device) tell(r *report) {
	if d.options.OnReport != nil && r.estimator != nil {
		d.loop.Guard(func() { d.options.OnReport(r.estimator.point, r.Report) })
	}
}

// loopReport is a report on its way to the loop.
type loopReport struct {
	loop.Waiter
	report report
}

// owe leaves a mark's report to one of its own blocked callers, or else to the loop,
// ahead of its callbacks. It needs Stream.mu.
func (d *Device) owe(m *pendingMark, r report, callbacks *loop.List) {
	if m.callers != nil {
		m.callers.report = r
		return
	}
	d.mu.Lock()
	queued, _ := pop(&d.spareReports)
	d.mu.Unlock()
	if queued == nil {
		queued = d.newLoopReport()
	}
	queued.report = r
	callbacks.Settle(&queued.Waiter, nil)
}

func (d *Device) newLoopReport() *loopReport {
	queued := new(loopReport)
	queued.Fn = func(error) {
		r := queued.report
		d.mu.Lock()
		d.spareReports = append(d.spareReports, queued)
		d.mu.Unlock()
		d.tell(&r)
	}
	return queued
}
