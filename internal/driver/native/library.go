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
	"sync/atomic"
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
	path   string
	theirs bool // the program had loaded it before we came to it

	named  atomic.Bool // gpuring was told of it by name
	opened atomic.Bool // gpuring has opened a device on it
	used   atomic.Bool // it is theirs, and on CUDA had a context before that

	counting sync.Once
	count    C.int
}

// load returns the first of paths that is usable, or the reason for each. With
// none named, a copy that the program has loaded comes first.
func load(v Vendor, named string) (*library, error) {
	paths := []string{named}
	if named == "" {
		if lib := programsCopy(v); lib != nil {
			return lib, nil
		}
		paths = vendors[v].sonames
	}
	var reasons []string
	for _, path := range paths {
		lib, why := loadPath(v, path)
		if lib == nil {
			reasons = append(reasons, why)
			continue
		}
		if named != "" {
			lib.named.Store(true)
		}
		call := C.gn_first_missing(lib.api)
		if call < 0 {
			return lib, nil
		}
		reasons = append(reasons, fmt.Sprintf("%s has no %s, so it is too old or another library", path, lib.callName(call)))
	}
	return nil, errs.New(gpuring.ErrNoDriver, "cannot load the %v driver: %s (install it, or set %s to its path)",
		v, strings.Join(reasons, "; "), vendors[v].libraryEnv)
}

// start loads and initialises the driver, and counts its devices.
func start(v Vendor, named string) (*library, int, error) {
	lib, err := load(v, named)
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

func count(v Vendor, named string) (int, error) {
	_, n, err := start(v, named)
	return n, err
}

func current(v Vendor, named string) int {
	lib, err := load(v, named)
	if err != nil || lib.devices() < 2 {
		return 0
	}
	return max(int(C.gn_current(lib.api, lib.devices()).value)-1, 0)
}

func loadedByProgram(v Vendor, named string) bool {
	if named == "" {
		return programsCopy(v) != nil
	}
	if !isLoaded(named) {
		return false
	}
	lib, err := load(v, named)
	return err == nil && lib.theirs
}

func open(v Vendor, named string, ordinal int) (driver.Driver, error) {
	lib, n, err := start(v, named)
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= n {
		return nil, errs.New(gpuring.ErrNoDevice, "there is no %v device %d: the driver has %d, numbered from 0", v, ordinal, n)
	}
	if !lib.opened.Load() && (v == HIP || C.gn_has_context(lib.api, C.int(n)) != 0) {
		lib.used.Store(lib.theirs)
	}
	var (
		dev  C.gn_device
		info C.gn_info
	)
	if err := lib.check(C.gn_open(lib.api, C.int(ordinal), &dev, &info)); err != nil {
		return nil, err
	}
	lib.opened.Store(true)
	d := &device{library: lib, c: dev, info: describe(v, ordinal, &info), images: map[driver.Module]unsafe.Pointer{}}
	if v == HIP {
		d.hip.init(int(info.version))
		d.indirect.Store(true)
	}
	return d, nil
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
