package loop

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// WaitKind is what a wait was for.
type WaitKind int

// The kinds of wait.
const (
	MarkWait WaitKind = iota
	TimerWait
	WordWait
	DescriptorWait
	PolledWait
	waitKinds
)

// Counters only grow. Any goroutine may read them and add to them.
type Counters struct {
	Turns, Callbacks, Slow, Panics atomic.Uint64
	Spinning, Filled               atomic.Int64 // nanoseconds
	Waits                          [waitKinds]atomic.Uint64
	Lag                            Meter // how late the loop woke
}

// Buckets is the number of a Meter's buckets. Bucket i counts what is at most
// 2^i µs and above the bucket before it; the last has no upper bound.
const Buckets = 26

// Meter is a histogram of durations.
type Meter struct {
	counts [Buckets]atomic.Uint64
	sum    atomic.Int64
}

// Observe counts one duration.
func (m *Meter) Observe(ns int64) {
	b := m.Batch()
	b.Observe(ns)
	b.Flush()
}

// Batch gathers durations, so that a run of like ones costs two atomic additions.
type Batch struct {
	meter  *Meter
	bucket int
	count  uint64
	sum    int64
}

// Batch returns an empty batch for m.
func (m *Meter) Batch() Batch { return Batch{meter: m} }

// Observe counts one duration, at the latest at Flush.
func (b *Batch) Observe(ns int64) {
	ns = max(ns, 1)
	if bucket := min(bits.Len64(uint64((ns-1)/tickNs)), Buckets-1); bucket != b.bucket {
		b.Flush()
		b.bucket = bucket
	}
	b.count++
	b.sum += ns
}

// Flush adds what was gathered to the meter.
func (b *Batch) Flush() {
	if b.count > 0 {
		b.meter.counts[b.bucket].Add(b.count)
		b.meter.sum.Add(b.sum)
		b.count, b.sum = 0, 0
	}
}

// Read returns the counts by bucket, and the sum of the durations.
func (m *Meter) Read() (counts [Buckets]uint64, sum time.Duration) {
	for i := range counts {
		counts[i] = m.counts[i].Load()
	}
	return counts, time.Duration(m.sum.Load())
}
