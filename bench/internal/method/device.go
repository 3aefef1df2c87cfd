package method

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

var core = bridge.Into((*gpu.Device)(nil))

// NoBackend is the backend of a rival.
const NoBackend = "none"

// Setup says what to open. Rivals ignore the last three.
type Setup struct {
	Method, Device string
	Backend        string
	Plan           plan.Plan
	Adopt          bool
}

// Device is a device as one method uses it. It lasts as long as the process.
type Device struct {
	method Method
	adopt  bool
	plan   plan.Plan
	locked bool // the scenario's callers are
	driver driver.Driver
	busy   driver.Function // for a rival

	gpu    *gpu.Device // for ours, as are the next two
	kernel *gpu.Kernel
	filled atomic.Int64 // nanoseconds of filler

	ctx    context.Context // can be cancelled, as a real caller's can
	cancel context.CancelFunc
	undo   []func() error // what Release has to do, last first
}

// Open opens the device and loads the kernel.
func Open(s Setup) (*Device, error) {
	m, err := Parse(s.Method)
	if err != nil {
		return nil, err
	}
	name, err := devices.Resolve(s.Device)
	if err != nil {
		return nil, err
	}
	d := &Device{method: m, adopt: s.Adopt, plan: s.Plan}
	if m.Ours() {
		return d, d.openOurs(name, s)
	}
	return d, d.openRaw(name)
}

func (d *Device) openOurs(name string, s Setup) error {
	r, err := reactor.New(reactor.Options{Backend: s.Backend, Strict: true})
	if err != nil {
		return err
	}
	if d.gpu, err = devices.Open(r, name, 0, gpu.Options{Plan: s.Plan}); err != nil {
		return err
	}
	d.driver = core.Driver(d.gpu)
	image, err := kernels.Image(name)
	if err != nil {
		return err
	}
	module, err := d.gpu.LoadModule(image)
	if err != nil {
		return err
	}
	d.kernel, err = module.Kernel(kernels.Busy)
	return err
}

func (d *Device) openRaw(name string) (err error) {
	switch name {
	case native.CUDA.String():
		d.driver, err = native.Open(native.CUDA, "", 0)
	case native.HIP.String():
		d.driver, err = native.Open(native.HIP, "", 0)
	default:
		d.driver = simdriver.New(0, nil)
	}
	if err != nil {
		return err
	}
	image, err := kernels.Image(name)
	if err != nil {
		return err
	}
	module, err := d.driver.LoadModule(image)
	if err != nil {
		return err
	}
	d.busy, err = d.driver.Function(module, kernels.Busy)
	return err
}

// Info describes the device.
func (d *Device) Info() driver.Info { return d.driver.Info() }

// Backend returns the backend that runs.
func (d *Device) Backend() string {
	if d.gpu == nil {
		return NoBackend
	}
	return d.gpu.Reactor().Backend()
}

// Prepare destroys the streams of the last scenario, and makes those of s.
func (d *Device) Prepare(s load.Scenario) (Runner, error) {
	if err := d.Release(); err != nil {
		return nil, err
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.locked = s.Locked
	if d.method.Ours() {
		return d.prepareOurs(s)
	}
	return d.prepareRival(s)
}

// Release destroys what Prepare made.
func (d *Device) Release() (err error) {
	if d.cancel != nil {
		d.cancel()
	}
	for _, undo := range slices.Backward(d.undo) {
		err = errors.Join(err, undo())
	}
	d.undo = nil
	return err
}

func (d *Device) later(undo func() error) { d.undo = append(d.undo, undo) }

func (d *Device) newStream() (driver.Stream, error) {
	s, err := d.driver.NewStream()
	if err == nil {
		d.later(func() error { return d.driver.DestroyStream(s) })
	}
	return s, err
}

// Counters are running totals.
type Counters struct {
	ByLoop, ByCallers, Wakeups uint64
	SimCPU                     time.Duration // of the simulated device's own thread
	Filled                     time.Duration
	WaitingCPU                 time.Duration // by the library's own account, as is Lateness
	Lateness                   gpu.Lateness
}

// Counters reads the totals. It may allocate.
func (d *Device) Counters() Counters {
	c := Counters{Filled: time.Duration(d.filled.Load())}
	if sim, ok := d.driver.(*simdriver.Driver); ok {
		c.SimCPU = sim.CPU()
	}
	if d.gpu != nil {
		s := d.gpu.Stats()
		c.WaitingCPU, c.Lateness = s.Waiting.CPU, s.Waiting.Lateness
		c.ByLoop, c.ByCallers = s.ServedByLoop, s.ServedByCallers
		c.Wakeups = s.Wakeups + d.gpu.Reactor().Stats().Wakeups
	}
	return c
}

// Since returns how far the totals have grown.
func (c Counters) Since(old Counters) Counters {
	for i, n := range old.Lateness.Counts {
		c.Lateness.Counts[i] -= n
	}
	c.Lateness.Sum -= old.Lateness.Sum
	return Counters{
		WaitingCPU: c.WaitingCPU - old.WaitingCPU, Lateness: c.Lateness,
		ByLoop: c.ByLoop - old.ByLoop, ByCallers: c.ByCallers - old.ByCallers, Wakeups: c.Wakeups - old.Wakeups,
		SimCPU: c.SimCPU - old.SimCPU, Filled: c.Filled - old.Filled,
	}
}
