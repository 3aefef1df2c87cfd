package watch

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpuring/gpuring/internal/launch/dump"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

// maxIncidents is the most stalls, and the most faults, that are kept.
const maxIncidents = 100

// Incident is a stall or a device fault. The JSON names are fixed.
type Incident struct {
	At      float64         `json:"at_s"`
	Lasted  float64         `json:"lasted_s,omitempty"` // a stall has this, and a fault not
	Pid     int             `json:"pid"`
	Tid     int             `json:"tid"`
	Process string          `json:"process"`
	Thread  string          `json:"thread"`
	Rank    *int            `json:"rank"`
	GPU     *GPU            `json:"gpu"`
	Call    string          `json:"call"`
	Status  int             `json:"status"`
	Xid     int             `json:"xid,omitempty"`
	Kernels []shared.Kernel `json:"kernels"`
	Ranks   *Ranks          `json:"ranks,omitempty"`
	Dump    string          `json:"dump,omitempty"`
	Running []dump.Grid     `json:"running,omitempty"` // by the dump

	Last bool `json:"-"` // of the stalls that one look found

	on            uint64
	stall, polled bool
}

// GPU is the one that an incident is on.
type GPU struct {
	Index int      `json:"index"` // nvidia-smi's, or without NVML the process's own
	UUID  string   `json:"uuid"`
	Busy  *float64 `json:"busy"`
}

func (i *Incident) uuid() string {
	if i.GPU == nil {
		return ""
	}
	return i.GPU.UUID
}

func (w *Watcher) gpu(uuid string, ordinal int) *GPU {
	g := &GPU{Index: ordinal, UUID: uuid}
	if u, known := w.Host.GPU(uuid); known {
		if g.Index = u.Index; u.Samples > 0 {
			g.Busy = &u.Now
		}
	}
	return g
}

// newIncident takes a GPU as a thread's record has it. With none, it is the first that the process has used.
func (w *Watcher) newIncident(p *shared.Reading, gpu uint32, launches uint64, launching uint32) *Incident {
	i := &Incident{At: w.state.Elapsed.Seconds(), Pid: int(p.Pid), Rank: rankOf(p), Kernels: w.memory.Recent(&p.Process, launches, launching)}
	for ordinal, name := range p.Gpus {
		if uuid := w.memory.GPU(name); uuid != "" && (i.GPU == nil || int(gpu) == ordinal+1) {
			i.GPU = w.gpu(uuid, ordinal)
		}
	}
	return i
}

func (w *Watcher) add(list *[]*Incident, i *Incident) {
	if len(*list) < maxIncidents {
		*list = append(*list, i)
	}
	w.Host.Report(i)
}

// IsStall tells a stall from a fault.
func (i *Incident) IsStall() bool { return i.stall }

var statusNames = map[int]string{
	statusNoDevice: "no device, though this run had one", 214: "uncorrectable ECC error", 220: "uncorrectable NVLink error",
	226: "contained error", 700: "illegal address", 702: "launch timeout", 710: "device-side assert", 714: "stack error",
	715: "illegal instruction", 716: "misaligned address", 717: "invalid address space", 718: "invalid program counter",
	719: "launch failure", 721: "tensor memory leak", 810: "MPS client ended", 911: "external device error", 999: "unknown error",
}

// Headline says what happened and where, in one line.
func (i *Incident) Headline() string {
	var what, where string
	call, lasted := i.Call, time.Duration(i.Lasted*float64(time.Second)).Round(time.Millisecond)
	if call == "other" {
		call = "a call that has no hook"
	}
	if i.on != 0 {
		call += fmt.Sprintf(" on %#x", i.on)
	}
	switch {
	case i.IsStall() && i.polled:
		what = fmt.Sprintf("stall: %s has found the same work unfinished for %v", call, lasted)
	case i.IsStall():
		what = fmt.Sprintf("stall: %s has not returned for %v", call, lasted)
	case i.Status != 0:
		what = fmt.Sprintf("device fault: %s returned CUDA error %d (%s)", call, i.Status, statusNames[i.Status])
	case i.Xid != 0:
		what = fmt.Sprintf("device fault: the kernel's driver reported Xid %d", i.Xid)
	default:
		what = strings.TrimSuffix("device fault: the driver wrote a dump and ended the process, in "+call, ", in ")
	}
	if i.Pid != 0 {
		where = ", in " + named("process", i.Pid, i.Process)
	}
	if i.Tid != 0 {
		where += ", " + named("thread", i.Tid, i.Thread)
	}
	if i.Rank != nil {
		where += fmt.Sprint(", rank ", *i.Rank)
	}
	return what + where
}

func named(kind string, id int, name string) string {
	return strings.TrimSuffix(fmt.Sprintf("%s %d %q", kind, id, name), ` ""`)
}

// String is the whole report, in a few lines.
func (i *Incident) String() string {
	const mostLines, mostInGraph = 8, 8
	lines := []string{i.Headline()}
	if g := i.GPU; g != nil {
		line := fmt.Sprintf("  on GPU %d (%s)", g.Index, g.UUID)
		switch {
		case g.Busy == nil:
		case *g.Busy == 0:
			line += ", which is idle"
		default:
			line += fmt.Sprintf(", which is %.0f%% busy", 100**g.Busy)
		}
		lines = append(lines, line)
	}
	if len(i.Kernels) > 0 {
		lines = append(lines, "  the last launches, newest first, are suspects and not proven (-dump can tell):")
	}
	for n, k := range i.Kernels {
		if n == mostLines {
			lines = append(lines, fmt.Sprintf("    and %d more, which -json lists", len(i.Kernels)-n))
			break
		}
		lines = append(lines, fmt.Sprintf("    %d × %s", k.Count, Shorten(k.Name)))
		for n, name := range k.Kernels {
			if n == mostInGraph {
				lines = append(lines, fmt.Sprintf("        and %d more, which -json lists", len(k.Kernels)-n))
				break
			}
			lines = append(lines, "        "+Shorten(name))
		}
	}
	if i.Ranks != nil && i.Last {
		lines = append(lines, "  "+i.Ranks.String())
	}
	return strings.Join(lines, "\n")
}

// Shorten cuts a kernel's name to what a line holds.
func Shorten(name string) string {
	const most = 160
	if runes := []rune(name); len(runes) > most {
		return string(runes[:most]) + "…"
	}
	return name
}
