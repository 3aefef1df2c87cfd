// Package cuda opens NVIDIA GPUs, through the driver API and its primary
// context. It finds the driver at run time, so building needs a C compiler and no
// SDK. It takes the library that GPURING_CUDA_LIBRARY names, or else the one that
// the program has loaded, or else libcuda.so.1.
package cuda

import (
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/reactor"
)

// Open opens a device on r, with the default options. Any goroutine may call
// it. It fails with gpuring.ErrNoDriver if the library cannot be loaded, or the
// build has no cgo, and with gpuring.ErrNoDevice if there is no such ordinal.
func Open(r *reactor.Reactor, ordinal int) (*gpu.Device, error) {
	return OpenWith(r, ordinal, gpu.Options{})
}

// OpenWith is Open with options. A bad one gives gpuring.ErrInvalid.
func OpenWith(r *reactor.Reactor, ordinal int, o gpu.Options) (*gpu.Device, error) {
	return devices.Native(r, native.CUDA, "", ordinal, o)
}

// Count returns the number of devices, without making a context. It fails as
// Open does, so none at all is gpuring.ErrNoDevice.
func Count() (int, error) { return native.Count(native.CUDA, "") }
