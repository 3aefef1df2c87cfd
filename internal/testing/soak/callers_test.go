package soak

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// This file is the scheduler of the simulation's blocked callers. It resumes one only
// for what would wake its goroutine or thread, in random order, and now and then late.

const (
	// stepsLate allows for the microsecond that each step of a caller takes here.
	stepsLate = 20 * us
	// loansLate allows for a seat that is lent to each of a world's streams in turn.
	loansLate = 12 * 500 * us
)

// caller is a goroutine inside Wait.
type caller struct {
	steps interface {
		Step(now int64) (until int64, wake <-chan struct{}, fd int)
		Leave() (ended bool, err error)
	}
	wait        *wait
	done        chan struct{}
	deadline    int64
	cancelledAt int64

	// What it is blocked on.
	until     int64
	wake      <-chan struct{}
	fd        int
	notBefore int64 // it is not scheduled until then
	led       bool
}

// comeback is an engine's goroutine between two waits.
type comeback struct {
	stream *stream
	at     int64
}

// callers is a world as a part of its loop, so that its callers run at exact times.
type callers world

func (w *world) block(x *wait) {
	c := &caller{wait: x, done: make(chan struct{}), deadline: sys.Never, cancelledAt: sys.Never, until: w.now(), fd: -1}
	if w.oneIn(8) {
		c.deadline = w.now() + int64(w.upTo(4*w.scale))
	}
	s := x.mark.stream
	_, seq := loop.Op(x.mark.Op()).Source()
	steps, err := core.Track(s.Stream).BeginStepped(seq, s.locked, c.done, c.deadline)
	if steps == nil {
		w.finish(x, err)
		return
	}
	w.seen[blocked]++
	c.steps, x.caller = steps, c
	var rest int64 // of the delay of a caller that may be this one's leader
	for _, other := range w.callers {
		if other.wait.mark.stream.dev == s.dev {
			rest = max(rest, other.notBefore-w.now())
		}
	}
	x.excused -= rest
	s.waits, w.callers = append(s.waits, x), append(w.callers, c)
}

func (c *caller) cancel(now int64) {
	if c.cancelledAt == sys.Never {
		c.cancelledAt = now
		close(c.done)
	}
}

// dueAt returns when the caller next runs.
func (c *caller) dueAt() int64 {
	select {
	case <-c.wake:
		c.until = 0
	default:
	}
	var count [8]byte
	if c.fd >= 0 && c.until != 0 {
		if n, _ := unix.Read(c.fd, count[:]); n > 0 {
			c.until = 0
		}
	}
	return max(min(c.until, c.deadline, c.cancelledAt), c.notBefore)
}

func (p *callers) Expected(int64) int64  { return sys.Never }
func (p *callers) Shut() <-chan struct{} { return nil }

func (p *callers) Next() int64 {
	next := int64(sys.Never)
	for _, c := range p.callers {
		next = min(next, c.dueAt())
	}
	for _, back := range p.comebacks {
		next = min(next, back.at)
	}
	return next
}

func (p *callers) Look(now int64, _ bool) {
	w := (*world)(p)
	if p.Next() > now {
		return
	}
	defer w.guard()
	due := slices.DeleteFunc(slices.Clone(w.callers), func(c *caller) bool { return c.dueAt() > now })
	w.rand.Shuffle(len(due), func(i, j int) { due[i], due[j] = due[j], due[i] })
	for _, c := range due {
		if c.wake != nil && w.oneIn(40) {
			delay := int64(w.upTo(2 * w.scale))
			c.notBefore, w.excused = now+delay, w.excused+delay
		} else {
			w.resume(c)
		}
	}
	backs := w.comebacks
	w.comebacks = nil
	for _, back := range backs {
		if back.at > now {
			w.comebacks = append(w.comebacks, back)
		} else if !w.closing {
			if m := w.submit(back.stream); m != nil && !m.blocks {
				w.block(w.begin(m))
			}
		}
	}
}

// resume has a caller take one step, and reports whether it has left.
func (w *world) resume(c *caller) (left bool) {
	now := w.now()
	if now >= c.deadline {
		c.cancel(now)
	}
	parked := c.wake != nil
	switch c.until, c.wake, c.fd = c.steps.Step(now); {
	case c.fd >= 0 && parked:
		w.seen[appointed]++
		c.led = true
	case c.fd >= 0:
		c.led = true
	case c.wake != nil && c.led:
		w.seen[lent]++
		c.led = false
	}
	if c.until != 0 {
		return false
	}
	w.callers = slices.DeleteFunc(w.callers, func(other *caller) bool { return other == c })
	ended, err := c.steps.Leave()
	if !ended {
		if err = gpuring.ErrCancelled; c.cancelledAt == sys.Never {
			w.violate("wait %d gave up, and nobody had cancelled it", c.wait.id)
		}
	}
	w.finish(c.wait, err)
	if err == nil && w.engines && !w.oneIn(15) {
		away := pick(w, 0, 0, 0, 0, 0, 0, w.upTo(w.scale/8+1), w.upTo(20*us))
		if w.oneIn(30) {
			away = w.upTo(time.Millisecond)
		}
		w.comebacks = append(w.comebacks, comeback{c.wait.mark.stream, now + int64(away)})
	}
	return true
}

// dismiss runs the callers of a device that has failed, since its Close waits for them.
func (w *world) dismiss(d *device) {
	for _, c := range slices.Clone(w.callers) {
		if c.wait.mark.stream.dev != d {
			continue
		}
		if c.notBefore = 0; c.dueAt() > w.now() {
			w.violate("no progress: nothing woke wait %d when its device closed", c.wait.id)
		}
		for steps := 1; !w.resume(c); steps++ {
			if steps == 2 { // the first may have been its first look
				panic("a caller stays on a closed device")
			}
		}
	}
}
