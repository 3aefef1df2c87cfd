package dispatch

// SetClock replaces the clock of host timing.
func (d *Dispatcher) SetClock(now func() int64) { d.now = now }

// TimingEvents returns how many the dispatcher has made.
func (d *Dispatcher) TimingEvents() int { return len(d.timer.frees) }
