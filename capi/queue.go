//go:build cgo

package main

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/wait"
)

// completion has the layout of gpuring_completion.
type completion struct {
	token uint64
	code  int32
	_     uint32
}

// queue turns the ends of marks into tokens behind an eventfd. That is written
// and read only under mu, and is readable exactly while a token is ready, so no
// wake-up is lost.
type queue struct {
	handle   uint64
	capacity int
	waker    *sys.Waker

	mu          sync.Mutex
	watches     map[uint64]*watch // by token, until drained; nil once closed
	first, last *watch            // those that are ready
	spare       *watch
}

func (*queue) kind() string { return "queue" }

type watch struct {
	waiter loop.Waiter
	track  *wait.Track
	seq    uint64
	result completion
	ready  bool
	next   *watch // among the ready or the spare
}

func newQueue(capacity int) (*queue, error) {
	waker, err := sys.NewWaker()
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "making a queue's eventfd: %w", err)
	}
	q := &queue{capacity: capacity, waker: waker, watches: map[uint64]*watch{}}
	publish(q, &q.handle)
	return q, nil
}

func (q *queue) watch(m mark, token uint64) error {
	s, err := find[*stream](m.stream)
	if err != nil {
		return err
	}
	track, err := s.track(m.sequence)
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.watches == nil:
		return badHandle(q, q.handle)
	case q.watches[token] != nil:
		return errs.New(gpuring.ErrInvalid, "token %d is in use until its completion is drained", token)
	case len(q.watches) >= q.capacity:
		return errs.New(gpuring.ErrLimit, "the queue holds %d tokens, which is its capacity: drain it first", q.capacity)
	}
	w := q.take()
	w.track, w.seq, w.result, w.ready = track, m.sequence, completion{token: token}, false
	if err := track.Subscribe(w.seq, &w.waiter); err != nil {
		return err
	}
	q.watches[token] = w
	return nil
}

func (q *queue) take() *watch {
	if w := q.spare; w != nil {
		q.spare = w.next
		return w
	}
	w := new(watch)
	w.waiter.Fn = func(err error) {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.complete(w, gpuring.CodeOf(err))
	}
	return w
}

// complete needs mu.
func (q *queue) complete(w *watch, code gpuring.Code) {
	if q.watches == nil {
		return
	}
	w.track, w.result.code, w.ready, w.next = nil, int32(code), true, nil
	if q.first == nil {
		q.first = w
		q.waker.Wake()
	} else {
		q.last.next = w
	}
	q.last = w
}

// withdraw reports whether it took w back before its result was on its way.
func (w *watch) withdraw() bool { return !w.ready && w.track.Unsubscribe(w.seq, &w.waiter) }

func (q *queue) cancel(token uint64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	w := q.watches[token]
	if w == nil {
		return errs.New(gpuring.ErrInvalid, "the queue has no token %d", token)
	}
	if w.withdraw() {
		q.complete(w, gpuring.ErrCancelled)
	}
	return nil
}

func (q *queue) drain(out []completion) (n int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.watches == nil {
		return 0, badHandle(q, q.handle)
	}
	for ; n < len(out) && q.first != nil; n++ {
		w := q.first
		out[n] = w.result
		delete(q.watches, w.result.token)
		q.first, w.next, q.spare = w.next, q.spare, w
	}
	if q.first != nil {
		q.waker.Wake() // a new edge
	} else if n > 0 {
		var count [8]byte
		_, _ = unix.Read(q.waker.FD(), count[:]) // fails only if the host has read it
	}
	return n, nil
}

func (q *queue) close() error {
	if err := withdraw(q, q.handle); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, w := range q.watches {
		w.withdraw()
	}
	q.watches, q.first, q.last, q.spare = nil, nil, nil, nil
	q.waker.Close()
	return nil
}
