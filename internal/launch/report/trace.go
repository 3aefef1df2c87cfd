package report

import (
	"bufio"
	"fmt"
	"io"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

const (
	// TraceRecords and TraceInterval let a program write 2.6 million records a second.
	TraceRecords  = 1 << 18
	TraceInterval = 100 * time.Millisecond

	// maxEvents keeps the file, at about 120 bytes each, to what Perfetto can open.
	maxEvents = 5_000_000
)

// Trace copies the memory's trace to a file in Chrome's JSON trace format.
type Trace struct {
	reader shared.TraceReader
	out    *bufio.Writer // keeps its first error
	events uint64        // with those past maxEvents
}

// NewTrace begins the file.
func NewTrace(m *shared.Memory, out io.Writer) *Trace {
	t := &Trace{reader: shared.TraceReader{Memory: m}, out: bufio.NewWriterSize(out, 64<<10)}
	_, _ = t.out.WriteString(`{"displayTimeUnit":"ns","traceEvents":[`)
	return t
}

// Drain writes what is new.
func (t *Trace) Drain() {
	t.drain(false)
	_ = t.out.Flush()
}

// Finish ends the file. It returns a warning if events are missing from it.
func (t *Trace) Finish() (warning string, err error) {
	t.drain(true)
	_, _ = t.out.WriteString("\n]}\n")
	if t.events > maxEvents {
		warning = fmt.Sprintf("the trace has only the first %d events, of %d", maxEvents, t.events+t.reader.Lost)
	} else if t.reader.Lost > 0 {
		warning = fmt.Sprintf("the trace lacks %s that came too fast, or that a dying process left unfinished", count(t.reader.Lost, "event", "events"))
	}
	return warning, t.out.Flush()
}

func (t *Trace) drain(last bool) {
	for s := range t.reader.Spans(last) {
		if t.events++; t.events > maxEvents {
			continue
		}
		if t.events > 1 {
			_ = t.out.WriteByte(',')
		}
		name, category, args := s.Call.String(), "wait", ""
		switch s.Kind {
		case shared.KindWait:
			args = fmt.Sprintf(`"on":"%#x","work":"%#x","launches":%d`, s.On, s.Work, s.Count)
		case shared.KindSleep:
			name, category, args = "sleep", "sleep", fmt.Sprintf(`"asked_us":%.3f`, float64(s.Count)/1e3)
		case shared.KindLooks:
			name, category, args = "looks", "look", fmt.Sprintf(`"count":%d`, s.Count)
		case shared.KindHold:
			category, args = "hold", fmt.Sprintf(`"on":"%#x","expired":%t`, s.On, s.Count == 1)
		}
		start, length := s.Start-t.reader.Memory.Created, s.End-s.Start
		_, _ = fmt.Fprintf(t.out, "\n"+`{"name":%q,"cat":%q,"ph":"X","ts":%d.%03d,"dur":%d.%03d,"pid":%d,"tid":%d,"args":{%s}}`,
			name, category, start/1000, start%1000, length/1000, length%1000, s.Pid, s.Tid, args)
	}
}
