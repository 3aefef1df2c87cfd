package shared

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/testing/child"
)

func TestLayoutIsMadeFromTheHeader(t *testing.T) {
	child.Need(t)
	want, err := exec.Command("./generate.sh").Output()
	require.NoError(t, err)
	got, err := os.ReadFile("layout.go")
	require.NoError(t, err)
	require.Equal(t, string(want), string(got), "run go generate")
}

func newMemory(t *testing.T, traceRecords int) *Memory {
	m, err := New(traceRecords)
	require.NoError(t, err)
	return m
}

func (m *Memory) name(index, kind uint32, text string) *name {
	n := &m.header.Names[index]
	*n = name{At: m.header.TextUsed[0], Length: uint32(copy(m.header.Text[m.header.TextUsed[0]:], text)), Kind: kind}
	m.header.TextUsed[0] += n.Length
	return n
}

func TestRecentKernelsAreDemangledFoldedAndHarmless(t *testing.T) {
	m := newMemory(t, 0)
	m.name(1, nameKernel, "_ZN2at6native4gemmIfEEvPT_i")
	m.name(2, nameKernel, "evil\x1b[2J\n")
	m.name(3, nameGraph, "\x01\x00\x00\x00\xff\xff\xff\xff")
	p := &Process{Totals: Totals{Launches: 2050}}
	for i := range p.Recent {
		p.Recent[i] = 1
	}
	p.Recent[0], p.Recent[1], p.Recent[1023] = 3, 2, 1<<31
	require.Equal(t, []Kernel{
		{"evil?[2J?", 1, nil}, {"graph", 1, []string{"at::native::gemm<float>"}}, {"(unnamed)", 1, nil}, {"at::native::gemm<float>", 1021, nil},
	}, m.Recent(p, 2050, 0))
	require.Equal(t, "graph", m.Recent(p, 2049, 0)[0].Name, "what came after a fault is no suspect")
}

func TestLabelsAreBounded(t *testing.T) {
	m := newMemory(t, 0)
	for i := range uint32(500) {
		m.name(i+1, nameCall, fmt.Sprint("cuCall", i)).Count = 1
	}
	m.name(501, nameCall, `"}`).Count = 1
	calls, _ := m.Waits()
	require.Len(t, calls, 65)
	require.Contains(t, calls, Waits{Name: "other", Count: 501 - 64})
}

func TestTheTraceKeepsTheNewestWithParentsFirst(t *testing.T) {
	m := newMemory(t, 4)
	start := uint64(m.Created)
	for _, s := range []Span{{StartNs: 0}, {StartNs: 1}, {StartNs: 2}, {StartNs: 3}, {StartNs: 4}, {StartNs: 3}} {
		m.header.TraceNext++
		s.Stamp, s.Kind, s.StartNs, s.EndNs = m.header.TraceNext, TraceWait, start+s.StartNs, start+9
		m.trace[(s.Stamp-1)%4] = s
	}
	spans, dropped := m.Spans([]Span{{StartNs: start + 2}})
	var stamps []uint64
	for s := range spans {
		stamps = append(stamps, s.Stamp)
	}
	require.Equal(t, []uint64{0, 3, 6, 4, 5}, stamps)
	require.EqualValues(t, 2, dropped)
}
