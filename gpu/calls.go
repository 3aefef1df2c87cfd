package gpu

import (
	"errors"
	"sync"
	"time"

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
	slot, err := d.enterBy(question, nil, d.loop.Now())
	if err != nil {
		return err
	}
	defer d.limiter.leave(slot)
	return d.checked(fn(d.driver))
}

func (d *Device) enterBy(question bool, done <-chan struct{}, now int64) (slot int, err error) {
	if question && d.Err() == nil {
		if slot, ok := d.limiter.enter(questionSlots, now); ok {
			return slot, nil
		}
	}
	return d.enter(done, now)
}

// elsewhere runs fn on another goroutine, since its driver calls may block. On a
// virtual clock, which must stay deterministic, it runs fn at once.
func (d *Device) elsewhere(fn func()) {
	if d.loop.Virtual() {
		fn()
	} else {
		go fn()
	}
}

// errInterrupted stands for a context's error, where the context may not be asked.
var errInterrupted = errors.New("interrupted")

var tickers = sync.Pool{New: func() any { return time.NewTicker(time.Hour) }}

// enter takes a slot of the limiter for a call that is not a query.
func (d *Device) enter(done <-chan struct{}, now int64) (slot int, err error) {
	if err := d.Err(); err != nil {
		return 0, err
	}
	if slot, ok := d.limiter.enter(callSlots, now); ok {
		return slot, nil
	}
	d.limiter.queued.Add(1)
	defer signal(d.limiter.freed) // several slots may have come free with one signal
	defer d.limiter.queued.Add(-1)
	recheck := tickers.Get().(*time.Ticker)
	recheck.Reset(100 * time.Millisecond)
	defer tickers.Put(recheck)
	defer recheck.Stop()
	for {
		now = d.loop.Now()
		if slot, ok := d.limiter.enter(callSlots, now); ok {
			return slot, nil
		}
		if err := d.stuck(now); err != nil {
			return 0, err
		}
		select {
		case <-d.limiter.freed:
		case <-recheck.C:
		case <-d.dead:
			return 0, d.Err()
		case <-done:
			return 0, errInterrupted
		}
	}
}
