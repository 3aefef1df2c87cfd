package gpu

import (
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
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

// Check, Idle and Record are the steps of Sync before its wait, for a caller that
// makes the last two on a thread of its own choosing. Check never blocks, and is
// for the user's thread; with local, so are the others.
func (internals) Check(s *Stream) (local bool, err error) { return s.check() }

// Idle returns a mark that has ended or is about to, if s is known to have no work.
func (internals) Idle(s *Stream, options []MarkOption) (m Mark, idle bool, err error) {
	described, err := s.describe(options)
	if err != nil {
		return Mark{}, false, err
	}
	first, idle := s.endIfIdle(nil, described.estimator)
	s.dev.tell(&first.owed)
	return Mark{s, first.seq}, idle, nil
}

// Record is Mark without Check.
func (internals) Record(s *Stream, options []MarkOption) (Mark, error) {
	described, err := s.describe(options)
	if err != nil {
		return Mark{}, err
	}
	return s.record(nil, described, nil)
}

// After is Stream.After from inside the work of Batch, for a mark that has been rehearsed.
func (internals) After(m Mark, drv driver.Driver, s driver.Stream) error { return m.precede(drv, s) }

// Failed is closed once s has failed or is closed, and Err then says why.
func (internals) Failed(s *Stream) <-chan struct{} { return s.dead }
func (internals) Err(s *Stream) error              { return s.err() }

// Rehearsal returns a stream that checks the arguments of Launch, Copy, Fill, After
// and Mark as s does, and then fails with bridge.ErrRehearsed. The device does not
// know of it.
func (internals) Rehearsal(s *Stream) *Stream {
	r := &Stream{dev: s.dev, point: s.point}
	r.failure.Store(&bridge.ErrRehearsed)
	return r
}
