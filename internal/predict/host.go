package predict

import (
	"cmp"
	"sync/atomic"
)

// A core that idles for more than about 200 µs goes into a deep state, or in a
// virtual machine is given away. It then wakes late and with cold caches.
const (
	shallow    = 180 * us // a sleep up to this is a nap, and avoids that
	deepInNaps = 3        // what a deep sleep costs until it has been measured
	deepFrom   = deepInNaps * shallow

	firstNap  = 5 * us       // how late and how dear a nap is until it has been measured
	worthANap = 8 * firstNap // on any host that is as it should be
	lookCost  = 1 * us       // a query, and deciding on the next

	medianGain = 16       // a reading moves a median by at most one part in so many
	mostMedian = 200 * us // a host that is later than this is not cured by spinning
	fadeGain   = 128
	spreadGain = 8 // a spread rises by one part in so many, and falls by one in fadeGain
	costEvery  = 7 // one sleep in so many has its CPU time measured; few waits have just so many

	// A sleep that ends later than so many times the median has queued for a core.
	// One reading counts for mostQueued at most, since the process may have been stopped.
	queuedFrom  = 4
	mostQueued  = 4 * ms
	queueMemory = 512 * ms
	crowdedFrom = 100 // the price has halved where one part in so many of the time is spent like that
)

// The kinds of sleep.
const (
	nap = iota
	deep
)

func kindOf(sleep int64) int {
	if sleep > shallow {
		return deep
	}
	return nap
}

// Nap returns how much of a sleep to take in one go.
func Nap(sleep int64) int64 {
	if sleep <= shallow || sleep >= deepFrom {
		return sleep
	}
	return sleep / ((sleep + shallow - 1) / shallow)
}

// Lateness learns how late this host's sleeps end, how much CPU they take, and how
// long they queue for a core. The zero value is ready, a nil one stands for exact
// timers, and any goroutine may use it.
type Lateness struct {
	overshoot, cpu [deep + 1]atomic.Int64 // medians by kind, and 0 until there is a reading
	spread         atomic.Int64           // past the median, within which 16 in 17 naps end
	queued         atomic.Int64           // in the last queueMemory of sleep
	last           atomic.Int32           // the kind of the last sleep
}

// towards moves a median by a reading. No reading can move it far.
func towards(median, reading int64) int64 {
	step := median / medianGain
	return min(max(median+min(max(reading-median, -step), step), us), mostMedian)
}

// Observe takes the lateness of a sleep that ran its full length.
func (l *Lateness) Observe(sleep, late int64) {
	kind := kindOf(sleep)
	usual, queued := l.late(kind), l.queued.Load()
	queued -= queued * min(sleep+late, queueMemory) / queueMemory
	l.queued.Store(queued + min(max(late-queuedFrom*usual, 0), mostQueued))
	if spread := l.spreadOf(nap); kind == nap && late > usual+spread {
		l.spread.Store(spread + spread/spreadGain)
	} else if kind == nap {
		l.spread.Store(max(spread-spread/fadeGain, us))
	}
	l.overshoot[kind].Store(towards(usual, late))
	if late > max(queuedFrom*usual, mostMedian) { // a core that others keep busy does not go cold
		l.overshoot[deep].Store(towards(l.late(deep), l.late(nap)))
	}
	l.last.Store(int32(kind))
}

// WantsCPU reports whether a thread should measure its nth sleep for ObserveCPU.
func WantsCPU(n uint64) bool { return n%costEvery == 0 }

// ObserveCPU takes the CPU time of the sleep that was just observed.
func (l *Lateness) ObserveCPU(cpu int64) {
	kind := int(l.last.Load())
	l.cpu[kind].Store(towards(l.cost(kind)-lookCost, cpu))
}

// reading returns a median, or what is presumed until there is one.
func reading(medians *[deep + 1]atomic.Int64, kind int) int64 {
	usual := cmp.Or(medians[nap].Load(), firstNap)
	if kind == deep {
		return cmp.Or(medians[deep].Load(), deepInNaps*usual)
	}
	return usual
}

// late returns how late a sleep usually ends.
func (l *Lateness) late(kind int) int64 {
	if l == nil {
		return 0
	}
	return reading(&l.overshoot, kind)
}

// margin returns how much sooner than the look a sleep should be asked to end. The
// higher the price, the rarer the overshoot that is allowed for.
func (l *Lateness) margin(kind int, price int64) int64 {
	usual, plain := l.late(kind), min(price, plainPrice)
	rarer := usual / 2 * (min(price, 6*plainPrice) - plain) // than the spread tells of
	return min(usual+(l.spreadOf(kind)*plain+rarer)/plainPrice, mostMedian)
}

// spreadOf returns how much later than usual a sleep may end: by half, unless naps
// are known to do better. Deep sleeps are too few to tell.
func (l *Lateness) spreadOf(kind int) int64 {
	half := l.late(kind) / 2
	if l == nil || kind == deep {
		return half
	}
	return min(cmp.Or(l.spread.Load(), half), half)
}

var unmeasured Lateness

// cost returns the CPU time of a sleep, and of the look after it.
func (l *Lateness) cost(kind int) int64 { return reading(&cmp.Or(l, &unmeasured).cpu, kind) + lookCost }

// spent is cost, and what a deep sleep adds beyond its own system call: the look
// after it runs on cold caches as well.
func (l *Lateness) spent(kind int) int64 { return l.cost(kind) + max(l.cost(kind)-l.cost(nap), 0) }

// ifCold returns as much of a loss as applies here. A core that wakes from a deep
// sleep as promptly as from a nap has not gone cold.
func (l *Lateness) ifCold(loss int64) int64 {
	l = cmp.Or(l, &unmeasured)
	full := (deepInNaps - 1) * l.late(nap)
	return loss * min(max(l.late(deep)-l.late(nap), 0), full) / full
}

// leastNap is the shortest sleep that is taken for its own sake.
func (l *Lateness) leastNap() int64 { return 2 * l.cost(nap) }

// queueing returns how much of so long a time is spent queued for a core.
func (l *Lateness) queueing(of int64) int64 {
	return cmp.Or(l, &unmeasured).queued.Load() * min(of, queueMemory) / queueMemory
}

// crowded returns a price as it is on this host. Where threads queue for a core,
// CPU time that a wait takes delays its own next turn by as long. So the price
// falls towards 1, and by the square of the queueing, so that a stray delay does little.
func (l *Lateness) crowded(price int64) int64 {
	const unit = 16
	least, q := min(price, priceUnit), l.queueing(unit*crowdedFrom)
	return least + (price-least)*unit*unit/(unit*unit+q*q)
}

// forgive is for a wait that spins because naps are late or dear. Only naps can
// show that they no longer are, so bad readings fade until one is tried again.
func (l *Lateness) forgive() {
	if l == nil {
		return
	}
	for _, median := range []*atomic.Int64{&l.overshoot[nap], &l.cpu[nap]} {
		if m := median.Load(); m > firstNap {
			median.Store(m - m/fadeGain)
		}
	}
}
