package main

import (
	"errors"
	"slices"
	"time"

	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/readback"
	"github.com/gpuring/gpuring/reactor"
)

// illegalAddress is in the first page, which is never mapped.
const illegalAddress = 8

// depth is how many steps of a worker may be queued.
const depth = 2

// worker is one batch, and the streams that serve it.
type worker struct {
	*engine
	stream *gpu.Stream // for its kernels
	copies *gpu.Stream // for its readbacks
	out    *readback.Readback[uint32]
	wake   func() // tells of a new request

	// Under engine.mu.
	gathering bool // the batching window is open
	waiting   []*request
	load      int    // requests that have not had their last token
	arrived   uint32 // requests so far

	// Only whoever runs the steps touches these.
	slots          [depth]step // used in turn
	launched, read int         // steps so far
	batch          []*request  // the rows that need a further step
	seen           uint32      // arrived, when the batch was last made up
	values         []uint32
}

// step is a launch, and the memory that is its own until it has been read.
type step struct {
	pinned, in gpu.Buffer // its rows' inputs, on the host and the device
	offset     int        // of its half of worker.out, in tokens
	rows       []*request
	mark       gpu.Mark // of its readback
}

func (e *engine) newWorker() (w *worker, err error) {
	w = &worker{engine: e}
	if w.copies, err = e.dev.NewStream(); err != nil {
		return nil, err
	}
	if w.stream = w.copies; e.mode == modeReactor {
		if w.stream, err = e.dev.NewStream(); err != nil {
			return nil, err
		}
	}
	for i := range w.slots {
		s := &w.slots[i]
		s.offset = i * e.rows
		if s.pinned, err = e.dev.AllocHost(model.InputSize * e.rows); err != nil {
			return nil, err
		}
		if s.in, err = e.dev.Alloc(s.pinned.Len()); err != nil {
			return nil, err
		}
	}
	w.out, err = readback.NewDeep[uint32](e.dev, depth*e.rows, depth)
	return w, err
}

// runAsTask runs the steps on the reactor. One thread serves all the workers.
func (w *worker) runAsTask(tasks *fill.Executor) error {
	arrivals, err := w.dev.Reactor().Word(new(uint32))
	if err != nil {
		return err
	}
	w.wake = func() { arrivals.Add(1) }
	task, err := tasks.Go(func(t *fill.Task) (err error) {
		for err == nil {
			err = w.turn(t, arrivals)
		}
		return err
	})
	if err != nil {
		return err
	}
	return task.Op().OnDone(w.giveUpOn)
}

// turn waits for the next thing that the worker has to do, and does it.
func (w *worker) turn(t *fill.Task, arrivals *reactor.Word) error {
	r := w.dev.Reactor()
	if w.queued() == 0 {
		if err := t.Await(arrivals.Reach(w.seen + 1)); err != nil {
			return err
		}
		if err := t.Await(r.After(w.window)); err != nil {
			return err
		}
		return w.launch()
	}

	running := w.slots[w.read%depth].mark.Op()
	if w.queued() == depth {
		if err := t.Await(running); err != nil {
			return err
		}
		return w.land()
	}

	// The next step is queued while this one runs, but no sooner than need be, since a
	// request that misses it waits for another. With no rows for it, it takes a request.
	cue := arrivals.Reach(w.seen + 1)
	if w.wanted() {
		cue = r.After(halfOfWhatIsLeft(r, running))
	}
	first := r.Select(running, cue)
	if err := t.Await(first); err != nil {
		return err
	}
	err := w.launch() // before the handlers are woken, so that the GPU is at work meanwhile
	if first.Index() == 0 {
		err = errors.Join(err, w.land())
	}
	return err
}

func halfOfWhatIsLeft(r *reactor.Reactor, op reactor.Op) time.Duration {
	if end, known := op.Predicted(); known {
		return end.Sub(r.Now()) / 2
	}
	return 0
}

func (w *worker) queued() int { return w.launched - w.read }

// wanted reports whether any request needs another step.
func (w *worker) wanted() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.batch)+len(w.waiting) > 0
}

// gather makes up the next batch.
func (w *worker) gather() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.batch = slices.DeleteFunc(w.batch, w.drop)
	w.waiting = slices.DeleteFunc(w.waiting, w.drop)
	joining := min(len(w.waiting), w.rows-len(w.batch))
	w.batch = append(w.batch, w.waiting[:joining]...)
	w.waiting = slices.Delete(w.waiting, 0, joining)
	w.gathering, w.seen = false, w.arrived
}

// drop reports whether r's client has gone, and if so counts it out. It needs mu.
func (w *worker) drop(r *request) bool {
	gone := r.ctx.Err() != nil
	if gone {
		w.cancelled.Add(1)
		w.load--
	}
	return gone
}

// launch queues a step, if any request needs one: the upload of its inputs, its
// kernel and the readback of its tokens. It waits for none of them.
func (w *worker) launch() error {
	if w.gather(); len(w.batch) == 0 {
		return nil
	}
	s, before := &w.slots[w.launched%depth], &w.slots[(w.launched+depth-1)%depth]
	s.rows = append(s.rows, w.batch...)
	for i, r := range s.rows {
		// The step before may not have been read, so its tokens are taken on the device.
		r.input.Put(s.pinned.Bytes(), i)
		r.input = model.Continue(i)
		r.unlaunched--
	}
	w.batch = slices.DeleteFunc(w.batch, func(r *request) bool { return r.unlaunched == 0 })

	in, err := w.upload(s)
	if err != nil {
		return err
	}
	tokens := w.out.Buffer().Addr()
	previous, out := tokens+4*uint64(before.offset), tokens+4*uint64(s.offset)
	if n := w.steps.Add(1); w.faultAfter > 0 && n == w.faultAfter+1 {
		out = illegalAddress
	}
	shape := gpu.Shape{Block: [3]int{len(s.rows)}}
	if err := w.stream.Launch(w.kernel, shape, in.Addr(), previous, out, uint64(w.stepBase), uint64(w.stepRow)); err != nil {
		return err
	}
	if err := follow(w.copies, w.stream); err != nil {
		return err
	}
	// A step's length depends on its rows, so the wait is told how many there are.
	begun, err := w.out.Begin(w.copies, w.decode, gpu.Rows(len(s.rows)))
	if err == nil && !begun {
		err = errors.New("more steps were launched than the readback has room for")
	}
	s.mark = w.out.Mark()
	w.launched++
	return err
}

// upload returns where the kernel finds the inputs of s.
func (w *worker) upload(s *step) (gpu.Buffer, error) {
	if w.uploads == nil {
		return s.pinned, nil
	}
	if err := w.uploads.Copy(s.in, s.pinned); err != nil {
		return s.in, err
	}
	return s.in, follow(w.stream, w.uploads)
}

// follow makes what is queued on later from now on wait, on the device, for what
// has been queued on earlier.
func follow(later, earlier *gpu.Stream) error {
	if later == earlier {
		return nil
	}
	m, err := earlier.Mark()
	if err != nil {
		return err
	}
	return later.After(m)
}

// land hands out the tokens of the oldest step, which has ended. It never blocks on
// a client.
func (w *worker) land() (err error) {
	s := &w.slots[w.read%depth]
	if w.values, err = w.out.ValuesOf(s.mark, w.values[:0]); err != nil {
		return err
	}
	w.read++
	w.tokens.Add(uint64(len(s.rows)))
	w.mu.Lock()
	for _, r := range s.rows {
		if r.unsent--; r.unsent == 0 {
			w.load--
		}
	}
	w.mu.Unlock()
	for i, r := range s.rows {
		if r.tokens <- w.values[s.offset+i]; r.unsent == 0 {
			close(r.tokens)
		}
	}
	clear(s.rows)
	s.rows = s.rows[:0]
	return nil
}
