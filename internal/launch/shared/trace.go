package shared

import (
	"cmp"
	"iter"
	"slices"
	"sync/atomic"
)

// span returns record n of the trace, unless it was overwritten, left unfinished or garbled.
func (m *Memory) span(n, now uint64) (Span, bool) {
	record := &m.trace[n%uint64(len(m.trace))]
	stamp, s := atomic.LoadUint64(&record.Stamp), load(record)
	return s, stamp == n+1 && s.Stamp == stamp && s.Kind >= TraceWait && s.Kind <= TraceLooks &&
		s.StartNs >= uint64(m.Created) && s.StartNs <= s.EndNs && s.EndNs <= now
}

// Spans yields what the trace's ring still holds, and the spans in open, by their start and with
// each before those inside it. dropped is how many older ones the ring has let go.
func (m *Memory) Spans(open []Span) (spans iter.Seq[Span], dropped uint64) {
	type place struct{ start, n uint64 }
	end, now := atomic.LoadUint64(&m.header.TraceNext), uint64(Now())
	if end > now-uint64(m.Created) {
		end = 0 // garbled: nobody writes one a nanosecond
	}
	dropped = end - min(end, uint64(len(m.trace)))
	order := make([]place, 0, end-dropped+uint64(len(open)))
	for n := dropped; n < end; n++ {
		if s, ok := m.span(n, now); ok {
			order = append(order, place{s.StartNs, n})
		}
	}
	for i, s := range open {
		order = append(order, place{s.StartNs, end + uint64(i)})
	}
	// A span is written when it ends, so after those inside it.
	slices.SortFunc(order, func(a, b place) int { return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(b.n, a.n)) })
	return func(yield func(Span) bool) {
		for _, p := range order {
			s, ok := m.span(p.n, now)
			if p.n >= end {
				s, ok = open[p.n-end], true
			}
			if ok && !yield(s) {
				return
			}
		}
	}, dropped
}
