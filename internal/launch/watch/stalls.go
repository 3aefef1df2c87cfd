package watch

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

const (
	// givenUp is how long after its next query was due a thread is still taken to poll.
	givenUp = 1500 * time.Millisecond
	// mostSampled is how many threads are asked for their time in a core's queue, beside those that wait.
	mostSampled = 32
)

// waitID is the same for two readings of one call, or of the polling of one piece of work.
type waitID struct {
	pid, tid    uint32
	call, since uint64 // since is 0 for a call
}

// wait is a call that has not returned, or work that is polled.
type wait struct {
	age       time.Duration // for which it was seen to run
	watched   time.Duration // the same, not cut short at the last query
	user      time.Duration // the thread's own CPU at the last look
	seen, gap time.Duration // of polling: its last query, and the time since the one before
	stopped   bool          // at the last look
	pending   bool          // at this look
	compiles  bool          // the same
	incident  *Incident     // once it is a stall
}

// threshold is the age at which a wait is a stall, or 0 for never.
func (w *Watcher) threshold() time.Duration {
	if w.StallAfter == 0 || w.StallLimit == 0 {
		return max(w.StallAfter, w.StallLimit)
	}
	return min(w.StallAfter, w.StallLimit)
}

// readThreads ages a wait only by time that this process saw pass while the thread was
// not stopped. So a job that is suspended for an hour does not come back stalled.
func (w *Watcher) readThreads(passed time.Duration) (overdue []*Incident) {
	waits, queued := map[waitID]*wait{}, map[uint32]time.Duration{}
	var found []*Incident
	compiling := map[uint32]bool{}
	for id, c := range w.waits {
		compiling[id.pid] = compiling[id.pid] || c.compiles
	}
	for _, index := range slices.Sorted(maps.Keys(w.live)) {
		p := w.live[index]
		for _, t := range p.Threads {
			if t.Call == 0 && t.PollSinceNs == 0 && (t.Gpu == 0 || len(queued) >= mostSampled) {
				continue
			}
			who, running := w.Host.Thread(int(t.Pid), int(t.Tid))
			if before, known := w.queuedBefore[t.Tid]; known {
				queued[t.Tid], w.state.Queued = before, max(w.state.Queued, who.Queued-before)
			} else if running {
				queued[t.Tid] = who.Queued
			}
			for _, id := range waitsOf(t) {
				c := w.age(id, t, who, running, compiling[t.Pid], passed)
				if waits[id] = c; !c.pending {
					continue
				}
				if c.incident == nil && w.isStall(id, t, c) {
					c.incident = w.newStall(p, id, t, who)
					found = append(found, c.incident)
				}
				if c.incident != nil {
					c.incident.Lasted = c.age.Round(time.Millisecond).Seconds()
					w.state.Stalled = append(w.state.Stalled, c.incident.Headline())
					if w.StallLimit > 0 && c.age >= w.StallLimit {
						overdue = append(overdue, c.incident)
					}
					break // a thread is stuck in one place
				}
			}
		}
	}
	w.waits, w.queuedBefore = waits, queued
	for i, stall := range found {
		stall.Ranks, stall.Last = w.ranks(), i == len(found)-1
		w.state.StallCount++
		w.add(&w.stalls, stall)
	}
	return overdue
}

func waitsOf(t shared.Thread) (ids []waitID) {
	if t.PollSinceNs != 0 {
		ids = append(ids, waitID{t.Pid, t.Tid, t.PollCall, t.PollSinceNs})
	}
	if t.Call != 0 {
		ids = append(ids, waitID{t.Pid, t.Tid, t.Call, 0})
	}
	return ids
}

// spanOf returns a wait that has not returned, up to this look.
func (w *Watcher) spanOf(id waitID, t shared.Thread) shared.Span {
	s := shared.Span{Kind: shared.TraceWait, Pid: t.Pid, Tid: t.Tid, Call: uint32(id.call & shared.CallName), On: t.On, StartNs: t.SinceNs, EndNs: uint64(w.now)}
	if id.since != 0 {
		s.On, s.StartNs = t.PollOn, id.since
	}
	if s.StartNs < uint64(w.memory.Created) || s.StartNs > s.EndNs {
		s.StartNs = s.EndNs
		if c := w.waits[id]; c != nil {
			s.StartNs -= uint64(c.age)
		}
	}
	return s
}

func (w *Watcher) keepCutShort(p *shared.Reading) {
	for _, t := range p.Threads {
		for _, id := range waitsOf(t) {
			if len(w.cutShort) < shared.MaxThreads && (id.since == 0 || w.waits[id] != nil && w.waits[id].incident != nil) {
				w.cutShort = append(w.cutShort, w.spanOf(id, t))
			}
		}
	}
}

func (w *Watcher) age(id waitID, t shared.Thread, who process.Thread, running, compiling bool, passed time.Duration) *wait {
	span := w.spanOf(id, t)
	c, known := w.waits[id]
	// A call that has not waited, and is at work, is compiling. Others may be kept out of the driver meanwhile.
	unwaited := id.since == 0 && t.Yielded != t.Call
	compiles := known && unwaited && id.call&shared.CallMayCompile != 0 && who.User > c.user
	switch {
	case !known:
		c = &wait{age: min(time.Duration(span.EndNs-span.StartNs), passed)}
	case compiles || unwaited && compiling:
		c.age = 0
	case running && !c.stopped:
		c.age += passed
		c.watched += passed
	}
	c.user, c.stopped, c.pending, c.compiles = who.User, !running, running, compiles
	if id.since != 0 { // polling counts only up to its last query
		if seen := time.Duration(t.PollSeenNs); seen != c.seen {
			c.seen, c.gap = seen, min(seen-cmp.Or(c.seen, seen), w.threshold())
		}
		c.age = min(max(c.age, c.watched), max(c.seen-time.Duration(id.since), 0))
		c.pending = running && w.now-c.seen < c.gap+givenUp
	} else if running {
		w.state.Pending, w.state.Oldest = w.state.Pending+1, max(w.state.Oldest, c.age)
	}
	if c.pending {
		w.state.Open = append(w.state.Open, span)
	}
	return c
}

func (w *Watcher) isStall(id waitID, t shared.Thread, c *wait) bool {
	if w.threshold() == 0 || c.age < w.threshold() {
		return false
	}
	if id.since != 0 || t.Yielded == t.Call {
		return true // it is not kept out of the driver
	}
	locked, known := w.Host.Locked(int(id.pid))
	if locked {
		c.age = 0
	}
	return known && !locked
}

func (w *Watcher) newStall(p *shared.Reading, id waitID, t shared.Thread, who process.Thread) *Incident {
	i := w.newIncident(p, t.Gpu, p.Totals.Launches, t.Kernel)
	i.stall, i.Tid, i.Process, i.Thread = true, int(t.Tid), who.Process, who.Name
	i.Call, i.on, i.polled = w.memory.Call(uint32(id.call&shared.CallName)), t.On, id.since != 0
	if i.polled {
		i.on = t.PollOn
	}
	return i
}

// Ranks sorts the ranks of a job by what they were doing at a stall.
type Ranks struct {
	Stuck      []int `json:"stuck"`
	NotWaiting []int `json:"not_waiting"`
	Ended      []int `json:"ended"`
}

// ranks returns nil unless there are several. One that came to its wait a little later is stuck too.
func (w *Watcher) ranks() *Ranks {
	r := &Ranks{[]int{}, []int{}, []int{}}
	lists := map[int]*[]int{}
	for _, p := range w.ended {
		if p.Rank != nil {
			lists[*p.Rank] = &r.Ended
		}
	}
	for _, p := range w.live {
		if rank := rankOf(p); rank != nil && lists[*rank] != &r.Stuck {
			lists[*rank] = &r.NotWaiting
			for id, c := range w.waits {
				if id.pid == p.Pid && c.pending && c.age >= w.threshold()/4 {
					lists[*rank] = &r.Stuck
				}
			}
		}
	}
	if len(lists) < 2 {
		return nil
	}
	for _, rank := range slices.Sorted(maps.Keys(lists)) {
		*lists[rank] = append(*lists[rank], rank)
	}
	return r
}

func (r *Ranks) String() string {
	var parts []string
	for i, ranks := range [][]int{r.Stuck, r.NotWaiting, r.Ended} {
		var numbers []string
		for _, rank := range ranks {
			numbers = append(numbers, strconv.Itoa(rank))
		}
		if len(ranks) > 0 {
			parts = append(parts, fmt.Sprintf("%s: %s", []string{"stuck", "not waiting", "ended"}[i], strings.Join(numbers, ", ")))
		}
	}
	if len(r.NotWaiting)+len(r.Ended) > 0 {
		return "ranks " + strings.Join(parts, "; ") + ". One that is not stuck is usually the cause"
	}
	return "ranks " + strings.Join(parts, "; ") + ". That is all of them on this host"
}
