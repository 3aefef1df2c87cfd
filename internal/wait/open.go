package wait

import (
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/plan"
)

// Making a mark.
//
// A mark exists before its event does, and is open until then. It ends when its event
// is done or its stream is seen idle, whichever is first: an event can lag behind other
// streams' work, and a stream that is kept fed is never idle. Only the last mark can be
// open, and the next one joins it. So an answer of the driver's counts for a mark only
// if the question was put after the last that joined: hence the counter of opens.

// Description is what is known of a mark's work.
type Description struct {
	*Estimator
	Told       int64 // the expected length, or failing that, less the rows
	LaunchedAt int64 // 0 if the work was not queued through the stream
}

// opening is a track's state for all that. It is under Track.mu.
type opening struct {
	opens     uint64
	newest    driver.Event // the last that was recorded, which may be a spare one by now
	abandoned int          // pending marks of Begin whose waits were all given up
	prompt    int          // so many more calls of Begin record at once
	shared    int          // and so many may not have the stream to themselves

	// Of the open mark.
	refusal  error // why it could not be made
	captured error // or cannot be just now, which fails only a call that is making it
	begun    bool  // by Begin, and not by Record alone
	fed      bool  // a caller goes on to queue work
	syncAt   int64 // if not 0, a Syncer is not to record it before then, when it is doubted
	direct   bool  // it is not to be recorded yet, and a look asks the stream
}

// Peers is what the tracks of one stream share.
type Peers struct {
	lastBegun atomic.Pointer[Track]
	wasted    atomic.Int32 // records whose waits were given up, since a mark last ended
}

const (
	// With so many abandoned marks, a new one takes the place of the last if that is one too.
	mostAbandoned = 8

	// Waits that overlap leave abandoned marks in the middle, and some records take a place
	// in the stream's queue, which has 56 for blocking events. Once there are so many of either,
	// a wait gets a record only when it has lasted a while, which doubles with every few more.
	mostWasted = 32

	// A stream that may be kept fed gets an event at once for so many waits.
	promptWaits = 16
)

// Manner is how the caller of Begin waits.
type Manner int

// The manners.
const (
	Untimed Manner = iota // on its thread, which may enter a query that blocks
	Timed                 // on its thread, which the driver must not hold up
	Later                 // as Timed, but it goes on to queue work that the mark must not cover
)

// Begin makes a mark for a wait in place of the driver's sync of the stream. It has
// ended if the stream is idle.
//
// A record can block, and another thread takes longer to wake than many a kernel runs.
// So a wait that should be short and has its stream to itself gets no event unless it
// comes to be doubted.
func (t *Track) Begin(d Description, how Manner) (seq uint64, err error) {
	now := t.group.Loop.Now()
	t.mu.Lock()
	last := t.Peers.lastBegun.Swap(t)
	if t.prompt, t.shared = max(t.prompt-1, 0), max(t.shared-1, 0); last != nil && last != t || t.watched() {
		t.prompt, t.shared = promptWaits, promptWaits
	}
	if t.Err() == nil && t.abandoned >= mostAbandoned && t.pending(t.last).abandoned && !t.pending(t.last).explicit {
		t.recycle(t.pending(t.last))
	}
	if seq, err = t.open(d, now, false); err != nil {
		t.mu.Unlock()
		return 0, err
	}
	length, known := d.length()
	usual := t.Kind == Stream && d.Band.Park == plan.Auto
	t.begun, t.fed = true, t.fed || how == Later
	short := usual && t.prompt == 0 && !t.fed && (known || t.Syncer != nil) && max(length, d.Told) < surelyDoubted
	t.direct, t.syncAt = t.Kind == Event || how == Untimed && short, 0
	if t.Syncer != nil && how == Timed && short {
		t.syncAt = now + surelyDoubted
	}
	inline := t.Kind == PerThread || how == Untimed && !usual
	if how == Untimed || inline || t.direct {
		t.ask(nil)
	}
	if inline && t.Kind != Event {
		t.record()
	} else if !t.direct {
		t.handOver(seq)
	}
	ended, err := t.made(seq)
	if ended && err == nil {
		t.returned = now
	}
	t.mu.Unlock()
	if ended && err == nil {
		t.group.immediate(d.Estimator)
	}
	return seq, err
}

// MarkEvent makes a mark on a track of the kind Event.
func (t *Track) MarkEvent(d Description) (seq uint64, err error) {
	now := t.group.Loop.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	// Such marks all end together, but each has a number of its own, which orders their callbacks.
	failed := t.isOpen(t.last) && t.pending(t.last).unmade
	full := !failed && t.last-t.done.Load() >= uint64(t.group.MaxMarks)
	if seq, err = t.open(d, now, !failed && !full); err != nil {
		return 0, err
	}
	t.direct, t.pending(seq).unmade = true, false
	t.ask(nil)
	if ended, err := t.made(seq); ended || !full {
		if err != nil && !full && t.isOpen(seq) {
			t.pending(seq).unmade = true
		}
		return seq, err
	}
	return 0, t.errLimit()
}

func (t *Track) errLimit() error {
	return errs.New(gpuring.ErrLimit, "%v stream %d has %d unfinished marks, which is the most: wait for one first", t.group.Name, t.ID, t.group.MaxMarks)
}

// Spare returns an event of that kind for one more mark, or 0 if it has none. It fails
// if the limit allows no more marks. The caller is inside the limiter.
func (t *Track) Spare(kind driver.EventKind, now int64) (driver.Event, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// Marks that nobody awaits are found done only here. Looking each time their
	// number doubles keeps both the queries and the events few.
	limit := t.group.MaxMarks
	if n := t.recorded(); n >= limit || n >= 8 && n&(n-1) == 0 {
		if t.catchUp(now, nil); t.Err() != nil {
			return 0, t.Err()
		}
		if t.recorded()-t.abandoned >= limit {
			return 0, t.errLimit()
		}
	}
	free := t.events[kind]
	for i := len(free) - 1; i >= 0; i-- {
		if e := free[i]; t.inCalls[e] == 0 {
			free[i] = free[len(free)-1]
			t.events[kind] = free[:len(free)-1]
			return e, nil
		}
	}
	return 0, nil
}

// Return takes back an event that Record was not given.
func (t *Track) Return(e driver.Event, kind driver.EventKind) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.events[kind] = append(t.events[kind], e)
}

// Record has an event recorded for a mark, and takes the event over. With a description,
// that is a new mark which covers nothing later. With none it is the open one, unless
// nobody wants that any more. Only one call may be under way.
func (t *Track) Record(d *Description, now int64, e driver.Event, kind driver.EventKind, record func(seq uint64) error) (seq uint64, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d != nil {
		if seq, err = t.open(*d, now, false); err == nil {
			t.pending(seq).explicit = true
		}
	} else if seq = t.last; !t.wantsEvent() {
		seq = t.done.Load()
	} else if t.Lender != nil || t.Syncer != nil {
		t.uses++
		defer t.unuse()
	}
	for err == nil && t.isOpen(seq) && (d != nil || t.Syncer == nil || t.wantsEvent()) {
		asOf := t.opens
		t.mu.Unlock()
		err = record(seq)
		if t.mu.Lock(); err == nil {
			t.newest = e
		}
		if !t.isOpen(seq) {
			break
		}
		if m := t.pending(seq); err == nil && m.opened <= asOf {
			m.event, m.kind, m.wasted = e, kind, false
			return seq, nil
		} else if err != nil && d != nil {
			unwanted := m.abandoned || !t.begun
			m.explicit, m.abandoned = false, false
			t.abandon(m, unwanted)
		}
	}
	t.events[kind] = append(t.events[kind], e)
	if err == nil && d != nil {
		_, err = t.Known(seq)
	}
	return seq, err
}

// Flush records the open mark now, since its stream is about to refuse questions.
func (t *Track) Flush() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.record()
}

// The rest needs Track.mu.

func (t *Track) isOpen(seq uint64) bool {
	return seq == t.last && seq != t.done.Load() && t.Err() == nil && t.pending(seq).event == 0
}

func (t *Track) wantsEvent() bool {
	return t.isOpen(t.last) && t.begun && t.refusal == nil && t.captured == nil && !t.pending(t.last).abandoned && !t.putOff()
}

// putOff reports whether the open mark is still too young for a record that may be wasted.
// One that follows the stream's own launches is not: it says when their memory is free.
func (t *Track) putOff() bool {
	if t.Syncer != nil {
		return t.group.Loop.Now() < t.syncAt || !t.threadFree()
	}
	m, over := t.pending(t.last), t.abandoned-mostWasted
	if t.group.RecordsQueue || m.Band.Park == plan.Flag || m.Band.Park == plan.Block {
		over = int(t.Peers.wasted.Load()) - mostWasted
	}
	return over >= 0 && t.Kind != PerThread && m.LaunchedAt == 0 && t.group.Loop.Now()-m.recordedAt < surelyDoubted<<min(over/4, 20)
}

// recorded counts the pending marks that have events.
func (t *Track) recorded() int {
	if t.isOpen(t.last) {
		return int(t.last-t.done.Load()) - 1
	}
	return int(t.last - t.done.Load())
}

// outcome is Known, but also for a mark that could not be made.
func (t *Track) outcome(seq uint64) (ended bool, err error) {
	if t.refusal != nil && t.isOpen(seq) {
		return true, t.refusal
	}
	return t.Known(seq)
}

// made is outcome for the call that has made the mark.
func (t *Track) made(seq uint64) (ended bool, err error) {
	if ended, err = t.outcome(seq); !ended && t.captured != nil && t.isOpen(seq) {
		ended, err = true, t.captured
	}
	if err != nil {
		t.giveUp(seq)
	}
	return ended, err
}

// open returns the mark that stands for the work queued so far.
func (t *Track) open(d Description, now int64, fresh bool) (seq uint64, err error) {
	if err = t.Err(); err != nil {
		return 0, err
	}
	if fresh = fresh || !t.isOpen(t.last); fresh {
		t.push()
	}
	m := t.pending(t.last)
	if fresh || m.abandoned {
		t.begun, t.direct, t.fed = false, false, false
	}
	if m.count() == 0 {
		m.Description, m.recordedAt = d, now
	}
	t.opens++
	m.opened, t.refusal, t.captured = t.opens, nil, nil
	t.abandon(m, false)
	return t.last, nil
}

// abandon notes whether all of a mark's waits were given up.
func (t *Track) abandon(m *pendingMark, abandoned bool) {
	switch {
	case m.explicit || m.abandoned == abandoned:
	case abandoned:
		if t.abandoned++; m.event != 0 && !m.wasted {
			m.wasted = true
			t.Peers.wasted.Add(1)
		}
	default:
		t.abandoned--
	}
	m.abandoned = abandoned
}

// record has the open mark recorded, if that is wanted. It lets go of the lock meanwhile.
func (t *Track) record() {
	if !t.wantsEvent() {
		return
	}
	if t.syncAt != 0 {
		t.prompt = promptWaits
	}
	seq, asOf, estimator := t.last, t.opens, t.pending(t.last).Estimator
	t.mu.Unlock()
	err := t.Source.Record(estimator)
	t.mu.Lock()
	t.refuse(seq, asOf, err)
}

// refuse ends the waits of an open mark with an error of the driver's, if there is one.
// The call was made at that count of opens.
func (t *Track) refuse(seq, asOf uint64, err error) {
	switch {
	case !t.isOpen(seq):
	case err == nil || gpuring.CodeOf(err) == gpuring.ErrCapturing:
		if t.pending(seq).opened <= asOf { // or else the capture may have ended before the mark was made
			t.captured = err
		}
	case !t.inUse():
		end := ending{err: err}
		for n := t.done.Load() + 1; n != seq+1; n++ {
			if m := t.pending(n); m.event == 0 {
				end.settle(m)
				m.refused = true
			}
		}
		end.conclude(t)
		t.refusal = err
		t.abandon(t.pending(seq), true)
	}
}
