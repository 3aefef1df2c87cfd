package predict

import (
	"math/bits"
	"sync/atomic"
)

// A core that idles for more than about 200 µs goes into a deep state, or in a
// virtual machine is given away. It then wakes late and with cold caches.
const (
	shallow  = 180 * us // a sleep up to this is a nap, and avoids that
	deepFrom = 700 * us // below this, naps in a row are cheaper than one deep sleep

	// What is presumed until it has been measured.
	firstNapCost = 5 * us
	deepInNaps   = 3

	lookCost  = 1 * us // a query, and deciding on the next
	costEvery = 8      // one sleep in so many has its CPU time measured
)

// Nap returns how much of a sleep to take in one go.
func Nap(sleep int64) int64 {
	if sleep <= shallow || sleep >= deepFrom {
		return sleep
	}
	return sleep / ((sleep + shallow - 1) / shallow)
}

// Lateness learns how late this host's sleeps end, and how much CPU they take.
// Both depend on their length. The zero value is ready, a nil one stands for
// exact timers, and any goroutine may use it.
type Lateness struct {
	// Each is 0 until there is a reading.
	bound [14]atomic.Int64 // by the bit length of the sleep in microseconds
	cpu   [2]atomic.Int64  // of a nap, and of a deep sleep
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
	return min(10*us+sleep/16, 150*us)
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

// WantsCPU reports whether a thread should measure its nth sleep for ObserveCPU.
func WantsCPU(n uint64) bool { return n%costEvery == 0 }

// ObserveCPU takes the CPU time of a sleep, and moves towards the median.
func (l *Lateness) ObserveCPU(sleep, cpu int64) {
	deep, class := sleep > shallow, &l.cpu[0]
	if deep {
		class = &l.cpu[1]
	}
	median := l.cost(deep) - lookCost
	median += min(max(cpu-median, -median/8), median/8)
	class.Store(min(max(median, 2*us), 200*us))
}

// cost returns the CPU time of a nap or a deep sleep, and the look after it.
func (l *Lateness) cost(deep bool) int64 {
	nap, long := firstNapCost, int64(0)
	if l != nil {
		if measured := l.cpu[0].Load(); measured != 0 {
			nap = measured
		}
		long = l.cpu[1].Load()
	}
	switch {
	case !deep:
		return nap + lookCost
	case long == 0:
		return deepInNaps*nap + lookCost
	}
	return long + lookCost
}
