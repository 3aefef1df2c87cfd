package gpu

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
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
	h := Health{Err: cmp.Or(d.Err(), d.waits.Stuck(now))}
	for _, s := range d.allStreams() {
		if status := s.track.Status(); status.Stalled {
			h.Stalled = append(h.Stalled, Stall{s.ID(), status.OldestWait})
		}
	}
	if h.Err == nil && len(h.Stalled) > 0 {
		h.Err = d.stallError(h.Stalled[0])
	}
	return h
}

func (d *Device) stallError(s Stall) error {
	return errs.New(gpuring.ErrStalled, "%v stream %d makes no progress, and its oldest wait began %v ago", d, s.Stream, s.OldestWait.Round(time.Millisecond))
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
	t, streams := &d.waits.Tally, d.allStreams()
	stats := Stats{
		Streams: len(streams), ServedByLoop: t.Served[0].Load(), ServedByCallers: t.Served[1].Load(),
		Cancelled: t.Cancelled.Load(), Failed: t.Failed.Load(), Stalls: d.stalls.Load(),
		Lost: gpuring.CodeOf(d.Err()) == gpuring.ErrDeviceLost,
	}
	stats.WaitTime.Counts, stats.WaitTime.Sum = t.Waited.Read()
	stats.Wakeups, stats.Asleep = d.waits.Slept()
	for _, s := range streams {
		status := s.track.Status()
		if stats.PendingMarks += status.Marks; status.Waits > 0 {
			stats.PendingWaits += status.Waits
			stats.OldestWait = max(stats.OldestWait, status.OldestWait)
		}
	}
	stats.Waiting.add(&d.unnamed)
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, tally := range d.tallies {
		stats.Waiting.add(tally)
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
		s.track.EachAwaited(func(point string, waits int, since time.Duration) {
			p := byPoint[point]
			byPoint[point] = Pending{s.ID(), point, p.Waits + waits, max(p.OldestWait, since)}
		})
		for _, point := range slices.Sorted(maps.Keys(byPoint)) {
			all = append(all, byPoint[point])
		}
	}
	return all
}
