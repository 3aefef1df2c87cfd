package main

// This file is the usual design, for comparison. It reaches past the public API,
// which has no call for the vendor's stream sync. A server of your own needs none of it.

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
)

var core = bridge.Into((*gpu.Device)(nil))

// runOnGoroutine runs the same steps as runAsTask, on a goroutine of the worker's
// own that waits in the vendor's sync. That waits for all of a stream, so a step is
// queued only once the one before has ended, and one stream serves for everything.
// The goroutine ends with the device.
func (w *worker) runOnGoroutine() {
	woken := make(chan struct{}, 1)
	w.wake = func() {
		select {
		case woken <- struct{}{}:
		default:
		}
	}
	go func() {
		for {
			select {
			case <-woken:
				if w.wanted() {
					time.Sleep(w.window)
					w.giveUpOn(w.stepUntilIdle())
				}
			case <-w.dev.Done():
				return
			}
		}
	}()
}

func (w *worker) stepUntilIdle() error {
	// No mark is awaited in this mode, so the device cannot see a stall itself.
	stall := time.AfterFunc(w.stallLimit, func() {
		w.dev.Poison(fmt.Errorf("%w: %v has not finished a step in %v", gpuring.ErrStalled, w.stream, w.stallLimit))
	})
	defer stall.Stop()
	vendorSync := func(d driver.Driver) error { return d.SyncStream(driver.Stream(w.stream.Handle())) }
	err := w.launch()
	for err == nil && w.queued() > 0 {
		stall.Reset(w.stallLimit) // while the kernel runs, so that it delays nothing
		if err = core.Call(w.dev, vendorSync); err == nil {
			err = errors.Join(w.launch(), w.land())
		}
	}
	return err
}
