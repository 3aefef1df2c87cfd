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
	derived
	every    time.Duration
	expected int64 // 0 if unknown
	ask      func() (bool, error)
	since    int64 // when waits last left 0; under mu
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
	p := &polled{ask: check, every: every, expected: expected}
	if err := p.init(l, p); err != nil {
		return l.Failed(err)
	}
	p.watch.unlimited, p.tally = false, &l.Waits[PolledWait]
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

// check does nothing, since the user's runs only on the loop, in Look.
func (*polled) check()    {}
func (*polled) unfollow() {}

func (p *polled) follow() error {
	if p.since = p.loop.Now(); p.expected > p.since {
		p.watch.Expect(p.expected)
	}
	p.watch.At(0)
	return nil
}

func (p *polled) Look(int64) {
	if over, _ := p.Known(0); over {
		return
	}
	done, err := false, errGoexit
	defer func() {
		if cause := recover(); cause != nil {
			p.loop.Panics.Add(1)
			err = errs.New(gpuring.ErrPanic, "a polled source panicked: %v\n%s", cause, debug.Stack())
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		if done || err != nil {
			p.finish(err)
		} else if p.waits > 0 {
			p.watch.At(p.nextCheck(p.loop.Now()))
		}
	}()
	done, err = p.ask()
}

var errGoexit = errs.New(gpuring.ErrPanic, "a polled source called runtime.Goexit")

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
