// Package dispatch submits a batch of GPU work so that the caller always knows
// who owns its memory.
//
// A participant is one request of a batch. A node is one named operation over
// participants, and its provider is the function that turns it into commands.
// Submit checks everything first, and then queues uploads, scratch
// initialisation, the commands and a mark. It fails in one of four ways:
//
//	error               code              the buffers are
//	RefusedError        ErrRefused        the caller's: nothing was queued
//	NotSubmittedError   ErrNotSubmitted   the caller's, with one Retry
//	IndeterminateError  ErrIndeterminate  the dispatcher's, until Settle
//	SubmittedError      ErrSubmitted      the GPU's, until the mark ends
//
// Any goroutine may call anything here, except the methods of an Encoder, which
// are for its provider alone.
package dispatch

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

var core = bridge.Into((*gpu.Device)(nil))

// Options configure a Dispatcher. The zero value is fine.
type Options struct {
	// OnHostTiming gets the times of each attempt, failed or not, on its caller
	// just before Submit returns. Without it the dispatcher reads no clock.
	OnHostTiming func(HostTiming)
}

// HostTiming is where one attempt spent the host's time. A stage that it did not
// reach has 0.
type HostTiming struct {
	Attempt  uint64
	Validate time.Duration // checking uploads, scratch and nodes
	Encode   time.Duration // in the providers
	Reserve  time.Duration // finding the graph, timing events and room for the mark
	Submit   time.Duration // queueing
	Arm      time.Duration // recording the mark
}

// Dispatcher submits batches to one stream.
type Dispatcher struct {
	stream   *gpu.Stream
	sink     func(HostTiming)
	now      func() int64
	attempts atomic.Uint64
	timer    timer

	// Submissions hold life for reading while they use a graph or an event.
	life     sync.RWMutex
	programs map[string]*Program // by fingerprint
	closed   bool

	mu        sync.Mutex
	spare     []*Encoder
	unsettled []*IndeterminateError
}

// Result is a submission that was queued whole.
type Result struct {
	Mark     gpu.Mark // ends when its work is done; each replay has its own
	Attempt  uint64   // counts the dispatcher's submissions, from 1
	RetryOf  uint64   // the attempt that this one repeats, or 0
	Replayed bool

	timed *timedRun
}

var errClosed = errs.New(gpuring.ErrClosed, "the dispatcher is closed")

// New returns a dispatcher for s, which stays the caller's and may carry other
// work too. A nil stream gives gpuring.ErrInvalid.
func New(s *gpu.Stream, o Options) (*Dispatcher, error) {
	if s == nil {
		return nil, invalid("the stream is nil")
	}
	return &Dispatcher{
		stream: s, sink: o.OnHostTiming, now: sys.Now,
		timer: timer{dev: s.Device()}, programs: map[string]*Program{},
	}, nil
}

// Submit queues sub, and does not wait for it. Its error is one of this
// package's four types, and wraps the cause. A stream that is capturing gives a
// RefusedError around gpuring.ErrCapturing, and its capture is left as it was.
func (d *Dispatcher) Submit(sub Submission) (Result, error) { return d.submit(&sub, 0) }

// stopwatch times the stages of an attempt, if it has a clock.
type stopwatch struct {
	now  func() int64
	last int64
	HostTiming
}

func (w *stopwatch) lap(stage *time.Duration) {
	if w.now != nil {
		now := w.now()
		*stage, w.last = time.Duration(now-w.last), now
	}
}

func (d *Dispatcher) submit(sub *Submission, retryOf uint64) (Result, error) {
	e := d.encoder()
	w := &e.watch
	if d.sink != nil {
		w.now, w.last = d.now, d.now()
	}
	w.Attempt = d.attempts.Add(1)
	r := Result{Attempt: w.Attempt, RetryOf: retryOf}
	err := d.run(e, sub, &r)
	timing := w.HostTiming
	d.recycle(e)
	if d.sink != nil {
		d.sink(timing)
	}
	return r, err
}

func (d *Dispatcher) run(e *Encoder, sub *Submission, r *Result) error {
	w := &e.watch
	refused := e.prepare(sub)
	if w.lap(&w.Validate); refused != nil {
		return refused
	}
	refused = e.encode(sub)
	if w.lap(&w.Encode); refused != nil {
		return refused
	}

	d.life.RLock()
	defer d.life.RUnlock()
	err := d.reserve(e, sub)
	if err == nil {
		e.after = sub.After
		r.Mark, err = core.Batch(d.stream, sub.Mark, e.queue)
	}
	if !e.reached {
		w.lap(&w.Reserve)
	} else if e.whole {
		w.lap(&w.Arm)
	}
	if err != nil {
		d.timer.discard(e.timed)
		return d.classify(e, sub, r.Attempt, err)
	}

	r.Replayed, r.timed = e.program != nil, e.timed
	if e.timed != nil {
		if err := d.timer.follow(e.timed, r.Mark); err != nil {
			return submitted(*r, err)
		}
	}
	return nil
}

// reserve needs life.
func (d *Dispatcher) reserve(e *Encoder, sub *Submission) (err error) {
	if d.closed {
		return errClosed
	}
	if err := d.checkOwners(e, sub); err != nil {
		return err
	}
	if sub.Policy != Eager && len(d.programs) > 0 {
		e.program = d.programs[string(e.fingerprint())]
	}
	if sub.Policy == Replay && e.program == nil {
		return invalid("the policy is Replay, and no captured program has these commands, arguments and participants")
	}
	if sub.Timed {
		e.timed, err = d.timer.begin(e)
	}
	return err
}

func (d *Dispatcher) encoder() *Encoder {
	d.mu.Lock()
	defer d.mu.Unlock()
	last := len(d.spare) - 1
	if last < 0 {
		return newEncoder(d.stream)
	}
	e := d.spare[last]
	d.spare = d.spare[:last]
	return e
}

func (d *Dispatcher) recycle(e *Encoder) {
	e.reset()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.spare = append(d.spare, e)
}

// Wait is Mark.Wait, with a failure given as a SubmittedError.
func (r Result) Wait(ctx context.Context) error {
	err := r.Mark.Wait(ctx)
	if err != nil && r.Mark != (gpu.Mark{}) {
		return submitted(r, err)
	}
	return err
}

// maxPrograms is the most programs that a dispatcher holds at once.
const maxPrograms = 4096

// Program is the commands of a submission's nodes, captured as a graph.
type Program struct {
	d        *Dispatcher
	key      string
	graph    *gpu.Graph
	commands []command // which also keep the kernels' addresses in key their own
}

// Capture runs the providers of sub, and keeps their commands as a graph without
// running them. A later submission matches if its nodes give the same commands,
// arguments and attribution. Dependencies, uploads and scratch fills are no part of
// a graph, so they may differ. Capturing a program again returns the same one.
//
// The stream is not used, so it may be busy or the default one. Every failure is
// a RefusedError, whose cause past 4,096 programs is gpuring.ErrLimit.
func (d *Dispatcher) Capture(sub Submission) (*Program, error) {
	e := d.encoder()
	defer d.recycle(e)
	refused := e.prepare(&sub)
	if refused == nil {
		refused = e.encode(&sub)
	}
	if refused != nil {
		return nil, refused
	}
	p, err := d.capture(e)
	if err != nil {
		return nil, refuse(BadContract, err)
	}
	return p, nil
}

func (d *Dispatcher) capture(e *Encoder) (*Program, error) {
	e.commands, e.preamble = slices.Delete(e.commands, 0, e.preamble), 0
	if len(e.commands) == 0 {
		return nil, invalid("the nodes give no command to capture")
	}
	p := &Program{d: d, key: string(e.fingerprint()), commands: slices.Clone(e.commands)}
	d.life.RLock()
	known, err := d.admit(p)
	d.life.RUnlock()
	if known != nil || err != nil {
		return known, err
	}

	// Building a graph is slow, so submissions go on meanwhile.
	side, err := d.stream.Device().NewStream()
	if err != nil {
		return nil, err
	}
	p.graph, err = side.Capture(func() error { return core.Submit(side, e.queue) })
	if err = errors.Join(err, side.Close()); err == nil {
		d.life.Lock()
		if known, err = d.admit(p); known == nil && err == nil {
			d.programs[p.key], known = p, p
		}
		d.life.Unlock()
	}
	if known != p && p.graph != nil {
		_ = p.graph.Close() // never launched; failing that, the device's Close destroys it
	}
	return known, err
}

// admit returns the program that equals p, or why p cannot be added. It needs life.
func (d *Dispatcher) admit(p *Program) (*Program, error) {
	switch known := d.programs[p.key]; {
	case d.closed:
		return nil, errClosed
	case known != nil || len(d.programs) < maxPrograms:
		return known, nil
	}
	return nil, errs.New(gpuring.ErrLimit, "the dispatcher has %d programs, which is the most: close one first", maxPrograms)
}

// Close forgets the program, and fails as gpu.Graph.Close does. Replays that are
// queued still run. Close a program before freeing the memory that it uses.
func (p *Program) Close() error {
	p.d.life.Lock()
	if p.d.programs[p.key] == p {
		delete(p.d.programs, p.key)
	}
	p.d.life.Unlock()
	return p.graph.Close()
}

// Close destroys the dispatcher's graphs and timing events, as closing the device
// also does, and returns what the driver said to that. Queued work still runs,
// and its marks and recoveries still serve. It may be called again.
func (d *Dispatcher) Close() error {
	d.life.Lock()
	programs := d.programs
	d.closed, d.programs = true, nil
	d.life.Unlock()
	err := d.timer.close()
	for _, p := range programs {
		err = errors.Join(err, p.graph.Close())
	}
	return err
}
