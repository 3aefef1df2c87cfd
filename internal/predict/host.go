package predict

import (
	"cmp"
	"math/bits"
	"sync/atomic"
)

// A core that idles for more than about 200 µs goes into a deep state, or in a
// virtual machine is given away. It then wakes late and with cold caches.
const (
	shallow  = 180 * us // a sleep up to this is a nap, and avoids that
	deepFrom = 700 * us // below this, naps in a row are cheaper than one deep sleep

	// Naps stay late and dear for a while after a deep sleep, since the host no
	// longer expects this core back soon.
	coldNaps = 4

	// What is presumed until it has been measured.
	firstNapLate = 10 * us
	firstNapCost = 5 * us
	deepInNaps   = 3

	costGain  = 16     // a reading moves a cost by at most one part in so many
	lookCost  = 1 * us // a query, and deciding on the next
	costEvery = 7      // one sleep in so many has its CPU time measured; few waits have just so many
)

// Nap returns how much of a sleep to take in one go.
func Nap(sleep int64) int64 {
	if sleep <= shallow || sleep >= deepFrom {
		return sleep
	}
	return sleep / ((sleep + shallow - 1) / shallow)
}

// The kinds of sleep.
const (
	warmNap = iota
	coldNap
	deepSleep
)

// Lateness learns how late this host's sleeps end, and how much CPU they take.
// The zero value is ready, a nil one stands for exact timers, and any goroutine
// may use it.
type Lateness struct {
	cold atomic.Int32 // naps until the core is warm again
	last atomic.Int32 // the kind of the last sleep

	// By kind, and 0 until there is a reading.
	bound [deepSleep + 4]atomic.Int64 // deep ones up to 1, 2 and 4 ms, and longer
	cpu   [deepSleep + 1]atomic.Int64
}

// kind returns the kind that such a sleep would be now.
func (l *Lateness) kind(sleep int64) int {
	switch {
	case sleep > shallow:
		return deepSleep
	case l != nil && l.cold.Load() > 0:
		return coldNap
	}
	return warmNap
}

func (l *Lateness) class(sleep int64) *atomic.Int64 {
	return &l.bound[l.kind(sleep)+min(bits.Len64(uint64(max(sleep, 0)/ms)), 3)]
}

// Of returns a lateness that about 15 in 16 sleeps of that length stay within.
func (l *Lateness) Of(sleep int64) int64 {
	if l == nil {
		return 0
	}
	if bound := l.class(sleep).Load(); bound != 0 {
		return bound
	}
	if sleep <= shallow {
		return firstNapLate
	}
	return min(firstNapLate+sleep/16, 150*us)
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

	kind := l.kind(sleep)
	if l.last.Store(int32(kind)); kind == deepSleep {
		l.cold.Store(coldNaps)
	} else if kind == coldNap {
		l.cold.Add(-1)
	}
}

// WantsCPU reports whether a thread should measure its nth sleep for ObserveCPU.
func WantsCPU(n uint64) bool { return n%costEvery == 0 }

// ObserveCPU takes the CPU time of the sleep that was just observed, and moves
// towards the median.
func (l *Lateness) ObserveCPU(cpu int64) {
	kind := int(l.last.Load())
	median := l.cost(kind) - lookCost
	median += min(max(cpu-median, -median/costGain), median/costGain)
	l.cpu[kind].Store(min(max(median, 2*us), 200*us))
}

// cost returns the CPU time of a sleep, and of the look after it.
func (l *Lateness) cost(kind int) int64 {
	nap := firstNapCost
	if l != nil {
		if measured := l.cpu[kind].Load(); measured != 0 {
			return measured + lookCost
		}
		nap = cmp.Or(l.cpu[warmNap].Load(), nap)
	}
	if kind == deepSleep {
		nap *= deepInNaps
	}
	return nap + lookCost
}

// spent is cost, and what a deep sleep adds beyond its own system call: the look
// after it runs on cold caches as well.
func (l *Lateness) spent(kind int) int64 {
	cost := l.cost(kind)
	if kind == deepSleep {
		return cost + max(cost-l.cost(warmNap), 0)
	}
	return cost
}

// forgive is for a wait that spins because naps are late or dear. Only naps can
// show that they no longer are, so bad readings fade until one is tried again.
func (l *Lateness) forgive() {
	if l == nil {
		return
	}
	if bound := l.class(shallow); bound.Load() > firstNapLate {
		bound.Add(-bound.Load() / 128)
	}
	cpu := &l.cpu[l.kind(shallow)]
	if cpu.Load() == 0 { // cost then goes by the warm ones
		cpu = &l.cpu[warmNap]
	}
	if cpu.Load() > firstNapCost {
		cpu.Add(-cpu.Load() / 128)
	}
}
