package simdriver

import (
	"container/heap"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
)

// Everything in this file runs under Driver.mu.

type opKind uint8

const (
	// These show only through queries, so they can be left until one comes.
	opWork  opKind = iota // lasts a
	opHold                // until ref, a *hold, is released
	opStamp               // notes the time for ref, an *event, if its position is still a

	// These must happen on time.
	opBusy   // lasts a, then stores Mix(c) at b
	opWord   // stores b at a, late by c
	opBell   // rings ref, a *bell, late by c
	opWait   // until ref, a *stream, has retired a operations
	opCopy   // c bytes from b to a
	opFill   // c bytes of b at a
	opRun    // calls ref, a func()
	opKernel // runs ref, a *launch
)

func (k opKind) urgent() bool { return k >= opBusy }

// op is one queued operation. It fits a 64-byte size class.
type op struct {
	next    *op
	queued  int64 // it cannot start earlier
	a, b, c uint64
	ref     any
	kind    opKind
}

type hold struct {
	released bool
	at       int64
}

// waiter is a stream or a goroutine that waits for another stream's progress.
type waiter struct {
	count  uint64
	stream *stream
	wake   chan struct{}
}

type stream struct {
	whole     atomic.Bool    // it takes only records, which stand for all streams
	handle    atomic.Uintptr // 0 once destroyed
	queued    atomic.Uint64  // operations ever queued; the slot's next owner counts on
	retired   atomic.Uint64  // and finished
	due       atomic.Int64   // when head takes its next step; Never if that is up to someone else
	capturing atomic.Bool
	waiting   atomic.Bool // head waits for another stream, so a query must move that one

	index      uint32
	uses       uintptr
	head, tail *op
	start      int64  // when head started
	steps      uint64 // that head has taken
	urgent     int    // operations in the queue
	waiters    []waiter
	heapPlace  int     // 1 + its index in engine.watched, or 0
	late       *stream // carries delayed signals
	captured   []op
	drafts     []draft     // of the kernel at head, until its function has returned
	held       []heldWrite // by that kernel
	read       []byte      // by the copy at head
}

type engine struct {
	watched    streamHeap // streams that must move on time, by due
	ready      []*stream  // those whose head is a Go function that can start
	spareOps   *op
	spareWakes []chan struct{}
}

type streamHeap []*stream

func (h streamHeap) Len() int           { return len(h) }
func (h streamHeap) Less(i, j int) bool { return h[i].due.Load() < h[j].due.Load() }

func (h streamHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].heapPlace, h[j].heapPlace = i+1, j+1
}

func (h *streamHeap) Push(s any) {
	*h = append(*h, s.(*stream))
	s.(*stream).heapPlace = len(*h)
}

func (h *streamHeap) Pop() any {
	s := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	s.heapPlace = 0
	return s
}

// schedule sets when s next moves, and keeps it watched while that matters.
func (d *Driver) schedule(s *stream, due int64) {
	if s.due.Load() != due {
		s.due.Store(due)
	}
	switch watch := due != sys.Never && (s.urgent > 0 || len(s.waiters) > 0); {
	case watch && s.heapPlace == 0:
		heap.Push(&d.watched, s)
	case watch:
		heap.Fix(&d.watched, s.heapPlace-1)
	case s.heapPlace != 0:
		heap.Remove(&d.watched, s.heapPlace-1)
	}
}

// push queues o, which does not start before at.
func (d *Driver) push(s *stream, o op, at int64) {
	node := d.spareOps
	if node == nil {
		node = new(op)
	}
	d.spareOps = node.next
	*node = o
	node.queued = at
	s.queued.Add(1)
	if o.kind.urgent() {
		s.urgent++
	}
	switch {
	case d.failure.Load() != nil: // it raced with the stop, and stays pending
	case s.head == nil:
		s.head, s.tail, s.start, s.steps = node, node, at, 0
		d.schedule(s, at)
	default:
		s.tail.next, s.tail = node, node
		d.schedule(s, s.due.Load())
	}
}

// advance moves the watched streams up to now, in the order of their steps.
func (d *Driver) advance(now int64) {
	for len(d.watched) > 0 && d.watched[0].due.Load() <= now {
		d.step(d.watched[0], now)
	}
}

// catchUp is advance for s as well, watched or not.
func (d *Driver) catchUp(s *stream, now int64) {
	d.advance(now)
	for s.due.Load() <= now && s.head != nil {
		d.step(s, now)
	}
}

// step moves the head of s, which is due. The step counts as taken when it was
// due, however late it is noticed, so lateness never adds up along a stream.
func (d *Driver) step(s *stream, now int64) {
	o, at := s.head, s.due.Load()
	first := s.steps == 0
	s.steps++
	switch o.kind {
	case opWork, opBusy:
		if first {
			d.schedule(s, after(at, o.a))
			return
		}
		if o.kind == opBusy {
			d.finishBusy(o.b, o.c)
		}
	case opHold:
		h := o.ref.(*hold)
		if !h.released {
			d.schedule(s, sys.Never)
			return
		}
		at = max(at, h.at)
	case opStamp:
		if e := o.ref.(*event); e.position.Load() == o.a {
			d.stamps[e] = at
		}
	case opWord, opBell:
		d.signal(s, o, at)
	case opWait:
		other := o.ref.(*stream)
		s.waiting.Store(other.retired.Load() < o.a)
		if s.waiting.Load() {
			d.schedule(s, sys.Never)
			d.await(other, waiter{count: o.a, stream: s})
			return
		}
	case opCopy, opFill:
		switch {
		case first && d.copyTime > 0:
			d.beginDelayed(s, o, at)
			return
		case o.kind == opCopy:
			d.finishCopy(s, o)
		default:
			fill(d.overwrite(o.a, o.c, 1), byte(o.b))
		}
	case opRun, opKernel:
		l, _ := o.ref.(*launch)
		if l != nil && l.kernel.step != nil {
			var finished bool
			if at, finished = l.kernel.step(d, s, &l.args, now); !finished && d.failure.Load() == nil {
				d.schedule(s, at)
				return
			}
		} else if first {
			d.schedule(s, sys.Never)
			d.ready = append(d.ready, s)
			return
		}
		d.releaseWrites(s)
	}
	if d.failure.Load() == nil {
		d.retire(s, at)
	}
}

func (d *Driver) retire(s *stream, at int64) {
	o := s.head
	s.head, s.steps = o.next, 0
	if o.kind.urgent() {
		s.urgent--
	}
	if l, ok := o.ref.(*launch); ok {
		d.spareLaunches = append(d.spareLaunches, l)
	}
	o.ref, o.next, d.spareOps = nil, d.spareOps, o

	// The count goes first: a query that finds the stream not due trusts it.
	count := s.retired.Add(1)
	if len(s.waiters) > 0 {
		s.waiters = slices.DeleteFunc(s.waiters, func(w waiter) bool {
			switch {
			case w.count > count:
				return false
			case w.stream != nil:
				d.schedule(w.stream, max(at, w.stream.start))
			default:
				w.wake <- struct{}{}
			}
			return true
		})
	}
	if s.head == nil {
		d.schedule(s, sys.Never)
		return
	}
	s.start = max(at, s.head.queued)
	d.schedule(s, s.start)
}

func (d *Driver) await(s *stream, w waiter) {
	s.waiters = append(s.waiters, w)
	d.schedule(s, s.due.Load())
}

// signal delivers a word or a bell, or leaves that to the stream's late twin,
// which keeps signals in order: a word never goes back to an older value.
func (d *Driver) signal(s *stream, o *op, at int64) {
	switch {
	case o.c > 0 || s.late != nil && s.late.head != nil:
		if s.late == nil {
			s.late = new(stream)
		}
		d.push(s.late, op{kind: o.kind, a: o.a, b: o.b, ref: o.ref}, after(at, o.c))
	case o.kind == opBell:
		o.ref.(*bell).ring()
	default:
		// A word is only a hint, so a bad address is a refusal and no fault.
		if mem := d.view(o.a, 8); mem != nil && o.a%8 == 0 {
			word(mem).Store(o.b)
		}
	}
}

// stop ends all work for good. Only a close, or the report of a silent loss,
// replaces an earlier failure.
func (d *Driver) stop(f failure) {
	if old := d.failure.Load(); old != nil && !f.closed {
		if !old.silent || f.silent {
			return
		}
		f.status, f.cause = old.status, old.cause
	}
	d.failure.Store(&f)
	for len(d.watched) > 0 {
		d.schedule(d.watched[0], sys.Never)
	}
	d.ready = nil
	for s := range d.streams.all {
		s.head, s.tail = nil, nil
		s.due.Store(sys.Never)
		if f.silent {
			continue
		}
		for _, w := range s.waiters {
			if w.wake != nil {
				w.wake <- struct{}{}
			}
		}
		s.waiters = nil
	}
}

// after returns at + ns. Work too long to count ends at Never.
func after(at int64, ns uint64) int64 {
	return sys.Add(at, time.Duration(min(ns, sys.Never)))
}
