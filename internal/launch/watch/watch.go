// Package watch follows a program through the shared memory, and keeps the record of its run:
// its totals, the calls that do not return, and its device faults.
package watch

import (
	"fmt"
	"time"

	"github.com/gpuring/gpuring/internal/launch/nvidia"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

// maxEnded is the most ended processes that keep an entry of their own.
const maxEnded = 10_000

// Host is what a watcher asks of the world outside the memory. No method may block.
type Host interface {
	// Thread reports whether a thread is one of the program's, and neither dead nor stopped.
	Thread(pid, tid int) (process.Thread, bool)
	// Alive reports whether a process is one of the program's, and not dead.
	Alive(pid int) bool
	// CPU is what the program's processes that have ended used.
	CPU() time.Duration
	// Throttled is how long a quota has held the program's cgroup back, since any fixed time.
	Throttled() time.Duration
	// GPU returns what is known of a GPU so far.
	GPU(uuid string) (nvidia.Usage, bool)
	// Locked reports whether cuda-checkpoint has locked a process. If that is not known yet, a look
	// follows when it is.
	Locked(pid int) (locked, known bool)
	// Dump reports whether the driver has written a core dump of a process, and whether it was asked for one.
	Dump(pid int) (written, asked bool)

	// Warn gets each warning once, and Report each stall and fault. The incident stays the watcher's,
	// and may be added to on its goroutine.
	Warn(message string)
	Report(*Incident)
}

// Options are a watcher's thresholds and its view of the outside.
type Options struct {
	// StallAfter and StallLimit are the ages at which a call is warned of, and at
	// which it ends the program. 0 is never.
	StallAfter, StallLimit time.Duration
	Host                   Host
}

// Watcher belongs to one goroutine.
type Watcher struct {
	Options
	memory *shared.Memory

	state             State
	now, started      time.Duration           // of the last look; of the first hook
	live              map[int]*shared.Reading // by the index of the record
	ended             []Process
	unlisted          shared.Totals
	gpus              map[string]uint32 // the names of those that the program has used, by UUID
	toldLate, toldCPU bool              // that the objective is out of reach
	throttledBefore   time.Duration
	queuedBefore      map[uint32]time.Duration // by thread, when it was first seen

	waits          map[waitID]*wait
	cutShort       []shared.Span // waits that a process's end left open
	open           []*fault
	stalls, faults []*Incident
}

// New returns a watcher that has not looked yet.
func New(m *shared.Memory, o Options) *Watcher {
	return &Watcher{Options: o, memory: m, now: m.Created, live: map[int]*shared.Reading{}, gpus: map[string]uint32{}}
}

// Interval is the longest time from one look to the next: an eighth of the first threshold.
func (w *Watcher) Interval() time.Duration {
	interval := 2 * time.Second // records of ended processes are freed at looks
	if threshold := w.threshold(); threshold > 0 {
		interval = min(interval, threshold/8)
	}
	return max(interval, 5*time.Millisecond)
}

// Next is the time to the next look. It is short at first, so that a short run is sampled too.
func (w *Watcher) Next() time.Duration {
	return min(max((w.now-max(w.started, w.memory.Created))/8, 100*time.Millisecond), w.Interval())
}

// Look reads the memory. It returns the stalls that have passed StallLimit.
func (w *Watcher) Look(now time.Duration) (overdue []*Incident) {
	passed := now - w.now
	if passed > 2*w.Interval() {
		passed = w.Interval() // this process was stopped too, or starved
	}
	s := &w.state
	w.now, s.Elapsed = now, now-w.memory.Created
	s.Stalled, s.Faulted, s.Open, s.Pending, s.Oldest = nil, nil, nil, 0, 0
	if !w.memory.Intact() {
		w.garbled()
		return nil
	}
	s.Seen |= w.memory.Seen()
	w.noteUnmet()
	if w.started == 0 {
		w.throttledBefore = w.Host.Throttled()
	}
	w.readProcesses()
	if w.started != 0 {
		s.Active = max(now-w.started, 0)
		s.Throttled = min(w.Host.Throttled()-w.throttledBefore, s.Active)
	}
	w.reviewFaults()
	return w.readThreads(passed)
}

func (w *Watcher) garbled() {
	if !w.state.Garbled {
		w.state.Garbled = true
		w.Host.Warn("the program has written over the memory that it reports into: figures may be short, and stalls may be missed")
	}
}

func (w *Watcher) noteUnmet() {
	late, cpu := w.memory.Unmet()
	if late > 0 && !w.toldLate {
		w.toldLate = true
		w.Host.Warn(fmt.Sprintf("the plan's late_us is out of reach for some waits on this host: they end up to %d µs late", late.Microseconds()))
	}
	if cpu > 0 && !w.toldCPU {
		w.toldCPU = true
		w.Host.Warn(fmt.Sprintf("the plan's cpu is out of reach for some waits on this host: they use %.3f of a core", cpu))
	}
}

func (w *Watcher) readProcesses() {
	readings, age := w.memory.Processes(), shared.Now()-w.memory.Created
	for index := range w.live {
		if readings[index] == nil { // only the launcher frees a record
			w.garbled()
		}
	}
	for index, p := range readings {
		before, known := w.live[index]
		if !known {
			before = &shared.Reading{Process: shared.Process{Pid: p.Pid}}
		}
		if p.Pid != before.Pid || !p.Totals.Follows(before.Totals, age) {
			w.garbled()
			if !known {
				continue
			}
			before.Ended, before.Threads = p.Ended, nil
			p = before
		}
		w.live[index] = p
		if since := time.Duration(p.SinceNs); p.SinceNs != before.SinceNs && since >= w.memory.Created && since-w.memory.Created <= age {
			if w.started == 0 || since < w.started {
				w.started = since
			}
			w.state.CPUBefore += max(time.Duration(p.BeforeNs), 0)
		}
		for _, gpu := range p.Gpus {
			if gpu == 0 {
				continue
			}
			if uuid := w.memory.GPU(gpu); uuid != "" && len(w.gpus) < 64 {
				w.gpus[uuid] = gpu
				w.Host.GPU(uuid) // which starts to follow it
			}
		}
		w.noteFault(p, before)
		if p.Ended {
			w.keepCutShort(p)
			delete(w.live, index)
			if len(w.ended) < maxEnded {
				w.ended = append(w.ended, entryOf(p))
			} else {
				w.unlisted.Add(p.Totals)
			}
		}
	}
}

// process returns the reading of a live process, or nil.
func (w *Watcher) process(pid int) *shared.Reading {
	for _, p := range w.live {
		if int(p.Pid) == pid {
			return p
		}
	}
	return nil
}
