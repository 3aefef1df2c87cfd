// Package report turns the benchmark's turns into rows, and rows into JSON
// lines, a table and a chart.
package report

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"math"
	"slices"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/bench/internal/worker"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/errs"
)

// SimNote goes with every figure from the simulated device.
const SimNote = "simulated device: no claim about GPUs"

// Row is one method in one scenario. A nil field has no meaning there. The JSON
// names are fixed.
type Row struct {
	Scenario string `json:"scenario"`
	Method   string `json:"method"`
	Device   string `json:"device"`
	Backend  string `json:"backend"`

	StepsPerS  float64  `json:"steps_per_s"`
	CPUCores   float64  `json:"cpu_cores"`
	LateP50    float64  `json:"late_p50_us"`
	LateP99    float64  `json:"late_p99_us"`
	Threads    int      `json:"threads"`
	OwnThreads int      `json:"own_threads"`
	IdealShare *float64 `json:"ideal_share,omitempty"`
	VsSpin     *float64 `json:"vs_spin,omitempty"`
	LoopShare  *float64 `json:"loop_share,omitempty"`
	Wakeups    *float64 `json:"wakeups_per_s,omitempty"`
	StatsCores *float64 `json:"stats_cpu_cores,omitempty"`
	StatsLate  *float64 `json:"stats_late_p99_us,omitempty"`
	FillShare  *float64 `json:"fill_share,omitempty"`
	SimCores   *float64 `json:"sim_cpu_cores,omitempty"`

	Card    string `json:"card"`
	Cores   int    `json:"cores"`
	Rounds  int    `json:"rounds"`
	Streams int    `json:"streams"`
	Plan    string `json:"plan,omitempty"`
	Adopted bool   `json:"adopted,omitempty"`
	Note    string `json:"note,omitempty"`
}

func (r Row) ours() bool { return r.Backend != method.NoBackend }

// NewRow returns the figures of a method's turns, one a round. spin has the
// turns of that method in the same rounds, or none.
func NewRow(s load.Scenario, methodName string, turns, spin []worker.Reply) Row {
	r := Row{Scenario: s.Name, Method: methodName, Streams: s.Streams}
	over := func(figure func(round int, t worker.Reply) float64) *float64 {
		var values []float64
		for round, t := range turns {
			if v := figure(round, t); !math.IsNaN(v) && !math.IsInf(v, 0) {
				values = append(values, v)
			}
		}
		return median(values)
	}
	perSecond := func(amount func(worker.Reply) float64) *float64 {
		return over(func(_ int, t worker.Reply) float64 { return amount(t) / t.Wall.Seconds() })
	}
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

	first := turns[0]
	r.Device, r.Backend, r.Card, r.Cores, r.Rounds = first.Device, first.Backend, first.Card, first.Cores, len(turns)
	r.StepsPerS = *over(func(_ int, t worker.Reply) float64 { return t.Rate })
	r.CPUCores = *perSecond(func(t worker.Reply) float64 { return t.CPU.Seconds() })
	r.LateP50 = *over(func(_ int, t worker.Reply) float64 { return micros(t.LateP50) })
	r.LateP99 = *over(func(_ int, t worker.Reply) float64 { return micros(t.LateP99) })
	r.IdealShare = over(func(_ int, t worker.Reply) float64 { return t.Rate / t.Ideal })
	for _, t := range turns {
		r.Threads, r.OwnThreads = max(r.Threads, t.Threads), max(r.OwnThreads, t.Threads-t.DriverThreads)
	}
	if len(spin) > 0 {
		r.VsSpin = over(func(round int, t worker.Reply) float64 { return t.Rate / spin[round].Rate })
	}
	if r.ours() {
		r.Wakeups = perSecond(func(t worker.Reply) float64 { return float64(t.Counters.Wakeups) })
		// The statistics count no wait in idle or under the plan block, and their last bucket has no bound.
		if late := over(func(_ int, t worker.Reply) float64 { return micros(t.Counters.Lateness.Quantile(0.99)) }); *late > 0 {
			r.StatsCores = perSecond(func(t worker.Reply) float64 { return t.Counters.WaitingCPU.Seconds() })
			if *late <= micros(slices.Max(gpu.LatenessBounds())) {
				r.StatsLate = late
			}
		}
		r.LoopShare = over(func(_ int, t worker.Reply) float64 {
			return float64(t.Counters.ByLoop) / float64(t.Counters.ByLoop+t.Counters.ByCallers)
		})
	}
	if s.Kind == load.Fill {
		r.FillShare = perSecond(func(t worker.Reply) float64 { return t.Counters.Filled.Seconds() })
	}
	if r.Device == "sim" {
		r.SimCores, r.Note = perSecond(func(t worker.Reply) float64 { return t.Counters.SimCPU.Seconds() }), SimNote
	}
	return r
}

// median rounds to five decimals, and is nil for no values.
func median(values []float64) *float64 {
	n := len(values)
	if n == 0 {
		return nil
	}
	slices.Sort(values)
	return new(math.Round((values[(n-1)/2]+values[n/2])/2*1e5) / 1e5)
}

// WriteJSON writes one object a line.
func WriteJSON(w io.Writer, rows []Row) error {
	lines := json.NewEncoder(w)
	lines.SetEscapeHTML(false)
	for _, r := range rows {
		if err := lines.Encode(r); err != nil {
			return err
		}
	}
	return nil
}

// ReadJSON reads what WriteJSON wrote, past blank lines and a byte-order mark.
func ReadJSON(in io.Reader) ([]Row, error) {
	var rows []Row
	lines := bufio.NewScanner(in)
	n := 1
	for ; lines.Scan(); n++ {
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		var r Row
		if err := json.Unmarshal(line, &r); err != nil {
			return nil, errs.New(gpuring.ErrInvalid, "line %d is no row of bench -json: %w", n, err)
		}
		if r.Scenario == "" || r.Method == "" {
			return nil, errs.New(gpuring.ErrInvalid, "line %d is no row of bench -json: it lacks a scenario or a method", n)
		}
		rows = append(rows, r)
	}
	if err := lines.Err(); err != nil {
		return nil, errs.New(gpuring.ErrIO, "line %d cannot be read: %w", n, err)
	}
	if len(rows) == 0 {
		return nil, errs.New(gpuring.ErrInvalid, "there are no rows")
	}
	return rows, nil
}
