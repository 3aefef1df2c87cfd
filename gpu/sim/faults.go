package sim

import (
	"time"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
)

// illegalAddress is the status that both vendors give for one.
const illegalAddress = 700

func inject(dev *gpu.Device, fault func(*simdriver.Driver)) error {
	drv, err := driverOf(dev)
	if err == nil {
		fault(drv)
	}
	return err
}

// Fault acts as a kernel's illegal address does: queued work stops, no further word
// or bell arrives, and the next query or call reports status 700. Every wait, those
// of OnDone too, then ends with gpuring.ErrDeviceLost.
func Fault(dev *gpu.Device) error {
	return inject(dev, func(d *simdriver.Driver) { d.Fault(illegalAddress) })
}

// LoseSilently stops all work, while queries go on saying that it is pending.
// Only the next submission reports the loss, as Fault does.
func LoseSilently(dev *gpu.Device) error {
	return inject(dev, func(d *simdriver.Driver) { d.LoseSilently(illegalAddress) })
}

// Intercept has fn called at the start of every driver call, on its caller,
// with a name such as "Launch", "Copy", "Fill", "Record" or "Query". It may block,
// to play a stuck driver. If it returns an error the call fails with that; one
// that matches gpuring.ErrDeviceLost poisons the device. Nil removes it.
func Intercept(dev *gpu.Device, fn func(call string) error) error {
	if user := fn; user != nil {
		fn = func(call string) error {
			if call == "NewBell" { // reaches no vendor, so it is made under locks
				return nil
			}
			return user(call)
		}
	}
	return inject(dev, func(d *simdriver.Driver) { d.Intercept(fn) })
}

// Signals has fn delay or drop each flag word's store and each bell, as it is
// queued. The work and its events are not affected. Nil removes it.
func Signals(dev *gpu.Device, fn func(bell bool) (delay time.Duration, drop bool)) error {
	return inject(dev, func(d *simdriver.Driver) { d.Signals(fn) })
}
