package poller

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/ring"
)

const (
	wakeToken = MaxToken + 1
	cancelBit = 1 << 63 // with a request's token, marks its cancel

	// maxCancels outlasts the kernel's 128 retries of one operation, and keeps
	// the loop from spinning on a disk read, which nothing can cancel.
	maxCancels = 200
)

type uring struct {
	table
	ring      *ring.Ring
	multishot bool
	woken     bool    // the eventfd was written, and no Wait has returned since
	count     [8]byte // for reading the eventfd; a local would be allocated under -race
}

func openURing(wakeFD int, o ring.Options, multishot bool) (Poller, error) {
	r, err := ring.New(o)
	if err != nil {
		return nil, err
	}
	p := &uring{table: newTable(wakeFD, r.Features()&ring.Futex != 0), ring: r, multishot: multishot}
	p.watchWake()
	if err = r.Enter(0, false); err == nil {
		err = p.reap()
	}
	if err != nil {
		_ = r.Close()
		return nil, errs.New(gpuring.ErrBackend, "io_uring cannot start: %w", err)
	}
	return p, nil
}

// watchWake polls the eventfd. A multishot poll fires at every write, whatever
// the counter holds, so a wake-up needs neither a read nor a new request.
func (p *uring) watchWake() {
	if p.multishot {
		p.ring.Push(wakeToken, ring.PollMultishot(p.wakeFD, unix.POLLIN))
	} else {
		p.ring.Push(wakeToken, ring.Poll(p.wakeFD, unix.POLLIN))
	}
}

func (p *uring) onWake(c ring.Completion) error {
	switch {
	case c.More:
		p.woken = true
		return nil
	case c.Result >= 0 || c.Result == failure(unix.ECANCELED):
		// The poll is over. The Wait that returns next answers the writes that
		// this read takes, and the new poll sees any later one.
		_, _ = unix.Read(p.wakeFD, p.count[:])
		p.woken = true
	case c.Result == failure(unix.EINVAL) && p.multishot:
		p.multishot = false
	default:
		return errs.New(gpuring.ErrIO, "watching the wake-up eventfd %d: %w", p.wakeFD, unix.Errno(-c.Result))
	}
	p.watchWake()
	return nil
}

func (p *uring) Submit(token uint64, r Request) { p.start(p.admit(token, r)) }

func (p *uring) start(q *request) {
	for q != nil && q.empty() {
		q = p.finish(q, access(q))
	}
	if q == nil {
		return
	}
	var op ring.Op
	switch {
	case q.screened:
		op = ring.Poll(q.screen, unix.POLLIN)
	case q.Kind == FutexWait:
		op = ring.FutexWait(q.Word, q.Expect, q.Shared)
	case q.polls():
		op = ring.Poll(q.FD, q.lane().events)
	case q.Kind == Read:
		op = ring.Read(q.FD, q.Buf)
	case q.Kind == Accept:
		op = ring.Accept(q.FD, acceptFlags)
	case q.notSocket:
		op = ring.Write(q.FD, q.Buf)
	default:
		// Left to wait for a half-closed socket, the kernel would block a worker on it.
		op = ring.Send(q.FD, q.Buf, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	if q.async && !q.polling {
		op = op.Async()
	}
	p.ring.Push(q.token, op)
}

// polls reports whether q's operation in the ring is a poll.
func (q *request) polls() bool { return q.polling || q.Kind == Readable || q.Kind == Writable }

// raiseScreen puts an epoll set between the ring and q's socket. The ring ends
// every poll once the peer has shut its sending side, though there may be no
// room to write; epoll reports only what it is asked for.
func (q *request) raiseScreen() bool {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return false // a false "ready" costs only another try
	}
	if unix.EpollCtl(fd, unix.EPOLL_CTL_ADD, q.FD, &unix.EpollEvent{Events: unix.EPOLLOUT}) != nil {
		_ = unix.Close(fd)
		return false
	}
	q.screen, q.screened = fd, true
	return true
}

// step takes the kernel's result for q, and finishes q or sends it round again.
func (p *uring) step(q *request, result int32) {
	if q.screened {
		_ = unix.Close(q.screen)
		q.screened = false
	}
	switch {
	case q.Kind == FutexWait:
		p.finish(q, result)
		return
	case q.polls() && result == unix.POLLRDHUP && q.lane().events == unix.POLLOUT && (q.cancelled || q.raiseScreen()):
	case q.Kind == Readable || q.Kind == Writable:
		p.start(p.finish(q, min(result, 0)))
		return
	case q.polling && result >= 0:
		q.polling = false
	case q.Kind == Write && !q.notSocket && result == failure(unix.ENOTSOCK):
		// A terminal takes no notice of the ring's request not to wait.
		kind := fileType(q.FD)
		q.notSocket, q.async = true, kind == unix.S_IFCHR
	case q.Kind == Write && !q.notSocket && again(result):
		q.polling = true
	case again(result) || result == -errRestart:
		// Some kernels honour O_NONBLOCK instead of waiting. A file that is
		// ready and still refuses, as one on disk may, needs a worker.
		q.polling, q.async, q.retried = true, q.async || q.retried, true
	default:
		p.start(p.finish(q, result))
		return
	}
	if q.cancelled {
		q = p.finish(q, failure(unix.ECANCELED))
	}
	p.start(q)
}

// errRestart is the kernel's ERESTARTSYS, which an interrupted worker can leak.
const errRestart = 512

func (p *uring) Cancel(token uint64) {
	p.sendCancel(p.cancel(token))
}

// sendCancel is repeated while it misses: the kernel does not find an operation
// that is between two tries, which may then wait for ever.
func (p *uring) sendCancel(q *request) {
	if q != nil && q.cancelled && q.cancels < maxCancels {
		q.cancels++
		p.ring.Push(cancelBit|q.token, ring.Cancel(q.token))
	}
}

func (p *uring) Wait(timeoutNs int64, handoff bool, out []Completion) ([]Completion, error) {
	if p.woken || len(p.done) > 0 {
		timeoutNs = 0
	}
	err := p.ring.Enter(time.Duration(timeoutNs), handoff)
	if err == nil {
		err = p.reap()
	}
	p.woken = false
	return p.deliver(out), err
}

func (p *uring) reap() error {
	for {
		c, ok := p.ring.Next()
		switch {
		case !ok:
			return nil
		case c.Token == wakeToken:
			if err := p.onWake(c); err != nil {
				return err
			}
		case c.Token&cancelBit == 0:
			p.step(p.byToken[c.Token], c.Result)
		case c.Result == failure(unix.ENOENT):
			p.sendCancel(p.byToken[c.Token&^cancelBit])
		}
	}
}

func (p *uring) Quiet() bool { return len(p.done) == 0 && p.ring.Quiet() }

func (p *uring) Close() error { return p.ring.Close() }
