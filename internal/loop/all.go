package loop

import (
	"context"

	"github.com/gpuring/gpuring/internal/errs"
)

// WaitAll blocks until each of n ops has ended well, or one has failed.
func WaitAll(ctx context.Context, n int, op func(int) Op) error {
	if ctx == nil {
		return ErrNilContext
	}
	// Waiting in turn is quickest, and hides no fault among kin.
	var kin any
	for i := range n {
		src, id := op(i).Source()
		b, ok := src.(Blocker)
		if !ok || i > 0 && b.Kin() != kin {
			return waitTogether(ctx, n, op)
		}
		if _, err := b.Known(id); err != nil {
			return err
		}
		kin = b.Kin()
	}
	for i := range n {
		if err := op(i).Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// gathering is the state of one waitTogether.
type gathering struct {
	pending []Op
	waiters []Waiter // by place in pending; those with a channel are subscribed
	ended   chan error
	owed    int                // results that have not been taken from ended
	aside   context.CancelFunc // ends the waits that have a goroutine each
}

// keptGathering bounds the ops of the one gathering that a loop keeps for reuse.
const keptGathering = 1024

// waitTogether is WaitAll with every op awaited at once.
func waitTogether(ctx context.Context, n int, op func(int) Op) error {
	if op(0).src == nil {
		return errZeroOp
	}
	home := op(0).src.Loop()
	if err := home.checkClock(); err != nil {
		return err
	}
	g := home.gathering.Swap(nil)
	if g == nil {
		g = new(gathering)
	}
	defer g.disband(home)
	for i := range n {
		if done, err := op(i).glance(); !done {
			g.pending = append(g.pending, op(i))
		} else if err != nil {
			return err
		}
	}
	if len(g.pending) == 1 {
		return g.pending[0].Wait(ctx)
	}
	err := g.subscribe()
	for ; err == nil && g.owed > 0; g.owed-- {
		select {
		case err = <-g.ended:
		case <-ctx.Done():
			if len(g.ended) == 0 {
				return errs.Interrupted(ctx.Err())
			}
			err = <-g.ended
		}
	}
	return err
}

func (g *gathering) subscribe() error {
	if n := len(g.pending); n > len(g.waiters) {
		g.waiters, g.ended = make([]Waiter, n), make(chan error, n)
	}
	var naive []Op // their loops take no subscription
	for i, o := range g.pending {
		switch l, w := o.src.Loop(), &g.waiters[i]; {
		case l.OnLoop():
			return ErrSelfWait
		case l.Naive():
			naive = append(naive, o)
		default:
			w.Ch = g.ended
			if err := o.src.Subscribe(o.id, w); err != nil {
				w.Ch = nil
				return err
			}
			g.owed++
		}
	}
	if naive != nil {
		ctx, cancel := context.WithCancel(context.Background())
		g.aside, g.owed = cancel, g.owed+len(naive)
		for _, o := range naive {
			go func() { g.ended <- o.Wait(ctx) }()
		}
	}
	return nil
}

// disband takes back the waits that are left.
func (g *gathering) disband(home *Loop) {
	waiters := g.waiters[:min(len(g.waiters), len(g.pending))]
	for i := range waiters {
		if o, w := g.pending[i], &waiters[i]; g.owed > 0 && w.Ch != nil && o.src.Unsubscribe(o.id, w) {
			g.owed--
		}
	}
	if g.aside != nil { // a goroutine may be inside a driver, so g is not used again
		g.aside()
		return
	}
	for ; g.owed > 0; g.owed-- {
		_ = <-g.ended //nolint:staticcheck // the wait has its result already
	}
	for i := range waiters {
		waiters[i].Ch = nil
	}
	clear(g.pending)
	g.pending = g.pending[:0]
	if cap(g.pending) <= keptGathering {
		home.gathering.Store(g)
	}
}
