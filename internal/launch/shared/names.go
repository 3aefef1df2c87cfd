package shared

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/ianlancetaylor/demangle"
)

// text returns a name's bytes, if it is of this kind.
func (m *Memory) text(index, kind uint32) (string, bool) {
	if index >= uint32(len(m.header.Names)) {
		return "", false
	}
	n := load(&m.header.Names[index])
	end := uint64(n.At) + uint64(n.Length)
	if n.Kind != kind || n.Length > 1<<16 || end > uint64(len(m.header.Text)) {
		return "", false
	}
	return string(m.header.Text[n.At:end]), true
}

var callPattern = regexp.MustCompile(`^\w{1,64}$`)

// Call returns the name of a driver call. It is "other" for one that has no hook.
func (m *Memory) Call(index uint32) string {
	if text, _ := m.text(index, nameCall); callPattern.MatchString(text) {
		return text
	}
	return "other"
}

// GPU returns a GPU's UUID as nvidia-smi writes it, or "".
func (m *Memory) GPU(index uint32) string {
	id, _ := m.text(index, NameGPU)
	if len(id) != 16 {
		return ""
	}
	return fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}

// Finished returns when the last synchronisation that succeeded on a GPU began, or 0.
func (m *Memory) Finished(gpu uint32) time.Duration {
	return time.Duration(load(&m.header.Names[gpu%kernelsFrom]).Finished)
}

// Readable demangles a kernel's name, and leaves nothing in it that a terminal would act on.
func Readable(kernel string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, demangle.Filter(kernel, demangle.NoParams, demangle.MaxLength(12)))
}

// Kernel is a kernel or a graph that was launched.
type Kernel struct {
	Name    string   `json:"name"`
	Count   int      `json:"count"`
	Kernels []string `json:"kernels,omitempty"` // of a graph
}

func (m *Memory) kernel(index uint32) Kernel {
	if text, ok := m.text(index, nameKernel); ok {
		return Kernel{Name: Readable(text)}
	}
	list, ok := m.text(index, nameGraph)
	if !ok {
		return Kernel{Name: "(unnamed)"}
	}
	graph := Kernel{Name: "graph"}
	for rest := []byte(list); len(rest) >= 4 && len(graph.Kernels) < 256; rest = rest[4:] {
		if text, ok := m.text(binary.NativeEndian.Uint32(rest), nameKernel); ok {
			graph.Kernels = append(graph.Kernels, Readable(text))
		}
	}
	return graph
}

// Recent returns the last of a process's first so many launches, the newest first, with repeats
// folded. current is a launch that has not returned, or 0.
func (m *Memory) Recent(p *Process, launches uint64, current uint32) []Kernel {
	const most = 64
	var names []uint32
	if current != 0 {
		names = append(names, current)
	}
	size := uint64(len(p.Recent))
	for n := min(launches, p.Totals.Launches); n > 0 && p.Totals.Launches-n < size; n-- {
		names = append(names, p.Recent[(n-1)%size])
	}
	kernels, places := []Kernel{}, map[uint32]int{}
	for _, name := range names {
		if _, listed := places[name]; !listed && len(kernels) < most {
			places[name], kernels = len(kernels), append(kernels, m.kernel(name))
		}
		if i, listed := places[name]; listed {
			kernels[i].Count++
		}
	}
	return kernels
}

// Waits are those in one call, or for one GPU.
type Waits struct {
	Name   string
	Count  uint64
	Waited time.Duration
}

// Waits returns the waits by call and by GPU, the longest first. Past 64 of either, the rest are "other".
func (m *Memory) Waits() (calls, gpus []Waits) {
	add := func(list []Waits, label string, n name) []Waits {
		if len(list) >= 64 && !slices.ContainsFunc(list, func(w Waits) bool { return w.Name == label }) || label == "" {
			label = "other"
		}
		i := slices.IndexFunc(list, func(w Waits) bool { return w.Name == label })
		if i < 0 {
			i, list = len(list), append(list, Waits{Name: label})
		}
		list[i].Count += n.Count
		list[i].Waited += time.Duration(n.Nanoseconds)
		return list
	}
	most := uint64(Now()-m.Created+time.Second) * MaxThreads
	for i := range uint32(kernelsFrom) {
		switch n := load(&m.header.Names[i]); {
		case n.Count == 0 || n.Nanoseconds > most:
		case n.Kind == nameCall:
			calls = add(calls, m.Call(i), n)
		case n.Kind == NameGPU:
			gpus = add(gpus, m.GPU(i), n)
		}
	}
	for _, list := range [][]Waits{calls, gpus} {
		slices.SortFunc(list, func(a, b Waits) int { return cmp.Or(cmp.Compare(b.Waited, a.Waited), cmp.Compare(a.Name, b.Name)) })
	}
	return calls, gpus
}
