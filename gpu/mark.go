package gpu

import (
	"context"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

// Mark stands for the work that was queued on a stream before it. It is a small
// value, valid for ever, with no release call. It may be awaited many times or
// never, and one that nobody awaits causes no wake-ups.
//
// Its result is nil once the work is done and its writes to pinned memory are
// visible. If the device is poisoned, or it or the stream is closed, before the
// mark was seen done, the result is that error, and the work may still run.
// The zero Mark fails with gpuring.ErrInvalid.
type Mark struct {
	stream *Stream
	seq    uint64
}

// Op returns the mark as the reactor's awaitable, to wait for it together with
// timers, words and descriptors, or in a task.
func (m Mark) Op() reactor.Op {
	if m.stream == nil {
		return reactor.Op{}
	}
	return reactor.Op(loop.NewOp(&m.stream.track, m.seq))
}

// Wait blocks until the mark ends, and returns its result. If ctx ends first it
// fails with gpuring.ErrCancelled or gpuring.ErrTimeout, and the work may still
// run: see OnRelease. Under the plan "block" ctx has no effect. On the mark's
// own loop it fails with gpuring.ErrSelfWait, unless the mark has ended.
func (m Mark) Wait(ctx context.Context) error { return m.Op().Wait(ctx) }

// Poll reports whether the mark has ended, and if so its result. It costs at
// most one event query.
func (m Mark) Poll() (done bool, err error) { return m.Op().Poll() }

// OnDone runs fn once, on the loop, with the result. The callbacks of one
// stream run in the order of its marks. If OnDone itself fails, with
// gpuring.ErrClosed or gpuring.ErrNoLoop, fn is never run.
func (m Mark) OnDone(fn func(error)) error { return m.Op().OnDone(fn) }

// Chan returns a new channel that gets one value: the result, or
// gpuring.ErrNoLoop.
func (m Mark) Chan() <-chan error { return m.Op().Chan() }

// OnRelease runs fn once, with nil, when the GPU is done with the memory that
// the marked work uses, whatever became of other waits. If that can no longer
// be known, fn gets gpuring.ErrDoNotReuse, and the memory must be leaked.
//
// It runs on the loop, or on a goroutine once the reactor is closed. If
// OnRelease itself fails, with gpuring.ErrNoLoop, fn is never run.
func (m Mark) OnRelease(fn func(error)) error {
	if m.stream == nil || fn == nil {
		return m.OnDone(fn)
	}
	return m.stream.track.Subscribe(m.seq, &loop.Waiter{Fn: func(err error) {
		if err != nil {
			err = errs.New(gpuring.ErrDoNotReuse, "the GPU may still use the memory, so do not reuse it: %w", err)
		}
		fn(err)
	}})
}

// WaitAll returns nil once every mark is done. It fails as soon as one mark has
// failed, with that error, or as Wait does. The work of the others may then still
// run: see OnRelease.
//
// Marks that are all of one device are awaited in turn, as by Wait. A lost or
// closed device ends them all at once, but a stream that is closed meanwhile is
// noticed in its turn.
func WaitAll(ctx context.Context, marks ...Mark) error {
	return loop.WaitAll(ctx, len(marks), func(i int) loop.Op { return loop.Op(marks[i].Op()) })
}

// WaitAny blocks until one mark has ended, and returns its index and its
// result. The index is -1 if the wait itself failed: as Wait does, with
// gpuring.ErrNoLoop, or with gpuring.ErrInvalid for no marks.
func WaitAny(ctx context.Context, marks ...Mark) (int, error) {
	return loop.WaitAny(ctx, len(marks), func(i int) loop.Op { return loop.Op(marks[i].Op()) })
}
