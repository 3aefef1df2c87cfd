package gpu

import (
	"cmp"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// Options configure a Device. The zero value is the best general setting.
type Options struct {
	// Plan is how marks are waited for, unless their Point has its own.
	Plan plan.Plan
	// OnReport gets the account of each watched mark, which is one that has been the
	// oldest awaited mark of its stream, and was looked at as such. If a caller is blocked
	// in Wait or Sync on that mark, it runs there, just before that call returns, and holds
	// up nobody else. Otherwise it runs on the loop, like any callback.
	OnReport func(point string, r plan.Report)

	// Seats is how many callers of Wait may sleep and spin on their own threads
	// at once; each also serves other callers. With a negative value the loop serves
	// them all. The default is 2, or 1 with under four cores, and besides those up to
	// 64 callers that are locked to their threads, as all from C and Python are.
	Seats int
	// EngineStreams is how many streams the process uses on this device besides
	// those of NewStream. Stating it makes long waits cheaper: until then, a device
	// with an adopted stream uses no host callback (a bell) under the auto plan, as
	// that could slow the engine's streams.
	EngineStreams int
	// HardwarePark makes the plan "flag" wait with UMWAIT, MWAITX or WFE where the
	// processor has one, and spin where not. It has not run on such hardware.
	HardwarePark bool

	// MaxMarks is the most marks pending on one stream. The default is also the
	// greatest value: Info.MaxMarks.
	MaxMarks int
	// StallAfter is how long an awaited stream may make no progress before Health
	// says so and the device is probed. The default is 10 s. On CUDA the probe needs a
	// spare stream, which NewStream or EngineStreams provides.
	StallAfter time.Duration
	// StallLimit, if set, poisons a device whose stream makes no progress so long.
	StallLimit time.Duration
	// StuckAfter is how long a driver call may take before Health says so. The
	// default is 10 s.
	StuckAfter time.Duration
}

// The fixed limits of one device. Past them a call fails with gpuring.ErrLimit.
const (
	maxStreams = 4096
	maxPoints  = 4096
)

// filled checks o and fills in its defaults.
func (o Options) filled(maxMarks int) (Options, error) {
	switch {
	case o.StallAfter < 0 || o.StallLimit < 0 || o.StuckAfter < 0 || o.EngineStreams < 0:
		return o, errs.New(gpuring.ErrInvalid, "StallAfter (%v), StallLimit (%v), StuckAfter (%v) and EngineStreams (%d) cannot be negative",
			o.StallAfter, o.StallLimit, o.StuckAfter, o.EngineStreams)
	case o.MaxMarks < 0 || o.MaxMarks > maxMarks:
		return o, errs.New(gpuring.ErrInvalid, "MaxMarks is %d, and this device takes 1 to %d", o.MaxMarks, maxMarks)
	case o.Seats > wait.MaxSeats:
		return o, errs.New(gpuring.ErrInvalid, "Seats is %d, and the most is %d", o.Seats, wait.MaxSeats)
	}
	o.MaxMarks = cmp.Or(o.MaxMarks, maxMarks)
	o.StallAfter = cmp.Or(o.StallAfter, 10*time.Second)
	o.StuckAfter = cmp.Or(o.StuckAfter, 10*time.Second)
	return o, nil
}
