package gpu

import (
	"cmp"
	"math"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// Module is loaded device code.
type Module struct {
	*resource
	handle driver.Module
}

// Kernel is a function that can be launched.
type Kernel struct {
	dev    *Device
	module *resource // nil for a simulated kernel
	fn     driver.Function
}

// LoadModule loads PTX text, a cubin or a fatbin on CUDA, and a code object on HIP.
func (d *Device) LoadModule(image []byte) (*Module, error) {
	if len(image) == 0 {
		return nil, errs.New(gpuring.ErrInvalid, "the module's image is empty")
	}
	var handle driver.Module
	r, err := d.own(false, func(drv driver.Driver) (_ func(driver.Driver) error, err error) {
		handle, err = drv.LoadModule(image)
		return func(drv driver.Driver) error { return drv.UnloadModule(handle) }, err
	})
	if err != nil {
		return nil, err
	}
	return &Module{r, handle}, nil
}

// Kernel finds a kernel by its symbol name, and loads it now, since loading it
// at its first launch could wait for the whole device.
func (m *Module) Kernel(name string) (*Kernel, error) {
	if m.resource == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the module is the zero value")
	}
	if err := m.usable(m.dev, "module"); err != nil {
		return nil, err
	}
	if name == "" || strings.ContainsRune(name, 0) {
		return nil, errs.New(gpuring.ErrInvalid, "%q cannot be a kernel's name", name)
	}
	k := &Kernel{dev: m.dev, module: m.resource}
	err := m.dev.call(func(drv driver.Driver) (err error) {
		k.fn, err = drv.Function(m.handle, name)
		return err
	})
	if err != nil {
		return nil, err
	}
	return k, nil
}

// Close unloads the module. The GPU must be done with its kernels. It may be
// called again.
func (m *Module) Close() error { return m.close() }

// Shape is the geometry of a launch. A dimension of 0 means 1, so the zero
// value is one thread.
type Shape struct {
	Grid, Block [3]int
	SharedBytes int
}

// Launch queues a kernel with up to 32 arguments, which must be as many as it
// takes. A narrower parameter takes its argument's low bytes: pass a float as
// uint64(math.Float32bits(x)), and a buffer as its Addr.
func (s *Stream) Launch(k *Kernel, shape Shape, args ...uint64) error {
	switch {
	case k == nil || k.dev != s.dev:
		return errs.New(gpuring.ErrInvalid, "the kernel is nil, or belongs to another device than %v", s.dev)
	case k.module != nil && k.module.freed.Load():
		return errs.New(gpuring.ErrInvalid, "the kernel's module is closed")
	case len(args) > driver.MaxArgs:
		return errs.New(gpuring.ErrLimit, "the launch has %d arguments, and the most is %d", len(args), driver.MaxArgs)
	}
	for _, n := range [...]int{shape.Grid[0], shape.Grid[1], shape.Grid[2], shape.Block[0], shape.Block[1], shape.Block[2], shape.SharedBytes} {
		if n < 0 || n > math.MaxInt32 {
			return errs.New(gpuring.ErrInvalid, "%d is out of range in a launch's shape", n)
		}
	}
	return s.enqueue(func(drv driver.Driver, h driver.Stream) error {
		if s.launch == nil {
			s.launch = new(driver.Launch)
		}
		l := s.launch
		l.Function, l.SharedBytes, l.NumArgs = k.fn, uint32(shape.SharedBytes), copy(l.Args[:], args)
		for i := range 3 {
			l.Grid[i], l.Block[i] = uint32(max(shape.Grid[i], 1)), uint32(max(shape.Block[i], 1))
		}
		return drv.Launch(h, l)
	})
}

// Graph is captured work that can be launched many times.
type Graph struct {
	*resource
	handle driver.Graph
}

// Capture runs fn, and returns as a graph what is queued on s meanwhile, by any
// goroutine, instead of running it. The capture is in relaxed mode, so it
// hinders no other thread. If fn fails, so does Capture, with that error. It
// fails with gpuring.ErrCapturing if s is capturing already.
func (s *Stream) Capture(fn func() error) (g *Graph, err error) {
	if fn == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the function is nil")
	}
	if s.takesWork() {
		s.track.Flush()
	}
	if err := s.enqueue(s.beginCapture); err != nil {
		return nil, err
	}
	returned := false
	defer func() { // also after a panic, lest the stream capture for ever
		ended := s.enqueue(func(drv driver.Driver, h driver.Stream) error {
			handle, err := drv.EndCapture(h)
			if err == nil {
				g = &Graph{&resource{dev: s.dev, free: func(drv driver.Driver) error { return drv.DestroyGraph(handle) }}, handle}
				s.dev.keep(g.resource)
			}
			return err
		})
		if err = cmp.Or(err, ended); g != nil && (err != nil || !returned) {
			_ = g.Close()
			g = nil
		}
	}()
	err = fn()
	returned = true
	return nil, err
}

func (s *Stream) beginCapture(drv driver.Driver, h driver.Stream) error {
	// A question that overlapped this would destroy the capture.
	if err := s.take(s.asking); err != nil {
		return err
	}
	defer func() { s.asking <- struct{}{} }()
	return drv.BeginCapture(h, driver.CaptureRelaxed)
}

// LaunchGraph queues one run of g.
func (s *Stream) LaunchGraph(g *Graph) error {
	if g == nil {
		g = &Graph{}
	}
	if err := g.usable(s.dev, "graph"); err != nil {
		return err
	}
	return s.enqueue(func(drv driver.Driver, h driver.Stream) error { return drv.LaunchGraph(h, g.handle) })
}

// Close destroys the graph. Runs that are queued still happen. It may be called
// again.
func (g *Graph) Close() error { return g.close() }
