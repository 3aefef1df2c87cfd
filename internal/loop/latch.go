package loop

import "sync"

// Latch is the Source of one thing that ends once. Its ids mean nothing.
// The owner of a public type must not embed it, or its methods are public too.
type Latch struct {
	loop *Loop

	mu      sync.Mutex
	ended   bool
	result  error
	waiters List
}

// Init binds a to l.
func (a *Latch) Init(l *Loop) { a.loop = l }

// End gives the waiters the result, unless there is one already.
func (a *Latch) End(result error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.end(result)
}

// end is End for a caller that holds mu.
func (a *Latch) end(result error) {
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
func (l *Loop) Failed(err error) Op { return Op{src: &Latch{loop: l, ended: true, result: err}} }

// Loop implements Source.
func (a *Latch) Loop() *Loop { return a.loop }

// Predict implements Source.
func (a *Latch) Predict(uint64) (int64, bool) { return 0, false }

// Poll implements Source.
func (a *Latch) Poll(uint64) (bool, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.ended, a.result
}

// Subscribe implements Source.
func (a *Latch) Subscribe(_ uint64, w *Waiter) error {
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

// Unsubscribe implements Source.
func (a *Latch) Unsubscribe(_ uint64, w *Waiter) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.ended {
		a.waiters.Remove(w)
	}
	return !a.ended
}
