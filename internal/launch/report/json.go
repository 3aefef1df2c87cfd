package report

import (
	"encoding/json"
	"io"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// The JSON names are fixed, and no list is null.
type totalsJSON struct {
	Waits  uint64  `json:"waits"`
	Waited float64 `json:"waited_s"`
	Slept  float64 `json:"slept_s"`
}

type processJSON struct {
	Pid int `json:"pid"`
	totalsJSON
}

type callJSON struct {
	Call   string  `json:"call"`
	Count  uint64  `json:"count"`
	Waited float64 `json:"waited_s"`
}

func toSeconds(ns uint64) float64 { return time.Duration(ns).Seconds() }

func toJSON(t shared.Totals) totalsJSON {
	return totalsJSON{t.Waits, toSeconds(t.WaitedNs), toSeconds(t.SleptNs)}
}

// WriteJSON writes the summary as one object, on one line.
func WriteJSON(w io.Writer, s watch.State) error {
	processes, calls := []processJSON{}, []callJSON{}
	for _, p := range s.Processes {
		processes = append(processes, processJSON{p.Pid, toJSON(p.Totals)})
	}
	for _, c := range s.ByCall {
		calls = append(calls, callJSON{c.Name, c.Count, c.Waited.Seconds()})
	}
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(struct {
		totalsJSON
		Processes []processJSON    `json:"processes"`
		Calls     []callJSON       `json:"calls"`
		Elapsed   float64          `json:"elapsed_s"`
		CPU       float64          `json:"cpu_s"`
		WaitCPU   float64          `json:"wait_cpu_s"`
		Throttled float64          `json:"throttled_s"`
		Queued    float64          `json:"queued_s"`
		Busy      *float64         `json:"gpu_busy"`
		Verdict   string           `json:"verdict"`
		Stalls    []watch.Incident `json:"stalls"`
		Faults    []watch.Incident `json:"faults"`
	}{
		toJSON(s.Totals), processes, calls, s.Elapsed.Seconds(), s.CPU.Seconds(), toSeconds(s.CpuNs), s.Throttled.Seconds(), s.Queued.Seconds(),
		s.Busy, verdictOf(s), append([]watch.Incident{}, s.Stalls...), append([]watch.Incident{}, s.Faults...),
	})
}
