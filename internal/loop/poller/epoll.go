package poller

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/sys/slack"
)

type epoll struct {
	table
	fd     int
	pwait2 bool
	slack  slack.Divisor

	// The arguments of a sleep live here, on the heap, as sys.Block requires.
	events  [256]unix.EpollEvent
	timeout unix.Timespec
	self    unix.PollFd

	away     int // requests that are with a goroutine; see offload
	mu       sync.Mutex
	returned []Completion // their results, under mu
}

func openEpoll(wakeFD int, pwait2 bool) (Poller, error) {
	p := &epoll{table: newTable(wakeFD, false), pwait2: pwait2, slack: slack.OfThread()}
	err := p.open()
	if err == nil {
		return p, nil
	}
	_ = p.Close()
	remedy := "a sandbox may refuse it: allow epoll_create1, epoll_ctl, epoll_pwait and ppoll"
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.EMFILE, unix.ENFILE:
		remedy = "no file descriptor is left: raise the limit (ulimit -n, fs.file-max)"
	case unix.ENOMEM, unix.ENOSPC:
		remedy = "memory is short, or fs.epoll.max_user_watches is reached: raise it"
	case unix.EBADF:
		remedy = "the wake-up eventfd must be open"
	}
	return nil, errs.New(gpuring.ErrBackend, "epoll cannot start: %w; %s", err, remedy)
}

func (p *epoll) open() (err error) {
	if p.fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		p.fd = -1
		return os.NewSyscallError("epoll_create1", err)
	}
	// Probe while the set is empty, so that no wake-up is swallowed.
	if p.pwait2 {
		_, errno := p.sleep(1, false)
		p.pwait2 = errno == 0 || errno == unix.EINTR
	}
	for _, ns := range []int64{0, 1} {
		if _, errno := p.sleep(ns, false); errno != 0 && errno != unix.EINTR {
			return os.NewSyscallError("a trial wait", errno)
		}
	}
	// Every write to an eventfd is an edge, so it never needs to be read.
	wake := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(p.wakeFD)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, unix.EPOLL_CTL_ADD, p.wakeFD, &wake))
}

func (p *epoll) Submit(token uint64, r Request) {
	if q := p.admit(token, r); q != nil && p.advance(q) {
		p.watch(int32(r.FD))
	}
}

// advance serves a lane from q on, and reports whether it stopped at a request
// that needs its descriptor watched.
func (p *epoll) advance(q *request) bool {
	for q != nil {
		result, mayBlock := attempt(q)
		q.polling = !mayBlock && again(result)
		if mayBlock {
			p.offload(q, int(result))
		}
		if mayBlock || q.polling {
			return q.polling
		}
		q = p.finish(q, result)
	}
	return false
}

var directions = [...]uint32{unix.EPOLLIN, unix.EPOLLOUT}

// waiting returns the request that waits for fd in one direction, or nil.
func (p *epoll) waiting(fd int32, direction uint32) *request {
	if q := p.lanes[lane{fd, direction}].first; q != nil && q.polling {
		return q
	}
	return nil
}

// watch arms fd for the requests that wait for it. A registration fires once
// and then lies inert, so it does no harm if the user closes the descriptor,
// keeps a duplicate and reuses the number.
func (p *epoll) watch(fd int32) {
	for {
		event := unix.EpollEvent{Events: unix.EPOLLONESHOT, Fd: fd}
		var q *request
		for _, direction := range directions {
			if w := p.waiting(fd, direction); w != nil {
				q = w
				event.Events |= direction
			}
		}
		if q == nil {
			return
		}
		errno := p.control(unix.EPOLL_CTL_MOD, fd, &event)
		if errno == unix.ENOENT {
			errno = p.control(unix.EPOLL_CTL_ADD, fd, &event)
		}
		if errno == 0 {
			return
		}
		p.advance(p.finish(q, failure(errno)))
	}
}

func (p *epoll) control(op uintptr, fd int32, event *unix.EpollEvent) unix.Errno {
	_, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(p.fd), op, uintptr(fd), uintptr(unsafe.Pointer(event)), 0, 0)
	return errno
}

func (p *epoll) Cancel(token uint64) {
	q := p.cancel(token)
	if q == nil || !q.polling {
		return
	}
	fd := int32(q.FD)
	// Now, while the descriptor is sure to be open.
	_ = p.control(unix.EPOLL_CTL_DEL, fd, nil)
	p.advance(p.finish(q, failure(unix.ECANCELED)))
	p.watch(fd)
}

// offload makes a call that cannot be kept from blocking on a goroutine, as
// io_uring does on a kernel worker. A Cancel cannot interrupt it.
func (p *epoll) offload(q *request, size int) {
	p.away++
	token, r := q.token, q.Request
	r.Buf = r.Buf[:size]
	go func() {
		result := plain(&r)
		// The lock covers the write: once the result is seen, the eventfd may close.
		p.mu.Lock()
		defer p.mu.Unlock()
		p.returned = append(p.returned, Completion{token, result})
		one := uint64(1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(p.wakeFD), uintptr(unsafe.Pointer(&one)), 8)
	}()
}

func (p *epoll) collect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.returned {
		p.away--
		q := p.byToken[c.Token]
		fd := int32(q.FD)
		switch {
		case !again(c.Result):
			q = p.finish(q, c.Result)
		case q.cancelled:
			q = p.finish(q, failure(unix.ECANCELED))
		}
		if p.advance(q) {
			p.watch(fd)
		}
	}
	p.returned = p.returned[:0]
}

func (p *epoll) Wait(timeoutNs int64, handoff bool, out []Completion) ([]Completion, error) {
	if p.fd < 0 {
		return p.deliver(out), errs.New(gpuring.ErrClosed, "epoll is closed")
	}
	if len(p.done) > 0 {
		timeoutNs = 0
	}
	// A goroutine that was just started must not wait for this processor.
	n, errno := p.sleepExactly(timeoutNs, handoff || p.away > 0)
	if errno != 0 && errno != unix.EINTR {
		return p.deliver(out), errs.New(gpuring.ErrIO, "waiting on epoll: %w", errno)
	}
	for _, event := range p.events[:n] {
		if int(event.Fd) == p.wakeFD {
			continue
		}
		for _, direction := range directions {
			if event.Events&(direction|unix.EPOLLERR|unix.EPOLLHUP) != 0 {
				p.advance(p.waiting(event.Fd, direction))
			}
		}
		p.watch(event.Fd)
	}
	if p.away > 0 {
		p.collect()
	}
	return p.deliver(out), nil
}

// sleepExactly is sleep without the kernel's proportional slack.
func (p *epoll) sleepExactly(ns int64, handoff bool) (int, unix.Errno) {
	for {
		trimmed := p.slack.Trim(ns)
		if trimmed == ns {
			return p.sleep(ns, handoff)
		}
		start := sys.Now()
		n, errno := p.sleep(trimmed, handoff)
		if ns -= sys.Now() - start; n > 0 || errno != 0 || ns <= 0 {
			return n, errno
		}
	}
}

// sleep fills p.events, and returns how many there are.
func (p *epoll) sleep(ns int64, handoff bool) (int, unix.Errno) {
	trap, timeout := uintptr(unix.SYS_EPOLL_PWAIT), uintptr(0)
	switch {
	case ns < 0:
		timeout = ^uintptr(0)
	case ns == 0:
		handoff = false
	case p.pwait2:
		trap, timeout = unix.SYS_EPOLL_PWAIT2, p.timeoutArg(ns)
	default:
		// epoll_pwait counts in milliseconds, but an epoll descriptor can be polled.
		p.self = unix.PollFd{Fd: int32(p.fd), Events: unix.POLLIN}
		if n, errno := call(handoff, unix.SYS_PPOLL, uintptr(unsafe.Pointer(&p.self)), 1, p.timeoutArg(ns), 0); n == 0 {
			return 0, errno
		}
		handoff = false
	}
	return call(handoff, trap, uintptr(p.fd), uintptr(unsafe.Pointer(&p.events)), uintptr(len(p.events)), timeout)
}

func (p *epoll) timeoutArg(ns int64) uintptr {
	p.timeout = unix.Timespec{Sec: ns / 1e9, Nsec: ns % 1e9}
	return uintptr(unsafe.Pointer(&p.timeout))
}

func call(handoff bool, trap, a1, a2, a3, a4 uintptr) (int, unix.Errno) {
	var n uintptr
	var errno unix.Errno
	if handoff {
		n, _, errno = sys.Block(trap, a1, a2, a3, a4, 0, 0)
	} else {
		n, _, errno = syscall.Syscall6(trap, a1, a2, a3, a4, 0, 0)
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func (p *epoll) Quiet() bool { return len(p.done) == 0 && len(p.byToken) == 0 }

func (p *epoll) Close() error {
	if p.fd < 0 {
		return nil
	}
	err := unix.Close(p.fd)
	p.fd = -1
	if err != nil {
		return errs.New(gpuring.ErrIO, "closing epoll: %w", err)
	}
	return nil
}
