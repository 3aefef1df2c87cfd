package native

/*
#cgo noescape gn_launch
#cgo nocallback gn_launch
#include "native.h"
*/
import "C"

import (
	"strings"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

const hostAlignment = 64

// The two languages must agree on how many arguments C may read.
var _ [C.GN_MAX_ARGS]uint64 = driver.Launch{}.Args

func badSize(what string, bytes int) error {
	return errs.New(gpuring.ErrInvalid, "cannot %s %d bytes", what, bytes)
}

func (d *device) AllocHost(bytes int) ([]byte, uint64, error) {
	if bytes <= 0 {
		return nil, 0, badSize("allocate", bytes)
	}
	var base unsafe.Pointer
	r := C.gn_host_alloc(d.c, C.size_t(bytes), &base)
	if err := d.check(r); err != nil {
		return nil, 0, err
	}
	if uintptr(base)%hostAlignment != 0 {
		C.gn_host_free(d.c, base)
		return nil, 0, errs.New(gpuring.ErrDriver, "%s gave memory that is not aligned to %d bytes",
			d.callName(C.GN_CALL_host_alloc), hostAlignment)
	}
	mem := unsafe.Slice((*byte)(base), bytes)
	clear(mem)
	return mem, uint64(r.value), nil
}

func (d *device) FreeHost(mem []byte) error {
	if cap(mem) == 0 {
		return errs.New(gpuring.ErrInvalid, "cannot free an empty slice as pinned memory")
	}
	return d.check(C.gn_host_free(d.c, unsafe.Pointer(&mem[:1][0])))
}

func (d *device) Alloc(bytes int) (uint64, error) {
	if bytes <= 0 {
		return 0, badSize("allocate", bytes)
	}
	r := C.gn_alloc(d.c, C.size_t(bytes))
	if err := d.check(r); err != nil {
		return 0, err
	}
	return uint64(r.value), nil
}

func (d *device) Free(addr uint64) error { return d.check(C.gn_free(d.c, C.gn_addr(addr))) }

func (d *device) Copy(s driver.Stream, dst, src uint64, bytes int) error {
	if bytes < 0 {
		return badSize("copy", bytes)
	}
	at, raw := d.locate(s)
	return d.check(C.gn_copy(at, raw, C.gn_addr(dst), C.gn_addr(src), C.size_t(bytes)))
}

func (d *device) Fill(s driver.Stream, dst uint64, value byte, bytes int) error {
	if bytes < 0 {
		return badSize("fill", bytes)
	}
	at, raw := d.locate(s)
	return d.check(C.gn_fill(at, raw, C.gn_addr(dst), C.uchar(value), C.size_t(bytes)))
}

// LoadModule hands the driver a copy that ends in NUL, as PTX must. The copy
// lasts until UnloadModule, since HIP does not promise to have done with it.
func (d *device) LoadModule(image []byte) (driver.Module, error) {
	if len(image) == 0 {
		return 0, errs.New(gpuring.ErrInvalid, "the module image is empty")
	}
	held := C.malloc(C.size_t(len(image) + 1))
	text := unsafe.Slice((*byte)(held), len(image)+1)
	text[copy(text, image)] = 0

	r := C.gn_module_load(d.c, held)
	if err := d.check(r); err != nil {
		C.free(held)
		return 0, err
	}
	m := driver.Module(r.value)
	d.swapImage(m, held)
	return m, nil
}

// UnloadModule takes the image out first: once the module is gone, a load on
// another goroutine may be given the same handle.
func (d *device) UnloadModule(m driver.Module) error {
	held := d.swapImage(m, nil)
	if err := d.check(C.gn_module_unload(d.c, C.gn_module(m))); err != nil {
		d.swapImage(m, held)
		return err
	}
	C.free(held)
	return nil
}

func (d *device) swapImage(m driver.Module, image unsafe.Pointer) unsafe.Pointer {
	d.imagesMu.Lock()
	defer d.imagesMu.Unlock()
	old := d.images[m]
	if image == nil {
		delete(d.images, m)
	} else {
		d.images[m] = image
	}
	return old
}

func (d *device) Function(m driver.Module, name string) (driver.Function, error) {
	if name == "" || strings.ContainsRune(name, 0) {
		return 0, errs.New(gpuring.ErrInvalid, "%q is no kernel name", name)
	}
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	r := C.gn_function_get(d.c, C.gn_module(m), cname)
	if err := d.check(r); err != nil {
		return 0, errs.New(gpuring.CodeOf(err), "kernel %q: %w", name, err)
	}
	return driver.Function(r.value), nil
}

func (d *device) Launch(s driver.Stream, l *driver.Launch) error {
	if l.NumArgs < 0 || l.NumArgs > driver.MaxArgs {
		return errs.New(gpuring.ErrInvalid, "a kernel takes 0 to %d arguments, not %d", driver.MaxArgs, l.NumArgs)
	}
	shape := C.gn_shape{
		function:     C.gn_function(l.Function),
		grid:         [3]C.uint{C.uint(l.Grid[0]), C.uint(l.Grid[1]), C.uint(l.Grid[2])},
		block:        [3]C.uint{C.uint(l.Block[0]), C.uint(l.Block[1]), C.uint(l.Block[2])},
		shared_bytes: C.uint(l.SharedBytes),
		num_args:     C.int(l.NumArgs),
	}
	at, raw := d.locate(s)
	return d.check(C.gn_launch(at, raw, shape, (*C.uint64_t)(&l.Args[0])))
}

func (d *device) BeginCapture(s driver.Stream, mode driver.CaptureMode) error {
	switch mode {
	case C.GN_MODE_GLOBAL, C.GN_MODE_THREAD_LOCAL, C.GN_MODE_RELAXED:
		if st := d.streams.find(s); st != nil && d.hip.checksCapture {
			return d.beginHIPCapture(st, C.gn_mode(mode))
		}
		at, raw := d.locate(s)
		return d.check(C.gn_capture_begin(at, raw, C.gn_mode(mode)))
	}
	return errs.New(gpuring.ErrInvalid, "unknown capture mode %d", mode)
}

func (d *device) EndCapture(s driver.Stream) (driver.Graph, error) {
	at, raw := d.locate(s)
	r := C.gn_capture_end(at, raw)
	return driver.Graph(r.value), d.check(r)
}

func (d *device) LaunchGraph(s driver.Stream, g driver.Graph) error {
	at, raw := d.locate(s)
	return d.check(C.gn_graph_launch(at, raw, C.gn_exec(g)))
}

func (d *device) DestroyGraph(g driver.Graph) error {
	return d.check(C.gn_graph_destroy(d.c, C.gn_exec(g)))
}
