package soak

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/reactor"
)

// This file is what the simulation knows without asking package gpu, and the
// checks against that. Times are nanoseconds on the virtual clock.

type device struct {
	*gpu.Device
	points []*gpu.Point
	blocks []bool // by point: a Wait would not return
	late   int64  // the most by which its plans may be behind the work
	latest int64  // the same, with no signals

	end       int64 // of the work of all its streams, closed ones too
	events    int   // that the program has made and not destroyed
	stoppedAt int64 // its work, by a fault; or sys.Never
	silent    bool  // only a probe finds that
	lostAt    int64 // when it was poisoned; or sys.Never
	closedAt  int64
	failQuery bool // queries fail
	poisoned  bool // by the user
}

type stream struct {
	*gpu.Stream
	dev      *device
	end      int64          // of its queued work
	covered  int64          // the end of what its newest mark stands for
	whole    bool           // it stands for its device
	event    *programsEvent // or for this
	closedAt int64
	locked   bool    // its callers own their threads
	marks    []*mark // the newest few
	count    int
	waits    []*wait // with no result yet, oldest first
}

type mark struct {
	gpu.Mark
	stream *stream
	index  int
	end    int64
	blocks bool
	known  bool
	result gpuring.Code
}

type wait struct {
	id       int
	mark     *mark
	began    int64
	excused  int64        // world.excused at that time
	ch       <-chan error // or it is a callback
	waiter   *loop.Waiter // if it can be cancelled
	caller   *caller      // if a goroutine is blocked in it
	selected reactor.Op   // if it is a Select
	ended    bool
}

func (m *mark) String() string {
	return fmt.Sprintf("mark %d of %v, whose work ends at %d", m.index, m.stream.Stream, m.end)
}

func (w *world) violate(format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf("at %d ns: %s", w.now(), fmt.Sprintf(format, args...))
	}
}

// over returns when the waits of s were ended on purpose, or sys.Never.
func (s *stream) over() int64 { return min(s.closedAt, s.dev.closedAt, s.dev.lostAt) }

// justify checks that an error has a cause in the model.
func (w *world) justify(s *stream, err error) {
	switch d, code := s.dev, gpuring.CodeOf(err); {
	case code == gpuring.ErrClosed && min(s.closedAt, d.closedAt) != sys.Never:
	case code == gpuring.ErrDeviceLost && (d.poisoned || d.failQuery || d.stoppedAt != sys.Never):
	default:
		w.violate("an error with no cause on %v: %v", s.Stream, err)
	}
}

// observe checks a mark's result, however it was learnt.
func (w *world) observe(m *mark, err error) {
	if err != nil {
		w.justify(m.stream, err)
	} else if m.end > min(w.now(), m.stream.dev.stoppedAt) {
		w.violate("early completion of %v", m)
	}
	code := gpuring.CodeOf(err)
	if m.known && code != m.result {
		w.violate("two results for %v: %s, then %s", m, m.result.Name(), code.Name())
	}
	m.known, m.result = true, code
}

func (w *world) begin(m *mark) *wait {
	w.seen[begun]++
	return &wait{id: w.seen[begun], mark: m, began: w.now(), excused: w.excused}
}

// finish takes the one result of a wait.
func (w *world) finish(x *wait, err error) {
	m, s := x.mark, x.mark.stream
	if x.ended {
		w.violate("two results for wait %d on %v", x.id, m)
		return
	}
	x.ended = true
	for _, n := range [...]int64{int64(x.id), w.now(), int64(gpuring.CodeOf(err))} {
		w.trace = (w.trace ^ uint64(n)) * 0x100000001b3
	}
	place := slices.Index(s.waits, x)
	if place >= 0 {
		s.waits = slices.Delete(s.waits, place, place+1)
	}
	if errors.Is(err, gpuring.ErrCancelled) {
		w.seen[cancelled]++
		return
	}
	w.observe(m, err)
	switch gpuring.CodeOf(err) {
	case 0:
		w.seen[done]++
	case gpuring.ErrClosed:
		w.seen[closed]++
	default:
		w.seen[lost]++
	}
	if place < 0 || x.ch != nil {
		return
	}
	if w.checkProgress(x); x.caller != nil || x.isSelect() { // a Select's callback comes a turn after its mark's
		return
	}
	// A callback may pass one on an earlier mark only if that came too late: after
	// it, and when its mark could have had its result.
	for _, y := range s.waits {
		if y.ch == nil && !y.isSelect() && y.caller == nil && y.mark.index < m.index && (y.id < x.id || y.began < min(m.end, s.over(), s.dev.stoppedAt)) {
			w.violate("out of order: the callback of %v ran before that of %v", m, y.mark)
		}
	}
}

// checkProgress checks that a wait is not overdue now.
func (w *world) checkProgress(x *wait) {
	s, d := x.mark.stream, x.mark.stream.dev
	due := sys.Add(max(min(x.mark.due(), d.stoppedAt), x.began), time.Duration(d.late))
	if d.silent {
		due = max(due, sys.Add(max(d.stoppedAt, x.began), time.Duration(d.late)+20*briskStall))
	}
	if c := x.caller; c != nil {
		due = min(sys.Add(due, loansLate), max(s.over(), x.began), c.cancelledAt, c.deadline)
		due = sys.Add(max(due, c.notBefore), stepsLate)
	} else {
		due = min(due, max(s.over(), x.began))
	}
	if w.now()-(w.excused-x.excused) > due {
		w.violate("no progress: wait %d, begun at %d on %v, was due by %d", x.id, x.began, x.mark, due)
	}
}

// audit runs whenever the loop has done all that is due.
func (w *world) audit() {
	for _, s := range w.streams {
		for i := 0; i < len(s.waits); i++ {
			select {
			case err := <-s.waits[i].ch:
				w.finish(s.waits[i], err)
				i--
			default:
				w.checkProgress(s.waits[i])
			}
		}
	}
	w.streams = slices.DeleteFunc(w.streams, func(s *stream) bool { return len(s.waits) == 0 && s.over() != sys.Never })
}

// event is something that the simulation counts, to show what it has covered.
type event int

const (
	begun event = iota
	done
	cancelled
	closed
	lost
	blocked
	appointed
	lent
	polled
	limited
	delayed
	dropped
	refused
	panicked
	faulted
	silenced
	closedStreams
	closedDevices
	selectedMarks
	selectedTimers
	closedSelects
	eventMarks
	wholeMarks
	followed
	events
)

var eventNames = [events]string{
	"waits", "waits done", "waits cancelled", "waits closed", "waits lost",
	"blocked callers", "leaders appointed", "seats lent", "polls", "marks over the limit",
	"delayed signals", "dropped signals", "refused calls", "panics", "faults", "silent losses", "closed streams", "closed devices",
	"Selects won by a mark", "Selects won by a timer", "Selects closed",
	"marks of events", "marks of whole devices", "waits on the device",
}

type tally [events]int

func (t *tally) add(other tally) {
	for e, n := range other {
		t[e] += n
	}
}

func (t tally) String() string {
	parts := make([]string, events)
	for e, n := range t {
		parts[e] = fmt.Sprint(n, " ", eventNames[e])
	}
	return strings.Join(parts, ", ")
}
