package simdriver

import (
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/driver"
)

const testImage = "gpuring-test-kernels"

type arguments = [driver.MaxArgs]uint64

// kernel is a registered Go function or a test kernel.
type kernel struct {
	name    string
	numArgs int // at least
	fn      func(grid, block [3]uint32, args []uint64) time.Duration

	// step takes a test kernel's step number s.steps, counted from 1. It returns
	// when the kernel ended, or when its next step is due.
	step func(d *Driver, s *stream, args *arguments, now int64) (at int64, finished bool)
}

type launch struct {
	kernel      *kernel
	grid, block [3]uint32
	numArgs     int
	args        arguments
}

type programs struct {
	kernels       []*kernel // by handle - 1, the test kernels first
	registered    map[string]driver.Function
	modules       map[driver.Module]bool // whether it holds the test kernels
	graphs        map[driver.Graph][]op
	lastHandle    uintptr
	spareLaunches []*launch
	replay        []op // LaunchGraph's scratch
}

func (p *programs) initPrograms() {
	p.kernels = slices.Clone(testKernels)
	p.registered = map[string]driver.Function{}
	p.modules = map[driver.Module]bool{}
	p.graphs = map[driver.Graph][]op{}
}

func (p *programs) newLaunch() *launch {
	last := len(p.spareLaunches) - 1
	if last < 0 {
		return new(launch)
	}
	l := p.spareLaunches[last]
	p.spareLaunches = p.spareLaunches[:last]
	return l
}

// Register makes fn a kernel, found by name in any module but that of the test
// kernels. It is called as Run's functions are, when the kernel starts, and
// returns how long the kernel lasts from its start. It must not keep args. If
// it panics with an error from Memory, the fault's status is 700.
func (d *Driver) Register(name string, fn func(grid, block [3]uint32, args []uint64) time.Duration) driver.Function {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernels = append(d.kernels, &kernel{name: name, fn: fn})
	d.registered[name] = driver.Function(len(d.kernels))
	return d.registered[name]
}

// LoadModule gives the test kernels for their image, and the registered ones
// for any other.
func (d *Driver) LoadModule(image []byte) (driver.Module, error) {
	if err := d.enter("LoadModule"); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastHandle++
	m := driver.Module(d.lastHandle)
	d.modules[m] = string(image) == testImage
	return m, nil
}

// UnloadModule forgets a module.
func (d *Driver) UnloadModule(m driver.Module) error {
	return d.release("UnloadModule", func() error {
		if _, ok := d.modules[m]; !ok {
			return refuse("UnloadModule", invalidHandle, "no module %#x", m)
		}
		delete(d.modules, m)
		return nil
	})
}

// Function finds a kernel by name.
func (d *Driver) Function(m driver.Module, name string) (driver.Function, error) {
	if err := d.enter("Function"); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	test, ok := d.modules[m]
	if !ok {
		return 0, refuse("Function", invalidHandle, "no module %#x", m)
	}
	f := d.registered[name]
	if test {
		f = driver.Function(1 + slices.IndexFunc(testKernels, func(k *kernel) bool { return k.name == name }))
	}
	if f == 0 {
		return 0, refuse("Function", notFound, "the module has no kernel %q", name)
	}
	return f, nil
}

// Launch queues a kernel.
func (d *Driver) Launch(handle driver.Stream, l *driver.Launch) error {
	s, err := d.submitTo("Launch", handle)
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.unlock()
	if l.Function == 0 || l.Function > driver.Function(len(d.kernels)) {
		return refuse("Launch", invalidHandle, "no function %#x", l.Function)
	}
	k := d.kernels[l.Function-1]
	switch {
	case slices.Contains(l.Grid[:], 0) || slices.Contains(l.Block[:], 0):
		return refuse("Launch", invalidValue, "grid %v or block %v is empty", l.Grid, l.Block)
	case l.NumArgs < k.numArgs || l.NumArgs > driver.MaxArgs:
		return invalid("Launch", "kernel %q cannot take %d arguments", k.name, l.NumArgs)
	case k == busyKernel && l.Args[1] == 0:
		d.enqueue(s, op{kind: opWork, a: l.Args[0]})
	case k == busyKernel:
		d.enqueue(s, op{kind: opBusy, a: l.Args[0], b: l.Args[1], c: l.Args[2]})
	default:
		queued := d.newLaunch()
		*queued = launch{k, l.Grid, l.Block, l.NumArgs, l.Args}
		d.enqueue(s, op{kind: opKernel, ref: queued})
	}
	return nil
}

// BeginCapture makes the stream record launches, copies, fills, Work and Run
// instead of running them. The mode changes nothing: no call harms a capture.
func (d *Driver) BeginCapture(handle driver.Stream, mode driver.CaptureMode) error {
	if err := d.enter("BeginCapture"); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.stream("BeginCapture", handle)
	switch {
	case err != nil:
		return err
	case mode < driver.CaptureGlobal || mode > driver.CaptureRelaxed:
		return invalid("BeginCapture", "no capture mode %d", mode)
	case s.index == 0:
		return refuse("BeginCapture", captureUnsupported, "the default stream cannot capture")
	case s.capturing.Swap(true):
		return capturing("BeginCapture")
	}
	return nil
}

// EndCapture returns what was captured.
func (d *Driver) EndCapture(handle driver.Stream) (driver.Graph, error) {
	if err := d.enter("EndCapture"); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	s, err := d.stream("EndCapture", handle)
	if err != nil {
		return 0, err
	}
	if !s.capturing.Swap(false) {
		return 0, refuse("EndCapture", illegalState, "the stream is not capturing")
	}
	d.lastHandle++
	g := driver.Graph(d.lastHandle)
	d.graphs[g], s.captured = s.captured, nil
	return g, nil
}

// LaunchGraph queues a graph's operations, with no gaps between them.
func (d *Driver) LaunchGraph(handle driver.Stream, g driver.Graph) error {
	s, err := d.submitTo("LaunchGraph", handle)
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.unlock()
	ops, ok := d.graphs[g]
	if !ok {
		return refuse("LaunchGraph", invalidHandle, "no graph %#x", g)
	}
	d.replay = append(d.replay[:0], ops...)
	for i, o := range ops {
		if l, ok := o.ref.(*launch); ok { // a queued launch is recycled when it ends
			queued := d.newLaunch()
			*queued = *l
			d.replay[i].ref = queued
		}
	}
	d.enqueue(s, d.replay...)
	return nil
}

// DestroyGraph forgets a graph; its pending launches still run.
func (d *Driver) DestroyGraph(g driver.Graph) error {
	return d.release("DestroyGraph", func() error {
		if _, ok := d.graphs[g]; !ok {
			return refuse("DestroyGraph", invalidHandle, "no graph %#x", g)
		}
		delete(d.graphs, g)
		return nil
	})
}
