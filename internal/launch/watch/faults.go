package watch

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/launch/nvidia"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

const (
	statusNoDevice = 100

	// xidGrace lets a process that is at work show a fault by a status, or show that it has none.
	xidGrace = time.Second
)

// The Xids that end every context on a GPU, and those that end one. NVML does not say whose.
var (
	xidsOfTheGPU  = []int{48, 62, 64, 79, 95, 119, 120, 140}
	xidsOfContext = []int{13, 31, 43, 68, 69, 94, 109}
)

// fault is one that counts against the program's health, or may come to.
type fault struct {
	*Incident
	at       time.Duration
	when     uint64 // of a status: as its process's record has it
	suspects []int  // of an Xid: the processes that may have had it
	ofTheGPU bool   // it outlasts them all
	reported bool
}

func (f *fault) isNoDevice() bool { return f.Status == statusNoDevice }

func (w *Watcher) report(f *fault) {
	if f.reported = true; f.GPU != nil {
		f.GPU = w.gpu(f.GPU.UUID, f.GPU.Index) // more may be known by now
	}
	w.state.FaultCount++
	w.add(&w.faults, f.Incident)
}

// noteFault takes a fault that a call has returned, or that has ended a process with a dump.
func (w *Watcher) noteFault(p, before *shared.Reading) {
	pid, f := int(p.Pid), p.Fault
	switch written, asked := w.Host.Dump(pid); {
	case asked: // which breaks its context
		return
	case written && p.Ended && f.Broken == 0:
		f = shared.Fault{Launches: p.Totals.Launches}
		for _, t := range p.Threads {
			if t.Call != 0 {
				f.Call, f.Tid, f.Gpu, f.Kernel = uint32(t.Call&shared.CallName), t.Tid, t.Gpu, t.Kernel
			}
		}
	case f.When == before.Fault.When, f.Status == statusNoDevice && slices.ContainsFunc(w.open, (*fault).isNoDevice):
		return
	}
	i := w.newIncident(p, f.Gpu, f.Launches, f.Kernel)
	if i.Tid, i.Status = int(f.Tid), int(f.Status); f.Call != 0 {
		i.Call = w.memory.Call(f.Call)
	}
	who, _ := w.Host.Thread(pid, i.Tid)
	i.Process, i.Thread = who.Process, who.Name
	next := &fault{Incident: i, at: w.now, when: f.When}
	if at := time.Duration(f.When); at >= w.memory.Created && at < w.now {
		next.at, i.At = at, (at - w.memory.Created).Seconds()
	}
	// An Xid may have told of it already.
	w.open = slices.DeleteFunc(w.open, func(earlier *fault) bool {
		same := slices.Contains(earlier.suspects, pid)
		if same && earlier.reported {
			earlier.Call, earlier.Status, earlier.Tid = i.Call, i.Status, i.Tid
			next.Incident, next.reported = earlier.Incident, true
		} else if same {
			i.Xid = earlier.Xid
		}
		return same && !earlier.ofTheGPU
	})
	if w.open = append(w.open, next); !next.reported {
		w.report(next)
	}
}

// Xid takes an event, right after a look. One that ends a single context is the program's only if
// nobody else uses that GPU, and a process of the program's may have had work on it.
func (w *Watcher) Xid(x nvidia.Xid) {
	f := &fault{at: w.now, ofTheGPU: slices.Contains(xidsOfTheGPU, x.Number)}
	known := slices.ContainsFunc(w.open, func(other *fault) bool { return other.uuid() == x.UUID && (other.ofTheGPU || !f.ofTheGPU) })
	if w.gpus[x.UUID] == 0 || known || !f.ofTheGPU && !slices.Contains(xidsOfContext, x.Number) {
		return
	}
	for _, told := range w.faults {
		if told.uuid() == x.UUID && w.state.Elapsed.Seconds()-told.At < 2*xidGrace.Seconds() { // a status was quicker
			if told.Xid = x.Number; f.ofTheGPU {
				f.Incident, f.reported = told, true
				w.open = append(w.open, f)
			}
			return
		}
	}
	users, first := 0, &shared.Reading{}
	for _, index := range slices.Sorted(maps.Keys(w.live)) {
		p := w.live[index]
		if !slices.Contains(p.Gpus[:], w.gpus[x.UUID]) {
			continue
		}
		if users++; f.ofTheGPU || p.Settled < p.Totals.Launches {
			if f.suspects = append(f.suspects, int(p.Pid)); first.Pid == 0 {
				first = p
			}
		}
	}
	if f.ofTheGPU || len(f.suspects) > 0 && x.Processes <= users {
		f.Incident = w.newIncident(first, 0, first.Totals.Launches, 0)
		f.Xid, f.GPU = x.Number, w.gpu(x.UUID, 0)
		who, _ := w.Host.Thread(f.Pid, f.Pid)
		f.Process = who.Process
		w.open = append(w.open, f)
	}
}

// reviewFaults holds a fault against the program's health only while it lasts: a server may well
// start a new worker.
func (w *Watcher) reviewFaults() {
	w.open = slices.DeleteFunc(w.open, func(f *fault) bool { return !w.lasts(f) })
	for _, f := range w.open {
		if !f.reported && (f.ofTheGPU || w.now-f.at >= xidGrace) {
			w.report(f)
		}
		if f.reported && !slices.Contains(w.state.Faulted, f.Headline()) {
			w.state.Faulted = append(w.state.Faulted, f.Headline())
		}
	}
}

// lasts reports whether nothing has shown yet that a fault is over: work that began after it and ended well,
// a device that is found again, or the end of its process.
func (w *Watcher) lasts(f *fault) bool {
	switch {
	case f.ofTheGPU:
		return w.memory.Finished(w.gpus[f.uuid()]) < f.at
	case f.isNoDevice():
		return w.memory.DeviceFound() < f.at
	case f.suspects == nil:
		p := w.process(f.Pid)
		return p != nil && p.Fault.Broken != 0 && p.Fault.When == f.when && w.Host.Alive(f.Pid)
	}
	left := false
	for _, pid := range f.suspects {
		p := w.process(pid)
		if p == nil || !w.Host.Alive(pid) {
			return false
		}
		left = left || time.Duration(p.Finished) < f.at
	}
	return left
}
