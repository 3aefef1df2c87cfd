package main

// This file is the usual design, for comparison. It alone reaches past the public
// API, which has no call for the vendor's stream sync. A server of your own
// needs none of it.

import (
	"fmt"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
)

var core = bridge.Into((*gpu.Device)(nil))

// runOnGoroutine runs the same steps as runOnLoop, on a goroutine of the
// stream's own that waits in the vendor's sync. It ends with the device.
func (w *worker) runOnGoroutine() {
	woken := make(chan struct{}, 1) // only an idle worker is woken, so this has room
	w.wake = func() error {
		woken <- struct{}{}
		return nil
	}
	go func() {
		for {
			select {
			case <-woken:
				time.Sleep(w.window)
				w.giveUpOn(w.stepUntilIdle())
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
	for {
		if launched, err := w.advance(); !launched {
			return err
		}
		stall.Reset(w.stallLimit) // while the kernel runs, so that it delays nothing
		if err := core.Call(w.dev, vendorSync); err != nil {
			return err
		}
	}
}
