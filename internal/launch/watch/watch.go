// Package watch follows a program through the shared memory: its totals, its device
// faults, and the calls that do not return.
package watch

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

// maxEnded is the most ended processes that keep an entry of their own.
const maxEnded = 10_000

// Options are a watcher's thresholds and its view of the outside.
type Options struct {
	// StallAfter and StallLimit are the ages at which a call is warned of, and at
	// which it ends the program. 0 is never.
	StallAfter, StallLimit time.Duration
	// Running reports whether a thread is one of the program's, and neither dead nor
	// stopped. If so it gives a description for people.
	Running func(pid, tid int) (description string, ok bool)
	// Alive reports whether a process is one of the program's, and not dead.
	Alive func(pid int) bool
	// Warn gets each warning once.
	Warn func(message string)
}

// Process is the totals of one process. Pid 0 stands for all that have no entry.
type Process struct {
	Pid int
	shared.Totals
}

// State is what is known after a look.
type State struct {
	shared.Totals
	Seen      shared.Seen
	Elapsed   time.Duration // since the program began
	Active    time.Duration // since its first hook
	Processes []Process     // that have reached a hook, by pid
	Live      int           // how many of them have not ended
	Garbled   bool          // the program has written over the memory

	Pending          int // calls that have not returned
	Oldest           time.Duration
	Stalls           uint64   // calls that were found stalled
	Stalled, Faulted []string // what is wrong now
}

// call is a pending call, with the time for which it was seen to run.
type call struct {
	age     time.Duration
	stopped bool // at the last look
	stalled bool
}

// Watcher belongs to one goroutine.
type Watcher struct {
	Options
	memory *shared.Memory

	state             State
	lastLook, started time.Duration
	live              map[int]shared.Process // by the index of the record
	ended             []Process
	unlisted          shared.Totals
	toldLate, toldCPU bool // that the objective is out of reach
	calls             map[shared.Pending]call
}

// New returns a watcher that has not looked yet.
func New(m *shared.Memory, o Options) *Watcher {
	return &Watcher{Options: o, memory: m, lastLook: m.Created, live: map[int]shared.Process{}}
}

// Interval is the time from one look to the next: an eighth of the first threshold.
func (w *Watcher) Interval() time.Duration {
	interval := 2 * time.Second // records of ended processes are freed at looks
	for _, threshold := range []time.Duration{w.StallAfter, w.StallLimit} {
		if threshold > 0 {
			interval = min(interval, threshold/8)
		}
	}
	return max(interval, 5*time.Millisecond)
}

// Look reads the memory. It returns a description of a call that has passed
// StallLimit, or "".
func (w *Watcher) Look(now time.Duration) (overdue string) {
	w.state.Elapsed, w.state.Stalled, w.state.Faulted = now-w.memory.Created, nil, nil
	w.state.Pending, w.state.Oldest = 0, 0
	if !w.memory.Intact() {
		w.garbled()
		return ""
	}
	w.state.Seen |= w.memory.Seen()
	w.noteUnmet()
	w.readProcesses()
	if w.started != 0 {
		w.state.Active = max(now-w.started, 0)
	}
	overdue = w.readCalls(now)
	w.lastLook = now
	return overdue
}

func (w *Watcher) garbled() {
	if !w.state.Garbled {
		w.state.Garbled = true
		w.Warn("the program has written over the memory that it reports into: figures may be short, and stalls may be missed")
	}
}

func (w *Watcher) noteUnmet() {
	late, cpu := w.memory.Unmet()
	if late > 0 && !w.toldLate {
		w.toldLate = true
		w.Warn(fmt.Sprintf("the plan's late_us is out of reach for some waits on this host: they end up to %d µs late", late.Microseconds()))
	}
	if cpu > 0 && !w.toldCPU {
		w.toldCPU = true
		w.Warn(fmt.Sprintf("the plan's cpu is out of reach for some waits on this host: they use %.3f of a core", cpu))
	}
}

func (w *Watcher) readProcesses() {
	missing := len(w.live) // only the launcher frees a record
	for index, p := range w.memory.Processes() {
		before, known := w.live[index]
		if known {
			missing--
		}
		if p.Garbled || known && (p.Pid != before.Pid || p.Waits < before.Waits) {
			w.garbled()
			if !known {
				continue
			}
			before.Ended = p.Ended
			p = before
		}
		if p.Since != 0 && (w.started == 0 || p.Since < w.started) {
			w.started = p.Since
		}
		w.noteFault(p, before)
		w.live[index] = p
		if p.Ended {
			delete(w.live, index)
			if len(w.ended) < maxEnded {
				w.ended = append(w.ended, Process{p.Pid, p.Totals})
			} else {
				w.unlisted.Add(p.Totals)
			}
		}
	}
	if missing > 0 {
		w.garbled()
	}
}

// noteFault holds a fault against the program's health only while its process lives,
// since a server may well start a new worker.
func (w *Watcher) noteFault(p, before shared.Process) {
	if p.Fault == 0 || p.Pid == 0 {
		return
	}
	message := fmt.Sprintf("device fault: %v returned CUDA error %d in process %d", p.FaultCall, p.Fault, p.Pid)
	if p.Fault != before.Fault {
		w.Warn(message)
	}
	if !p.Ended && w.Alive(p.Pid) {
		w.state.Faulted = append(w.state.Faulted, message)
	}
}

// readCalls ages a call only by time that this process saw pass while the thread was
// not stopped. So a job that is suspended for an hour does not come back stalled.
func (w *Watcher) readCalls(now time.Duration) (overdue string) {
	passed := now - w.lastLook
	if passed > 2*w.Interval() {
		passed = w.Interval() // this process was stopped too, or starved
	}
	calls := map[shared.Pending]call{}
	for p := range w.memory.Pending() {
		c, known := w.calls[p]
		who, running := w.Running(p.Pid, p.Tid)
		if running && !c.stopped {
			if known {
				c.age += passed
			} else {
				c.age = max(min(now-p.Since, passed), 0)
			}
		}
		if c.stopped = !running; running {
			w.state.Pending, w.state.Oldest = w.state.Pending+1, max(w.state.Oldest, c.age)
			late, over := w.StallAfter > 0 && c.age >= w.StallAfter, w.StallLimit > 0 && c.age >= w.StallLimit
			if late || over {
				message := fmt.Sprintf("stall: %s has not returned for %v, in %s", describe(p), c.age.Round(time.Millisecond), who)
				w.state.Stalled = append(w.state.Stalled, message)
				if over {
					overdue = message
				} else if !c.stalled {
					w.Warn(message)
				}
				if !c.stalled {
					c.stalled, w.state.Stalls = true, w.state.Stalls+1
				}
			}
		}
		calls[p] = c
	}
	w.calls = calls
	return overdue
}

func describe(p shared.Pending) string {
	if p.On == 0 {
		return p.Call.String()
	}
	return fmt.Sprintf("%v on %#x", p.Call, p.On)
}

// State returns the result of the last look, which the caller may keep.
func (w *Watcher) State() State {
	s, others := w.state, Process{0, w.unlisted}
	s.Processes = slices.Clone(w.ended)
	for _, p := range w.live {
		if p.Pid == 0 {
			others.Add(p.Totals)
		} else {
			s.Processes, s.Live = append(s.Processes, Process{p.Pid, p.Totals}), s.Live+1
		}
	}
	if others != (Process{}) {
		s.Processes = append(s.Processes, others)
	}
	slices.SortStableFunc(s.Processes, func(a, b Process) int { return cmp.Compare(a.Pid, b.Pid) })
	for _, p := range s.Processes {
		s.Add(p.Totals)
	}
	return s
}
