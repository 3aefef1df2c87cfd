package registry

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/plan"
)

// Capabilities is a set of what a device can do.
type Capabilities uint

// The capabilities, as in gpu.Info.
const (
	Words Capabilities = 1 << iota
	Bells
	Graphs
	Timing
)

// String returns the set as in "words, graphs", or "none".
func (c Capabilities) String() string {
	var names []string
	for i, name := range [...]string{"words", "bells", "graphs", "timing"} {
		if c&(1<<i) != 0 {
			names, c = append(names, name), c&^(1<<i)
		}
	}
	switch {
	case c != 0:
		names = append(names, fmt.Sprintf("%#x", uint(c)))
	case names == nil:
		return "none"
	}
	return strings.Join(names, ", ")
}

// Spec describes an entry. Apply copies it.
type Spec struct {
	Device *gpu.Device
	Plans  map[string]plan.Plan // by the name of the point
	// Without hides capabilities of the device from placements and from Plans.
	Without Capabilities
}

// Entry is a device under a name. It never changes, and it stays the same
// pointer through every edit that is not about it, so it can be a map's key.
type Entry struct {
	name, key string
	dev       *gpu.Device
	can       Capabilities
	plans     map[string]plan.Plan
	points    map[string]*gpu.Point
}

func newEntry(name string, spec Spec) (*Entry, error) {
	key, err := keyOf(name)
	if err != nil {
		return nil, err
	}
	if spec.Device == nil {
		return nil, errs.New(gpuring.ErrInvalid, "entry %q has no device", name)
	}
	e := &Entry{name: name, key: key, dev: spec.Device, plans: map[string]plan.Plan{}, points: map[string]*gpu.Point{}}
	info := e.dev.Info()
	for c, has := range map[Capabilities]bool{Words: info.Words, Bells: info.Bells, Graphs: info.Graphs, Timing: info.Timing} {
		if has {
			e.can |= c &^ spec.Without
		}
	}
	for _, point := range slices.Sorted(maps.Keys(spec.Plans)) {
		if err := e.setPlan(point, spec.Plans[point]); err != nil {
			return nil, err
		}
	}
	return e, nil
}

// maxPlans is the most plans that an entry holds.
const maxPlans = 4096

var core = bridge.Into((*gpu.Device)(nil))

var parkNeeds = map[plan.Park]Capabilities{plan.Flag: Words, plan.Bell: Bells}

// setPlan is for an entry that is not published yet.
func (e *Entry) setPlan(name string, p plan.Plan) error {
	for _, band := range p.Bands() {
		if err := e.offers(parkNeeds[band.Park]); err != nil {
			return fmt.Errorf("plan %q: %w", p, err)
		}
	}
	point, err := core.NewPoint(e.dev, name, p)
	if err != nil {
		return err
	}
	if e.plans[name], e.points[name] = p, point; len(e.plans) > maxPlans {
		return errs.New(gpuring.ErrLimit, "the plan of point %q is refused: entry %q has %d, which is the most", name, e.name, maxPlans)
	}
	return nil
}

func (e *Entry) offers(needs Capabilities) error {
	if missing := needs &^ e.can; missing != 0 {
		return errs.New(gpuring.ErrNoCapability, "entry %q lacks %v", e.name, missing)
	}
	return nil
}

// Name returns the name as it was given to Add.
func (e *Entry) Name() string { return e.name }

// Device returns the device.
func (e *Entry) Device() *gpu.Device { return e.dev }

// Capabilities returns those of the device, less Spec.Without.
func (e *Entry) Capabilities() Capabilities { return e.can }

// Plans returns a copy of the plans, by the name of the point.
func (e *Entry) Plans() map[string]plan.Plan { return maps.Clone(e.plans) }

// Point returns the point to mark with: one that waits by the entry's plan of
// that name, or if there is none the device's own.
func (e *Entry) Point(name string) *gpu.Point {
	if p := e.points[name]; p != nil {
		return p
	}
	return e.dev.Point(name)
}
