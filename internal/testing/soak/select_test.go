package soak

import (
	"context"
	"errors"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

// The places of the cases, in every Select of the soak.
const (
	markCase = iota
	timerCase
	contextCase
)

// awaitSelect sets the mark of x against a timer and a context, in a wait that can
// also be cancelled.
func (w *world) awaitSelect(x *wait) {
	mark, ctx := x.mark.Op(), context.Background()
	if w.oneIn(4) {
		mark = w.reactor.Select(mark)
	}
	if w.oneIn(20) {
		ctx = alreadyCancelled
	}
	patience := w.upTo(4 * w.scale)
	limit := w.now() + int64(patience)
	x.selected = w.reactor.Select(mark, w.reactor.After(patience), w.reactor.Done(ctx))
	x.waiter = &loop.Waiter{Fn: func(err error) {
		const grain = int64(3 * us)
		if w.now()-(w.excused-x.excused) > limit+grain {
			w.violate("no progress: the Select of wait %d has outlasted its timer, of %d", x.id, limit)
		}
		if errors.Is(err, gpuring.ErrClosed) {
			w.seen[closedSelects]++
		}
		switch index := x.selected.Index(); {
		case index == markCase:
			w.seen[selectedMarks]++
			w.called(x, err)
			return
		case index == timerCase && err == nil && w.now() >= limit:
			w.seen[selectedTimers]++
		case index == contextCase && errors.Is(err, context.Canceled) && ctx.Err() != nil:
		case w.closing && errors.Is(err, gpuring.ErrClosed):
		default:
			w.violate("case %d ended the Select of wait %d for no cause, with %v", index, x.id, err)
		}
		w.called(x, gpuring.ErrCancelled) // the mark has lost, and goes on
	}}
	source, id := x.source()
	w.check(source.Subscribe(id, x.waiter))
}

// source returns what x is subscribed to.
func (x *wait) source() (loop.Source, uint64) {
	if x.isSelect() {
		return loop.Op(x.selected).Source()
	}
	return loop.Op(x.mark.Op()).Source()
}

func (x *wait) isSelect() bool { return x.selected != reactor.Op{} }

// awaitSelect waits for w, an hour or ctx: on the racer, in a callback, or in a task.
// The task is cancelled meanwhile, and then awaits the same as its clean-up.
func (r *racer) awaitSelect(ctx context.Context, w *work) {
	first := r.reactor.Select(w.mark.Op(), r.reactor.After(time.Hour), r.reactor.Done(ctx))
	result := make(chan error, 1)
	var err error
	switch r.rand.IntN(3) {
	case 0:
		result <- first.Wait(context.Background())
	case 1:
		err = first.OnDone(func(err error) { result <- err })
	default:
		var task *fill.Handle
		task, err = r.tasks.Go(func(t *fill.Task) error {
			_ = t.Await(first)
			result <- t.Await(fill.WithoutCancel(first))
			return nil
		})
		task.Cancel()
	}
	if err == nil {
		err = <-result
	}
	if err == nil && first.Index() != markCase {
		r.t.Errorf("case %d ended a Select well in %s", first.Index(), r.name)
	}
	r.judge(w, first.Index() == contextCase && ctx.Err() != nil, err)
}
