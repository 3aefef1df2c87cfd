package wait

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

// Group is what the tracks of one device share. Set its first fields, which are as
// in gpu.Options, and call Init.
type Group struct {
	Name                   string
	Loop                   *loop.Loop
	Seats, MaxMarks        int
	HardwarePark           bool
	RecordsQueue           bool // even a plain record takes a place in its stream's queue
	StallAfter, StuckAfter time.Duration
	OnReport               func(point string, r plan.Report)
	NewBell                func(eventFD int) (driver.Bell, error) // nil if there are none
	Awaited                func()                                 // is called, under a lock, as a wait begins

	Limiter Limiter
	Tally   Tally

	cpus        float64
	onLoop      pollSet
	sharedSeats seatGroup // for goroutines
	ownSeats    seatGroup // for callers that are locked to their threads
	seatsGiven  bool      // which then binds those too

	overdue atomic.Int32 // hand-overs whose callers have left without them
	aside   atomic.Int32 // helpers that make looks
	alone   atomic.Bool

	mu           sync.Mutex
	spareReports []*loopReport
}

// Tally counts a group's waits.
type Tally struct {
	Served            [2]atomic.Uint64 // on the loop, and by callers
	Cancelled, Failed atomic.Uint64
	Waited            loop.Meter
}

// Init makes the group ready for its loop to call Next, Expected and Look.
func (g *Group) Init() error {
	switch g.cpus, g.seatsGiven = sys.CPUs(), g.Seats != 0; {
	case g.Loop.Naive():
		g.Seats = MaxSeats
	case g.Loop.Virtual():
		g.Seats = -1
	case !g.seatsGiven && g.cpus < 4:
		g.Seats = 1
	case !g.seatsGiven:
		g.Seats = 2
	}
	g.Limiter.init()
	err := g.onLoop.init(g, &g.Loop.Alarm)
	if refusal := g.Loop.Refusal(); err != nil && errors.Is(refusal, gpuring.ErrClosed) {
		return refusal // its eventfd is gone
	}
	return err
}

// Next, Expected and Look are those of a loop.Part.
func (g *Group) Next() int64                { return g.onLoop.dueAt() }
func (g *Group) Expected(now int64) int64   { return g.onLoop.expected(now) }
func (g *Group) Look(now int64, eager bool) { g.onLoop.round(now, eager) }

// LeaveLoop stops the use of the loop's eventfd. It does not block.
func (g *Group) LeaveLoop() { g.onLoop.closeBell() }

// Close follows the failure of every track, and returns when no call is left in the driver.
func (g *Group) Close() {
	g.Limiter.close()
	for _, k := range g.allSeats() {
		k.close()
	}
}

// Slept returns how often and for how long blocked callers have slept.
func (g *Group) Slept() (wakeups uint64, asleep time.Duration) {
	for _, k := range g.allSeats() {
		wakeups, asleep = wakeups+k.alarm.Wakeups.Load(), asleep+time.Duration(k.alarm.Asleep.Load())
	}
	return wakeups, asleep
}

// Stuck returns an error if a driver call has taken too long.
func (g *Group) Stuck(now int64) error {
	if age := g.Limiter.Oldest(allSlots, now); age >= g.StuckAfter {
		return errs.New(gpuring.ErrStuck, "the driver of %v is stuck: a call has not returned for %v", g.Name, age.Round(time.Millisecond))
	}
	return nil
}

// Elsewhere runs fn on another goroutine, since its driver calls may block. On a
// virtual clock, which must stay deterministic, it runs fn at once.
func (g *Group) Elsewhere(fn func()) {
	if g.Loop.Virtual() {
		fn()
	} else {
		go fn()
	}
}

// Pop takes the top of a stack, if it has one.
func Pop[T any](stack *[]T) (top T, ok bool) {
	n := len(*stack)
	if n == 0 {
		return top, false
	}
	top, *stack = (*stack)[n-1], (*stack)[:n-1]
	return top, true
}
