package wait

import (
	"runtime"
	"sync"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
)

// Handing over.
//
// The driver holds up a record while another thread frees memory or copies to pageable
// memory, and a query of a stream while a launch waits for room on it. So those calls are
// made by a helper goroutine: for each track, at most one that asks and one that records.
//
// The owner of a stream may destroy it once a wait has returned. So a helper uses the
// stream only while a wait wants that, and the last wait does not return during a use. A Syncer's
// record is a use too, since the program must find its context's flags as it left them.

// Lender is a Source whose owner may destroy it. Neither method fails.
type Lender interface {
	// Clear makes a driver call that needs no stream, and blocks whenever a record might.
	// So a helper is held up there, where no wait has to stay for it.
	Clear()
	// Detach follows the last wait that is given up.
	Detach()
}

// handover is a track's state for all that. It is under Track.mu.
type handover struct {
	helpFn                func()
	askingAt, recordingAt int64  // since when a helper does that; 0 if none, and sys.Never until it runs
	asked                 uint64 // opens, as the last query of the stream began
	overdue               bool   // the helper that records is counted in the group's
	lags                  bool   // the stream was idle before the last mark's event was seen done

	uses   int
	missed bool // a mark was not ended because of a use
	kept   bool // the owner keeps the stream alive during a use, so a wait need not stay

	changed sync.Cond // any of that has, or the timer has fired
	timer   *time.Timer
	callers int // in handOver
	leaving int // in awaitUnused
}

// A caller waits a little for its helper, so that the mark covers no work that it queues
// later. Each overdue record of a group halves that, so that many in a row hold up an
// event loop little longer than one does.
const leastPatience = 100 * time.Microsecond

// Keep sets whether the owner keeps the stream alive during a use, and reports whether there is one.
func (t *Track) Keep(kept bool) (inUse bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.kept = kept
	return t.inUse()
}

// Helped reports whether a helper is at work.
func (t *Track) Helped() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.askingAt != 0 || t.recordingAt != 0
}

// Blocked reports whether a call has been in the driver for long.
func (g *Group) Blocked() bool { return g.Limiter.Oldest(allSlots, g.Loop.Now()) >= WaitDoubt }

func (t *Track) help() {
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.changed.Broadcast()
	// A mark that has its event ends without a query, which may block: so Clear comes first,
	// unless a wait that is given up need not stay for the query.
	unhurried := t.Lender != nil && !t.kept && (!t.isOpen(t.last) || !t.begun || t.pending(t.last).abandoned)
	if t.askingAt = sys.Now(); !unhurried {
		t.ask(nil)
	}
	if t.askingAt = 0; t.recordingAt != 0 || !unhurried && !t.wantsEvent() {
		return
	}
	if t.recordingAt = sys.Now(); t.group.overdue.Load() > 0 {
		t.changed.Broadcast()
	}
	// A launch that has just found room in a full queue is about to wait for it again.
	for t.Lender != nil && t.clear() && unhurried && t.watched() && !t.wantsEvent() {
		t.mu.Unlock()
		time.Sleep(time.Millisecond)
		t.mu.Lock()
	}
	if unhurried {
		t.ask(nil)
	}
	t.record()
	if t.recordingAt = 0; t.overdue {
		t.overdue = false
		t.group.overdue.Add(-1)
	}
}

// The rest needs Track.mu, and most of it lets go of that meanwhile.

// clear calls Lender.Clear, and reports whether that was held up.
func (t *Track) clear() bool {
	t.mu.Unlock()
	defer t.mu.Lock()
	began := t.group.Loop.Now()
	t.Lender.Clear()
	return t.group.Loop.Now()-began > int64(time.Millisecond)
}

// handOver has an open mark made by a helper. It returns once that is done, or the helper
// has been in the driver for long. The time that it takes to start does not count.
func (t *Track) handOver(seq uint64) {
	t.opens++ // an earlier answer will not do
	t.callers++
	for ticket := t.opens; t.isOpen(seq) && t.begun && t.refusal == nil && t.captured == nil; {
		t.abandon(t.pending(seq), false)
		since, left := t.recordingAt, max(WaitDoubt>>t.group.overdue.Load(), leastPatience)
		recording := t.asked >= ticket && since != 0
		if t.asked >= ticket && t.putOff() {
			break
		} else if !recording {
			if t.askingAt == 0 {
				t.askingAt = sys.Never
				go t.helpFn()
			}
			since, left = t.askingAt, WaitDoubt
		}
		if left -= time.Duration(max(sys.Now()-since, 0)); left <= 0 {
			if recording && !t.overdue {
				t.overdue = true
				t.group.overdue.Add(1)
			}
			break
		}
		t.pause(left)
	}
	if t.callers--; t.callers == 0 && t.timer != nil {
		t.timer.Stop()
	}
}

// pause returns after so long at most, or when something has changed.
func (t *Track) pause(most time.Duration) {
	switch {
	case most < time.Millisecond: // less than a timer can keep
		t.mu.Unlock()
		runtime.Gosched()
		t.mu.Lock()
		return
	case t.timer == nil:
		t.timer = time.AfterFunc(most, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.changed.Broadcast()
		})
	default:
		t.timer.Reset(most)
	}
	t.changed.Wait()
}

// doubt has the stream itself asked, and an open mark recorded. It does not block.
func (t *Track) doubt() {
	switch {
	case t.Kind == Event || t.Kind == PerThread: // any other thread is refused at once
		t.ask(nil)
	case t.askingAt == 0 && (t.Kind == Stream || t.isOpen(t.last)):
		if t.direct && t.isOpen(t.last) {
			t.direct, t.prompt = false, promptWaits
		}
		t.askingAt = sys.Never
		t.mu.Unlock()
		t.group.Elsewhere(t.helpFn)
		t.mu.Lock()
	}
}

// ask ends every mark if the stream is idle.
func (t *Track) ask(by *pollSet) {
	if !t.wanted() {
		return
	}
	if t.Lender != nil {
		t.uses++
	}
	seq, asOf, open := t.last, t.opens, t.isOpen(t.last)
	t.mu.Unlock()
	idle, err := t.Source.Done(0)
	now := t.group.Loop.Now()
	t.mu.Lock()
	if t.Lender != nil {
		t.unuse()
	}
	if t.asked = max(t.asked, asOf); idle {
		t.lags = t.end(seq, asOf, now, by) && !open || t.lags
	} else if open {
		t.refuse(seq, asOf, err)
	}
}

// wanted reports whether a wait wants the stream used. A mark of Record stands
// without its stream, so once its waits were given up, later ones do not ask that.
func (t *Track) wanted() bool {
	wanted := t.isOpen(t.last) && !t.pending(t.last).abandoned
	for i := range t.cursors {
		c := &t.cursors[i]
		wanted = wanted || c.waits > 0 && !t.pending(c.seq).abandoned
	}
	return wanted
}

func (t *Track) inUse() bool { return t.uses > 0 }

func (t *Track) unuse() {
	if t.uses--; t.uses > 0 {
		return
	}
	if t.leaving > 0 {
		t.changed.Broadcast()
	}
	if t.missed {
		t.missed = false
		t.cursors[byLoop].lookSoon()
		t.cursors[bySeat].lookSoon()
	}
}

func (t *Track) awaitUnused() {
	t.leaving++
	t.changed.Wait()
	t.leaving--
}

// giveUp follows a wait that has returned without its mark's end.
func (t *Track) giveUp(seq uint64) {
	if ended, _ := t.Known(seq); ended {
		return
	}
	if m := t.pending(seq); m.count() == 0 {
		t.abandon(m, true)
	}
	for t.inUse() && (!t.kept || t.Syncer != nil) && !t.watched() && t.Err() == nil {
		t.awaitUnused()
	}
	if t.Lender != nil && !t.watched() {
		t.mu.Unlock()
		t.Lender.Detach()
		t.mu.Lock()
	}
}
