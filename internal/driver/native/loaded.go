package native

// #include "native.h"
import "C"

import (
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// One copy of a vendor's library knows nothing of another's work, and would call
// its default stream idle. So this file keeps track of the copies in the process.

type libraryKey struct {
	vendor Vendor
	handle unsafe.Pointer
}

var (
	librariesMu sync.Mutex
	libraries   = map[libraryKey]*library{}
	examined    = map[string]bool{} // the paths that theirLibraries has looked at
	lastScan    atomic.Pointer[scan]
	byPath      sync.Map // what loadPath has returned, so that it asks the loader once
)

type pathKey struct {
	vendor Vendor
	path   string
}

type scan struct {
	loads  C.ulonglong
	theirs []*library
}

// bind keeps a library that is opened again and again to one table. It needs librariesMu.
func bind(v Vendor, handle unsafe.Pointer, path string, theirs bool) *library {
	key := libraryKey{v, handle}
	if libraries[key] == nil {
		api := (*C.gn_api)(C.malloc(C.sizeof_gn_api))
		C.gn_bind(api, handle, C.int(v))
		libraries[key] = &library{vendor: v, api: api, path: path, theirs: theirs}
	}
	return libraries[key]
}

func isLoaded(path string) bool {
	cpath := C.CString(path)
	defer C.free(unsafe.Pointer(cpath))
	return C.gn_is_loaded(cpath) != 0
}

func loadPath(v Vendor, path string) (lib *library, why string) {
	if known, ok := byPath.Load(pathKey{v, path}); ok {
		return known.(*library), ""
	}
	cpath := C.CString(path)
	defer C.free(unsafe.Pointer(cpath))
	message := make([]C.char, len(path)+1024)
	librariesMu.Lock()
	defer librariesMu.Unlock()
	theirs := isLoaded(path)
	handle := C.gn_dlopen(cpath, &message[0], C.size_t(len(message)))
	if handle == nil {
		return nil, C.GoString(&message[0])
	}
	lib = bind(v, handle, path, theirs)
	byPath.Store(pathKey{v, path}, lib)
	return lib, ""
}

func loadedPaths() []string {
	for room := 1 << 16; ; {
		text := make([]byte, room)
		used := int(C.gn_loaded_paths((*C.char)(unsafe.Pointer(&text[0])), C.size_t(room)))
		if used <= room {
			return strings.FieldsFunc(string(text[:used]), func(r rune) bool { return r == 0 })
		}
		room = used
	}
}

// theirLibraries returns the vendors' libraries that the program has loaded, under
// any name, oldest first. It is quick unless a library was loaded since the last call.
func theirLibraries() []*library {
	next := scan{loads: C.gn_loads()}
	if last := lastScan.Load(); last != nil && last.loads == next.loads {
		return last.theirs
	}
	librariesMu.Lock()
	defer librariesMu.Unlock()
	if last := lastScan.Load(); last != nil {
		next.theirs = slices.Clone(last.theirs)
	}
	for _, path := range loadedPaths() {
		if examined[path] {
			continue
		}
		examined[path] = true
		cpath := C.CString(path)
		for _, v := range []Vendor{CUDA, HIP} {
			if handle := C.gn_open_if_driver(cpath, C.int(v)); handle != nil {
				if lib := bind(v, handle, path, true); lib.theirs {
					next.theirs = append(next.theirs, lib)
				}
			}
		}
		C.free(unsafe.Pointer(cpath))
	}
	lastScan.Store(&scan{next.loads, next.theirs})
	return next.theirs
}

// programsCopy returns the vendor's library that the program has loaded, or nil.
// One that gpuring was given by name serves only those who name it.
func programsCopy(v Vendor) *library {
	for _, lib := range theirLibraries() {
		if lib.vendor == v && !lib.named.Load() {
			return lib
		}
	}
	return nil
}

// checkSole refuses a raw handle if it may belong to another library than l: one
// that the program has loaded, that has devices, and that gpuring does not serve.
func (l *library) checkSole() error {
	if l.theirs && l.named.Load() {
		return nil
	}
	for _, other := range theirLibraries() {
		if other == l || other.opened.Load() || other.named.Load() || l.used.Load() && other.vendor != l.vendor {
			continue
		}
		if l.vendor == CUDA && C.gn_current(l.api, l.devices()).value != 0 { // this thread works with l
			return nil
		}
		if other.devices() > 0 {
			return errs.New(gpuring.ErrForeignStream,
				"the program has loaded the %v library %s, so the handle may not belong to the %v library %s that serves this device: "+
					"open the %[1]v device after the program's library is loaded, or set %[5]s to the one that it uses",
				other.vendor, other.path, l.vendor, l.path, vendors[other.vendor].libraryEnv)
		}
	}
	return nil
}

// devices asks once, since a library that finds none may search anew each time.
func (l *library) devices() C.int {
	l.counting.Do(func() { l.count = C.int(C.gn_count(l.api).value) })
	return l.count
}
