package report

import (
	"cmp"
	"fmt"

	"github.com/gpuring/gpuring/bench/internal/chart"
)

// Chart draws steps beside CPU as SVG, with a panel for each scenario.
func Chart(rows []Row) ([]byte, error) {
	var panels []chart.Panel
	for _, g := range groups(rows) {
		label, steps := g.yardstick()
		p := chart.Panel{Title: g.title(), Note: machine(g.rows[0]), SpeedTitle: label}
		for _, r := range g.rows {
			name := r.Method
			if r.ours() {
				name += ", " + r.Backend
			}
			p.Names = append(p.Names, fmt.Sprintf("%.32s", printable(name)))
			p.Speed = append(p.Speed, []float64{*cmp.Or(steps(r), new(0.0))})
			p.CPU = append(p.CPU, []float64{r.CPUCores})
		}
		panels = append(panels, p)
	}
	return chart.SVG(panels...)
}

// yardstick chooses what steps are a ratio to. Spin is none for many streams,
// where it collapses.
func (g group) yardstick() (label string, of func(Row) *float64) {
	switch first := g.rows[0]; {
	case first.VsSpin != nil && (first.Streams <= 1 || first.IdealShare == nil):
		return "steps, ratio to spin", func(r Row) *float64 { return r.VsSpin }
	case first.IdealShare != nil:
		return "steps, share of ideal", func(r Row) *float64 { return r.IdealShare }
	}
	return "no steps", func(Row) *float64 { return nil }
}
