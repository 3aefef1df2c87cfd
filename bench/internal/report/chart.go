package report

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Chart is not written yet.
func Chart([]Row) ([]byte, error) {
	return nil, errs.New(gpuring.ErrUnsupported, "-svg is not written yet")
}
