package reactor

import (
	"time"

	"github.com/gpuring/gpuring/internal/sys"
)

// Schedule says when a polled source is checked. The zero value suits most.
type Schedule struct {
	// Every is the pause between two checks. The default is a sixteenth of the time
	// that the source has been awaited or overdue, from 20 µs to 10 ms.
	Every time.Duration
	// Expected, if set, is when the source should be done. It is checked then, and
	// before that only every 10 ms, or at Every if that is longer.
	Expected time.Time
}

// Polled returns the Op that ends when check reports done or an error, with that
// error. Check runs on the loop and must not block: at once when a wait begins, on
// the schedule while there is one, and once soon after an Op.Poll. It is not called
// again once the Op has ended.
//
// The Op ends with gpuring.ErrPanic if check panics, and has ended with
// gpuring.ErrInvalid if check is nil or Every is negative. Its waits count against
// the limit of Word.Reach.
func (r *Reactor) Polled(check func() (done bool, err error), s Schedule) Op {
	var expected int64
	if !s.Expected.IsZero() {
		expected = max(sys.At(s.Expected), 1)
	}
	return Op(r.loop.Polled(check, s.Every, expected))
}
