//go:build cgo

package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// caller is the context of a thread that blocks on a stream. It serves one call
// after another until it is cancelled, so a wait that ends well allocates nothing.
//
// Setting a Go timer can wake a thread, so the timer is not stopped after a call
// nor moved for the next. If it fires before the deadline of the call that it
// finds, it sets itself for that.
type caller struct {
	context.Context
	stop context.CancelCauseFunc

	// Under callers.mu.
	busy     bool
	deadline int64 // sys.Never if there is none
	timer    *time.Timer
	fires    int64 // sys.Never while the timer is spent
}

// Deadline lets a caller that sleeps on its own thread keep the time exactly.
func (c *caller) Deadline() (time.Time, bool) {
	if c.deadline == sys.Never {
		return time.Time{}, false
	}
	return sys.Time(c.deadline), true
}

// result tells a timeout from a cancel, which to the wait looked the same.
func (c *caller) result(err error) error {
	if err != nil && errors.Is(err, gpuring.ErrCancelled) {
		return errs.Interrupted(context.Cause(c.Context))
	}
	return err
}

// callers are the contexts of one stream: as many as have been in use at once.
type callers struct {
	mu  sync.Mutex
	all []*caller
}

// enter returns a context for one call, until leave. A negative timeout is none.
func (p *callers) enter(timeout time.Duration) *caller {
	deadline := int64(sys.Never)
	if timeout >= 0 {
		deadline = sys.Add(sys.Now(), timeout)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.all, func(c *caller) bool { return !c.busy })
	if i < 0 {
		c := &caller{fires: sys.Never}
		c.Context, c.stop = context.WithCancelCause(context.Background())
		i, p.all = len(p.all), append(p.all, c)
	}
	c := p.all[i]
	c.busy, c.deadline = true, deadline
	if deadline < c.fires {
		p.arm(c, timeout)
	}
	return c
}

func (p *callers) arm(c *caller, left time.Duration) {
	c.fires = c.deadline
	if c.timer == nil {
		c.timer = time.AfterFunc(left, func() { p.fire(c) })
	} else {
		c.timer.Reset(left)
	}
}

func (p *callers) fire(c *caller) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c.fires = sys.Never
	if !c.busy || c.deadline == sys.Never {
		return
	}
	if left := c.deadline - sys.Now(); left > 0 {
		p.arm(c, time.Duration(left))
	} else {
		c.stop(context.DeadlineExceeded)
	}
}

func (p *callers) leave(c *caller) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.busy = false; c.Err() != nil {
		if c.timer != nil {
			c.timer.Stop()
		}
		p.all = slices.DeleteFunc(p.all, func(other *caller) bool { return other == c })
	}
}

// cancel ends the calls that are under way.
func (p *callers) cancel() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.all {
		if c.busy {
			c.stop(context.Canceled)
		}
	}
}
