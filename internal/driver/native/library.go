package native

/*
#cgo CFLAGS: -O2 -std=gnu11 -Wall -fvisibility=hidden
#cgo LDFLAGS: -ldl
#include "native.h"
*/
import "C"

import (
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// library is one loaded library. It is never unloaded: a driver keeps threads
// and exit handlers of its own.
type library struct {
	vendor Vendor
	api    *C.gn_api
}

type libraryKey struct {
	vendor Vendor
	handle unsafe.Pointer
}

// tables keeps a library that is opened again and again to one table.
var (
	tablesMu sync.Mutex
	tables   = map[libraryKey]*C.gn_api{}
)

// load returns the first of paths that is usable, or the reason for each.
func load(v Vendor, paths []string) (library, error) {
	var reasons []string
	for _, path := range paths {
		handle, why := dlopen(path)
		if handle == nil {
			reasons = append(reasons, why)
			continue
		}
		lib := library{v, bind(v, handle)}
		call := C.gn_first_missing(lib.api)
		if call < 0 {
			return lib, nil
		}
		reasons = append(reasons, fmt.Sprintf("%s has no %s, so it is too old or another library", path, lib.callName(call)))
	}
	return library{}, errs.New(gpuring.ErrNoDriver, "cannot load the %v driver: %s (install it, or set %s to its path)",
		v, strings.Join(reasons, "; "), vendors[v].libraryEnv)
}

func dlopen(path string) (handle unsafe.Pointer, why string) {
	cpath := C.CString(path)
	defer C.free(unsafe.Pointer(cpath))
	message := make([]C.char, len(path)+1024)
	handle = C.gn_dlopen(cpath, &message[0], C.size_t(len(message)))
	return handle, C.GoString(&message[0])
}

func bind(v Vendor, handle unsafe.Pointer) *C.gn_api {
	tablesMu.Lock()
	defer tablesMu.Unlock()
	key := libraryKey{v, handle}
	if tables[key] == nil {
		api := (*C.gn_api)(C.malloc(C.sizeof_gn_api))
		C.gn_bind(api, handle, C.int(v))
		tables[key] = api
	}
	return tables[key]
}

// start loads and initialises the driver, and counts its devices.
func start(v Vendor, paths []string) (library, int, error) {
	lib, err := load(v, paths)
	if err != nil {
		return lib, 0, err
	}
	switch r := C.gn_count(lib.api); {
	case r.status == C.GN_NO_DEVICE || r.status == C.GN_INVALID_DEVICE:
		return lib, 0, errs.New(gpuring.ErrNoDevice, "the %v driver finds no device: %w", v, lib.driverError(r))
	case r.status != C.GN_OK:
		return lib, 0, errs.New(gpuring.ErrNoDriver, "the %v driver cannot start: %w", v, lib.driverError(r))
	case r.value == 0:
		return lib, 0, errs.New(gpuring.ErrNoDevice, "the %v driver finds no device", v)
	default:
		return lib, int(r.value), nil
	}
}

func count(v Vendor, paths []string) (int, error) {
	_, n, err := start(v, paths)
	return n, err
}

func open(v Vendor, paths []string, ordinal int) (driver.Driver, error) {
	lib, n, err := start(v, paths)
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= n {
		return nil, errs.New(gpuring.ErrNoDevice, "there is no %v device %d: the driver has %d, numbered from 0", v, ordinal, n)
	}
	var (
		dev  C.gn_device
		info C.gn_info
	)
	if err := lib.check(C.gn_open(lib.api, C.int(ordinal), &dev, &info)); err != nil {
		return nil, err
	}
	return &device{library: lib, c: dev, info: describe(v, ordinal, &info), images: map[driver.Module]unsafe.Pointer{}}, nil
}

func describe(v Vendor, ordinal int, c *C.gn_info) driver.Info {
	info := driver.Info{
		Driver:   v.String(),
		Ordinal:  ordinal,
		Name:     C.GoString(&c.name[0]),
		Queues:   v.queues(),
		MaxMarks: v.maxMarks(),
		Words:    c.words != 0,
		Bells:    c.bells != 0,
		Graphs:   c.graphs != 0,
		Timing:   c.timing != 0,
	}
	if v == HIP {
		info.ID = C.GoString(&c.bus_id[0])
		info.Version = fmt.Sprintf("%d.%d.%d", c.version/10_000_000, c.version/100_000%100, c.version%100_000)
	} else {
		id := C.GoBytes(unsafe.Pointer(&c.uuid), C.sizeof_gn_uuid)
		info.ID = fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
		info.Version = fmt.Sprintf("%d.%d", c.version/1000, c.version%1000/10)
	}
	return info
}
