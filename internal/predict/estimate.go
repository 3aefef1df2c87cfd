// Package predict runs a plan: the estimators, and one wait as a state machine.
// It is pure. Time goes in, as nanoseconds, and the next step comes out.
package predict

import "slices"

const (
	us = int64(1000)
	ms = 1000 * us

	window = 16
	recent = 3 // so many of the newest samples are never taken for outliers
)

// Estimate is what is known of the waits of one point and band. The zero value
// knows nothing. The caller keeps two goroutines from using it at once.
type Estimate struct {
	samples [window]int64
	count   int // ever added
	misses  int // waits in a row that never saw the work pending near its end
	guess   guess
}

// guess is the range in which the next length is expected.
type guess struct {
	low, mid, high int64
	samples        int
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

// learn adds a sample and renews the guess.
func (e *Estimate) learn(sample int64) {
	e.add(sample)
	n := min(e.count, window)
	sorted := e.samples
	slices.Sort(sorted[:n])
	// One short sample is mostly a thread that was held up between its launch
	// and its mark. It counts while it is new, and for longer if it has company.
	low := min(sorted[min(1, n-1)], e.least(recent))
	e.guess = guess{low: low, mid: sorted[n/2], high: sorted[n*3/4], samples: n}
}
