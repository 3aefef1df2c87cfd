package gpu

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

// Health is the state of a device.
type Health struct {
	// Err is nil for a healthy device. Its code is otherwise the first that
	// applies of gpuring.ErrDeviceLost, ErrClosed, ErrStuck and ErrStalled. The
	// last two clear when the call returns or the stream moves.
	Err     error
	Stalled []Stall
}

// Stall is an awaited stream that has made no progress for Options.StallAfter.
type Stall struct {
	Stream     int           // its ID
	OldestWait time.Duration // since its oldest unfinished mark was first awaited
}

// Health returns the device's state. It makes no driver call and never blocks.
// But each call has the driver asked soon afterwards, so a caller that keeps asking
// learns of any fault within a second, even one that no wait has met.
func (d *Device) Health() Health {
	now := d.loop.Now()
	if d.Err() == nil {
		d.watchdog.asked(now)
	}
	h := Health{Err: cmp.Or(d.Err(), d.stuck(now))}
	for _, s := range d.allStreams() {
		s.mu.Lock()
		if s.stalled {
			h.Stalled = append(h.Stalled, Stall{s.id, s.oldestWait(d.loop.Now())})
		}
		s.mu.Unlock()
	}
	if h.Err == nil && len(h.Stalled) > 0 {
		h.Err = d.stallError(h.Stalled[0])
	}
	return h
}

func (d *Device) stallError(s Stall) error {
	return errs.New(gpuring.ErrStalled, "%v stream %d makes no progress, and its oldest wait began %v ago", d, s.Stream, s.OldestWait.Round(time.Millisecond))
}

// stuck returns an error if a driver call has taken too long.
func (d *Device) stuck(now int64) error {
	if age := d.limiter.oldest(allSlots, now); age >= d.options.StuckAfter {
		return errs.New(gpuring.ErrStuck, "the driver of %v is stuck: a call has not returned for %v", d, age.Round(time.Millisecond))
	}
	return nil
}

// oldestWait needs Stream.mu, and a reading of the clock that was taken under it.
func (s *Stream) oldestWait(now int64) time.Duration {
	for seq := s.done.Load(); seq != s.sought; {
		seq++
		if at := s.pending(seq).awaitedAt; at != 0 {
			return time.Duration(max(now-at, 0))
		}
	}
	return 0
}

type tally struct {
	served            [2]atomic.Uint64 // by cursor
	cancelled, failed atomic.Uint64
	stalls            atomic.Uint64
	waited            loop.Meter
	unnamed           pointTally
	named             map[string]*pointTally // under Device.mu
}

// Stats is a snapshot of a device. A wait here is one that began before its
// mark was seen done.
type Stats struct {
	Streams      int
	PendingMarks int           // not yet seen done
	PendingWaits int           // on those marks
	OldestWait   time.Duration // as in Stall, over all streams with waits

	// These only grow.
	ServedByLoop    uint64 // waits that ended with their work done, on the loop
	ServedByCallers uint64 // the same, on a blocked caller's thread
	Cancelled       uint64
	Failed          uint64 // by a lost device or a Close
	Stalls          uint64
	Wakeups         uint64        // from the sleeps of blocked callers
	Asleep          time.Duration // in those sleeps
	WaitTime        reactor.Histogram
	Waiting         PointStats // the sum over Device.PointStats

	Lost bool
}

// Stats returns a snapshot. It makes no driver call, and works after Close.
func (d *Device) Stats() Stats {
	t, streams := &d.tally, d.allStreams()
	stats := Stats{
		Streams:         len(streams),
		ServedByLoop:    t.served[byLoop].Load(),
		ServedByCallers: t.served[bySeat].Load(),
		Cancelled:       t.cancelled.Load(),
		Failed:          t.failed.Load(),
		Stalls:          t.stalls.Load(),
		Lost:            gpuring.CodeOf(d.Err()) == gpuring.ErrDeviceLost,
	}
	stats.WaitTime.Counts, stats.WaitTime.Sum = t.waited.Read()
	for _, point := range append(d.pointTallies(), &t.unnamed) {
		point.addTo(&stats.Waiting)
	}
	for _, k := range d.allSeats() {
		stats.Wakeups += k.alarm.Wakeups.Load()
		stats.Asleep += time.Duration(k.alarm.Asleep.Load())
	}
	for _, s := range streams {
		s.mu.Lock()
		if s.err() == nil {
			stats.PendingMarks += int(s.last - s.done.Load())
		}
		waits := s.cursors[byLoop].waits + s.cursors[bySeat].waits + s.blocked
		if waits > 0 {
			stats.PendingWaits += waits
			stats.OldestWait = max(stats.OldestWait, s.oldestWait(d.loop.Now()))
		}
		s.mu.Unlock()
	}
	return stats
}

// Pending is the pending waits of one stream and point.
type Pending struct {
	Stream     int
	Point      string // "" for the stream's own
	Waits      int
	OldestWait time.Duration
}

// Pending lists the pending waits, by stream and then by point. It takes time
// in proportion to their number.
func (d *Device) Pending() []Pending {
	var all []Pending
	for _, s := range d.allStreams() {
		byPoint := map[string]Pending{}
		s.mu.Lock()
		now := d.loop.Now()
		for seq := s.done.Load(); seq != s.sought; {
			seq++
			t := s.pending(seq)
			if waits := int(t.waits[byLoop] + t.waits[bySeat] + t.blocked); waits > 0 {
				p := byPoint[t.estimator.point]
				byPoint[t.estimator.point] = Pending{s.id, t.estimator.point, p.Waits + waits, max(p.OldestWait, time.Duration(now-t.awaitedAt))}
			}
		}
		s.mu.Unlock()
		for _, p := range byPoint {
			all = append(all, p)
		}
	}
	slices.SortFunc(all, func(a, b Pending) int { return cmp.Or(a.Stream-b.Stream, cmp.Compare(a.Point, b.Point)) })
	return all
}
