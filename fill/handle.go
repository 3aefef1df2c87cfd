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
	return reactor.Op(loop.NewOp((*ending)(h), 0))
}

// Cancel asks the task to end, and does not wait for that. Its pending Await,
// and each later Await and Yield, fail with gpuring.ErrCancelled. The Op that it
// was awaiting goes on. Cancel does nothing to a task that has ended.
func (h *Handle) Cancel() {
	if h == nil || h.exec == nil {
		return
	}
	h.exec.mu.Lock()
	defer h.exec.mu.Unlock()
	if !h.settled && h.cause.CompareAndSwap(nil, &errCancelled) {
		h.exec.notify((*Task)(h))
	}
}

// settle gives the task's handle its result, unless it has one. It needs Executor.mu.
func (t *Task) settle(result error) {
	if t.settled {
		return
	}
	t.settled, t.result = true, result
	var callbacks loop.List
	for w := t.watchers.Pop(); w != nil; w = t.watchers.Pop() {
		callbacks.Settle(w, result)
	}
	t.exec.loop.Run(&callbacks)
}

// ending is a Task as a loop.Source, with one id.
type ending Task

func (t *ending) Loop() *loop.Loop { return t.exec.loop }

func (t *ending) Predict(uint64) (int64, bool) { return 0, false }

func (t *ending) Poll(uint64) (bool, error) {
	t.exec.mu.Lock()
	defer t.exec.mu.Unlock()
	return t.settled, t.result
}

func (t *ending) Subscribe(_ uint64, w *loop.Waiter) error {
	t.exec.mu.Lock()
	defer t.exec.mu.Unlock()
	if t.settled {
		t.exec.loop.Deliver(w, t.result)
	} else {
		t.watchers.Push(w)
	}
	return nil
}

func (t *ending) Unsubscribe(_ uint64, w *loop.Waiter) bool {
	t.exec.mu.Lock()
	defer t.exec.mu.Unlock()
	if !t.settled {
		t.watchers.Remove(w)
	}
	return !t.settled
}
