package loop

import (
	"runtime/debug"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// With no interval given, a source is checked after a sixteenth of the time it
// has been awaited, or overdue, within these bounds.
const (
	leastCheck = 20 * time.Microsecond
	mostCheck  = 10 * time.Millisecond
)

// polled is the Source of a user's check.
type polled struct {
	Latch
	watch    Watch
	every    time.Duration
	expected int64 // 0 if unknown

	// Under mu.
	check func() (bool, error)
	waits int
	since int64 // when waits last left 0
}

// Polled returns the Op that ends when check says so. An expected time of 0 is
// unknown, and an interval of 0 grows with the wait's age.
func (l *Loop) Polled(check func() (bool, error), every time.Duration, expected int64) Op {
	switch {
	case check == nil:
		return l.Failed(errNilFunc)
	case every < 0:
		return l.Failed(errs.New(gpuring.ErrInvalid, "a source cannot be checked every %v", every))
	}
	p := &polled{Latch: Latch{loop: l}, check: check, every: every, expected: expected}
	if err := p.watch.Init(l, p); err != nil {
		return l.Failed(err)
	}
	return Op{src: p}
}

func (p *polled) Predict(uint64) (int64, bool) { return p.expected, p.expected != 0 }

// Poll asks for one check, so that a caller who only polls gets to the end too.
func (p *polled) Poll(uint64) (bool, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.over() && p.waits == 0 {
		p.watch.At(0)
	}
	return p.ended, p.result
}

// over reports whether p has ended, as it does with its loop. It needs mu.
func (p *polled) over() bool {
	if err := p.watch.hub.err(); err != nil {
		p.finish(err)
	}
	return p.ended
}

func (p *polled) Subscribe(_ uint64, w *Waiter) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.over() {
		p.loop.Deliver(w, p.result)
		return nil
	}
	if p.waits == 0 {
		if err := p.watch.Hold(); err != nil {
			return err
		}
		if p.since = p.loop.Now(); p.expected > p.since {
			p.watch.Expect(p.expected)
		}
		p.watch.At(0)
	}
	p.waits++
	p.waiters.Push(w)
	return nil
}

func (p *polled) Unsubscribe(_ uint64, w *Waiter) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ended {
		return false
	}
	p.waiters.Remove(w)
	if p.waits--; p.waits == 0 {
		p.watch.Release()
	}
	return true
}

func (p *polled) Fail(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.finish(err)
}

// finish needs mu.
func (p *polled) finish(result error) {
	if !p.ended {
		p.watch.Release()
		p.loop.Waits[PolledWait].Add(uint64(p.waits))
		p.check, p.waits = nil, 0
		p.end(result)
	}
}

func (p *polled) Look(int64) {
	p.mu.Lock()
	over, check := p.over(), p.check
	p.mu.Unlock()
	if over {
		return
	}
	returned := false
	defer func() {
		if cause := recover(); cause != nil {
			p.loop.Panics.Add(1)
			p.Fail(errs.New(gpuring.ErrPanic, "a polled source panicked: %v\n%s", cause, debug.Stack()))
		} else if !returned {
			p.Fail(errs.New(gpuring.ErrPanic, "a polled source called runtime.Goexit"))
		}
	}()
	done, err := check()
	returned = true

	p.mu.Lock()
	defer p.mu.Unlock()
	if done || err != nil {
		p.finish(err)
	} else if p.waits > 0 {
		p.watch.At(p.nextCheck(p.loop.Now()))
	}
}

func (p *polled) nextCheck(now int64) int64 {
	switch {
	case now < p.expected:
		return min(p.expected, sys.Add(now, max(p.every, mostCheck)))
	case p.every > 0:
		return sys.Add(now, p.every)
	}
	age := time.Duration(now - max(p.since, p.expected))
	return sys.Add(now, min(max(age/16, leastCheck), mostCheck))
}
