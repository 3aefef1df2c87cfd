package loop

import (
	"context"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// contextEnd is the Source of a context's end.
type contextEnd struct {
	derived
	ctx  context.Context //nolint:containedctx // it is what is awaited
	stop func() bool
}

// Done returns the Op that ends with ctx.
func (l *Loop) Done(ctx context.Context) Op {
	if ctx == nil {
		return l.Failed(ErrNilContext)
	}
	c := &contextEnd{ctx: ctx}
	if err := c.init(l, c); err != nil {
		return l.Failed(err)
	}
	return Op{src: c}
}

func (c *contextEnd) check() {
	if err := c.ctx.Err(); err != nil {
		c.finish(errs.Interrupted(err))
	}
}

func (c *contextEnd) follow() error {
	c.stop = context.AfterFunc(c.ctx, func() { _, _ = c.Known(0) })
	return nil
}

func (c *contextEnd) unfollow() {
	if c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

// selection is the Source that ends with the first of several.
type selection struct {
	derived
	cases  []selectCase
	winner int // under mu; -1 until a case has won
}

type selectCase struct {
	op         Op
	waiter     Waiter
	subscribed bool // or its result is on the way; under selection.mu
}

// Select returns the Op that ends with the first of n ops to end.
func (l *Loop) Select(n int, op func(int) Op) Op {
	if n == 0 {
		return l.Failed(errs.New(gpuring.ErrInvalid, "Select was given nothing to wait for"))
	}
	s := &selection{cases: make([]selectCase, n), winner: -1}
	for i := range s.cases {
		o := op(i).bare()
		if o.src == nil || o.src.Loop() != l {
			return l.Failed(errs.New(gpuring.ErrInvalid, "op %d of Select is the zero Op, or belongs to another reactor", i))
		}
		s.cases[i].op = o
	}
	if err := s.init(l, s); err != nil {
		return l.Failed(err)
	}
	return Op{src: s}
}

// Index returns which case of a Select has ended it, or -1.
func (o Op) Index() int {
	s, ok := o.bare().src.(*selection)
	if !ok {
		return -1
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.winner
}

// bare returns o without what another package has wrapped its source in.
func (o Op) bare() Op {
	if wrapper, ok := o.src.(interface{ Unwrap() Source }); ok {
		o.src = wrapper.Unwrap()
	}
	return o
}

// known is Poll from what has been seen already.
func (o Op) known() (done bool, err error) {
	if k, ok := o.src.(interface{ Known(uint64) (bool, error) }); ok {
		return k.Known(o.id)
	}
	return o.src.Poll(o.id)
}

func (s *selection) check() { s.checkBefore(len(s.cases)) }

func (s *selection) checkBefore(n int) {
	for i := 0; i < n && !s.ended; i++ {
		if done, err := s.cases[i].op.known(); done {
			s.win(i, err)
		}
	}
}

func (s *selection) win(i int, result error) {
	if s.ended {
		return
	}
	// A loop that closes ends every case, and none of them has won.
	if gpuring.CodeOf(result) != gpuring.ErrClosed || s.loop.Refusal() == nil {
		s.winner = i
	}
	s.finish(result)
}

// Subscribe asks the cases first. A mark is seen to end only if somebody looks, so
// a later case that is always ready would otherwise starve it.
func (s *selection) Subscribe(id uint64, w *Waiter) error {
	_, _ = s.Glance(id)
	return s.derived.Subscribe(id, w)
}

// Poll asks the cases under no lock, since a driver may not return.
func (s *selection) Poll(uint64) (bool, error) { return s.ask(Op.poll) }

func (s *selection) Glance(uint64) (bool, error) {
	return s.ask(func(o Op) (bool, error) {
		if g, ok := o.src.(Glancer); ok {
			return g.Glance(o.id)
		}
		return o.poll()
	})
}

func (o Op) poll() (bool, error) { return o.src.Poll(o.id) }

func (s *selection) ask(look func(Op) (bool, error)) (bool, error) {
	if ended, err := s.Latch.Poll(0); ended {
		return true, err
	}
	for i := range s.cases {
		if done, _ := look(s.cases[i].op); done {
			break
		}
	}
	return s.Known(0)
}

func (s *selection) Predict(uint64) (first int64, known bool) {
	for i := range s.cases {
		o := s.cases[i].op
		if at, ok := o.src.Predict(o.id); ok && (!known || at < first) {
			first, known = at, true
		}
	}
	return first, known
}

func (s *selection) follow() error {
	for i := range s.cases {
		c := &s.cases[i]
		if c.subscribed {
			continue
		}
		if c.waiter.Fn == nil {
			c.waiter.Fn = func(result error) {
				s.mu.Lock()
				defer s.mu.Unlock()
				if c.subscribed = false; s.waits > 0 { // a wait that gave up finds no winner
					s.checkBefore(i)
					s.win(i, result)
				}
			}
		}
		src := c.op.src
		if inner, ok := src.(*selection); ok { // it has been asked, and must not be under mu
			src = &inner.derived
		}
		if err := src.Subscribe(c.op.id, &c.waiter); err != nil {
			return err
		}
		c.subscribed = true
	}
	return nil
}

func (s *selection) unfollow() {
	for i := range s.cases {
		if c := &s.cases[i]; c.subscribed && c.op.src.Unsubscribe(c.op.id, &c.waiter) {
			c.subscribed = false
		}
	}
}
