package native

// #include "native.h"
import "C"

import (
	"math"
	"runtime"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// bell holds one reference to its C half until it is collected, not until
// Close: that is what lets Take and Ring race with Close.
type bell struct{ c *C.gn_bell }

func (d *device) NewBell(eventFD int) (driver.Bell, error) {
	if eventFD < 0 || eventFD > math.MaxInt32 {
		return nil, errs.New(gpuring.ErrInvalid, "%d is no file descriptor", eventFD)
	}
	if !d.info.Bells {
		return nil, errs.New(gpuring.ErrUnsupported, "this %v driver has no host callbacks", d.vendor)
	}
	c := C.gn_bell_new(C.int(eventFD))
	if c == nil {
		return nil, errs.New(gpuring.ErrLimit, "no memory for a bell")
	}
	b := &bell{c}
	runtime.AddCleanup(b, func(c *C.gn_bell) { C.gn_bell_release(c) }, c)
	return b, nil
}

func (d *device) Ring(s driver.Stream, after driver.Event, b driver.Bell) error {
	own, ok := b.(*bell)
	if !ok {
		return errs.New(gpuring.ErrInvalid, "the bell was not made by the %v driver", d.vendor)
	}
	if after != 0 {
		if err := d.follow(s, after); err != nil {
			return err
		}
	}
	at, raw := d.locate(s)
	r := C.gn_ring(at, raw, own.c)
	runtime.KeepAlive(own)
	return d.check(r)
}

// follow is After for a bell, of which the owner of the event's stream knows nothing.
func (d *device) follow(s driver.Stream, e driver.Event) error {
	r := d.lastRecord(e)
	if r.onEnginesStream() {
		r.on.readers.Add(1)
		defer r.on.readers.Add(-1)
	}
	return d.After(s, e)
}

func (b *bell) Take() bool {
	rung := (*uint32)(&b.c.rung)
	taken := atomic.LoadUint32(rung) != 0 && atomic.SwapUint32(rung, 0) != 0
	runtime.KeepAlive(b)
	return taken
}

func (b *bell) Close() {
	C.gn_bell_close(b.c)
	runtime.KeepAlive(b)
}
