// Package devices opens a gpu.Device on a vendor's driver, or by name.
package devices

import (
	"errors"
	"slices"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/reactor"
)

var core = bridge.Into((*gpu.Device)(nil))

// Native opens a vendor's device. An empty library is the usual one.
func Native(r *reactor.Reactor, v native.Vendor, library string, ordinal int, o gpu.Options) (*gpu.Device, error) {
	if l := loop.Of(r); l != nil && l.Virtual() {
		return nil, errs.New(gpuring.ErrInvalid, "a %v device runs in real time, so it cannot be opened on a virtual reactor", v)
	}
	drv, err := native.Open(v, library, ordinal)
	if err != nil {
		return nil, err
	}
	return core.NewDevice(r, drv, o)
}

// Resolve reads the name of a driver as people type it, and returns "cuda",
// "hip" or "sim". "auto" and "" are the first of those that has a device, where a
// vendor whose library the program has loaded comes first.
func Resolve(name string) (string, error) {
	switch word := typed.Word(name); word {
	case "cuda", "hip", "sim":
		return word, nil
	case "", "auto":
		vendors := []native.Vendor{native.CUDA, native.HIP}
		if native.Loaded(native.HIP) && !native.Loaded(native.CUDA) {
			slices.Reverse(vendors)
		}
		for _, v := range vendors {
			// A GPU that is there but fails must not pass for none.
			if _, err := native.Count(v, ""); !errors.Is(err, gpuring.ErrNoDriver) && !errors.Is(err, gpuring.ErrNoDevice) {
				return v.String(), nil
			}
		}
		return "sim", nil
	}
	return "", errs.New(gpuring.ErrInvalid, "there is no device kind %q: use auto, cuda, hip or sim", name)
}

// Current returns the ordinal of the calling thread's device, which is the one that
// a default stream's handle means there. It is 0 if the thread has none.
func Current(name string) int {
	switch name, _ = Resolve(name); name {
	case "cuda":
		return native.Current(native.CUDA)
	case "hip":
		return native.Current(native.HIP)
	}
	return 0
}

// Open opens a device of the driver that Resolve finds for name.
func Open(r *reactor.Reactor, name string, ordinal int, o gpu.Options) (*gpu.Device, error) {
	name, err := Resolve(name)
	switch name {
	case "cuda":
		return Native(r, native.CUDA, "", ordinal, o)
	case "hip":
		return Native(r, native.HIP, "", ordinal, o)
	case "sim":
		return sim.OpenWith(r, ordinal, o)
	}
	return nil, err
}
