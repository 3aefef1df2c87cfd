package watch

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

// Process is the totals of one process. Pid 0 stands for all that have no entry.
type Process struct {
	Pid  int
	Rank *int
	shared.Totals
}

// State is the record of a run, as of one look. Every report is made from it.
type State struct {
	shared.Totals
	Seen      uint32
	Processes []Process // that have reached a hook, by pid
	Live      int       // how many of them have not ended
	Garbled   bool      // the program has written over the memory

	ByCall, ByGPU []shared.Waits // the longest first

	Elapsed   time.Duration // since the program began
	Active    time.Duration // since its first hook
	CPU       time.Duration // of the processes that have ended
	CPUBefore time.Duration // of those that use the GPU, before they did
	Throttled time.Duration // by a cgroup's quota, while active
	Queued    time.Duration // for a core: the most of any thread that uses the GPU
	Busy      *float64      // the share of the time in which its GPUs ran kernels, if that is known

	Pending int // calls that have not returned
	Oldest  time.Duration
	Open    []shared.Span // waits that have not returned, or never did

	Stalls, Faults         []Incident // the first maxIncidents of each
	StallCount, FaultCount uint64
	Stalled, Faulted       []string // what is wrong now
}

// State returns the result of the last look, which the caller may keep.
func (w *Watcher) State() State {
	s, others := w.state, Process{Totals: w.unlisted}
	s.Processes, s.Open = slices.Clone(w.ended), slices.Concat(w.cutShort, s.Open)
	for _, p := range w.live {
		if p.Pid == 0 {
			others.Add(p.Totals)
		} else {
			s.Processes, s.Live = append(s.Processes, entryOf(p)), s.Live+1
		}
	}
	if others != (Process{}) {
		s.Processes = append(s.Processes, others)
	}
	slices.SortStableFunc(s.Processes, func(a, b Process) int { return cmp.Compare(a.Pid, b.Pid) })
	for i := range s.Processes {
		// A wait that the program's end cut short has its sleeps counted, and not its length.
		p := &s.Processes[i]
		p.WaitedNs = max(p.WaitedNs, p.SleptNs)
		s.Add(p.Totals)
	}
	if !s.Garbled {
		s.ByCall, s.ByGPU = w.memory.Waits()
	}
	s.CPU, s.Busy = max(w.Host.CPU(), time.Duration(s.CpuNs)), w.busy()
	for _, i := range w.stalls {
		s.Stalls = append(s.Stalls, *i)
	}
	for _, i := range w.faults {
		s.Faults = append(s.Faults, *i)
	}
	return s
}

func entryOf(p *shared.Reading) Process { return Process{int(p.Pid), rankOf(p), p.Totals} }

func rankOf(p *shared.Reading) *int {
	if p.Rank == 0 {
		return nil
	}
	return new(int(p.Rank - 1))
}

func (w *Watcher) busy() *float64 {
	const enough = 3 // samples
	var sum, known float64
	for uuid := range w.gpus {
		if u, _ := w.Host.GPU(uuid); u.Samples >= enough {
			sum, known = sum+u.Mean, known+1
		}
	}
	if known == 0 {
		return nil
	}
	return new(sum / known)
}
