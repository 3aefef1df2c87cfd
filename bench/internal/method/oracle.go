package method

import (
	"time"

	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/sys"
)

const (
	oracleNap    = int64(180 * time.Microsecond) // the longest sleep that leaves the core warm
	oracleMargin = int64(10 * time.Microsecond)  // for the overshoot of the last nap
	oracleFar    = int64(10 * time.Millisecond)  // an end that is further off is worth a deep sleep
)

// oracle is told each length. It sleeps until just before the end, without a
// look, and then queries an event without pause.
type oracle struct {
	eventSync
	exactThread
	ends    [load.MaxDepth]int64
	lastEnd int64
}

func newOracle(s *rawStream) (waiter, error) {
	return &oracle{eventSync: eventSync{s}}, s.makeEvents(driver.PlainEvent)
}

func (w *oracle) launched(slot int, length time.Duration) {
	w.lastEnd = max(w.lastEnd, sys.Now()) + int64(length)
	w.ends[slot] = w.lastEnd
}

func (w *oracle) wait(slot int) error {
	for left := w.ends[slot] - sys.Now(); left > 2*oracleMargin; left = w.ends[slot] - sys.Now() {
		if left > oracleFar {
			w.s.nanosleep(left - oracleFar/10)
		} else {
			w.s.nanosleep(min(left-oracleMargin, oracleNap))
		}
	}
	for looks := 0; ; looks++ {
		done, err := w.s.driver.Query(w.s.events[slot])
		if !done && err == nil {
			continue
		}
		// Queued kernels have gaps between them, which would add up.
		if late := sys.Now() - w.ends[slot] - oracleMargin; looks > 0 && late > 0 && w.s.depth > 1 {
			for i := range w.ends {
				w.ends[i] += late
			}
			w.lastEnd += late
		}
		return err
	}
}
