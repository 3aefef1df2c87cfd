package fill

import (
	"iter"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys/gstate"
)

// enter runs one slice of a task, and leaves its request in t.next. A task that
// crashes is ended here, since a step's Goexit never returns to the caller.
func (s *scheduler) enter(t *Task) {
	returned := false
	defer func() {
		if s.current = nil; !returned {
			if cause := recover(); cause != (loop.Exiting{}) {
				t.crashed(cause)
			}
			s.end(t, t.next.result)
		}
	}()
	s.current = t
	if t.step != nil {
		if g := gstate.Goroutine(); g != s.goroutine.Load() { // a Goexit changes it
			s.goroutine.Store(g)
		}
		t.next = t.step(t, t.outcome)
	} else {
		// A coroutine must always find the thread locked as it was when it was made,
		// whatever steps and callbacks have done meanwhile.
		if !gstate.Pinned() {
			gstate.Pin()
		}
		if t.resume == nil {
			t.resume, _ = iter.Pull(t.coroutine) // every coroutine is run to its end
		}
		t.resume()
	}
	returned = true
}

func (t *Task) coroutine(suspend func(struct{}) bool) {
	t.suspend = suspend
	t.goroutine.Store(gstate.Goroutine())
	returned := false
	defer func() {
		t.goroutine.Store(0)
		if !returned {
			t.crashed(recover())
		}
		if !gstate.Pinned() {
			gstate.Pin()
			if t.next.result == nil {
				t.next.result = errLocked
			}
		}
		if !returned {
			panic(loop.Exiting{})
		}
	}()
	t.next = Done(t.body(t))
	returned = true
}

// crashed makes a panic, or with no cause a Goexit, the task's result. It is
// called on the stack that crashed.
func (t *Task) crashed(cause any) {
	if cause == nil && t.evicted {
		t.next = Done(t.Err())
		return
	}
	if cause == nil {
		cause = "it called runtime.Goexit"
	}
	err := errs.New(gpuring.ErrPanic, "a task panicked: %v\n%s", cause, debug.Stack())
	t.next = Done(err)
	t.exec.tally.panics.Add(1)
	t.exec.loop.Panics.Add(1)
	t.exec.loop.Warn(err)
}

// carrier is the thread that runs the slices of a virtual reactor. Such a
// reactor runs on whichever thread advances it, and a coroutine cannot move.
type carrier struct {
	sched *scheduler
	tasks chan *Task
	done  chan struct{}
	free  int // slices of filler in a row that took no time
}

// After so many slices of filler that take no virtual time, each further one is
// given some, so that an Advance over endless filler ends soon.
const (
	mostFree   = 100
	freeCharge = 10 * time.Microsecond
)

func newCarrier(s *scheduler) *carrier {
	c := &carrier{sched: s, tasks: make(chan *Task), done: make(chan struct{})}
	go func() {
		gstate.Lock() // the thread ends with the goroutine
		loop.Persist(c.serve)
	}()
	return c
}

// serve is called again after a step's Goexit.
func (c *carrier) serve() {
	for t := range c.tasks {
		c.carry(t)
	}
}

func (c *carrier) carry(t *Task) {
	before := c.sched.loop.ActAs(unix.Gettid())
	defer func() {
		c.sched.loop.ActAs(before)
		c.done <- struct{}{}
	}()
	c.sched.enter(t)
}

func (c *carrier) enter(t *Task) {
	l := c.sched.loop
	began := l.Now()
	c.tasks <- t
	<-c.done
	if t.next.verb != yield || l.Now() != began {
		c.free = 0
	} else if c.free++; c.free > mostFree {
		_ = l.Advance(freeCharge) // fails only on a real loop
	}
}
