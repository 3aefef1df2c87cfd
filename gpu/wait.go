package gpu

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

// A query takes microseconds. While one is this old, callers that have promised
// to return keep out of the driver: Wait and WaitAny leave their marks to the
// loop, Sync marks from another goroutine, and Poll says that the work is pending.
const (
	waitDoubt = 5 * time.Millisecond
	pollDoubt = 250 * time.Millisecond
)

// enterQuery takes a slot of the gate for a query, unless the driver seems stuck.
func (d *Device) enterQuery(now int64, doubt time.Duration) (slot int, ok bool) {
	if d.gate.oldest(querySlots, now) >= min(doubt, d.options.StuckAfter) || d.gate.oldest(callSlots, now) >= d.options.StuckAfter {
		return 0, false
	}
	return d.gate.enter(querySlots, now)
}

func (s *Stream) poll(seq uint64) (ended bool, err error) { return s.glance(seq, pollDoubt) }

func (s *Stream) glance(seq uint64, doubt time.Duration) (ended bool, err error) {
	if ended, err = s.result(seq); ended {
		return ended, err
	}
	d := s.dev
	now := d.loop.Now()
	if slot, ok := d.enterQuery(now, doubt); ok {
		defer d.gate.leave(slot)
		var event driver.Event
		s.mu.Lock()
		if ended, _ = s.result(seq); !ended {
			event = s.slot(seq).event
		}
		s.mu.Unlock()
		if !ended && s.query(event) {
			s.finish(seq, now, nil)
		}
	}
	return s.result(seq)
}

// guest is a caller of Wait, as a desk knows it.
type guest struct {
	stream   *Stream
	waiter   *loop.Waiter
	done     <-chan struct{} // of its context
	deadline int64
}

func (g *guest) interruptedBy(then int64) bool {
	select {
	case <-g.done:
		return true
	default:
		return then >= g.deadline
	}
}

func (s *Stream) wait(ctx context.Context, seq uint64) error {
	if ended, err := s.result(seq); ended {
		return err
	}
	d := s.dev
	if d.loop.OnLoop() {
		if ended, err := s.poll(seq); ended {
			return err
		}
		return loop.ErrSelfWait
	}
	w := d.loop.Borrow()
	defer d.loop.Return(w)
	// The context may panic, so it is called only while nothing is subscribed or held.
	g := guest{s, w, ctx.Done(), sys.Never}
	if t, ok := ctx.Deadline(); ok {
		g.deadline = sys.At(t)
	}
	k, ended, err := s.join(seq, w)
	if ended {
		return err
	}

	var seat chan struct{}
	var interrupted bool
	if k != nil {
		defer func() { s.prompt.leftAt.Store(sys.Now()) }()
		if seat = k.seat; k.claim() {
			interrupted = k.sit(g)
		}
	}
	for !interrupted && len(w.Ch) == 0 {
		select {
		case err := <-w.Ch:
			return err
		case <-seat:
			interrupted = k.sit(g)
		case <-g.done:
			interrupted = true
		}
	}
	if interrupted && s.unsubscribe(seq, w) {
		return errs.Interrupted(cmp.Or(ctx.Err(), context.DeadlineExceeded))
	}
	return <-w.Ch
}

// join subscribes the caller of a Wait, and takes its first look. It returns the
// desk that serves it, or nil for the loop. A plan that blocks ends here.
func (s *Stream) join(seq uint64, w *loop.Waiter) (k *desk, ended bool, err error) {
	d := s.dev
	now := d.loop.Now()
	s.prompt.arrive(now)
	slot, inside := d.enterQuery(now, waitDoubt)
	s.mu.Lock()
	ended, err = s.result(seq)
	blocks := !ended && s.slot(seq).site.band.Park == plan.Block
	if ln := &s.lanes[deskLane]; !ended && !blocks && d.options.Seats > 0 && (inside || d.loop.Naive()) {
		if ln.waiters > 0 {
			k = ln.watch.desk
		} else if k, err = d.pickDesk(); err != nil {
			ended = d.loop.Naive()
		}
	}
	if ended || blocks {
		s.mu.Unlock()
		if inside {
			d.gate.leave(slot)
		}
		if blocks {
			err = s.block(seq, now)
		}
		return nil, true, err
	}

	on := &d.onLoop
	if w.Tag = loopLane; k != nil {
		on, w.Tag = &k.watch, deskLane
	}
	ln, fresh := &s.lanes[w.Tag], s.subscribe(seq, w, now, on)
	// Looking here saves waking the watch, but no earlier waiter may depend on it.
	own := fresh && inside && ln.waiters == 1
	if fresh && !own {
		on.schedule(ln, 0)
	}
	s.mu.Unlock()
	if own {
		ln.look(now, nil, false)
	}
	if inside {
		d.gate.leave(slot)
	}
	return k, false, nil
}

// block is the vendor's blocking wait.
func (s *Stream) block(seq uint64, began int64) error {
	d := s.dev
	if !d.gate.enterBlocker() {
		_, err := s.result(seq) // the gate closes only after every stream has failed
		return err
	}
	defer d.gate.leaveBlocker()
	s.mu.Lock()
	if ended, err := s.result(seq); ended {
		s.mu.Unlock()
		return err
	}
	t := s.seek(seq, began)
	event, site := t.event, t.site
	if s.blocking == nil {
		s.blocking = map[driver.Event]int{}
	}
	s.blocking[event]++
	s.mu.Unlock()

	// Some HIP runtimes refuse the call while any thread captures.
	err := d.driver.SyncEvent(event)
	for ; errors.Is(err, gpuring.ErrCapturing) && s.err() == nil; err = d.driver.SyncEvent(event) {
		time.Sleep(time.Millisecond)
	}
	if err != nil && !errors.Is(err, gpuring.ErrCapturing) {
		d.lose(err)
	}
	now := d.loop.Now()
	s.mu.Lock()
	if s.blocking[event]--; s.blocking[event] == 0 {
		delete(s.blocking, event)
	}
	s.mu.Unlock()
	s.finish(seq, now, nil)

	d.loop.Waits[loop.MarkWait].Add(1)
	if _, err := s.result(seq); err != nil {
		d.tally.failed.Add(1)
		return err
	}
	d.tally.served[deskLane].Add(1)
	d.tally.waited.Observe(now - began)
	d.report(&account{site, predict.Blocked(began, now)})
	return nil
}
