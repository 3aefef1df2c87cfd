package nvidia

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <stdint.h>
// #include <stdlib.h>
// static int invoke(void *function, uintptr_t a, uintptr_t b, uintptr_t c) {
// 	return ((int (*)(uintptr_t, uintptr_t, uintptr_t))function)(a, b, c);
// }
import "C"

import "unsafe"

// library is nil if it could not be loaded.
type library struct{ handle unsafe.Pointer }

func open(name string) library {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return library{C.dlopen(text, C.RTLD_LAZY)}
}

// call returns a function's status, or -1 if there is no such function.
//
//go:uintptrescapes
func (l library) call(symbol string, a, b, c uintptr) int {
	if l.handle == nil {
		return -1
	}
	text := C.CString(symbol)
	defer C.free(unsafe.Pointer(text))
	function := C.dlsym(l.handle, text)
	if function == nil {
		return -1
	}
	return int(C.invoke(function, C.uintptr_t(a), C.uintptr_t(b), C.uintptr_t(c)))
}
