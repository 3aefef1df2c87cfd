// Package fill runs cooperative tasks on a reactor's thread, in the time that
// the thread would spend waiting.
//
// A task runs in slices: from one Await or Yield to the next. Nothing preempts
// it, so it keeps its slices short and never blocks. Tasks and the reactor's
// callbacks run one at a time, and need no locks between them.
//
// A task whose Op has ended runs first. Tasks that yielded are filler, and take
// turns when no such task is left. The executor learns how long each one's
// slices take, and holds back a slice that would run past a timer or a predicted
// completion. Neither rule starves a task.
package fill

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/reactor"
)

// Options configure an Executor. The zero value is the best general setting.
type Options struct {
	// IgnoreDeadlines runs filler whenever nothing is more urgent, even if its
	// slice will make a completion late.
	IgnoreDeadlines bool
	// MaxTasks is the most tasks that have not ended. The default is 262,144.
	MaxTasks int
}

// Executor runs tasks on one reactor. Any goroutine may call its methods, tasks
// and callbacks included, unless the method says otherwise.
//
// Its order holds among its own tasks. Executors that share a reactor take turns.
type Executor struct {
	loop     *loop.Loop
	maxTasks int
	origin   Stats         // the loop's figures when the executor was made
	done     chan struct{} // closed once it is closed and the last task has ended
	hasMail  atomic.Bool
	tally    tally

	mu      sync.Mutex
	refusal error   // why no task is accepted
	tasks   []*Task // that have not ended
	started uint64
	mail    []*Task // started or cancelled, and not yet seen by the loop

	sched scheduler
}

var (
	errClosed     = errs.New(gpuring.ErrClosed, "the executor is closed")
	errCancelled  = errs.New(gpuring.ErrCancelled, "the task was cancelled: %w", context.Canceled)
	errNilTask    = errs.New(gpuring.ErrInvalid, "the task's function is nil")
	errNoExecutor = errs.New(gpuring.ErrInvalid, "the executor is nil, or was not made by New")
)

// New makes an executor on r, which lasts until it or r is closed. It fails
// with gpuring.ErrInvalid for a nil reactor or a bad option, gpuring.ErrNoLoop
// on the naive backend, and gpuring.ErrClosed.
func New(r *reactor.Reactor, o Options) (*Executor, error) {
	l := loop.Of(r)
	switch {
	case l == nil:
		return nil, errs.New(gpuring.ErrInvalid, "the reactor is nil")
	case o.MaxTasks < 0:
		return nil, errs.New(gpuring.ErrInvalid, "MaxTasks (%d) cannot be negative", o.MaxTasks)
	}
	e := &Executor{loop: l, maxTasks: cmp.Or(o.MaxTasks, 1<<18), origin: loopStats(l), done: make(chan struct{})}
	e.sched.exec, e.sched.loop, e.sched.aware = e, l, !o.IgnoreDeadlines
	e.sched.virtual = l.Virtual()
	if err := l.Attach((*part)(e)); err != nil {
		return nil, err
	}
	if err := l.Send(func() { l.AddFiller(&e.sched) }); err != nil {
		l.Detach((*part)(e))
		return nil, err
	}
	return e, nil
}

// Go starts a task that reads as straight-line code, on a coroutine of its own.
// The task's result is what fn returns, or gpuring.ErrPanic if fn panics or
// calls runtime.Goexit.
//
// If Go succeeds fn is run, even if Cancel or Close comes first. Go fails with
// gpuring.ErrLimit past MaxTasks, gpuring.ErrClosed, or gpuring.ErrInvalid for
// a nil fn.
func (e *Executor) Go(fn func(t *Task) error) (*Handle, error) {
	if fn == nil {
		return nil, errNilTask
	}
	return e.start(&Task{body: fn})
}

// GoSteps starts a task that has no stack, for when there are very many. It is
// otherwise as Go.
func (e *Executor) GoSteps(step Step) (*Handle, error) {
	if step == nil {
		return nil, errNilTask
	}
	return e.start(&Task{step: step})
}

func (e *Executor) start(t *Task) (*Handle, error) {
	if e == nil || e.loop == nil {
		return nil, errNoExecutor
	}
	t.exec, t.waiter.Fn, t.ending.task = e, t.wake, t
	t.ending.Init(e.loop)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.refusal != nil:
		return nil, e.refusal
	case len(e.tasks) >= e.maxTasks:
		return nil, errs.New(gpuring.ErrLimit, "%d tasks have not ended, which is Options.MaxTasks", e.maxTasks)
	}
	t.index = len(e.tasks)
	e.tasks = append(e.tasks, t)
	e.started++
	e.notify(t)
	return (*Handle)(t), nil
}

// notify has the loop look at tasks. It needs mu.
func (e *Executor) notify(tasks ...*Task) {
	e.mail = append(e.mail, tasks...)
	e.hasMail.Store(true)
	e.loop.RingBy(0)
}

// Run starts fn as Go does, blocks until it has ended, and returns its result.
// If ctx ends first, Run cancels the task and fails at once, with
// gpuring.ErrCancelled or gpuring.ErrTimeout. In a task or callback of the same
// reactor it fails with gpuring.ErrSelfWait, and starts nothing.
func (e *Executor) Run(ctx context.Context, fn func(t *Task) error) error {
	switch {
	case e == nil || e.loop == nil:
		return errNoExecutor
	case ctx == nil:
		return loop.ErrNilContext
	case ctx.Err() != nil:
		return errs.Interrupted(ctx.Err())
	}
	if err := e.loop.MayBlock(); err != nil {
		return err
	}
	h, err := e.Go(fn)
	if err != nil {
		return err
	}
	defer h.Cancel()
	return h.Op().Wait(ctx)
}

// Close ends every task and leaves the reactor open. Closing the reactor does
// the same. Each handle that is pending gets gpuring.ErrClosed at once, and so
// does each Await and Yield from then on. A task that ignores 100 of those is
// ended as by runtime.Goexit, which runs its deferred calls.
//
// Close waits until the last task has ended. If ctx ends first it fails with
// gpuring.ErrTimeout or gpuring.ErrCancelled, and the ending goes on. It may be
// called again. From a task or callback it returns at once.
func (e *Executor) Close(ctx context.Context) error {
	switch {
	case e == nil || e.loop == nil:
		return errNoExecutor
	case ctx == nil:
		return loop.ErrNilContext
	}
	e.shut(errClosed)
	if e.loop.OnLoop() {
		return nil
	}
	if e.loop.Virtual() {
		go e.advanceUntilDone() // a task may outlast ctx
	}
	return loop.AwaitRelease(ctx, e.done, "executor")
}

func (e *Executor) advanceUntilDone() {
	for {
		select {
		case <-e.done:
			return
		default:
			_ = e.loop.Advance(0) // fails only on a real loop
		}
	}
}

// shut ends every handle. It needs nothing of the loop's thread, which may be stuck.
func (e *Executor) shut(cause error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.refusal != nil {
		return
	}
	e.refusal = cause
	for _, t := range e.tasks {
		t.cause.Store(&cause)
		t.ending.End(cause)
	}
	e.notify(e.tasks...)
}

// part is an Executor as a loop.Part, which it is only to hear of Close.
type part Executor

func (*part) Next() int64          { return sys.Never }
func (*part) Look(int64, bool)     {}
func (*part) Expected(int64) int64 { return sys.Never }

// Shut returns no channel, since the loop itself outlasts its fillers.
func (p *part) Shut() <-chan struct{} {
	(*Executor)(p).shut(p.loop.Refusal())
	return nil
}
