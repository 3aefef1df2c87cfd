package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/readback"
)

// illegalAddress is in the first page, which is never mapped.
const illegalAddress = 8

// request is one generation: a row of a batch, or waiting to be one.
type request struct {
	ctx  context.Context // ends when the client has gone
	last uint32
	left int
	// tokens has room for the whole answer, so no client can hold up a step. It is
	// closed after the last token.
	tokens chan uint32
}

// engine batches requests on the streams of one device. A request joins a batch
// between two steps, and leaves it when it is finished or its client has gone.
type engine struct {
	config
	dev     *gpu.Device
	kernel  *gpu.Kernel
	decode  *gpu.Point
	workers []*worker

	steps, tokens, cancelled atomic.Uint64

	mu sync.Mutex
}

type phase int

const (
	idle      phase = iota
	gathering       // the batching window is open
	stepping
)

// worker is one stream and its batch.
type worker struct {
	*engine
	stream *gpu.Stream
	in     gpu.Buffer // pinned: the kernel reads each row's last token from here
	out    *readback.Readback[uint32]
	wake   func() error // opens the batching window, after which the steps begin

	// Under engine.mu.
	phase   phase
	waiting []*request
	load    int // rows and waiting requests

	// Only whoever runs the steps touches these.
	batch, landed []*request
	values        []uint32
}

func newEngine(dev *gpu.Device, c config) (*engine, error) {
	kernel, err := model.Load(dev)
	if err != nil {
		return nil, err
	}
	e := &engine{config: c, dev: dev, kernel: kernel, decode: dev.Point("decode").WithPlan(c.plan)}
	for range c.streams {
		w := &worker{engine: e}
		if w.stream, err = dev.NewStream(); err != nil {
			return nil, err
		}
		if w.in, err = dev.AllocHost(4 * c.rows); err != nil {
			return nil, err
		}
		if w.out, err = readback.New[uint32](dev, c.rows); err != nil {
			return nil, err
		}
		if c.mode == modeSync {
			w.runOnGoroutine()
		} else {
			w.runOnLoop()
		}
		e.workers = append(e.workers, w)
	}
	return e, nil
}

// runOnLoop makes the steps a chain of callbacks. One thread serves all streams,
// and launches the next step without waking any goroutine first.
func (w *worker) runOnLoop() {
	var step func(error)
	step = func(err error) {
		var launched bool
		if err == nil {
			launched, err = w.advance()
		}
		if launched {
			err = w.out.Mark().OnDone(step)
		}
		w.giveUpOn(err)
	}
	w.wake = func() error {
		_, err := w.dev.Reactor().AfterFunc(w.window, step)
		return err
	}
}

// giveUpOn makes any failure the device's. Every handler watches the device, so
// this one call answers all clients, and turns /healthz bad.
func (e *engine) giveUpOn(err error) {
	if err != nil && !errors.Is(err, gpuring.ErrClosed) {
		e.dev.Poison(err)
	}
}

// submit starts a generation, and returns its tokens. It fails at once if the
// device cannot serve, and with gpuring.ErrLimit if every queue is full.
func (e *engine) submit(ctx context.Context, prompt string, tokens int) (<-chan uint32, error) {
	if err := e.dev.Health().Err; err != nil {
		return nil, err
	}
	r := &request{ctx: ctx, last: model.Start(prompt), left: tokens, tokens: make(chan uint32, tokens)}

	e.mu.Lock()
	w := e.choose()
	if w.load >= e.rows+e.queue {
		e.mu.Unlock()
		return nil, fmt.Errorf("%w: the server is full, with %d requests", gpuring.ErrLimit, e.streams*(e.rows+e.queue))
	}
	w.load++
	w.waiting = append(w.waiting, r)
	wasIdle := w.phase == idle
	if wasIdle {
		w.phase = gathering
	}
	e.mu.Unlock()

	if wasIdle {
		e.giveUpOn(w.wake())
	}
	return r.tokens, nil
}

// choose returns a worker whose window is open and whose batch has room, or else
// the one with the least load. It needs e.mu.
func (e *engine) choose() *worker {
	best := e.workers[0]
	for _, w := range e.workers {
		if w.phase == gathering && w.load < e.rows {
			return w
		}
		if w.load < best.load {
			best = w
		}
	}
	return best
}

// inFlight returns how many requests are in a batch or waiting for one.
func (e *engine) inFlight() (n int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, w := range e.workers {
		n += w.load
	}
	return n
}

// advance takes the tokens of the step that has ended, if there was one, and
// launches the next, if any request needs it. It hands the tokens out last, so
// that the GPU is at work while the handlers are woken. It never blocks on a client.
func (w *worker) advance() (launched bool, err error) {
	if w.values, err = w.out.Values(w.values[:0]); err != nil {
		return false, err
	}
	for i, r := range w.batch {
		r.last = w.values[i]
		r.left--
	}
	w.tokens.Add(uint64(len(w.batch)))
	w.landed = append(w.landed[:0], w.batch...)

	if w.gather() {
		err = w.launch()
		launched = err == nil
	}

	for _, r := range w.landed {
		r.tokens <- r.last
		if r.left == 0 {
			close(r.tokens)
		}
	}
	clear(w.landed)
	return launched, err
}

// gather makes up the next batch. If that is empty it returns false, and the
// worker is idle until it is woken.
func (w *worker) gather() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.batch = slices.DeleteFunc(w.batch, w.over)
	w.waiting = slices.DeleteFunc(w.waiting, w.over)
	joining := min(len(w.waiting), w.rows-len(w.batch))
	w.batch = append(w.batch, w.waiting[:joining]...)
	w.waiting = slices.Delete(w.waiting, 0, joining)
	w.load = len(w.batch) + len(w.waiting)
	w.phase = stepping
	if w.load == 0 {
		w.phase = idle
	}
	return w.load > 0
}

// over reports whether r needs no more steps.
func (w *worker) over(r *request) bool {
	if r.left > 0 && r.ctx.Err() != nil {
		w.cancelled.Add(1)
		return true
	}
	return r.left == 0
}

// launch queues one step for the batch, and the readback of its tokens.
func (w *worker) launch() error {
	in := w.in.Bytes()
	for i, r := range w.batch {
		binary.NativeEndian.PutUint32(in[4*i:], r.last)
	}
	out := w.out.Buffer().Addr()
	if n := w.steps.Add(1); w.faultAfter > 0 && n == w.faultAfter+1 {
		out = illegalAddress
	}
	shape := gpu.Shape{Block: [3]int{len(w.batch)}}
	if err := w.stream.Launch(w.kernel, shape, w.in.Addr(), out, uint64(w.stepBase), uint64(w.stepRow)); err != nil {
		return err
	}
	// The rows choose the plan's band, and each band learns its own step length.
	begun, err := w.out.Begin(w.stream, w.decode, gpu.Rows(len(w.batch)))
	if err == nil && !begun {
		err = errors.New("a step was launched before the last one had landed")
	}
	return err
}
