package rig

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

var core = bridge.Into((*gpu.Device)(nil))

// IllegalAddress is the status of an injected fault, and of kernels.Fault.
const IllegalAddress = 700

// Call is a driver call, by its name on the simulated device.
type Call string

// The calls that a test can hold up or fail.
const (
	Query     Call = "Query"
	SyncEvent Call = "SyncEvent"
	Record    Call = "Record"
	Launch    Call = "Launch"
	NewEvent  Call = "NewEvent"
	Free      Call = "Free"
)

// symbols has each call's symbol, by vendor.
var symbols = map[Call][2]string{
	Query:     {"cuEventQuery", "hipEventQuery"},
	SyncEvent: {"cuEventSynchronize", "hipEventSynchronize"},
	Record:    {"cuEventRecord", "hipEventRecord"},
	Launch:    {"cuLaunchKernel", "hipModuleLaunchKernel"},
	NewEvent:  {"cuEventCreate", "hipEventCreateWithFlags"},
	Free:      {"cuMemFree_v2", "hipFree"},
}

// EachInjectable is Each for a test that injects faults, which hardware skips.
func EachInjectable(t *testing.T, fn func(*testing.T, Kind)) {
	t.Helper()
	Each(t, func(t *testing.T, kind Kind) {
		if kind.Real() {
			t.Skip("this fault cannot be injected into a GPU")
		}
		fn(t, kind)
	})
}

// Fault acts as a kernel's illegal address does.
func (r *Rig) Fault() {
	if r.Control != nil {
		r.Control.Fault(r.Device.Info().Ordinal, IllegalAddress)
		return
	}
	require.NoError(r.t, sim.Fault(r.Device))
}

// LoseSilently stops all work. Only the next submission reports the loss.
func (r *Rig) LoseSilently() {
	if r.Control != nil {
		r.Control.LoseSilently(r.Device.Info().Ordinal, IllegalAddress)
		return
	}
	require.NoError(r.t, sim.LoseSilently(r.Device))
}

// DropSignals makes all later flag words and bells go missing.
func (r *Rig) DropSignals() {
	if r.Control != nil {
		r.Control.DropSignals(true, true)
		return
	}
	require.NoError(r.t, sim.Signals(r.Device, func(bool) (time.Duration, bool) { return 0, true }))
}

// Hang keeps every such call from returning, until resume is called or the test
// ends. Inside counts the calls that are held. On the simulated device it
// replaces an earlier Hang or FailNext.
func (r *Rig) Hang(call Call) (inside func() int, resume func()) {
	if r.Control != nil {
		symbol := symbols[call][r.Kind.Vendor()]
		r.Control.Hang(symbol)
		inside, resume = func() int { return r.Control.Hung(symbol) }, func() { r.Control.Unhang(symbol) }
	} else {
		var held atomic.Int32
		resumed := make(chan struct{})
		require.NoError(r.t, sim.Intercept(r.Device, func(name string) error {
			if name == string(call) {
				held.Add(1)
				<-resumed
				held.Add(-1)
			}
			return nil
		}))
		inside, resume = func() int { return int(held.Load()) }, sync.OnceFunc(func() { close(resumed) })
	}
	r.t.Cleanup(resume)
	return inside, resume
}

// FailNext makes the next such call fail with a status that is not fatal. On
// the simulated device it replaces an earlier Hang or FailNext.
func (r *Rig) FailNext(call Call, status int) {
	if r.Control != nil {
		r.Control.FailNext(symbols[call][r.Kind.Vendor()], status)
		return
	}
	code := gpuring.ErrDriver
	if status/100 == 9 {
		code = gpuring.ErrCapturing
	}
	var spent atomic.Bool
	require.NoError(r.t, sim.Intercept(r.Device, func(name string) error {
		if name != string(call) || spent.Swap(true) {
			return nil
		}
		return errs.New(code, "%w", &gpuring.DriverError{Call: name, Status: status, Name: "injected"})
	}))
}

// Obstacle is an everyday call that waits for the GPU with a lock of the driver held.
type Obstacle string

// The obstacles. Package standin lists the calls that each blocks.
const (
	Freeing      Obstacle = "free"
	PageableCopy Obstacle = "pageable-copy"
	FullQueue    Obstacle = "full-queue"
)

// Obstacles lists them.
var Obstacles = []Obstacle{Freeing, PageableCopy, FullQueue}

// Obstruct gates s, and has an engine's thread wait behind the gate in that call
// until end is called or the test ends. Only CUDA is known to block other calls
// meanwhile, so the other kinds skip the test.
func (r *Rig) Obstruct(s *gpu.Stream, o Obstacle) (end func()) {
	t := r.t
	t.Helper()
	if r.Kind == Sim || r.Kind.Vendor() != native.CUDA {
		t.Skip("only CUDA is known to block beside this call")
	}
	engine, thread := r.Engine()
	var memory uint64
	thread.Do(func() { require.NoError(t, engine.Call("cuMemAlloc_v2", &memory, 1<<20)) })
	open, result := r.Gate(s), make(chan error, 1)
	go thread.Do(func() {
		var err error
		switch o {
		case PageableCopy:
			err = engine.Call("cuMemcpyAsync", new(uint64), memory, 8, s.Handle())
		case FullQueue:
			for i := 0; i < 2048 && err == nil; i++ {
				err = engine.Launch(s.Handle(), uintptr(core.Function(r.Kernel(kernels.Busy))), 0, 0, 0)
			}
		}
		result <- errors.Join(err, engine.Call("cuMemFree_v2", memory))
	})
	end = sync.OnceFunc(func() {
		open()
		require.NoError(t, Receive(t, result))
	})
	t.Cleanup(end)
	if r.Control != nil {
		Eventually(t, "the call waits", func() bool { return r.Control.Holding() > 0 })
	} else {
		time.Sleep(50 * time.Millisecond) // a GPU's driver does not tell
	}
	return end
}

// Live counts what the driver has made and not destroyed. Hardware cannot tell.
func (r *Rig) Live() (c standin.Counts, known bool) {
	if r.Control != nil {
		return r.Control.Live(), true
	}
	drv, known := core.Driver(r.Device).(*simdriver.Driver)
	if known {
		c.Streams, c.Events, c.Allocations, c.Graphs, c.Modules = drv.Live()
	}
	return c, known
}

// Engine returns a library that shares the process with gpuring, and a thread
// for its calls, on which the device's primary context is current. The
// simulated device has none, and skips the test.
func (r *Rig) Engine() (*standin.Outsider, *standin.Thread) {
	t := r.t
	t.Helper()
	if r.Kind == Sim {
		t.Skip("the simulated device has no contexts and no capture modes")
	}
	engine, err := standin.Engine(r.Kind.Vendor(), cmp.Or(r.Library, os.Getenv(libraryEnv(r.Kind.Vendor()))))
	require.NoError(t, err)
	thread, ordinal := standin.NewThread(), r.Device.Info().Ordinal
	thread.Do(func() {
		primary, err := engine.RetainPrimary(ordinal)
		require.NoError(t, err)
		require.NoError(t, engine.SetCurrent(primary))
	})
	t.Cleanup(thread.Close)
	return engine, thread
}
