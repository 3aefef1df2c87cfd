package gpu

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/reactor"
)

// Info describes a device.
type Info struct {
	Driver   string // "cuda", "hip" or "sim"
	Ordinal  int
	Name     string
	ID       string // the same for one physical device in every process
	Version  string // of the driver
	Queues   int    // hardware queues that the process's streams share
	MaxMarks int    // the most marks that can be pending on one stream

	// What the driver can do: have a stream write a flag word (plan.Flag), run a
	// host callback (plan.Bell), replay graphs, and time work on the device.
	Words, Bells, Graphs, Timing bool
}

// Device is one open GPU. A fault, or Poison, leaves it poisoned: every wait and
// later call then fails with gpuring.ErrDeviceLost. Like Close, that cannot be undone.
type Device struct {
	toInternals

	reactor  *reactor.Reactor
	loop     *loop.Loop
	driver   driver.Driver
	syncer   driver.Syncer // nil unless it is CUDA's
	info     Info
	options  Options
	waits    wait.Group
	watchdog watchdog
	stalls   atomic.Uint64
	unnamed  wait.PointTally
	clearing chan struct{} // full while a Stream's Clear is in the driver

	queued  atomic.Int32 // streams that we made and the driver must find a queue for
	adopted atomic.Int32

	eventPoint atomic.Pointer[Point] // of all adopted events; nil before the first

	failure  atomic.Pointer[error] // the first of poisoning and closing
	dead     chan struct{}         // closed once failure is set
	failOnce sync.Once
	shutOnce sync.Once
	released chan struct{}
	sweeping sync.Mutex // orders the frees that follow Close

	spareSides chan spareSide // nil if they are made on demand

	mu         sync.Mutex
	streams    map[int]*Stream
	lastStream int
	points     map[string]*Point
	owned      owned
	tallies    map[string]*wait.PointTally
}

var errDeviceClosed = errs.New(gpuring.ErrClosed, "the device is closed")

func newDevice(r *reactor.Reactor, drv driver.Driver, o Options) (*Device, error) {
	if r == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the reactor is nil")
	}
	d := &Device{
		reactor: r, loop: loop.Of(r), driver: drv, info: Info(drv.Info()),
		dead: make(chan struct{}), released: make(chan struct{}), clearing: make(chan struct{}, 1),
		streams: map[int]*Stream{}, points: map[string]*Point{}, tallies: map[string]*wait.PointTally{},
		owned: owned{resources: map[*resource]struct{}{}},
	}
	var err error
	if o, err = o.filled(d.info.MaxMarks); err != nil {
		return nil, err
	}
	d.options, d.waits = o, wait.Group{
		Name: d.String(), Loop: d.loop, Seats: o.Seats, MaxMarks: o.MaxMarks, HardwarePark: o.HardwarePark,
		RecordsQueue: d.info.Driver == "hip", StallAfter: o.StallAfter, StuckAfter: o.StuckAfter, OnReport: o.OnReport, Awaited: d.watchdog.arm,
	}
	if d.watchdog.init(d); d.info.Bells {
		d.waits.NewBell = drv.NewBell
	}
	if err = d.waits.Init(); err != nil {
		return nil, err
	}
	if d.info.Driver == "cuda" {
		d.syncer, _ = drv.(driver.Syncer)
		d.spareSides = make(chan spareSide, d.info.Queues/2+1)
	}
	if err = d.loop.Attach((*part)(d)); err != nil {
		d.waits.LeaveLoop()
		return nil, err
	}
	if o.EngineStreams > 0 {
		d.reserveSidesAtOpen()
	}
	return d, nil
}

// part is a Device as its loop sees it.
type part Device

func (p *part) Next() int64              { return min(p.waits.Next(), p.watchdog.virtual.Load()) }
func (p *part) Expected(now int64) int64 { return p.waits.Expected(now) }
func (p *part) Shut() <-chan struct{}    { return (*Device)(p).shut() }

func (p *part) Look(now int64, eager bool) {
	if p.waits.Look(now, eager); now >= p.watchdog.virtual.Load() {
		p.watchdog.virtual.Store(sys.Never)
		p.watchdog.tick()
	}
}

// Info describes the device.
func (d *Device) Info() Info { return d.info }

// Reactor returns the reactor that the device was opened on.
func (d *Device) Reactor() *reactor.Reactor { return d.reactor }

// String returns the driver and the ordinal, as in "cuda:0".
func (d *Device) String() string { return fmt.Sprintf("%s:%d", d.info.Driver, d.info.Ordinal) }

// Err returns nil until the device is poisoned or closed, and from then on the
// error that its waits ended with.
func (d *Device) Err() error {
	if err := d.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Done returns a channel that closes when Err stops being nil.
func (d *Device) Done() <-chan struct{} { return d.dead }

// Poison gives the device up, for a failure that only the caller knows of.
// Every wait ends, and every later call fails, with gpuring.ErrDeviceLost
// wrapping the cause. Only the first cause counts.
func (d *Device) Poison(cause error) {
	if cause == nil {
		cause = errors.New("poisoned with no cause given")
	}
	if err := d.lost(cause); d.fail(err, false) {
		d.loop.Warn(err)
	}
}

func (d *Device) lost(cause error) error {
	return errs.New(gpuring.ErrDeviceLost, "device %v is lost: %w", d, cause)
}

// lose is Poison for a caller inside the limiter. It warns from elsewhere, since
// OnWarning may close the device, which waits for all who are inside.
func (d *Device) lose(cause error) {
	err, virtual := d.lost(cause), d.loop.Virtual()
	if virtual { // a goroutine would make it nondeterministic; this runs before the waits' callbacks
		d.loop.Deliver(&loop.Waiter{Fn: func(error) {
			if d.fail(err, true); errors.Is(d.Err(), err) {
				d.loop.Warn(err)
			}
		}}, nil)
	}
	if d.fail(err, true) && !virtual {
		go d.loop.Warn(err)
	}
}

// fail ends every wait with err, or with the device's earlier failure. When it returns all
// have their results, except, if it is patient, those of a stream whose handle is borrowed.
func (d *Device) fail(err error, patient bool) (first bool) {
	d.failOnce.Do(func() {
		first = true
		d.failure.Store(&err)
		close(d.dead)
		for _, s := range d.allStreams() {
			if s.borrowed.Load() == 0 {
				s.track.Fail(err)
			} else if patient {
				go s.failIfStuck(err)
			}
		}
		d.watchdog.stop()
	})
	if !patient {
		for _, s := range d.allStreams() {
			s.track.Fail(d.Err())
		}
	}
	return first
}

func (d *Device) allStreams() []*Stream {
	d.mu.Lock()
	streams := slices.Collect(maps.Values(d.streams))
	d.mu.Unlock()
	slices.SortFunc(streams, func(a, b *Stream) int { return a.ID() - b.ID() })
	return streams
}

// Close ends every wait with gpuring.ErrClosed, and releases the device's
// streams, modules, graphs and device memory. It does not wait for the GPU: while
// work still runs, they are released when it ends. Those of a poisoned device are
// leaked. Buffers of AllocHost stay valid until their own Free.
//
// If ctx ends while a driver call has not returned, Close fails with
// gpuring.ErrTimeout or gpuring.ErrCancelled, and the release goes on. It may
// be called again, and from a callback.
func (d *Device) Close(ctx context.Context) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	return loop.AwaitRelease(ctx, d.shut(), "device")
}

func (d *Device) shut() <-chan struct{} {
	d.shutOnce.Do(func() {
		d.fail(errDeviceClosed, false)
		d.waits.LeaveLoop() // now, because the loop may close its eventfd next
		go d.release(sync.OnceFunc(func() {
			d.loop.Detach((*part)(d))
			close(d.released)
		}))
	})
	return d.released
}
