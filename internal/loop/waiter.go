package loop

// Waiter is one subscription to a Source. Its maker owns it, except from a
// successful Subscribe until its result is delivered or Unsubscribe succeeds.
type Waiter struct {
	Fn func(error) // gets the result on the loop, if Ch is nil
	Ch chan error  // or this does, and must have room for it

	err        error
	next, prev *Waiter
	timer      *Timer // made by the first subscription to a time, and kept
	pooled     bool   // goes back to the pool once Fn has been taken from it
}

// List is a queue of waiters. The zero value is empty. A waiter is in at most
// one list.
type List struct{ head *Waiter }

// Empty reports whether q holds no waiter.
func (q *List) Empty() bool { return q.head == nil }

// Push adds w at the end.
func (q *List) Push(w *Waiter) {
	w.next, w.prev = w, w
	q.splice(&List{w})
}

// splice moves all of other to the end of q.
func (q *List) splice(other *List) {
	first := other.head
	other.head = nil
	switch {
	case first == nil:
	case q.head == nil:
		q.head = first
	default:
		last, tail := first.prev, q.head.prev
		tail.next, first.prev = first, tail
		last.next, q.head.prev = q.head, last
	}
}

// Remove takes out w, which must be in q.
func (q *List) Remove(w *Waiter) {
	if w.next == w {
		q.head = nil
	} else {
		w.prev.next, w.next.prev = w.next, w.prev
		if q.head == w {
			q.head = w.next
		}
	}
	w.next, w.prev = nil, nil
}

// Pop takes out the first waiter, or returns nil.
func (q *List) Pop() *Waiter {
	w := q.head
	if w != nil {
		q.Remove(w)
	}
	return w
}

// Settle gives w its result. A channel gets it at once. A callback joins q,
// which the caller then hands to Loop.Run.
func (q *List) Settle(w *Waiter, err error) {
	if w.Ch != nil {
		w.Ch <- err
		return
	}
	w.err = err
	q.Push(w)
}

// maxPooled bounds the memory that a burst of waits leaves behind.
const maxPooled = 1 << 17

// pool keeps waiters for reuse. A sync.Pool would lose them at each collection.
type pool struct {
	free  List
	count int
}

func (p *pool) get() *Waiter {
	if p.count == 0 {
		return new(Waiter)
	}
	p.count--
	w := p.free.head.prev // the warmest
	p.free.Remove(w)
	return w
}

func (p *pool) put(q *List, count int) {
	if p.count < maxPooled {
		p.free.splice(q)
		p.count += count
	}
	*q = List{}
}

// Borrow returns a waiter with an empty channel.
func (l *Loop) Borrow() *Waiter {
	l.mu.Lock()
	w := l.blockers.get()
	l.mu.Unlock()
	if w.Ch == nil {
		w.Ch = make(chan error, 1)
	}
	return w
}

// Return takes back a borrowed waiter, with its channel empty.
func (l *Loop) Return(w *Waiter) {
	var q List
	q.Push(w)
	l.mu.Lock()
	l.blockers.put(&q, 1)
	l.mu.Unlock()
}
