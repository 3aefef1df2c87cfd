package fill

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys/gstate"
	"github.com/gpuring/gpuring/reactor"
)

// Task is a task as it sees itself. Only the task may use it, on the goroutine
// that it was given on; others use its Handle.
type Task struct {
	exec      *Executor
	cause     atomic.Pointer[error] // why it should end
	goroutine atomic.Uintptr        // of its coroutine, while there is one

	// The loop's.
	state    state
	next     Next  // what the last slice asked for
	outcome  error // what the next slice is told
	behind   *Task // in a queue
	ticket   uint64
	heldAt   int64 // when its next slice was first held back, or 0
	lengths  lengths
	step     Step
	body     func(*Task) error
	resume   func() (struct{}, bool)
	suspend  func(struct{}) bool
	waiter   loop.Waiter
	awaited  *Task // the task whose handle it is parked on
	awaiters int32 // tasks parked on its handle
	ignored  uint8 // times it has gone on after being told of Close
	evicted  bool  // it was made to exit for that

	ending ending
	index  int // in Executor.tasks, under Executor.mu
}

type state uint8

const (
	unseen   state = iota // by the loop
	runnable              // queued or running
	parked                // its waiter is subscribed, or its result is on the way
	ended
)

// Step is one slice of a task that has no stack. It is called again and again,
// until it returns Done. err is what Task.Await or Task.Yield would have
// returned for the last step's request; at the first step it is Task.Err.
//
// A step may call t.Err and t.TimeLeft. One that panics or calls runtime.Goexit
// ends its task with gpuring.ErrPanic.
type Step func(t *Task, err error) Next

// Next is what a Step asks for. The zero value is Done(nil).
type Next struct {
	verb   verb
	op     reactor.Op
	result error
}

type verb uint8

const (
	finish verb = iota
	yield
	await
)

// Await asks for the next step once op has ended, as Task.Await does.
func Await(op reactor.Op) Next { return Next{verb: await, op: op} }

// WithoutCancel returns op in a form whose Await a cancellation does not end, so
// that a cancelled task can await its own clean-up. Close still ends it. It has this
// effect only on the Op that Await is given: wrap a Select, and not its cases.
func WithoutCancel(op reactor.Op) reactor.Op {
	src, id := awaitedIn(op)
	if src.Loop() == nil {
		return op
	}
	return reactor.Op(loop.NewOp(uncancelled{src}, id))
}

type uncancelled struct{ loop.Source }

// Unwrap lets Select and Op.Index see the source.
func (u uncancelled) Unwrap() loop.Source { return u.Source }

// awaitedIn returns the source that op really waits for.
func awaitedIn(op reactor.Op) (loop.Source, uint64) {
	src, id := loop.Op(op).Source()
	if u, ok := src.(uncancelled); ok {
		return u.Source, id
	}
	return src, id
}

// Yield asks for the next step as filler, as Task.Yield does.
func Yield() Next { return Next{verb: yield} }

// Done ends the task with a result.
func Done(result error) Next { return Next{result: result} }

var (
	errNotInTask = errs.New(gpuring.ErrInvalid, "Task.Await and Task.Yield work only on the task's own goroutine, while it runs: others use its Handle, and a Step returns fill.Await or fill.Yield")
	errLocked    = errs.New(gpuring.ErrInvalid, "a task cannot await, yield or end between runtime.LockOSThread and UnlockOSThread, or in a callback from C: it stays on one thread without them")
)

// Await parks the task until op has ended, and returns op's result. It ends the
// slice even if op has ended already, and the next one goes before filler.
//
// It fails as Yield does, and op then goes on; see [WithoutCancel]. It also fails
// with gpuring.ErrDeadlocked if op is a task that awaits this one, directly or
// through others, and with gpuring.ErrInvalid if op belongs to another reactor.
func (t *Task) Await(op reactor.Op) error {
	if err := t.maySwitch(); err != nil {
		return err
	}
	t.next.verb, t.next.op = await, op
	t.suspend(struct{}{})
	return t.resumed()
}

// Yield ends the slice, and the task goes on as filler.
//
// It fails with gpuring.ErrCancelled or gpuring.ErrClosed once the task should
// end. It fails with gpuring.ErrInvalid, without ending the slice, in a Step, on
// another goroutine, or while the task holds runtime.LockOSThread.
func (t *Task) Yield() error {
	if err := t.maySwitch(); err != nil {
		return err
	}
	t.next.verb = yield
	t.suspend(struct{}{})
	return t.resumed()
}

func (t *Task) maySwitch() error {
	switch {
	case t == nil || t.goroutine.Load() != gstate.Goroutine():
		return errNotInTask
	case !gstate.Pinned():
		return errLocked
	}
	return nil
}

// resumed begins a slice. The switch itself is left to the callers, since the
// processor mispredicts the return from each frame that was open across it.
func (t *Task) resumed() error {
	if t.ignored >= mostIgnored {
		t.ignored, t.evicted = 0, true // its deferred calls may await too
		runtime.Goexit()
	}
	return t.outcome
}

// Err returns nil, or gpuring.ErrCancelled or gpuring.ErrClosed once the task
// should end. Any goroutine may call it.
func (t *Task) Err() error {
	if t == nil {
		return errNotInTask
	}
	if cause := t.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// interruption is Err for the request that the task has made.
func (t *Task) interruption() error {
	cause := t.cause.Load()
	if cause == nil {
		return nil
	}
	src, _ := loop.Op(t.next.op).Source()
	if _, ok := src.(uncancelled); ok && cause == &errCancelled {
		return nil
	}
	return *cause
}

// TimeLeft returns how long this slice can go on without making anything late:
// until the next timer or predicted completion, and at most until the slice is
// 1 ms old. It is 0 if a task whose Op has ended is waiting, or if the caller is
// not the task.
//
// A task that asks is trusted to heed the answer: it is held back only for the
// part of its slices that comes before the first call.
func (t *Task) TimeLeft() time.Duration {
	if t == nil || t.exec == nil {
		return 0
	}
	s, g := &t.exec.sched, gstate.Goroutine()
	if g != t.goroutine.Load() && (g != s.goroutine.Load() || s.current != t) {
		return 0
	}
	return time.Duration(s.timeLeft())
}

// wake takes the result of the Op that the task is parked on.
func (t *Task) wake(result error) {
	if t.awaited != nil {
		t.awaited.awaiters--
		t.awaited = nil
	}
	t.state, t.outcome, t.next.op = runnable, result, reactor.Op{}
	t.exec.sched.woken.push(t)
}
