package standin

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

// Both supported ABIs give each of these a register or a stack word of its own, so a
// function that takes fewer, or narrower, integers and pointers ignores the rest.
static int invoke(void *fn, uintptr_t *a) {
  typedef uintptr_t w;
  return ((int (*)(w, w, w, w, w, w, w, w, w, w, w))fn)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}
*/
import "C"

import (
	"runtime"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

func dlopen(path string) (unsafe.Pointer, error) {
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	runtime.LockOSThread() // the message belongs to the thread
	defer runtime.UnlockOSThread()
	handle := C.dlopen(name, C.RTLD_NOW|C.RTLD_LOCAL)
	if handle == nil {
		return nil, errs.New(gpuring.ErrNoDriver, "%s", C.GoString(C.dlerror()))
	}
	return handle, nil
}

func dlsym(handle unsafe.Pointer, symbol string) unsafe.Pointer {
	name := C.CString(symbol)
	defer C.free(unsafe.Pointer(name))
	return C.dlsym(handle, name)
}

func invoke(fn unsafe.Pointer, args *[maxArgs]uintptr) int {
	return int(C.invoke(fn, (*C.uintptr_t)(unsafe.Pointer(args))))
}
