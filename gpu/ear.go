package gpu

import (
	"context"
	"time"
)

// A sleeping thread cannot also select on a context. It looks at the context at
// least every cancelEvery, until it has done that often enough to afford the
// allocations of context.AfterFunc.
const (
	cancelEvery = int64(3 * time.Millisecond)
	cancelLooks = 32
)

// ear lets the end of one context wake the holder of a desk's seat, whose it is.
// It outlasts the wait, since callers mostly come back with the same context.
type ear struct {
	heard, polled <-chan struct{} // contexts, by their Done
	looks         int             // at polled
	stop          func() bool
}

// hears is called before a sleep longer than cancelEvery. It reports whether the
// end of ctx will poke k; if not, the sleep must be cut short.
func (e *ear) hears(ctx context.Context, k *watch) bool {
	done := ctx.Done()
	if done == e.heard {
		return true
	}
	if done != e.polled {
		e.polled, e.looks = done, 0
	}
	if e.looks++; e.looks <= cancelLooks {
		return false
	}
	e.close()
	*e = ear{heard: done, stop: context.AfterFunc(ctx, k.poke)}
	return true
}

func (e *ear) close() {
	if e.stop != nil {
		e.stop()
	}
}
