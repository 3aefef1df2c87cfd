package predict

// What only the library knows of a wait: that more work is queued behind it, or
// that its thread watches other streams too.

const (
	// The price is divided by these where a late look costs less.
	fedDiscount    = 32 // the GPU has more to do
	sharedDiscount = 8  // the grid makes looks late anyway

	fewStreams  = 2  // up to so many streams on one thread are worth spinning for
	someStreams = 16 // up to so many look on someGrid, and more on manyGrid
	someGrid    = 40 * us
	manyGrid    = 64 * us
	leastGrid   = 8 * us // a grid is halved, down to about this,
	gridShare   = 20     // until it is at most one part in so many of a step
)

func (c Conditions) shared() bool { return c.Streams > fewStreams }

func (c Conditions) discount() int64 {
	switch {
	case c.Fed:
		return fedDiscount
	case c.shared():
		return sharedDiscount
	}
	return 1
}

// onGrid returns the step of one of many streams. The thread is awake for the
// others, so it is never cold, and looks that fall on one grid share their wake-ups.
func (w *Wait) onGrid(o *outlook, c Conditions, most, price int64) Step {
	host := c.Lateness
	at := o.now + o.reach(most+host.late(nap), host.cost(nap)*priceUnit/price) - host.late(nap)
	grid, finest := manyGrid, max(w.size, o.now-w.start)/gridShare
	if c.Streams <= someStreams {
		grid = someGrid
	}
	if w.goal.late > 0 {
		finest = min(finest, most/2)
	}
	for grid > leastGrid && grid > finest { // each grid is a part of the next finer one
		grid /= 2
	}
	if w.goal.late == 0 {
		at += grid / 2
	}
	return Step{At: max(at/grid, o.now/grid+1) * grid}
}

// wakeCost returns the CPU time that a sleep costs its wait. Many streams share
// the thread's wake-ups, of which there is about one for each tick of the grid.
func wakeCost(sleep int64, c Conditions) int64 {
	if !c.shared() {
		return c.Lateness.spent(kindOf(sleep))
	}
	cost := c.Lateness.cost(nap)
	return min(cost, lookCost+cost*sleep/(manyGrid*int64(c.Streams)))
}
