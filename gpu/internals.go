package gpu

import (
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// internals has what this module's other packages need of this one. They reach it
// through bridge.Into, which users cannot import.
type internals struct{}

type toInternals = bridge.To[internals]

// Only its type is ever read, which linters would take for no use at all.
var _ internals = bridge.Into(Device{}.toInternals)

// NewDevice returns a device that owns drv. On failure it closes drv.
func (internals) NewDevice(r *reactor.Reactor, drv driver.Driver, o Options) (*Device, error) {
	d, err := newDevice(r, drv, o)
	if err != nil {
		_ = drv.Close(false)
	}
	return d, err
}

// NewKernel returns a kernel for a function of d's driver.
func (internals) NewKernel(d *Device, fn driver.Function) *Kernel { return &Kernel{dev: d, fn: fn} }

// NewPoint returns a point that d does not keep, and that so uses none of its names.
func (internals) NewPoint(d *Device, name string, p plan.Plan) (*Point, error) {
	if err := checkPointName(name); err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return newPoint(d, name, p, d.tallyFor(name, false)), nil
}

// NewEvent makes an event that d destroys when it closes, unless free has done so.
func (internals) NewEvent(d *Device, kind driver.EventKind) (e driver.Event, free func() error, err error) {
	r, err := d.own(false, func(drv driver.Driver) (_ func(driver.Driver) error, err error) {
		e, err = drv.NewEvent(kind)
		return func(drv driver.Driver) error { return drv.DestroyEvent(e) }, err
	})
	return e, r.close, err
}

func (internals) Driver(d *Device) driver.Driver     { return d.driver }
func (internals) Function(k *Kernel) driver.Function { return k.fn }
func (internals) Graph(g *Graph) driver.Graph        { return g.handle }

// Call runs fn as a driver call: refused if d is closed or poisoned, and poisoning
// it if fn returns ErrDeviceLost.
func (internals) Call(d *Device, fn func(driver.Driver) error) error { return d.call(fn) }

// Submit is Call, in order with the other submissions of s.
func (internals) Submit(s *Stream, fn func(driver.Driver, driver.Stream) error) error {
	return s.enqueue(fn)
}

// Batch runs work as Submit does and then marks, with no other submission between
// them. It fails before work runs if s is capturing or has no room for the mark.
func (internals) Batch(s *Stream, options []MarkOption, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	return s.markAfter(options, work)
}

// BeginSync is the first half of Sync, for a caller that says how it waits.
func (internals) BeginSync(s *Stream, options []MarkOption, how wait.Manner) (Mark, error) {
	return s.beginSync(options, how)
}

func (internals) Track(s *Stream) *wait.Track { return &s.track }
func (internals) Group(d *Device) *wait.Group { return &d.waits }

// StopReleases keeps closed devices out of their drivers for good, as the process exits.
func (internals) StopReleases() { lingering.Lock() }

// After is Stream.After from inside the work of Batch, for a mark that has been rehearsed.
func (internals) After(m Mark, drv driver.Driver, s driver.Stream) error { return m.precede(drv, s) }

// Rehearsal returns a stream that checks the arguments of Launch, Copy, Fill, After
// and Mark as s does, and then fails with bridge.ErrRehearsed. The device does not
// know of it.
func (internals) Rehearsal(s *Stream) *Stream {
	r := &Stream{dev: s.dev, point: s.point}
	r.track.Init(&s.dev.waits)
	r.track.Fail(bridge.ErrRehearsed)
	return r
}
