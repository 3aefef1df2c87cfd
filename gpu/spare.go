package gpu

import (
	"errors"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/wait"
)

// CUDA takes streams from a pool. To enlarge that, as driver 580 does at every 43rd, it waits for all
// running kernels, and no later one starts meanwhile. So auto's side streams are made only when the caller
// makes a stream too, or has stated EngineStreams. On HIP an idle stream would take a hardware queue.

// spareSide is a side stream that no stream has.
type spareSide struct {
	stream driver.Stream
	used   bool // it may still wait for a closed stream's work
}

// reserveSidesAtOpen stays only briefly once reserveSides has begun: in Python, a wait with a deadline may be
// what opens the device.
func (d *Device) reserveSidesAtOpen() {
	if d.spareSides == nil {
		return
	}
	begun, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		close(begun)
		_ = d.untimed(d.reserveSides) // a wait does without, or meets the failure again
	}()
	<-begun
	select {
	case <-done:
	case <-time.After(wait.WaitDoubt):
	}
}

// reserveSides makes as many as auto and the watchdog can use.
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
