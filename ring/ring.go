// Package ring is a small io_uring binding for an event loop on one thread:
// setup, probing and the two queues, with no policy.
//
// Push queues operations, Enter submits them and sleeps, and Next collects the
// completions. A full submission queue, an overflowing completion queue and
// signals need no handling by the caller, and lose nothing.
package ring

import (
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/sys/slack"
)

const (
	// longSleep is the shortest sleep that is kept out of the iowait figure on
	// a kernel without NoIOWait. Doing so costs a second system call on waking.
	longSleep = time.Millisecond

	// burst is the number of completions from one Enter that suggests more.
	// Since Linux 6.13 one call runs only about 20 items of deferred work, and
	// may clear the flag that announces the rest.
	burst = 8
)

// Ring is an io_uring instance. It belongs to the thread that called New.
type Ring struct {
	fd       int // -1 once closed
	features Feature
	maps     [2][]byte
	slack    slack.Divisor

	sqHead, sqTail, sqFlags *uint32
	cqHead, cqTail          *uint32
	sqes                    []sqe
	cqes                    []cqe

	tail    uint32          // *sqTail, plus what is not yet published
	times   []unix.Timespec // the arguments of Timeout, by slot
	backlog []Op            // pushed while the queue was full, oldest first
	inBurst bool

	// The arguments of a sleep live here, on the heap, as sys.Block requires.
	arg     waitArg
	timeout unix.Timespec
	poll    unix.PollFd
}

// Completion is a result of an operation.
type Completion struct {
	Token  uint64 // as given to Push
	Result int32  // a negated errno on failure
	More   bool   // the operation goes on, and will complete again
}

// Push queues op for the next Enter, without a system call. Operations are
// submitted in the order pushed, but may complete in any. It cannot fail; after
// Close it does nothing. Only the ring's thread may call it.
func (r *Ring) Push(token uint64, op Op) {
	op.entry.userData = token
	switch {
	case r.fd < 0:
	case len(r.backlog) > 0 || r.full():
		r.backlog = append(r.backlog, op)
	default:
		r.place(&op)
	}
}

func (r *Ring) unsubmitted() uint32 { return r.tail - atomic.LoadUint32(r.sqHead) }
func (r *Ring) full() bool          { return int(r.unsubmitted()) == len(r.sqes) }
func (r *Ring) ready() uint32       { return atomic.LoadUint32(r.cqTail) - *r.cqHead }

// Next takes the oldest completion, without a system call, or reports that none
// is ready. Those that overflowed the queue become ready in later Enters. Only
// the ring's thread may call it.
func (r *Ring) Next() (Completion, bool) {
	if r.fd < 0 || r.ready() == 0 {
		return Completion{}, false
	}
	head := *r.cqHead
	c := r.cqes[head&uint32(len(r.cqes)-1)]
	atomic.StoreUint32(r.cqHead, head+1) // after the copy, since it frees the slot
	return Completion{Token: c.userData, Result: c.res, More: c.flags&cqeMore != 0}, true
}

// Quiet reports, without a system call, that there is nothing to submit or
// collect, so that a spinning loop may skip Enter. Only the ring's thread may
// call it.
func (r *Ring) Quiet() bool {
	return r.fd < 0 || !r.inBurst && len(r.backlog) == 0 && r.unsubmitted() == 0 &&
		atomic.LoadUint32(r.sqFlags)&(sqOverflow|sqTaskRun) == 0 && r.ready() == 0
}

// Enter submits what was pushed, and sleeps until a completion is ready or the
// timeout ends: 0 means no sleep, and a negative one no limit. A signal ends
// the sleep early and is no error, so read the clock afterwards. It does not
// allocate. The sleep does not count as iowait, unless it is shorter than a
// millisecond on a kernel without NoIOWait.
//
// With handoff, the Go scheduler's processor is given away before the sleep.
// That costs a little, and lets a goroutine that the caller has just woken run
// at once.
//
// Only the ring's thread may call it. It fails with gpuring.ErrInvalid where
// the kernel notices another thread, with gpuring.ErrClosed after Close, and
// with gpuring.ErrIO if the ring is broken.
func (r *Ring) Enter(timeout time.Duration, handoff bool) error {
	if r.fd < 0 {
		return errs.New(gpuring.ErrClosed, "the ring is closed")
	}
	before := r.ready()
	errno := r.flushBacklog()
	if errno == 0 {
		if r.features&NoIOWait == 0 && (timeout < 0 || timeout >= longSleep) {
			errno = r.enterOutside(timeout, handoff)
		} else {
			errno = r.enter(timeout, handoff)
		}
	}
	r.inBurst = r.features&DeferTaskRun != 0 && r.ready()-before >= burst

	switch errno {
	case 0, unix.ETIME, unix.EINTR:
		return nil
	case unix.EBUSY, unix.EAGAIN:
		// The kernel wants completions collected first. What it did not take
		// stays queued.
		return nil
	case unix.EEXIST:
		return errs.New(gpuring.ErrInvalid, "the ring was entered from another thread than made it: call runtime.LockOSThread before New")
	}
	return errs.New(gpuring.ErrIO, "waiting on the ring: %w", errno)
}

// flushBacklog submits full queues until the backlog's rest fits into one.
func (r *Ring) flushBacklog() (errno syscall.Errno) {
	if len(r.backlog) == 0 {
		return 0
	}
	placed := 0
	for placed < len(r.backlog) && errno == 0 {
		if r.full() {
			errno = r.submit()
		} else {
			r.place(&r.backlog[placed])
			placed++
		}
	}
	left := copy(r.backlog, r.backlog[placed:])
	clear(r.backlog[left:])
	r.backlog = r.backlog[:left]
	return errno
}

func (r *Ring) publish() uintptr {
	atomic.StoreUint32(r.sqTail, r.tail)
	return uintptr(r.unsubmitted())
}

func (r *Ring) submit() syscall.Errno {
	taken, _, errno := syscall.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), r.publish(), 0, 0, 0, 0)
	if errno == 0 && taken == 0 {
		return unix.EAGAIN
	}
	return errno
}

// enter submits, runs deferred work and sleeps, in one system call.
func (r *Ring) enter(timeout time.Duration, handoff bool) syscall.Errno {
	flags, want := uintptr(enterGetEvents|enterExtArg), uintptr(1)
	if r.features&NoIOWait != 0 {
		flags |= enterNoIOWait
	}
	r.arg.timeout = 0
	if timeout == 0 {
		want, handoff = 0, false
	} else if timeout > 0 {
		r.arg.timeout = uint64(r.timeoutArg(timeout))
	}
	_, errno := call(handoff, unix.SYS_IO_URING_ENTER, uintptr(r.fd), r.publish(), want, flags,
		uintptr(unsafe.Pointer(&r.arg)), unsafe.Sizeof(r.arg))
	return errno
}

// enterOutside sleeps in ppoll, which is never iowait. Such a ring defers no
// work, so the kernel makes completions during the poll, and they make the ring's
// descriptor readable. There is no eventfd to register, signal and drain.
func (r *Ring) enterOutside(timeout time.Duration, handoff bool) syscall.Errno {
	start := sys.Now()
	if !r.Quiet() {
		if errno := r.enter(0, false); errno != 0 || r.ready() > 0 || r.unsubmitted() > 0 {
			return errno
		}
	}
	var limit uintptr
	if timeout > 0 {
		limit = r.timeoutArg(time.Duration(r.slack.Trim(int64(timeout))))
	}
	r.poll = unix.PollFd{Fd: int32(r.fd), Events: unix.POLLIN}
	n, errno := call(handoff, unix.SYS_PPOLL, uintptr(unsafe.Pointer(&r.poll)), 1, limit, 0, 0, 0)
	if errno != 0 {
		return errno
	}
	if n > 0 {
		return r.enter(0, false)
	}
	if rest := timeout - time.Duration(sys.Now()-start); rest > 0 {
		return r.enter(rest, handoff)
	}
	return 0
}

func (r *Ring) timeoutArg(d time.Duration) uintptr {
	// Some kernels add the present time without checking for overflow.
	const century = 100 * 365 * 24 * time.Hour
	r.timeout = timespec(min(d, century))
	return uintptr(unsafe.Pointer(&r.timeout))
}

func call(handoff bool, trap, a1, a2, a3, a4, a5, a6 uintptr) (n uintptr, errno syscall.Errno) {
	if handoff {
		n, _, errno = sys.Block(trap, a1, a2, a3, a4, a5, a6)
	} else {
		n, _, errno = syscall.Syscall6(trap, a1, a2, a3, a4, a5, a6)
	}
	return n, errno
}
