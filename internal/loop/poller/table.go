package poller

import (
	"math"

	"golang.org/x/sys/unix"
)

// request is a Request in flight.
type request struct {
	Request
	token      uint64
	prev, next *request // in its lane; next also links the free list

	polling   bool // waits for its descriptor to be ready
	cancelled bool
	notSocket bool
	async     bool // io_uring: goes to a kernel worker
	retried   bool // io_uring: has met EAGAIN
	screened  bool // io_uring: polls screen in place of FD
	screen    int
	cancels   int // io_uring: how many have been sent
}

// lane names one direction of one descriptor. Only a lane's oldest request is
// started, which keeps the order, and lets a write pass a waiting read.
type lane struct {
	fd     int32
	events uint32 // POLLIN or POLLOUT, which equal EPOLLIN and EPOLLOUT
}

func (q *request) lane() lane {
	if q.Kind == Write || q.Kind == Writable {
		return lane{int32(q.FD), unix.POLLOUT}
	}
	return lane{int32(q.FD), unix.POLLIN}
}

type ends struct{ first, last *request }

// table is the bookkeeping that both backends share. It remembers nothing about
// a descriptor that has no request, since its number may be reused.
type table struct {
	wakeFD  int
	futexes bool
	byToken map[uint64]*request
	lanes   map[lane]ends
	free    *request
	done    []Completion // not yet returned by Wait
}

func newTable(wakeFD int, futexes bool) table {
	return table{wakeFD: wakeFD, futexes: futexes, byToken: map[uint64]*request{}, lanes: map[lane]ends{}}
}

func (t *table) Futexes() bool { return t.futexes }

func failure(errno unix.Errno) int32 { return -int32(errno) }

// again reports whether a result only means "not yet".
func again(result int32) bool {
	return result == failure(unix.EAGAIN) || result == failure(unix.EINTR)
}

func (t *table) check(token uint64, r Request) unix.Errno {
	switch {
	case token > MaxToken || r.Kind > FutexWait:
		return unix.EINVAL
	case t.byToken[token] != nil:
		return unix.EEXIST
	case r.Kind != FutexWait:
		if r.FD < 0 || r.FD > math.MaxInt32 || r.FD == t.wakeFD {
			return unix.EBADF
		}
	case !t.futexes:
		return unix.EOPNOTSUPP
	case r.Word == nil:
		return unix.EFAULT
	}
	return 0
}

// admit records a request, and returns it if it is to be started now.
func (t *table) admit(token uint64, r Request) *request {
	if errno := t.check(token, r); errno != 0 {
		t.done = append(t.done, Completion{token, failure(errno)})
		return nil
	}
	q := t.free
	if q == nil {
		q = new(request)
	}
	t.free = q.next
	*q = request{Request: r, token: token}
	t.byToken[token] = q
	if r.Kind == FutexWait {
		return q
	}
	e := t.lanes[q.lane()]
	if e.first == nil {
		t.lanes[q.lane()] = ends{q, q}
		return q
	}
	q.prev, e.last.next = e.last, q
	t.lanes[q.lane()] = ends{e.first, q}
	return nil
}

// finish completes q, and returns the request whose turn that makes it, if any.
func (t *table) finish(q *request, result int32) (turn *request) {
	t.done = append(t.done, Completion{q.token, result})
	delete(t.byToken, q.token)
	if q.Kind != FutexWait {
		e := t.lanes[q.lane()]
		if q.prev == nil {
			e.first, turn = q.next, q.next
		} else {
			q.prev.next = q.next
		}
		if q.next == nil {
			e.last = q.prev
		} else {
			q.next.prev = q.prev
		}
		if e.first == nil {
			delete(t.lanes, q.lane())
		} else {
			t.lanes[q.lane()] = e
		}
	}
	*q = request{next: t.free}
	t.free = q
	return turn
}

// cancel ends a request that still waits for its turn. It returns one that has
// been started, which only the backend can end, and only the first time.
func (t *table) cancel(token uint64) *request {
	q := t.byToken[token]
	if q == nil || q.cancelled {
		return nil
	}
	if q.prev != nil {
		t.finish(q, failure(unix.ECANCELED))
		return nil
	}
	q.cancelled = true
	return q
}

func (t *table) deliver(out []Completion) []Completion {
	out = append(out, t.done...)
	t.done = t.done[:0]
	return out
}
