// Package native implements driver.Driver on CUDA's driver API and on HIP.
//
// The vendor's library is opened with dlopen, so building needs a C compiler
// and no SDK. symbols.h lists every type, constant and symbol that is used.
package native

import (
	"os"
	"strconv"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// Vendor selects a driver.
type Vendor int

// The vendors.
const (
	CUDA Vendor = iota
	HIP
)

var vendors = [...]struct {
	name       string
	libraryEnv string
	sonames    []string
}{
	CUDA: {"cuda", "GPURING_CUDA_LIBRARY", []string{"libcuda.so.1"}},
	HIP:  {"hip", "GPURING_HIP_LIBRARY", []string{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}},
}

func (v Vendor) valid() bool { return v == CUDA || v == HIP }

// String returns "cuda" or "hip", as in driver.Info.
func (v Vendor) String() string {
	if !v.valid() {
		return "vendor " + strconv.Itoa(int(v))
	}
	return vendors[v].name
}

// Open opens a device. Any goroutine may call it, and several libraries may be
// open at once. An empty library means the one that GPURING_CUDA_LIBRARY or
// GPURING_HIP_LIBRARY names, or else the one that the program has loaded, or else
// the vendor's sonames.
//
// It fails with ErrNoDriver if the library cannot be loaded or started, as in a
// build without cgo, and with ErrNoDevice if there is no such ordinal.
func Open(v Vendor, library string, ordinal int) (driver.Driver, error) {
	named, err := v.named(library)
	if err != nil {
		return nil, err
	}
	return open(v, named, ordinal)
}

// Count returns the number of devices without making a context. It finds the
// library and fails as Open does, so no device at all is ErrNoDevice.
func Count(v Vendor, library string) (int, error) {
	named, err := v.named(library)
	if err != nil {
		return 0, err
	}
	return count(v, named)
}

// Current returns the ordinal of the calling thread's device in the usual library,
// or 0 if it has none. It makes no context.
func Current(v Vendor) int {
	named, err := v.named("")
	if err != nil {
		return 0
	}
	return current(v, named)
}

// Loaded reports whether the program has itself loaded the vendor's usual library.
func Loaded(v Vendor) bool {
	named, err := v.named("")
	return err == nil && loadedByProgram(v, named)
}

// named returns the library that the caller or the environment names, or "". Such
// a one has no fallback, which would hide a mistyped path.
func (v Vendor) named(library string) (string, error) {
	if !v.valid() {
		return "", errs.New(gpuring.ErrInvalid, "unknown %v", v)
	}
	if library = unquote(library); library == "" {
		library = unquote(os.Getenv(vendors[v].libraryEnv))
	}
	if strings.ContainsRune(library, 0) {
		return "", errs.New(gpuring.ErrInvalid, "library path %q contains a NUL byte", library)
	}
	return library, nil
}

// unquote drops the blanks and the quotes that env files leave round a value.
func unquote(text string) string {
	text = strings.TrimSpace(text)
	if n := len(text); n >= 2 && text[0] == text[n-1] && (text[0] == '"' || text[0] == '\'') {
		return strings.TrimSpace(text[1 : n-1])
	}
	return text
}
