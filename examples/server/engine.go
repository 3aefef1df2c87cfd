package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
)

// request is one generation: a row of a batch, or waiting to be one.
type request struct {
	ctx   context.Context // ends when the client has gone
	input model.Input     // of its next step
	// The tokens for which no step is queued yet, and those not handed out yet.
	unlaunched, unsent int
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
	// uploads serves all workers. On a worker's own copy stream an upload would queue
	// behind the last readback, and so behind the kernel that it should overlap.
	uploads *gpu.Stream

	steps, tokens, cancelled atomic.Uint64

	mu sync.Mutex
}

func newEngine(dev *gpu.Device, c config) (*engine, error) {
	kernel, err := model.Load(dev)
	if err != nil {
		return nil, err
	}
	e := &engine{config: c, dev: dev, kernel: kernel, decode: dev.Point("decode").WithPlan(c.plan)}
	for range c.streams {
		w, err := e.newWorker()
		if err != nil {
			return nil, err
		}
		e.workers = append(e.workers, w)
	}
	if c.mode == modeSync {
		for _, w := range e.workers {
			w.runOnGoroutine()
		}
		return e, nil
	}

	if e.uploads, err = dev.NewStream(); err != nil {
		return nil, err
	}
	tasks, err := fill.New(dev.Reactor(), fill.Options{})
	if err != nil {
		return nil, err
	}
	for _, w := range e.workers {
		if err := w.runAsTask(tasks); err != nil {
			return nil, err
		}
	}
	return e, nil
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
	r := &request{ctx: ctx, input: model.Begin(model.Start(prompt)), unlaunched: tokens, unsent: tokens, tokens: make(chan uint32, tokens)}

	e.mu.Lock()
	w := e.choose()
	if w.load >= e.rows+e.queue {
		e.mu.Unlock()
		return nil, fmt.Errorf("%w: the server is full, with %d requests", gpuring.ErrLimit, e.streams*(e.rows+e.queue))
	}
	w.gathering = w.gathering || w.load == 0
	w.load++
	w.arrived++
	w.waiting = append(w.waiting, r)
	e.mu.Unlock()

	w.wake()
	return r.tokens, nil
}

// choose returns a worker whose window is open and whose batch has room, or else
// the one with the least load. It needs e.mu.
func (e *engine) choose() *worker {
	best := e.workers[0]
	for _, w := range e.workers {
		if w.gathering && w.load < e.rows {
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
