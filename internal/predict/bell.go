package predict

const (
	bellLate = 400 * us // a host callback takes about this long to wake a thread
	longWait = 16 * ms  // a bell is not worth its calls in a shorter wait
)

// byBell returns the step of a wait that leaves surprises to a bell: one whose
// end is far off, or that is so old that the bell's delay does not count.
func (w *Wait) byBell(o *outlook, host *Lateness, most, price int64) (Step, bool) {
	armed, age := w.report.Armed, o.now-w.start
	old, least := age/youngShare >= bellLate, longWait
	if armed {
		least = longestAhead
	}
	allowed := most >= 2*bellLate || old && w.goal.late == 0
	if !w.means.Bell || !allowed || !old && o.ahead < least {
		return Step{}, false
	}
	foretold := *o
	foretold.any.density = 0
	if from, to := w.Expected(); old && from < to && to-from > longWait { // too vague to aim at
		foretold.spans = nil
	}
	far := foretold.reach(backstop+oldLate, host.cost(deep)*priceUnit/price) - oldLate
	switch {
	case far < least:
		return Step{}, false
	case !armed:
		return Step{At: o.now, Arm: true}, true
	}
	w.cold = true
	return Step{At: o.now + far}, true
}
