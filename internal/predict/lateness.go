package predict

import (
	"math/bits"
	"sync/atomic"
)

// Lateness learns how late this host's sleeps end. That depends on their
// length, since a processor that idles longer sleeps deeper. The zero value is
// ready, a nil one stands for exact timers, and any goroutine may use it.
type Lateness struct {
	// By the bit length of the sleep in microseconds; 0 until there is a reading.
	bound [14]atomic.Int64
}

func (l *Lateness) class(sleep int64) *atomic.Int64 {
	return &l.bound[min(bits.Len64(uint64(max(sleep, 16*us)/us)), len(l.bound)-1)]
}

// Of returns a lateness that about 15 in 16 sleeps of that length stay within.
func (l *Lateness) Of(sleep int64) int64 {
	if l == nil {
		return 0
	}
	if bound := l.class(sleep).Load(); bound != 0 {
		return bound
	}
	return min(10*us+sleep/8, 150*us)
}

// Observe takes the lateness of a sleep that ran its full length.
func (l *Lateness) Observe(sleep, late int64) {
	// The ratio of the steps sets the quantile. Neither depends on how late the
	// sleep was, so a process that was stopped does not spoil the bound.
	bound := l.Of(sleep)
	if late > bound {
		bound += bound / 8
	} else {
		bound -= bound / 128
	}
	l.class(sleep).Store(min(max(bound, us), 2*ms))
}
