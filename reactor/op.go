package reactor

import (
	"context"
	"time"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
)

// Op is something that ends once: a time, a mark, a word reaching a value, an
// operation on a descriptor. It is a small value that may be copied, and
// awaited many times or never. The zero Op fails with gpuring.ErrInvalid.
type Op loop.Op

// Poll reports, without blocking, whether o has ended, and if so its result.
func (o Op) Poll() (done bool, err error) {
	src, id := loop.Op(o).Source()
	return src.Poll(id)
}

// Wait blocks until o ends, and returns its result. If ctx ends first it fails
// with gpuring.ErrCancelled or gpuring.ErrTimeout, which also match the
// context's error, and o goes on.
func (o Op) Wait(ctx context.Context) error { return loop.Op(o).Wait(ctx) }

// OnDone runs fn once, on the loop, with o's result. If OnDone itself returns
// an error, fn is never run.
func (o Op) OnDone(fn func(error)) error { return loop.Op(o).OnDone(fn) }

// OnDoneContext is OnDone for a wait that ctx can end, as it ends Wait.
func (o Op) OnDoneContext(ctx context.Context, fn func(error)) error {
	return loop.Op(o).OnDoneContext(ctx, fn)
}

// Chan returns a new channel that gets one value: o's result, or the error
// that OnDone would have returned.
func (o Op) Chan() <-chan error { return loop.Op(o).Chan() }

// Predicted returns when o is expected to end, if that is known.
func (o Op) Predicted() (at time.Time, ok bool) {
	src, id := loop.Op(o).Source()
	ns, ok := src.Predict(id)
	if !ok {
		return time.Time{}, false
	}
	return sys.Time(ns), true
}

// WaitAll returns nil once every op has ended well. It fails as soon as one op has
// failed, with that error, or as Wait does. The others then go on, and keep their
// buffers. Marks that are all of one device are awaited as by gpu.WaitAll.
func WaitAll(ctx context.Context, ops ...Op) error {
	return loop.WaitAll(ctx, len(ops), func(i int) loop.Op { return loop.Op(ops[i]) })
}

// WaitAny blocks until one op has ended, and returns its index and its result.
// The index is -1 if the wait itself failed: as Wait does, or with
// gpuring.ErrInvalid for no ops.
func WaitAny(ctx context.Context, ops ...Op) (int, error) {
	return loop.WaitAny(ctx, len(ops), func(i int) loop.Op { return loop.Op(ops[i]) })
}

// Select returns the Op that ends with the first of ops to end, and has its result.
// Of several that are seen ended together, the earliest argument wins. [Op.Index]
// tells which it was. The others go on, and may be awaited again. To bound the wait,
// add [Reactor.Timeout] as the last case.
//
// It follows ops only while it is awaited, so one that is dropped costs nothing.
// It fails with gpuring.ErrInvalid for no ops, a zero Op or one of another reactor.
func (r *Reactor) Select(ops ...Op) Op {
	return Op(r.loop.Select(len(ops), func(i int) loop.Op { return loop.Op(ops[i]) }))
}

// Index returns the place, among the arguments of [Reactor.Select], of the op that
// ended o. It is -1 until o is seen to end, if o failed by itself or the reactor
// closed, and for an Op that is no Select.
func (o Op) Index() int { return loop.Op(o).Index() }

// Done returns the Op that ends with ctx, as a case for [Reactor.Select]. Its result
// is gpuring.ErrCancelled or gpuring.ErrTimeout, which also match the context's error.
func (r *Reactor) Done(ctx context.Context) Op { return Op(r.loop.Done(ctx)) }
