package gpu

import (
	"cmp"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/plan"
)

// MarkOption is an optional argument of Mark and Sync: a *Point, Rows or Expect.
type MarkOption interface{ markOption() }

// Rows is the size of the batch that a mark covers. The plan "auto" learns how
// lengths depend on it, and estimates them for a size that it has not seen. It also chooses the
// plan's band, where there are several.
type Rows int

func (Rows) markOption() {}

// Expect is how long the work that a mark covers should take, up to 24 hours. 0 says
// nothing. The plan "auto" corrects a steady error in it, and goes by what it has
// seen itself for as long as that is better.
type Expect time.Duration

func (Expect) markOption() {}

// Point is a place in the program whose waits take a similar time. Lengths are
// learnt for each point, and for each band of its plan. The marks of a stream that
// name no point share one.
type Point struct {
	dev        *Device
	name       string
	tally      *wait.PointTally
	estimators []wait.Estimator // by band
	err        error
}

func (*Point) markOption() {}

// maxPointName bounds what the names of a device's points can hold.
const maxPointName = 256

func checkPointName(name string) error {
	if len(name) > maxPointName {
		return errs.New(gpuring.ErrLimit, "a point's name has %d bytes, and the most is %d", len(name), maxPointName)
	}
	return nil
}

func newPoint(d *Device, name string, p plan.Plan, tally *wait.PointTally) *Point {
	bands := p.Bands()
	point := &Point{dev: d, name: name, tally: tally, estimators: make([]wait.Estimator, len(bands))}
	for i, band := range bands {
		e := &point.estimators[i]
		e.Point, e.Band, e.Tally = name, band, tally
	}
	return point
}

// Point returns the point of that name, which it makes on first use, with the
// device's plan. Past 4,096 names, or 256 bytes of name, it returns a point
// whose Err is gpuring.ErrLimit.
func (d *Device) Point(name string) *Point {
	if err := checkPointName(name); err != nil {
		return &Point{err: err}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	p := d.points[name]
	if p == nil {
		if len(d.points) >= maxPoints {
			return &Point{err: errs.New(gpuring.ErrLimit, "point %q is refused: device %v has %d, which is the most", name, d, maxPoints)}
		}
		p = newPoint(d, name, d.options.Plan, d.tallyFor(name, true))
		d.points[name] = p
	}
	return p
}

// WithPlan returns a new point of the same name that waits by another plan,
// and has learnt nothing yet. Keep it: each call makes a new one.
func (p *Point) WithPlan(other plan.Plan) *Point {
	if p.err != nil {
		return p
	}
	return newPoint(p.dev, p.name, other, p.tally)
}

// Err returns why the point was refused, or nil. Mark fails with the same error.
func (p *Point) Err() error { return p.err }

var errPoint = errs.New(gpuring.ErrInvalid, "the point is nil, or belongs to another device")

// describe reads the optional arguments of Mark. Of two of a kind, the last counts.
func (s *Stream) describe(options []MarkOption) (none wait.Description, _ error) {
	estimators, rows, expect := s.point.estimators, 0, int64(0)
	for _, option := range options {
		switch o := option.(type) {
		case Rows:
			if rows = int(o); rows < 0 {
				return none, errs.New(gpuring.ErrInvalid, "a batch cannot have %d rows", rows)
			}
		case Expect:
			if expect = int64(o); expect < 0 || expect > predict.MaxExpect {
				return none, errs.New(gpuring.ErrInvalid, "work cannot be expected to take %v: give 0 to 24 hours", time.Duration(expect))
			}
		case *Point:
			if o != nil && o.err != nil {
				return none, o.err
			}
			if o == nil || o.dev != s.dev {
				return none, errPoint
			}
			estimators = o.estimators
		default:
			return none, errPoint
		}
	}
	band := len(estimators) - 1
	for band > 0 && rows < estimators[band].Band.MinRows {
		band--
	}
	return wait.Description{Estimator: &estimators[band], Told: cmp.Or(expect, -int64(rows))}, nil
}
