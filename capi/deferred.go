//go:build cgo

package main

import (
	"context"
	"maps"
	"sync"

	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
)

// deferred is a mark whose record is under way. It ends as the real one does, or
// with the failure of its record or its stream.
type deferred struct {
	hints    hints
	loop     *loop.Loop
	sequence uint64 // 0 until C is given it; under deferredMarks.mu

	mu       sync.Mutex
	resolved chan struct{} // closed once op and err are set
	op       loop.Op
	err      error
	waiters  map[*loop.Waiter]struct{} // nil once resolved
}

func (s *stream) newDeferred(hints hints) *deferred {
	d := &deferred{hints: hints, loop: loop.Of(s.owner.Reactor()), resolved: make(chan struct{}), waiters: map[*loop.Waiter]struct{}{}}
	go func() {
		select {
		case <-d.resolved:
		case <-core.Failed(s.Stream):
			d.resolve(loop.Op{}, core.Err(s.Stream))
		}
	}()
	return d
}

// resolve moves the waiters to the real mark. Only its first call counts.
func (d *deferred) resolve(op loop.Op, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.waiters == nil {
		return
	}
	d.op, d.err = op, err
	close(d.resolved)
	for w := range d.waiters {
		d.forward(w)
	}
	d.waiters = nil
}

// forward subscribes w to the outcome of a resolved mark.
func (d *deferred) forward(w *loop.Waiter) {
	err := d.err
	if err == nil {
		err = awaited{op: d.op}.subscribe(w)
	}
	if err != nil {
		d.loop.Deliver(w, err)
	}
}

// firstDeferred is the sequence number of a stream's first deferred mark, far from any
// real one. The Python package tells the two kinds apart by it.
const firstDeferred = 1 << 62

// deferredMarks are those that a stream has given to C, which may ask about one at any
// time. Those that ended well are all alike, so one real mark stands for them.
type deferredMarks struct {
	mu        sync.Mutex
	given     uint64
	kept      map[uint64]*deferred // by sequence number
	succeeded loop.Op
}

func (m *deferredMarks) number(d *deferred) uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d.sequence != 0 {
		return d.sequence
	}
	maps.DeleteFunc(m.kept, func(_ uint64, old *deferred) bool {
		done, err := awaited{deferred: old}.poll()
		if done = done && err == nil; done {
			m.succeeded = old.op
		}
		return done
	})
	if m.kept == nil {
		m.kept = map[uint64]*deferred{}
	}
	d.sequence = firstDeferred + m.given
	m.kept[d.sequence] = d
	m.given++
	return d.sequence
}

func (m *deferredMarks) find(seq uint64) (_ awaited, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return awaited{op: m.succeeded, deferred: m.kept[seq]}, seq-firstDeferred < m.given
}

// awaited is a mark of either kind.
type awaited struct {
	op       loop.Op
	deferred *deferred // if not nil, op is unused
}

func (a awaited) wait(ctx context.Context) error {
	d := a.deferred
	if d == nil {
		return a.op.Wait(ctx)
	}
	select {
	case <-d.resolved:
	case <-ctx.Done():
		if done, err := a.poll(); done {
			return err
		}
		return errs.Interrupted(ctx.Err())
	}
	if d.err != nil {
		return d.err
	}
	return d.op.Wait(ctx)
}

func (a awaited) poll() (done bool, err error) {
	op := a.op
	if d := a.deferred; d != nil {
		select {
		case <-d.resolved:
		default:
			return false, nil
		}
		if op = d.op; d.err != nil {
			return true, d.err
		}
	}
	source, seq := op.Source()
	return source.Poll(seq)
}

// subscribe and unsubscribe are those of a loop.Source, for a waiter with a function.
func (a awaited) subscribe(w *loop.Waiter) error {
	d := a.deferred
	if d == nil {
		source, seq := a.op.Source()
		return source.Subscribe(seq, w)
	}
	if d.loop.Naive() {
		return d.loop.Refusal()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.waiters == nil {
		d.forward(w)
	} else {
		d.waiters[w] = struct{}{}
	}
	return nil
}

func (a awaited) unsubscribe(w *loop.Waiter) bool {
	op := a.op
	if d := a.deferred; d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.waiters != nil {
			delete(d.waiters, w)
			return true
		}
		op = d.op
	}
	source, seq := op.Source()
	return source.Unsubscribe(seq, w)
}
