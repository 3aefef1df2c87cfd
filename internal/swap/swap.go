// Package swap passes a thread from one goroutine straight to another. Unlike a
// channel it goes round the scheduler, which would wake a spare thread each time.
//
// It rests on how iter.Pull is built: its coroutine is a place that always holds
// one goroutine, and next and yield, whoever calls them, both change places with
// that one.
package swap

import (
	"iter"

	"github.com/gpuring/gpuring/internal/sys/gstate"
)

// Allowed reports whether the caller may use New and Swap. It may not while it is
// locked to its thread, which would be a fatal error, nor on a release of Go that
// has not been checked.
func Allowed() bool { return gstate.Unlocked() }

// Cell holds one sleeping goroutine.
type Cell struct {
	next   func() (struct{}, bool)
	yield  func(struct{}) bool
	inNext bool
}

// New returns a cell that holds a new goroutine, about to call keeper. When keeper
// returns, the goroutine then in the cell resumes, and the cell is spent.
func New(keeper func()) *Cell {
	c := new(Cell)
	c.next, _ = iter.Pull(func(yield func(struct{}) bool) {
		c.yield = yield
		keeper()
	})
	return c
}

// Swap puts the caller in the cell, and resumes the goroutine that was there on the
// caller's thread. It returns once another has taken the caller's place. The next
// Swap must not begin before that goroutine has resumed: lock a mutex, and let it
// unlock that.
func (c *Cell) Swap() {
	if c.inNext = !c.inNext; c.inNext {
		c.next()
	} else {
		c.yield(struct{}{})
	}
}
