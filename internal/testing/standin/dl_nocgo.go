//go:build !cgo

package standin

import (
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

func dlopen(path string) (unsafe.Pointer, error) {
	return nil, errs.New(gpuring.ErrUnsupported, "loading %s needs cgo", path)
}

func dlsym(unsafe.Pointer, string) unsafe.Pointer { return nil }

func invoke(unsafe.Pointer, *[maxArgs]uintptr) int {
	panic("standin: no library can be open without cgo")
}
