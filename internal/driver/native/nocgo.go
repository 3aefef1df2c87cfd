//go:build !cgo

package native

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

func open(v Vendor, _ string, _ int) (driver.Driver, error) { return nil, needsCgo(v) }

func count(v Vendor, _ string) (int, error) { return 0, needsCgo(v) }

func current(Vendor, string) int { return 0 }

func loadedByProgram(Vendor, string) bool { return false }

// needsCgo also matches ErrUnsupported: no installation can help this build.
func needsCgo(v Vendor) error {
	return errs.New(gpuring.ErrNoDriver,
		"the %v driver needs cgo; build with CGO_ENABLED=1 and a C compiler (%w)", v, gpuring.ErrUnsupported)
}
