package loop

import (
	"context"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// Source is a family of things that end once, told apart by an id. Any
// goroutine may call its methods.
type Source interface {
	Loop() *Loop
	// Poll does not block. An error comes with done, and is the result.
	Poll(id uint64) (done bool, err error)
	// Subscribe gives w exactly one result, unless it returns an error. It never
	// runs w.Fn itself.
	Subscribe(id uint64, w *Waiter) error
	// Unsubscribe reports whether it took w back before a result was on its way.
	Unsubscribe(id uint64, w *Waiter) bool
	// Predict returns when the end is expected, on the loop's clock.
	Predict(id uint64) (at int64, ok bool)
}

// Blocker is a Source that has its own way to block a goroutine.
type Blocker interface {
	Wait(ctx context.Context, id uint64) error
	// Known is Poll from what has been seen already.
	Known(id uint64) (done bool, err error)
	// Kin is equal for sources that a fault ends together.
	Kin() any
}

// Glancer is a Source whose Poll enters code that may not return.
type Glancer interface {
	// Glance is Poll before a wait. In doubt it stays out, and says not done.
	Glance(id uint64) (done bool, err error)
}

// Op is the one awaitable type.
type Op struct {
	src Source
	id  uint64
}

// NewOp returns the awaitable for one id of a source.
func NewOp(src Source, id uint64) Op { return Op{src, id} }

// Source returns what NewOp was given. The zero Op has a source with no loop,
// which has failed.
func (o Op) Source() (Source, uint64) {
	if o.src == nil {
		return noSource{}, 0
	}
	return o.src, o.id
}

var errZeroOp = errs.New(gpuring.ErrInvalid, "the zero Op or Mark cannot be awaited")

type noSource struct{}

func (noSource) Loop() *Loop                      { return nil }
func (noSource) Poll(uint64) (bool, error)        { return true, errZeroOp }
func (noSource) Subscribe(uint64, *Waiter) error  { return errZeroOp }
func (noSource) Unsubscribe(uint64, *Waiter) bool { return false }
func (noSource) Predict(uint64) (int64, bool)     { return 0, false }

// Errors that several packages return.
var (
	ErrSelfWait   = errs.New(gpuring.ErrSelfWait, "a callback or task cannot block on its own loop: use OnDone, or a task's Await")
	ErrNilContext = errs.New(gpuring.ErrInvalid, "the context is nil")
	errNilFunc    = errs.New(gpuring.ErrInvalid, "the function is nil")
)

// Wait blocks until o or ctx ends.
func (o Op) Wait(ctx context.Context) error {
	src, id := o.Source()
	if ctx == nil {
		return ErrNilContext
	}
	if b, ok := src.(Blocker); ok {
		return b.Wait(ctx, id)
	}
	if done, err := o.glance(); done {
		return err
	}
	l := src.Loop()
	if err := l.MayBlock(); err != nil {
		return err
	}
	w := l.Borrow()
	defer l.Return(w)
	done := ctx.Done() // first, since a panic must not leave w subscribed
	if err := src.Subscribe(id, w); err != nil {
		return err
	}
	select {
	case err := <-w.Ch:
		return err
	case <-done:
		if src.Unsubscribe(id, w) {
			return errs.Interrupted(ctx.Err())
		}
		return <-w.Ch
	}
}

// OnDone runs fn on the loop with the result, unless it returns an error.
func (o Op) OnDone(fn func(error)) error {
	switch {
	case o.src == nil:
		return errZeroOp
	case fn == nil:
		return errNilFunc
	}
	l := o.src.Loop()
	l.mu.Lock()
	if err := l.refusal; err != nil {
		l.mu.Unlock()
		return err
	}
	w := l.callers.get()
	l.mu.Unlock()
	w.Fn, w.pooled = fn, true
	return o.src.Subscribe(o.id, w)
}

// OnDoneContext is OnDone with a wait that ctx can end.
func (o Op) OnDoneContext(ctx context.Context, fn func(error)) error {
	switch {
	case ctx == nil:
		return ErrNilContext
	case ctx.Done() == nil || o.src == nil || fn == nil:
		return o.OnDone(fn)
	}
	l := o.src.Loop()
	if err := l.Refusal(); err != nil {
		return err
	}
	var mu sync.Mutex // holds the callback back until stop is set
	var stop func() bool
	w := &Waiter{Fn: func(err error) {
		mu.Lock()
		stop()
		mu.Unlock()
		fn(err)
	}}
	mu.Lock()
	defer mu.Unlock()
	if err := o.src.Subscribe(o.id, w); err != nil {
		return err
	}
	stop = context.AfterFunc(ctx, func() {
		if o.src.Unsubscribe(o.id, w) {
			l.Deliver(w, errs.Interrupted(ctx.Err()))
		}
	})
	return nil
}

// Chan returns a channel that gets the result, or the reason for a refusal.
func (o Op) Chan() <-chan error {
	src, id := o.Source()
	w := &Waiter{Ch: make(chan error, 1)}
	err := errZeroOp
	if o.src != nil {
		err = src.Loop().checkClock() // only its own goroutines may use a bubble's channel
	}
	if err == nil {
		err = src.Subscribe(id, w)
	}
	if err != nil {
		w.Ch <- err
	}
	return w.Ch
}

// glance is Poll before a blocking wait. On the loop, or with none, no such wait
// can follow, so there it is Poll.
func (o Op) glance() (done bool, err error) {
	src, id := o.Source()
	if g, ok := src.(Glancer); ok && !src.Loop().Naive() && !src.Loop().OnLoop() {
		return g.Glance(id)
	}
	return src.Poll(id)
}

// WaitAny blocks until one of n ops has ended, and returns its index and
// result. The index is -1 when the error is the wait's own.
func WaitAny(ctx context.Context, n int, op func(int) Op) (int, error) {
	switch {
	case ctx == nil:
		return -1, ErrNilContext
	case n == 0:
		return -1, errs.New(gpuring.ErrInvalid, "WaitAny was given nothing to wait for")
	}
	for i := range n {
		if done, err := op(i).glance(); done {
			return i, err
		}
	}
	ended := make(chan error, n)
	waiters := make([]Waiter, n)
	var own error
	subscribed := 0
	for ; subscribed < n; subscribed++ {
		src, id := op(subscribed).Source()
		waiters[subscribed].Ch = ended
		if own = src.Loop().MayBlock(); own == nil {
			own = src.Subscribe(id, &waiters[subscribed])
		}
		if own != nil {
			break
		}
	}
	if own == nil {
		select {
		case own = <-ended:
		case <-ctx.Done():
			own = errs.Interrupted(ctx.Err())
		}
	}
	winner := -1
	for i := subscribed - 1; i >= 0; i-- {
		if src, id := op(i).Source(); !src.Unsubscribe(id, &waiters[i]) {
			winner = i
		}
	}
	if winner >= 0 {
		src, id := op(winner).Source()
		if done, err := src.Poll(id); done {
			return winner, err
		}
	}
	return winner, own
}
