package standin

import (
	"runtime"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/errs"
)

const (
	statusNotReady           = 600
	statusCaptureInvalidated = 901
	streamNonBlocking        = 1
	eventNoTiming            = 2
)

// Context is a CUDA context, where 0 is none, or a HIP device's ordinal.
type Context uintptr

// Outsider plays an engine that shares the process with gpuring. Its calls go
// straight to the library, and set and restore nothing. They act on the calling
// thread's context and capture mode, so make them on a locked thread, such as
// a Thread. A failure is ErrDriver with a *gpuring.DriverError.
type Outsider struct {
	library
	hip bool
}

// Engine loads and initialises a stand-in or a vendor's own library, which an
// empty path means. It fails with ErrNoDriver if that cannot be loaded.
func Engine(v native.Vendor, libraryPath string) (*Outsider, error) {
	o := &Outsider{hip: v == native.HIP}
	if libraryPath == "" {
		libraryPath = o.pick("libcuda.so.1", "libamdhip64.so")
	}
	var err error
	if o.handle, err = dlopen(libraryPath); err != nil {
		return nil, err
	}
	if err := o.Call(o.pick("cuInit", "hipInit"), 0); err != nil {
		return nil, err
	}
	return o, nil
}

func (o *Outsider) pick(cuda, hip string) string {
	if o.hip {
		return hip
	}
	return cuda
}

// Call calls any symbol that returns a status, with up to eleven integers, strings
// or pointers. A symbol that the library lacks gives ErrUnsupported.
func (o *Outsider) Call(symbol string, args ...any) error {
	_, err := o.try(0, symbol, args...)
	return err
}

// try is Call for a symbol to which one status besides success is an answer.
func (o *Outsider) try(answer int, symbol string, args ...any) (success bool, err error) {
	if dlsym(o.handle, symbol) == nil {
		return false, errs.New(gpuring.ErrUnsupported, "the library has no %s", symbol)
	}
	status := o.call(symbol, args...)
	if status == 0 || status == answer {
		return status == 0, nil
	}
	return false, errs.New(gpuring.ErrDriver, "%w", &gpuring.DriverError{Call: symbol, Status: status, Name: "status"})
}

// RetainPrimary takes a reference to a device's primary context, and does not
// make it current.
func (o *Outsider) RetainPrimary(ordinal int) (c Context, err error) {
	if o.hip {
		return Context(ordinal), nil
	}
	err = o.Call("cuDevicePrimaryCtxRetain", &c, ordinal)
	return c, err
}

// ReleasePrimary gives that reference back.
func (o *Outsider) ReleasePrimary(ordinal int) error {
	if o.hip {
		return nil
	}
	return o.Call("cuDevicePrimaryCtxRelease_v2", ordinal)
}

// Reset destroys all that the thread's device holds, as cudaDeviceReset does.
func (o *Outsider) Reset(ordinal int) error {
	if o.hip {
		return o.Call("hipDeviceReset")
	}
	return o.Call("cuDevicePrimaryCtxReset_v2", ordinal)
}

// NewContext makes a context that is not the primary one, and pushes it on the
// thread's stack. HIP gives ErrUnsupported.
func (o *Outsider) NewContext(ordinal int) (c Context, err error) {
	err = o.Call("cuCtxCreate_v2", &c, 0, ordinal)
	return c, err
}

// DestroyContext destroys such a context, and pops it if it is current.
func (o *Outsider) DestroyContext(c Context) error { return o.Call("cuCtxDestroy_v2", c) }

// Current returns the thread's context.
func (o *Outsider) Current() (c Context, err error) {
	// HIP fills only the low half, which comes first on both architectures.
	err = o.Call(o.pick("cuCtxGetCurrent", "hipGetDevice"), &c)
	return c, err
}

// SetCurrent sets the thread's context.
func (o *Outsider) SetCurrent(c Context) error {
	return o.Call(o.pick("cuCtxSetCurrent", "hipSetDevice"), c)
}

// SetMode sets the thread's capture mode, and returns the old one.
func (o *Outsider) SetMode(mode driver.CaptureMode) (driver.CaptureMode, error) {
	value := int32(mode)
	err := o.Call(o.pick("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"), &value)
	return driver.CaptureMode(value), err
}

// Mode returns the thread's capture mode.
func (o *Outsider) Mode() (driver.CaptureMode, error) {
	mode, err := o.SetMode(driver.CaptureRelaxed)
	if err == nil {
		_, err = o.SetMode(mode)
	}
	return mode, err
}

// NewStream makes a non-blocking stream in the thread's context.
func (o *Outsider) NewStream() (raw uintptr, err error) {
	err = o.Call(o.pick("cuStreamCreate", "hipStreamCreateWithFlags"), &raw, streamNonBlocking)
	return raw, err
}

// DestroyStream destroys a stream.
func (o *Outsider) DestroyStream(raw uintptr) error {
	return o.Call(o.pick("cuStreamDestroy_v2", "hipStreamDestroy"), raw)
}

// NewEvent makes an event without timing in the thread's context.
func (o *Outsider) NewEvent() (raw uintptr, err error) {
	err = o.Call(o.pick("cuEventCreate", "hipEventCreateWithFlags"), &raw, eventNoTiming)
	return raw, err
}

// Record records an event on a stream.
func (o *Outsider) Record(event, stream uintptr) error {
	return o.Call(o.pick("cuEventRecord", "hipEventRecord"), event, stream)
}

// Kernel loads an image into the thread's context, and finds a kernel in it.
func (o *Outsider) Kernel(image []byte, name string) (function uintptr, err error) {
	var module uintptr
	if err = o.Call(o.pick("cuModuleLoadData", "hipModuleLoadData"), &module, string(image)); err == nil {
		err = o.Call(o.pick("cuModuleGetFunction", "hipModuleGetFunction"), &function, module, name)
	}
	return function, err
}

// Launch queues one thread of a kernel.
func (o *Outsider) Launch(stream, function uintptr, args ...uint64) error {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	params := make([]*uint64, len(args)+1)
	for i := range args {
		params[i] = &args[i]
		pinner.Pin(params[i])
	}
	return o.Call(o.pick("cuLaunchKernel", "hipModuleLaunchKernel"), function, 1, 1, 1, 1, 1, 1, 0, stream, &params[0], 0)
}

// QueryStream is the bare query, which can destroy captures.
func (o *Outsider) QueryStream(raw uintptr) (idle bool, err error) {
	return o.try(statusNotReady, o.pick("cuStreamQuery", "hipStreamQuery"), raw)
}

// BeginCapture starts to capture a stream.
func (o *Outsider) BeginCapture(raw uintptr, mode driver.CaptureMode) error {
	return o.Call(o.pick("cuStreamBeginCapture_v2", "hipStreamBeginCapture"), raw, mode)
}

// EndCapture reports whether the capture survived, and discards its graph.
func (o *Outsider) EndCapture(raw uintptr) (survived bool, err error) {
	var graph uintptr
	survived, err = o.try(statusCaptureInvalidated, o.pick("cuStreamEndCapture", "hipStreamEndCapture"), raw, &graph)
	if survived {
		err = o.Call(o.pick("cuGraphDestroy", "hipGraphDestroy"), graph)
	}
	return survived, err
}

// Thread is an OS thread for an Outsider's calls. It ends at Close, so that its
// context and capture mode reach no other goroutine.
type Thread struct{ calls chan func() }

// NewThread starts a thread.
func NewThread() *Thread {
	t := &Thread{make(chan func())}
	go func() {
		runtime.LockOSThread()
		for call := range t.calls {
			call()
		}
	}()
	return t
}

// Do runs fn on the thread and waits for it. If fn calls runtime.Goexit, as a
// failing test does, so does Do, and later calls run on a new thread.
func (t *Thread) Do(fn func()) {
	returned := make(chan bool)
	t.calls <- func() {
		ok := false
		defer func() { returned <- ok }()
		fn()
		ok = true
	}
	if !<-returned {
		t.calls = NewThread().calls
		runtime.Goexit()
	}
}

// Close ends the thread. No Do may follow.
func (t *Thread) Close() { close(t.calls) }
