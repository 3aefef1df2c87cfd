package loop

import "sync"

// latch is the Source of one thing that ends once. Its ids mean nothing.
type latch struct {
	loop *Loop

	mu      sync.Mutex
	ended   bool
	result  error
	waiters List
}

// end gives the waiters the result, unless there is one already. It needs mu.
func (a *latch) end(result error) {
	if a.ended {
		return
	}
	a.ended, a.result = true, result
	var callbacks List
	for w := a.waiters.Pop(); w != nil; w = a.waiters.Pop() {
		callbacks.Settle(w, result)
	}
	a.loop.Run(&callbacks)
}

// Failed returns an Op that has ended with err.
func (l *Loop) Failed(err error) Op { return Op{src: &latch{loop: l, ended: true, result: err}} }

func (a *latch) Loop() *Loop { return a.loop }

func (a *latch) Predict(uint64) (int64, bool) { return 0, false }

func (a *latch) Poll(uint64) (bool, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ended, a.result
}

func (a *latch) Subscribe(_ uint64, w *Waiter) error {
	if a.loop.Naive() {
		return a.loop.Refusal()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		a.loop.Deliver(w, a.result)
	} else {
		a.waiters.Push(w)
	}
	return nil
}

func (a *latch) Unsubscribe(_ uint64, w *Waiter) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.ended {
		a.waiters.Remove(w)
	}
	return !a.ended
}
