// Package sim is a GPU in pure Go, for running and testing without one.
//
// Its streams run timed work and Go functions in order, and signal as a GPU
// does: by a store that wakes nobody. On a reactor from reactor.NewVirtual it
// keeps that reactor's time, and is deterministic. Its timings are no claim
// about GPUs.
//
// Any goroutine may call anything here. Each call fails with gpuring.ErrInvalid
// for a stream or device that is not simulated, and those that queue work fail
// as gpu.Stream.Launch does.
package sim

import (
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

var core = bridge.Into((*gpu.Device)(nil))

// Open makes a new device on r, with the default options. The ordinal only
// names it; a negative one gives gpuring.ErrNoDevice.
func Open(r *reactor.Reactor, ordinal int) (*gpu.Device, error) {
	return OpenWith(r, ordinal, gpu.Options{})
}

// OpenWith is Open with options. A bad one gives gpuring.ErrInvalid.
func OpenWith(r *reactor.Reactor, ordinal int, o gpu.Options) (*gpu.Device, error) {
	if ordinal < 0 {
		return nil, errs.New(gpuring.ErrNoDevice, "there is no simulated device %d", ordinal)
	}
	var clock simdriver.Clock
	if l := loop.Of(r); l != nil && l.Virtual() {
		clock = virtualClock{l}
	}
	return core.NewDevice(r, simdriver.New(ordinal, clock), o)
}

type virtualClock struct{ *loop.Loop }

// At drops what a closed reactor refuses, since its devices are closed too.
func (c virtualClock) At(ns int64, fn func()) {
	_ = c.NewTimer(func(err error) {
		if err == nil {
			fn()
		}
	}).Set(ns)
}

var errNotSimulated = errs.New(gpuring.ErrInvalid, "the stream or device is nil, or not simulated")

func driverOf(dev *gpu.Device) (*simdriver.Driver, error) {
	if dev != nil {
		if drv, ok := core.Driver(dev).(*simdriver.Driver); ok {
			return drv, nil
		}
	}
	return nil, errNotSimulated
}

func check(s *gpu.Stream) error {
	if s == nil {
		return errNotSimulated
	}
	_, err := driverOf(s.Device())
	return err
}

// Work queues work that lasts for d and uses no CPU.
func Work(s *gpu.Stream, d time.Duration) error {
	if err := check(s); err != nil {
		return err
	}
	return core.Submit(s, func(drv driver.Driver, h driver.Stream) error { return drv.(*simdriver.Driver).Work(h, d) })
}

// Run queues fn, which holds up its stream until it returns. A device runs one
// Go function at a time, on a goroutine of its own. A panic in fn faults the device.
func Run(s *gpu.Stream, fn func()) error {
	if err := check(s); err != nil {
		return err
	}
	return core.Submit(s, func(drv driver.Driver, h driver.Stream) error { return drv.(*simdriver.Driver).Run(h, fn) })
}

// Hold queues work that lasts until release is called. It is safe to call release
// more than once, and after Close.
func Hold(s *gpu.Stream) (release func(), err error) {
	if err := check(s); err != nil {
		return nil, err
	}
	err = core.Submit(s, func(drv driver.Driver, h driver.Stream) (err error) {
		release, err = drv.(*simdriver.Driver).Hold(h)
		return err
	})
	return release, err
}

// NewKernel makes fn a kernel of dev, under a name that Module.Kernel also
// finds, in a module of any image. At each launch fn is called as Run's functions
// are, and returns how long the kernel lasts. It must not keep args.
func NewKernel(dev *gpu.Device, name string, fn func(shape gpu.Shape, args []uint64) time.Duration) (*gpu.Kernel, error) {
	drv, err := driverOf(dev)
	if err != nil {
		return nil, err
	}
	if fn == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the function of kernel %q is nil", name)
	}
	return core.NewKernel(dev, drv.Register(name, func(grid, block [3]uint32, args []uint64) time.Duration {
		var shape gpu.Shape
		for i := range 3 {
			shape.Grid[i], shape.Block[i] = int(grid[i]), int(block[i])
		}
		return fn(shape, args)
	})), nil
}

// Memory returns the bytes at a device address, for a kernel's function to work
// on. A range that is not within one buffer gives gpuring.ErrInvalid.
func Memory(dev *gpu.Device, addr uint64, bytes int) ([]byte, error) {
	drv, err := driverOf(dev)
	if err != nil {
		return nil, err
	}
	return drv.Memory(addr, bytes)
}

// DelayWrites makes dev show a missing dependency. From now on, what a kernel of
// NewKernel writes appears when the kernel ends. A copy or fill lasts for copyTime,
// and writes at its end; a byte whose source changes meanwhile arrives as 0xa5.
// Without it, all of these write as they start.
//
// A kernel's function must call Memory anew at each launch, on its own goroutine:
// it gets a private copy. Its writes appear in no particular order.
//
// In real time, choose a copyTime longer than your program takes between two calls.
// One that is not positive gives gpuring.ErrInvalid.
func DelayWrites(dev *gpu.Device, copyTime time.Duration) error {
	drv, err := driverOf(dev)
	if err != nil {
		return err
	}
	if copyTime <= 0 {
		return errs.New(gpuring.ErrInvalid, "a copy must take some time, not %v", copyTime)
	}
	drv.DelayWrites(copyTime)
	return nil
}
