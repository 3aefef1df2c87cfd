package reactor

import (
	"context"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// IO is one operation on a descriptor, which may be blocking or not. It begins
// at once, awaited or not. Those of one descriptor and direction run in order.
//
// It ends only when the kernel is done with it, also when it is cancelled or the
// reactor closes. Until then leave the buffer alone.
// A wait on its Op that a context ends does not end the operation.
//
// A system call's failure is gpuring.ErrIO wrapping the errno. An operation that
// is refused has ended already: with gpuring.ErrLimit past 65,536 unfinished ones or
// Options.MaxPerDescriptor, and with gpuring.ErrUnsupported on a virtual reactor.
type IO loop.IO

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
