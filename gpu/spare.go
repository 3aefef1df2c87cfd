package gpu

import (
	"errors"

	"github.com/gpuring/gpuring/internal/driver"
)

// CUDA takes streams from a pool. To enlarge that, as driver 580 does at every 43rd, it waits for all
// running kernels and holds up the program's launches. So the streams that waits need are made
// beforehand, in calls that may block anyway. On HIP an idle stream would take a hardware queue.

// spareSide is a side stream that no stream has.
type spareSide struct {
	stream driver.Stream
	used   bool // it may still wait for a closed stream's work
}

// reserve makes the watchdog's stream, and the side streams if adopted streams may have bells.
// A failure costs only those, and the next call meets it again.
func (d *Device) reserve() {
	if d.info.Driver != "cuda" {
		return
	}
	d.spareSides = make(chan spareSide, d.info.Queues/2)
	d.watchdog.stream, _ = d.driver.NewStream()
	if d.options.EngineStreams > 0 {
		_ = d.reserveSides()
	}
}

// reserveSides makes as many as auto can use.
func (d *Device) reserveSides() error {
	for range cap(d.spareSides) - len(d.spareSides) {
		side, err := d.driver.NewStream()
		if err != nil {
			return err
		}
		_ = d.keepSide(spareSide{stream: side})
	}
	return nil
}

var errNoQueue = errors.New("no hardware queue is left for a side stream")

// takeSide makes one on CUDA only for a plan that asks for a bell.
func (d *Device) takeSide(asked bool) (driver.Stream, error) {
	for range len(d.spareSides) {
		select {
		case side := <-d.spareSides:
			idle := !side.used
			if side.used {
				idle, _ = d.driver.QueryStream(side.stream)
			}
			if idle {
				return side.stream, nil
			}
			_ = d.keepSide(side)
		default:
		}
	}
	if d.spareSides != nil && !asked {
		return 0, errNoQueue
	}
	return d.driver.NewStream()
}

func (d *Device) keepSide(side spareSide) error {
	if d.Err() == nil {
		select {
		case d.spareSides <- side:
			return nil
		default:
		}
	}
	return d.driver.DestroyStream(side.stream)
}

// dropSpareSides is called once the limiter is closed.
func (d *Device) dropSpareSides() {
	for len(d.spareSides) > 0 {
		_ = d.driver.DestroyStream((<-d.spareSides).stream)
	}
}
