// Package simdriver is a GPU in pure Go. Its streams run timed work and Go
// functions in order, concurrently with each other, and signal as a GPU does:
// by a store that wakes nobody.
//
// Timed work needs no thread. Each stream knows when its oldest operation
// ends, and whoever looks at it later brings it up to date. One goroutine,
// started on demand, serves what must happen although nobody looks: stores,
// bells, sleeping waiters and Go functions. On a virtual clock there is no
// goroutine, and the clock's callbacks do that.
//
// Every method may be called from any goroutine, the device's own included.
package simdriver

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// Clock is virtual time. At runs fn once the clock reaches ns, and holds no
// lock meanwhile that Now or At needs.
type Clock interface {
	Now() int64
	At(ns int64, fn func())
}

// Driver is one simulated device.
type Driver struct {
	ordinal int
	serial  uintptr // tells this device's stream handles from another's
	virtual Clock

	// Plain records and most queries read only these, and take no lock.
	intercept atomic.Pointer[func(call string) error]
	signals   atomic.Pointer[func(bell bool) (time.Duration, bool)]
	failure   atomic.Pointer[failure]
	streams   table[stream]
	events    table[event]

	mu sync.Mutex
	engine
	thread
	memory
	programs
	delays
	oldStreams  []*stream // destroyed, and reusable once drained
	oldEvents   []uint32
	stamps      map[*event]int64 // when timing events finished
	liveStreams int
	liveEvents  int
}

var _ driver.Driver = (*Driver)(nil)

var serials atomic.Uintptr

// New returns a device on the given clock, or on sys.Now if that is nil.
func New(ordinal int, virtual Clock) *Driver {
	d := &Driver{ordinal: ordinal, serial: serials.Add(1), virtual: virtual, stamps: map[*event]int64{}}
	d.alarm = sys.Never
	d.initPrograms()
	d.addStream().handle.Store(uintptr(defaultStream))
	return d
}

func (d *Driver) now() int64 {
	if d.virtual != nil {
		return d.virtual.Now()
	}
	return sys.Now()
}

// Info describes the device.
func (d *Driver) Info() driver.Info {
	return driver.Info{
		Driver: "sim", Ordinal: d.ordinal, Name: "simulated device", ID: fmt.Sprintf("sim-%d", d.ordinal),
		Version: "1", Queues: 8, MaxMarks: 1 << 20, Words: true, Bells: true, Graphs: true, Timing: true,
	}
}

// Statuses have the vendors' numbers.
const (
	invalidValue       = 1
	outOfMemory        = 2
	invalidHandle      = 400
	illegalState       = 401
	notFound           = 500
	notReady           = 600
	illegalAddress     = 700
	misalignedAddress  = 716
	launchFailed       = 719
	captureUnsupported = 900
)

var statusNames = map[int]string{
	invalidValue: "INVALID_VALUE", outOfMemory: "OUT_OF_MEMORY", invalidHandle: "INVALID_HANDLE",
	illegalState: "ILLEGAL_STATE", notFound: "NOT_FOUND", notReady: "NOT_READY",
	illegalAddress: "ILLEGAL_ADDRESS", misalignedAddress: "MISALIGNED_ADDRESS", launchFailed: "LAUNCH_FAILED",
	captureUnsupported: "STREAM_CAPTURE_UNSUPPORTED",
}

func driverError(call string, status int) *gpuring.DriverError {
	name, ok := statusNames[status]
	if !ok {
		name = "UNKNOWN"
	}
	return &gpuring.DriverError{Call: call, Status: status, Name: "SIM_ERROR_" + name}
}

// refuse is the error of a call that leaves the device usable.
func refuse(call string, status int, format string, args ...any) error {
	return errs.New(gpuring.ErrDriver, "%s: %w", fmt.Sprintf(format, args...), driverError(call, status))
}

func invalid(call, format string, args ...any) error {
	return errs.New(gpuring.ErrInvalid, "%s: %s", call, fmt.Sprintf(format, args...))
}

func capturing(call string) error {
	return errs.New(gpuring.ErrCapturing, "%s: the stream is capturing a graph", call)
}

// failure is why the device has stopped.
type failure struct {
	status int
	cause  string
	silent bool // no call has reported it yet
	closed bool
}

// health returns the error that every call gives on a stopped device.
func (d *Driver) health(call string) error {
	if f := d.failure.Load(); f != nil {
		return f.err(call)
	}
	return nil
}

func (f *failure) err(call string) error {
	switch {
	case f.silent:
		return nil
	case f.closed:
		return errs.New(gpuring.ErrClosed, "%s: the simulated device is closed", call)
	}
	return errs.New(gpuring.ErrDeviceLost, "device lost, %s: %w", f.cause, driverError(call, f.status))
}

func (d *Driver) intercepted(call string) error {
	if fn := d.intercept.Load(); fn != nil {
		return (*fn)(call)
	}
	return nil
}

// enter begins a call.
func (d *Driver) enter(call string) error {
	if err := d.intercepted(call); err != nil {
		return err
	}
	return d.health(call)
}

// submitTo begins a call that queues work, which is what reveals a silent loss.
func (d *Driver) submitTo(call string, handle driver.Stream) (*stream, error) {
	if err := d.intercepted(call); err != nil {
		return nil, err
	}
	if f := d.failure.Load(); f != nil {
		if f.silent {
			d.mu.Lock()
			d.stop(failure{status: f.status, cause: f.cause})
			d.unlock()
		}
		return nil, d.health(call)
	}
	return d.stream(call, handle)
}

// release runs a call that frees something. On a lost device it still frees,
// so that Live tells of the caller's leaks, and then reports the loss.
func (d *Driver) release(call string, free func() error) error {
	if err := d.intercepted(call); err != nil {
		return err
	}
	d.mu.Lock()
	err := free()
	d.unlock()
	if lost := d.health(call); lost != nil {
		return lost
	}
	return err
}

// Fault poisons the device: no further word is written and no callback runs,
// and every call gives ErrDeviceLost with this status. The first fault stays.
func (d *Driver) Fault(status int) {
	d.interrupt(failure{status: status, cause: "by an injected fault"})
}

// LoseSilently stops all work, so that whatever is unfinished stays pending.
// The next submission reports the status, and from then on it is as Fault.
func (d *Driver) LoseSilently(status int) {
	d.interrupt(failure{status: status, cause: "by an injected loss", silent: true})
}

// interrupt stops the device now: what has ended by now still counts.
func (d *Driver) interrupt(f failure) {
	d.mu.Lock()
	defer d.unlock()
	now := d.now()
	for s := range d.streams.all {
		d.catchUp(s, now)
	}
	d.stop(f)
}

// Intercept has fn called, with no lock held and the method's name, at the
// start of Work, Run, Hold and every method of driver.Driver but Info, Raw,
// Check, Detach and Disown. It may
// block; an error from it is the call's result. Nil removes it.
func (d *Driver) Intercept(fn func(call string) error) {
	if fn == nil {
		d.intercept.Store(nil)
		return
	}
	d.intercept.Store(&fn)
}

// Signals has fn decide the fate of each word store of Record and each bell. It
// is asked when the signal is queued, with no lock held. A delayed signal holds
// up no work and no event, only the stream's later signals. Nil removes it.
func (d *Driver) Signals(fn func(bell bool) (delay time.Duration, drop bool)) {
	if fn == nil {
		d.signals.Store(nil)
		return
	}
	d.signals.Store(&fn)
}

// Live counts what was made and not yet destroyed. Close does not change it.
func (d *Driver) Live() (streams, events, allocations, graphs, modules int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.liveStreams, d.liveEvents, len(d.blocks), len(d.graphs), len(d.modules)
}

// Close drops pending work and ends the device's goroutine. It does not wait
// for a Go function that is running: the goroutine then ends when that returns.
// Memory is the collector's, so it stays valid whatever leak says.
func (d *Driver) Close(bool) error {
	if err := d.intercepted("Close"); err != nil {
		return err
	}
	d.mu.Lock()
	d.stop(failure{closed: true})
	waker, gone, inFunction := d.waker, d.gone, d.inFunction
	d.mu.Unlock()
	if waker != nil && !inFunction {
		waker.Wake()
		<-gone
	}
	return nil
}
