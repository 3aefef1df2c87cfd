package gpu

import (
	"cmp"
	"errors"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
)

// checked passes on the result of a driver call, and poisons the device if that
// is fatal.
func (d *Device) checked(err error) error {
	if err != nil && errors.Is(err, gpuring.ErrDeviceLost) {
		d.lose(err)
		return d.Err()
	}
	return err
}

// call runs fn as a driver call.
func (d *Device) call(fn func(driver.Driver) error) error { return d.callBy(false, fn) }

// callBy is call. A question about a stream passes calls that are blocked.
func (d *Device) callBy(question bool, fn func(driver.Driver) error) error {
	slot, err := d.enter(question, d.dead, d.loop.Now())
	if err != nil {
		return err
	}
	defer d.waits.Limiter.Leave(slot)
	return d.checked(fn(d.driver))
}

// enter takes a slot of the limiter for a call that is not a query. It gives up once
// dead is closed, as the device's or a stream's is.
func (d *Device) enter(question bool, dead <-chan struct{}, now int64) (slot int, err error) {
	if err = d.Err(); err != nil {
		return 0, err
	}
	slot, ok, stuck := d.waits.Enter(question, dead, now)
	if !ok {
		return 0, cmp.Or(stuck, d.Err(), errStreamClosed)
	}
	return slot, nil
}

// untimed runs a driver call that takes no slot, since it must never wait for one.
func (d *Device) untimed(fn func() error) error {
	if !d.waits.Limiter.EnterUntimed() {
		return d.Err()
	}
	defer d.waits.Limiter.LeaveUntimed()
	return d.checked(fn())
}
