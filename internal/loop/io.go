package loop

import (
	"context"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
	"github.com/gpuring/gpuring/internal/sys"
)

// MaxIO is the most unfinished operations on descriptors that one loop has.
const MaxIO = 1 << 16

var (
	errMaxIO       = errs.New(gpuring.ErrLimit, "%d operations on descriptors are unfinished, which is the most", MaxIO)
	errVirtualIO   = errs.New(gpuring.ErrUnsupported, "a reactor on a virtual clock serves no descriptors")
	errIOCancelled = errs.New(gpuring.ErrCancelled, "the operation was cancelled: %w", context.Canceled)
	errIOTimeout   = errs.New(gpuring.ErrTimeout, "the operation ended early: %w (%w)", os.ErrDeadlineExceeded, context.DeadlineExceeded)
)

var kindNames = [...]string{
	poller.Readable: "waiting to read from", poller.Writable: "waiting to write to",
	poller.Read: "reading from", poller.Write: "writing to", poller.Accept: "accepting on",
}

// IO is one operation on a descriptor. It ends only when the kernel is done.
type IO struct {
	latch    Latch
	deadline Watch
	cause    atomic.Pointer[error] // why it is to end early
	endBy    int64                 // under latch.mu

	// Under hub.mu. hole is anyone's after the end.
	older, newer *IO   // on its descriptor
	hole         *hole // that it left, or failed behind

	// The loop's, once it has taken the first errand. n is anyone's after the end.
	kind       poller.Kind
	fd, n      int
	buf        []byte
	token      uint64 // 0 unless the kernel has it
	prev, next *IO    // writes to one descriptor; only the first has begun
}

// errand is what the loop is asked to do for an IO.
type errand struct {
	io     *IO
	cancel bool
}

// relay lends an IO its completion function, which would cost an allocation.
type relay struct {
	io   *IO
	done func(int32)
}

// StartIO begins an operation. One that is refused has ended, with the reason.
func (l *Loop) StartIO(kind poller.Kind, fd int, buf []byte) *IO {
	return l.startIO(kind, fd, buf, nil)
}

func (l *Loop) startIO(kind poller.Kind, fd int, buf []byte, owner *Owner) *IO {
	o := &IO{latch: Latch{loop: l}, kind: kind, fd: fd, buf: buf}
	if kind == poller.Accept {
		o.n = -1
	}
	err := o.deadline.Init(l, (*expiry)(o))
	if err == nil && l.Virtual() {
		err = errVirtualIO
	}
	if err == nil {
		err = o.deadline.hub.admit(o, owner)
	}
	if err != nil {
		o.latch.ended, o.latch.result, o.buf = true, err, nil
	} else {
		l.RingBy(0)
	}
	return o
}

// queue needs mu, and is followed by RingBy.
func (h *hub) queue(e errand) {
	h.errands = append(h.errands, e)
	h.next.Store(0)
}

// Op returns o as an awaitable.
func (o *IO) Op() Op { return Op{src: &o.latch} }

var errUnfinished = errs.New(gpuring.ErrInvalid, "the operation has no result yet: await its Op first")

// Result returns the count or the new descriptor, and the Op's result.
func (o *IO) Result() (int, error) {
	ended, err := o.latch.Poll(0)
	switch {
	case ended:
		if o.hole != nil {
			o.hole.known.Store(true)
		}
		return o.n, err
	case o.kind == poller.Accept:
		return -1, errUnfinished
	}
	return 0, errUnfinished
}

// Wait blocks until o has ended, and cancels it if ctx ends first.
func (o *IO) Wait(ctx context.Context) (int, error) {
	err := o.Op().Wait(ctx)
	if ended, _ := o.latch.Poll(0); !ended {
		if ctx == nil || o.latch.loop.MayBlock() != nil {
			n, _ := o.Result()
			return n, err
		}
		if gpuring.CodeOf(err) == gpuring.ErrTimeout {
			o.interrupt(&errIOTimeout)
		}
		o.Cancel()
		_ = o.Op().Wait(context.WithoutCancel(ctx))
	}
	return o.Result()
}

// Cancel asks that o end early.
func (o *IO) Cancel() { o.interrupt(&errIOCancelled) }

func (o *IO) interrupt(cause *error) {
	if ended, _ := o.latch.Poll(0); !ended && o.cause.CompareAndSwap(nil, cause) {
		h := o.deadline.hub
		h.mu.Lock()
		if h.err() == nil { // a closing loop cancels everything
			h.queue(errand{o, true})
		}
		h.mu.Unlock()
		h.loop.RingBy(0)
	}
}

// SetDeadline has o cancelled at a time on the loop's clock, or sys.Never.
func (o *IO) SetDeadline(at int64) {
	o.latch.mu.Lock()
	defer o.latch.mu.Unlock()
	if o.latch.ended {
		return
	}
	if o.endBy = max(at, 1); at == sys.Never {
		o.deadline.Release()
	} else {
		o.deadline.At(o.endBy)
	}
}

// expiry is an IO as the owner of its deadline, which is never held.
type expiry IO

func (*expiry) Fail(error) {}

func (e *expiry) Look(now int64) {
	e.latch.mu.Lock()
	passed := now >= e.endBy // it may have been moved since this look was taken
	e.latch.mu.Unlock()
	if passed {
		(*IO)(e).interrupt(&errIOTimeout)
	}
}

func (o *IO) finish(err error) {
	h := o.deadline.hub
	if closed := h.forget(o); closed != nil {
		defer func() { go h.close(o.fd, closed) }()
	}
	o.latch.loop.Waits[DescriptorWait].Add(1)
	o.latch.mu.Lock()
	defer o.latch.mu.Unlock()
	if o.buf = nil; o.endBy != 0 {
		o.deadline.Release()
	}
	o.latch.end(err)
}

// The rest runs on the loop.

func (e errand) run() {
	o, h := e.io, e.io.deadline.hub
	switch {
	case e.cancel && o.token != 0:
		o.latch.loop.Cancel(o.token)
	case e.cancel && o.prev != nil:
		o.leave(*o.cause.Load())
	case e.cancel:
	case o.kind == poller.Write:
		o.prev, h.writes[o.fd] = h.writes[o.fd], o
		if o.prev != nil {
			o.prev.next = o
			return
		}
		fallthrough
	default:
		o.proceed()
	}
}

// interruption returns why o is to go no further, or nil.
func (o *IO) interruption() error {
	if cause := o.cause.Load(); cause != nil {
		return *cause
	}
	return o.deadline.hub.err()
}

// proceed hands o to the kernel. If o ends instead, the write behind it is next.
func (o *IO) proceed() {
	for o != nil {
		err := o.interruption()
		if err == nil {
			if err = o.submit(); err == nil {
				return
			}
		}
		o = o.leave(err)
	}
}

func (o *IO) submit() (err error) {
	h := o.deadline.hub
	var s *relay
	if n := len(h.relays) - 1; n >= 0 {
		s, h.relays = h.relays[n], h.relays[:n]
	} else {
		s = h.newRelay()
	}
	s.io = o
	o.token, err = o.latch.loop.Submit(poller.Request{Kind: o.kind, FD: o.fd, Buf: o.buf}, s.done)
	return err
}

func (h *hub) newRelay() *relay {
	s := new(relay)
	s.done = func(result int32) {
		o := s.io
		s.io, h.relays = nil, append(h.relays, s)
		o.completed(int(result))
	}
	return s
}

func (o *IO) completed(result int) {
	o.token = 0
	var err error
	switch {
	case result < 0:
		err = o.failure(unix.Errno(-result))
	case o.kind == poller.Write:
		o.n, o.buf = o.n+result, o.buf[result:]
		if len(o.buf) > 0 && result > 0 {
			o.proceed()
			return
		}
		if len(o.buf) > 0 {
			err = errs.New(gpuring.ErrIO, "writing to descriptor %d: %w", o.fd, io.ErrShortWrite)
		}
	case o.kind == poller.Read && result == 0 && len(o.buf) > 0:
		err = io.EOF
	default:
		o.n = result
	}
	o.leave(err).proceed()
}

func (o *IO) failure(errno unix.Errno) error {
	if err := o.interruption(); err != nil && errno == unix.ECANCELED {
		return err
	}
	// A loop that closed itself has abandoned its requests, with this errno.
	if cause := o.deadline.hub.err(); errno == unix.EIO && cause != nil && cause != errClosed { //nolint:errorlint // that very value
		return errs.New(gpuring.ErrDoNotReuse, "the kernel may still use the buffer: %w", cause)
	}
	return errs.New(gpuring.ErrIO, "%s descriptor %d: %w", kindNames[o.kind], o.fd, errno)
}

// leave ends o, and returns the write whose turn that makes it, if any.
func (o *IO) leave(err error) (turn *IO) {
	if o.kind == poller.Write {
		if err != nil && o.n > 0 {
			o.deadline.hub.leaveHole(o, err)
		}
		switch writes := o.deadline.hub.writes; {
		case o.next != nil:
			o.next.prev = o.prev
		case o.prev != nil:
			writes[o.fd] = o.prev
		default:
			delete(writes, o.fd)
		}
		if o.prev != nil {
			o.prev.next = o.next
		} else {
			turn = o.next
		}
		o.prev, o.next = nil, nil
	}
	o.finish(err)
	return turn
}
