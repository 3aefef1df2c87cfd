// Package bridge lets the driver packages and the packages built on gpu reach
// parts of it that users have no need of. Package gpu sets these variables
// when it is initialised; the values typed any are its own types.
package bridge

import "github.com/gpuring/gpuring/internal/driver"

var (
	// NewDevice takes a *reactor.Reactor and a gpu.Options, and returns a
	// *gpu.Device that owns d. On failure it closes d.
	NewDevice func(r any, d driver.Driver, opts any) (any, error)

	// Driver returns the driver of a *gpu.Device.
	Driver func(dev any) driver.Driver

	// NewKernel returns a *gpu.Kernel for a function of a *gpu.Device.
	NewKernel func(dev any, fn driver.Function) any

	// Call runs fn as a driver call of a *gpu.Device: refused if the device is
	// closed or poisoned, and poisoning it if fn returns ErrDeviceLost.
	Call func(dev any, fn func(driver.Driver) error) error

	// Submit is Call for a *gpu.Stream, in order with its other submissions.
	Submit func(stream any, fn func(driver.Driver, driver.Stream) error) error
)
