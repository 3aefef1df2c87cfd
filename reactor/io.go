package reactor

import (
	"context"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/loop/poller"
	"github.com/gpuring/gpuring/internal/sys"
)

// IO is one operation on a descriptor, which may be blocking or not. It begins
// at once, awaited or not. Those of one descriptor and direction run in order.
//
// It ends only when the kernel is done with it, also when it is cancelled or the
// reactor closes. Until then keep the descriptor open and leave the buffer alone.
// A wait on its Op that a context ends does not end the operation.
//
// A system call's failure is gpuring.ErrIO wrapping the errno. An operation that
// is refused has ended already: with gpuring.ErrLimit past 65,536 unfinished ones or
// Options.MaxPerDescriptor, and with gpuring.ErrUnsupported on a virtual reactor.
type IO loop.IO

// Readable ends once a read of fd would not block.
func (r *Reactor) Readable(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Readable, fd, nil)) }

// Writable ends once a write to fd would not block.
func (r *Reactor) Writable(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Writable, fd, nil)) }

// Read reads up to len(buf) bytes, as soon as there are any. At the end of the
// input its result is 0 and io.EOF itself.
func (r *Reactor) Read(fd int, buf []byte) *IO { return (*IO)(r.loop.StartIO(poller.Read, fd, buf)) }

// Write writes all of buf, before any later Write to fd begins. If it fails, its
// count is what was written by then. A socket raises no SIGPIPE.
//
// One that ends with only part of buf written leaves a hole. The writes queued
// behind it then fail with gpuring.ErrIO, and so do new ones until Result or Wait
// has returned one of those failures.
func (r *Reactor) Write(fd int, buf []byte) *IO { return (*IO)(r.loop.StartIO(poller.Write, fd, buf)) }

// Accept takes a connection from a listening socket. Its result is -1 or the new
// descriptor, non-blocking and close-on-exec, which the caller must close.
func (r *Reactor) Accept(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Accept, fd, nil)) }

// CloseDescriptor ends every operation on fd with gpuring.ErrClosed, refuses new
// ones, and closes fd once the kernel is done with them all. An operation may still
// end as usual, as with Cancel. The caller must not use or close fd again.
//
// It does not block. The Op ends when fd is closed and the buffers are free, with
// gpuring.ErrIO if close(2) failed. It works on a closed reactor too. A virtual or
// naive one refuses, and leaves fd open.
func (r *Reactor) CloseDescriptor(fd int) Op { return Op(r.loop.CloseDescriptor(fd)) }

// Op returns the awaitable that ends with the operation, and has its error.
func (o *IO) Op() Op { return Op((*loop.IO)(o).Op()) }

// Result returns the count of bytes or the new descriptor, and the Op's error.
// Before the Op has ended it fails with gpuring.ErrInvalid.
func (o *IO) Result() (int, error) { return (*loop.IO)(o).Result() }

// Wait blocks until the operation has ended, and returns its Result. If ctx ends
// first it cancels the operation and waits for that, so the buffer is free again.
// On the loop it fails with gpuring.ErrSelfWait, and the operation goes on.
func (o *IO) Wait(ctx context.Context) (int, error) { return (*loop.IO)(o).Wait(ctx) }

// Cancel asks that the operation end with gpuring.ErrCancelled. If the kernel has
// finished it first, it ends as usual, with its bytes or its descriptor: always
// look at the Result.
func (o *IO) Cancel() { (*loop.IO)(o).Cancel() }

// SetDeadline is Cancel at that time, with gpuring.ErrTimeout, which also matches
// os.ErrDeadlineExceeded. It replaces any earlier deadline; the zero time is none.
func (o *IO) SetDeadline(t time.Time) {
	at := int64(sys.Never)
	if !t.IsZero() {
		at = sys.At(t)
	}
	(*loop.IO)(o).SetDeadline(at)
}
