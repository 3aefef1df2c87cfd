package loop

import "sync/atomic"

// derived is a Latch that something else ends, and that follows it only while it
// is awaited itself. So one that is dropped leaves nothing behind.
type derived struct {
	Latch
	watch Watch // held while awaited, to hear of Close without the loop's thread
	from  origin
	waits int            // under mu
	tally *atomic.Uint64 // counts the waits that end, or is nil
}

// origin is what ends a derived, and embeds it. Its own methods need mu.
type origin interface {
	Watched
	// check ends the latch if that is due, without entering a driver.
	check()
	follow() error
	unfollow()
}

func (d *derived) init(l *Loop, from origin) error {
	d.loop, d.from, d.watch.unlimited = l, from, true
	return d.watch.Init(l, from)
}

// over reports whether d has ended, as it does with its loop. It needs mu.
func (d *derived) over() bool {
	if !d.ended {
		d.from.check()
	}
	if err := d.watch.hub.err(); err != nil {
		d.finish(err)
	}
	return d.ended
}

// finish needs mu.
func (d *derived) finish(result error) {
	if !d.ended && d.waits > 0 {
		if d.tally != nil {
			d.tally.Add(uint64(d.waits))
		}
		d.rest()
	}
	d.end(result)
}

func (d *derived) rest() {
	d.waits = 0
	d.from.unfollow()
	d.watch.Release()
}

func (d *derived) Poll(uint64) (bool, error) { return d.Known(0) }

func (d *derived) Known(uint64) (bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.over(), d.result
}

func (d *derived) Subscribe(_ uint64, w *Waiter) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.over() {
		d.loop.Deliver(w, d.result)
		return nil
	}
	if d.waits == 0 {
		err := d.watch.Hold()
		if err == nil {
			err = d.from.follow()
		}
		if err != nil {
			d.rest()
			return err
		}
	}
	d.waits++
	d.waiters.Push(w)
	return nil
}

func (d *derived) Unsubscribe(_ uint64, w *Waiter) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ended {
		return false
	}
	d.waiters.Remove(w)
	if d.waits--; d.waits == 0 {
		d.rest()
	}
	return true
}

func (*derived) Look(int64) {}

func (d *derived) Fail(error) { _, _ = d.Known(0) }
