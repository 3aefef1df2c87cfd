//go:build cgo

package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// How long a driver call that does not return can hold up a close, and an exit.
const (
	closeLimit = 10 * time.Second
	exitLimit  = time.Second
)

// device is a GPU with a reactor of its own.
type device struct {
	*gpu.Device
	handle   uint64
	maxMarks int

	mu      sync.Mutex
	closed  bool
	streams map[*stream]struct{}
	points  map[pointKey]*point
}

func (*device) kind() string { return "device" }

type pointKey struct{ name, plan string }

type point struct {
	*gpu.Point
	handle uint64
}

func (*point) kind() string { return "point" }

type settings struct {
	driver, backend, plan string
	ordinal               int
	strict, quiet         bool
	options               gpu.Options
}

// hooked holds the drivers that an exit handler has been registered after.
var hooked sync.Map

func open(s settings) (uint64, error) {
	var err error
	if strings.TrimSpace(s.plan) != "" {
		if s.options.Plan, err = plan.Parse(s.plan); err != nil {
			return 0, err
		}
	}
	driver, err := resolve(s.driver)
	if err != nil {
		return 0, err
	}
	o := reactor.Options{Backend: s.backend, Strict: s.strict}
	if s.quiet {
		o.Logger = slog.New(slog.DiscardHandler)
	}
	r, err := reactor.New(o)
	if err != nil {
		return 0, err
	}
	dev, err := devices.Open(r, driver, s.ordinal, s.options)
	if err != nil {
		_ = r.Close(context.Background()) // it holds nothing
		return 0, err
	}
	if _, done := hooked.LoadOrStore(driver, true); !done {
		hookExit()
	}
	d := &device{
		Device: dev, maxMarks: cmp.Or(s.options.MaxMarks, dev.Info().MaxMarks),
		streams: map[*stream]struct{}{}, points: map[pointKey]*point{},
	}
	return publish(d, &d.handle), nil
}

// resolve gives the simulated device only to those who name it: it would adopt an
// engine's default stream, and call its work done at once.
func resolve(name string) (string, error) {
	driver, err := devices.Resolve(name)
	if driver != "sim" || typed.Word(name) == "sim" {
		return driver, err
	}
	_, cuda := native.Count(native.CUDA, "")
	_, hip := native.Count(native.HIP, "")
	code := gpuring.ErrNoDriver
	if errors.Is(cuda, gpuring.ErrNoDevice) || errors.Is(hip, gpuring.ErrNoDevice) {
		code = gpuring.ErrNoDevice
	}
	return "", errs.New(code, "no GPU was found: %w; %w", cuda, hip)
}

// current returns the ordinal of the calling thread's device.
func current(name string) (int, error) {
	driver, err := resolve(name)
	if err != nil { // the host may have named a library since, and this call is too frequent to ask each time
		followEnvironment()
		if driver, err = resolve(name); err != nil {
			return 0, err
		}
	}
	return devices.Current(driver), nil
}

func (d *device) poison(cause string) {
	if cause == "" {
		d.Poison(nil)
	} else {
		d.Poison(errors.New(cause))
	}
}

// maxPoints counts each name once for each plan.
const maxPoints = 4096

func (d *device) point(name, text string) (uint64, error) {
	key := pointKey{name: name}
	var own plan.Plan
	if strings.TrimSpace(text) != "" {
		if err := own.UnmarshalText([]byte(text)); err != nil {
			return 0, err
		}
		key.plan = own.String()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	switch p := d.points[key]; {
	case d.closed:
		return 0, badHandle(d, d.handle)
	case p != nil:
		return p.handle, nil
	case len(d.points) >= maxPoints:
		return 0, errs.New(gpuring.ErrLimit, "device %v has %d points, which is the most", d, maxPoints)
	}
	p := &point{Point: d.Point(name)}
	if err := p.Err(); err != nil {
		return 0, err
	}
	if key.plan != "" {
		p.Point = p.WithPlan(own)
	}
	d.points[key] = p
	return publish(p, &p.handle), nil
}

// keep gives a handle to a stream that has just been made or adopted.
func (d *device) keep(made *gpu.Stream, err error) (uint64, error) {
	if err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed { // and so releases the stream
		return 0, badHandle(d, d.handle)
	}
	s := &stream{Stream: made, owner: d}
	s.done.Store(new(make(chan struct{})))
	d.streams[s] = struct{}{}
	return publish(s, &s.handle), nil
}

func (d *device) close() error {
	if err := withdraw(d, d.handle); err != nil {
		return err
	}
	d.mu.Lock()
	d.closed = true
	for s := range d.streams {
		_ = withdraw(s, s.handle) // its own close may have come first
	}
	for _, p := range d.points {
		_ = withdraw(p, p.handle)
	}
	d.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), closeLimit)
	defer cancel()
	return d.Reactor().Close(ctx)
}

// closeAtExit gets our threads out of the drivers before those tear themselves
// down. The handles stay, for the host's later destructors to close.
func closeAtExit() error {
	var open []*device
	handles.RLock()
	for _, o := range handles.objects {
		if d, ok := o.(*device); ok {
			open = append(open, d)
		}
	}
	handles.RUnlock()
	ctx, cancel := context.WithTimeout(context.Background(), exitLimit)
	defer cancel()
	var err error
	for _, d := range open {
		err = errors.Join(err, d.Reactor().Close(ctx))
	}
	go func() {
		defer cancel()
		core.StopReleases()
	}()
	<-ctx.Done()
	return err
}
