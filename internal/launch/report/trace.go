package report

import (
	"bufio"
	"fmt"
	"io"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

// TraceRecords is the size of the trace's ring: 128 MiB once it is full, and a file that Perfetto can open.
const TraceRecords = 1 << 21

// WriteTrace writes the last events of a run in Chrome's JSON trace format, with the waits that are
// still open. It returns how many earlier events are left out.
func WriteTrace(w io.Writer, m *shared.Memory, open []shared.Span) (dropped uint64, err error) {
	out := bufio.NewWriterSize(w, 64<<10) // keeps its first error
	_, _ = out.WriteString(`{"displayTimeUnit":"ns","traceEvents":[`)
	spans, dropped := m.Spans(open)
	calls, separator := map[uint32]string{}, ""
	for s := range spans {
		if calls[s.Call] == "" {
			calls[s.Call] = m.Call(s.Call)
		}
		name, category := calls[s.Call], "wait"
		var args string
		switch {
		case s.Stamp == 0:
			args = fmt.Sprintf(`"on":"%#x","returned":false`, s.On)
		case s.Kind == shared.TraceWait:
			args = fmt.Sprintf(`"on":"%#x","work":"%#x","launches":%d`, s.On, s.Work, s.Count)
		case s.Kind == shared.TraceHold:
			category, args = "hold", fmt.Sprintf(`"on":"%#x"`, s.On)
		case s.Kind == shared.TraceSleep:
			name, category, args = "sleep", "sleep", fmt.Sprintf(`"asked_us":%d.%03d`, s.Count/1000, s.Count%1000)
		default:
			name, category, args = "looks", "look", fmt.Sprintf(`"count":%d`, s.Count)
		}
		start, length := s.StartNs-uint64(m.Created), s.EndNs-s.StartNs
		_, _ = fmt.Fprintf(out, `%s`+"\n"+`{"name":"%s","cat":"%s","ph":"X","ts":%d.%03d,"dur":%d.%03d,"pid":%d,"tid":%d,"args":{%s}}`,
			separator, name, category, start/1000, start%1000, length/1000, length%1000, s.Pid, s.Tid, args)
		separator = ","
	}
	_, _ = out.WriteString("\n]}\n")
	return dropped, out.Flush()
}
