package wait

import "github.com/gpuring/gpuring/internal/sys"

// SteppedCaller is a blocked caller on a virtual clock, for the seeded simulation. It
// takes the same steps as await, but leaves it to its owner to block between them.
type SteppedCaller struct {
	*blockedCaller
	looks bool
}

// SeatCallers gives a group on a virtual reactor seats, which only stepped callers can use.
func (g *Group) SeatCallers(seats int, given bool) { g.Seats, g.seatsGiven = seats, given }

// BeginStepped returns nil if the mark has ended.
func (t *Track) BeginStepped(seq uint64, locked bool, done <-chan struct{}, deadline int64) (*SteppedCaller, error) {
	now := t.group.Loop.Now()
	t.habits.locked, t.habits.askedAt = locked, now
	c, looks, err := t.beginWait(seq, done, deadline, now)
	if c == nil {
		return nil, err
	}
	return &SteppedCaller{c, looks}, nil
}

// Step returns what the caller then blocks on, besides its context: a time, and a
// channel or an eventfd. With no time at all, it is ready to leave.
func (c *SteppedCaller) Step(now int64) (until int64, wake <-chan struct{}, fd int) {
	if c.looks {
		c.looks = false
		c.firstLook(now)
		return now, nil, -1
	}
	switch c.step(now) {
	case leave:
		return 0, nil, -1
	case park:
		return sys.Never, c.wake, -1
	case sleep:
		if until = c.dueAt(); until > now && c.seat.alarm.Set(until, c.dueAtFn) {
			return until, nil, c.seat.alarm.Waker.FD()
		}
	case yield:
	}
	return now, nil, -1
}

// Leave returns the mark's result, if it has one.
func (c *SteppedCaller) Leave() (ended bool, err error) {
	ended, _, err = c.leave()
	return ended, err
}
