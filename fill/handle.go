package fill

import (
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

// Handle is a task as others see it. Any goroutine may use it, for ever.
type Handle Task

// Op returns the awaitable that ends with the task's result, after the task's
// deferred calls have run. If Close comes first it ends at once, with
// gpuring.ErrClosed. A nil Handle gives the zero Op.
func (h *Handle) Op() reactor.Op {
	if h == nil || h.exec == nil {
		return reactor.Op{}
	}
	return reactor.Op(loop.NewOp(&h.ending, 0))
}

// Cancel asks the task to end, and does not wait for that. Its pending Await,
// and each later Await and Yield, fail with gpuring.ErrCancelled. The Op that it
// was awaiting goes on. An Await of [WithoutCancel] is spared. Cancel does nothing
// to a task that has ended.
func (h *Handle) Cancel() {
	if h == nil || h.exec == nil {
		return
	}
	h.exec.mu.Lock()
	defer h.exec.mu.Unlock()
	if ended, _ := h.ending.Poll(0); !ended && h.cause.CompareAndSwap(nil, &errCancelled) {
		h.exec.notify((*Task)(h))
	}
}

// ending is a task's result as a loop.Source, which leads back to the task so
// that cycles can be found. It is ended under Executor.mu.
type ending struct {
	loop.Latch
	task *Task
}
