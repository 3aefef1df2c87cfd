package report

import (
	"bytes"
	"cmp"
	"fmt"
	"html"
	"math"
	"slices"
	"strconv"

	"github.com/gpuring/gpuring/bench/internal/method"
)

// The chart's layout, in pixels. A panel is a plot with its key on the right,
// where names cannot collide as they would beside points that nearly coincide.
const (
	panelWidth = 510
	plotLeft   = 52
	plotWidth  = 200
	plotTop    = 34
	plotHeight = 170
	plotBelow  = 52
	keyLeft    = plotLeft + plotWidth + 22
	keyLine    = 18
	headHeight = 40
	noteHeight = 17

	leastCores = 0.001 // the left end of the logarithmic axis at most
)

// The chart brings its own background, so it is legible on any page, and
// follows a dark colour scheme where the viewer has one.
const darkStyle = `<style>@media (prefers-color-scheme:dark){` +
	`.page{fill:#0d1117;stroke:#30363d}.grid{stroke:#30363d}text{fill:#e6edf3}.dim{fill:#9da7b3}}</style>`

// look is a method's marker. Ours are solid and rivals hollow, and shapes tell
// them apart without colour.
type look struct{ colour, path string }

const (
	circle   = "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0z"
	square   = "M-4.5-4.5h9v9h-9z"
	diamond  = "M0-6l6 6-6 6-6-6z"
	triangle = "M0-6l5.5 10h-11z"
	wedge    = "M0 6l5.5-10h-11z"
)

var looks = map[string]look{
	"wait":         {"#2f81f7", circle},
	"ondone":       {"#1fa37a", diamond},
	"fill":         {"#2f81f7", circle},
	"fill-blind":   {"#1fa37a", diamond},
	method.Spin:    {"#e5534b", square},
	"blocking":     {"#c98400", triangle},
	"hostfunc":     {"#a371f7", wedge},
	"sleep-poll":   {"#808a96", circle},
	"nap-poll":     {"#8a6d3b", wedge},
	"oracle":       {"#808a96", triangle},
	"wait-rows":    {"#2f81f7", square},
	"wait-expect":  {"#2f81f7", triangle},
	"flag-predict": {"#db61a2", diamond},
}

type canvas struct{ bytes.Buffer }

func (c *canvas) put(format string, args ...any) { _, _ = fmt.Fprintf(c, format+"\n", args...) }

// The styles of text.
const (
	plain  = ``
	strong = ` font-weight="bold" font-size="14"`
	dim    = ` class="dim" fill="#57606a"`
	middle = ` text-anchor="middle"`
	right  = ` text-anchor="end"`
)

func (c *canvas) text(x, y float64, style, text string) {
	c.put(`<text x="%.1f" y="%.1f"%s>%s</text>`, x, y, style, html.EscapeString(printable(text)))
}

func (c *canvas) line(x1, y1, x2, y2 float64) {
	c.put(`<line class="grid" stroke="#d8dee4" x1="%.1f" y1="%.1f" x2="%.1f" y2="%.1f"/>`, x1, y1, x2, y2)
}

// marker draws a row's marker; a method's later backends get smaller ones.
func (c *canvas) marker(x, y float64, r Row, g group) {
	l := cmp.Or(looks[r.Method], look{"#808a96", square})
	fill := "none"
	if r.ours() {
		fill = l.colour
	}
	size := 1 / (1 + 0.5*float64(max(0, slices.Index(g.backends(), r.Backend))))
	c.put(`<path transform="translate(%.1f %.1f) scale(%.2f)" d="%s" fill="%s" fill-opacity="0.6" stroke="%s" stroke-width="1.6"/>`,
		x, y, size, l.path, fill, l.colour)
}

func (g group) backends() []string {
	var names []string
	for _, r := range g.rows {
		if r.ours() && !slices.Contains(names, r.Backend) {
			names = append(names, r.Backend)
		}
	}
	return names
}

// Chart draws steps against CPU as SVG, with a panel for each scenario.
func Chart(rows []Row) []byte {
	panels := groups(rows)
	columns := min(2, len(panels))
	var machines []string
	for _, g := range panels {
		if m := machine(g.rows[0]); !slices.Contains(machines, m) {
			machines = append(machines, m)
		}
	}

	var body canvas
	body.text(16, 26, strong, "Steps against CPU: higher is faster, left is cheaper")
	top := float64(headHeight)
	for i, m := range machines {
		if len(machines) > 1 {
			m = fmt.Sprintf("[%d] %s", i+1, m)
		}
		body.text(16, top+4, dim, m)
		top += noteHeight
	}
	for line := range slices.Chunk(panels, max(columns, 1)) {
		height := float64(plotTop + plotHeight + plotBelow)
		for i, g := range line {
			title := shortened(g.title(), 52)
			if len(machines) > 1 {
				title += fmt.Sprintf(" [%d]", slices.Index(machines, machine(g.rows[0]))+1)
			}
			body.put(`<g transform="translate(%d %.0f)">`, i*panelWidth, top)
			body.panel(title, g)
			body.put(`</g>`)
			height = max(height, float64(plotTop+keyLine*(len(g.rows)+2)))
		}
		top += height
	}

	width := max(columns*panelWidth+8, 600) // one column is narrower than the notes
	var c canvas
	c.put(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%.0f" viewBox="0 0 %[1]d %.0[2]f" role="img"`+
		` font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328">`, width, top)
	c.put(`<title>gpuring bench: steps against CPU</title>%s`, darkStyle)
	c.put(`<rect class="page" x="0.5" y="0.5" width="%d" height="%.0f" rx="6" fill="#ffffff" stroke="#d8dee4"/>`, width-1, top-1)
	c.put(`%s</svg>`, body.Bytes())
	return c.Bytes()
}

func shortened(text string, most int) string {
	if runes := []rune(text); len(runes) > most {
		return string(runes[:most-1]) + "…"
	}
	return text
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

func (c *canvas) panel(title string, g group) {
	label, steps := g.yardstick()
	// Bounded, so that no saved figure can call for ticks without end.
	height := func(r Row) float64 { return min(max(*cmp.Or(steps(r), new(0.0)), 0), 1e6) }
	decades := func(r Row) float64 { return math.Log10(min(max(r.CPUCores, leastCores), 1e4)) }

	low, high, left, rightEnd := 1.0, 1.0, -1.0, 0.0
	for _, r := range g.rows {
		low, high = min(low, height(r)), max(high, height(r))
		left, rightEnd = min(left, math.Floor(decades(r))), max(rightEnd, decades(r))
	}
	tick := roundStep(max(high-low, 0.02) / 5)
	low = min(math.Floor(low/tick)*tick, 1-tick)
	x := func(v float64) float64 { return plotLeft + 8 + (plotWidth-20)*(v-left)/(rightEnd-left) }
	y := func(v float64) float64 { return plotTop + 10 + (plotHeight-18)*(high-v)/(high-low) }

	c.text(16, 20, strong, title)
	for v := low; v <= high+tick/100; v += tick {
		c.line(plotLeft, y(v), plotLeft+plotWidth, y(v))
		if steps(g.rows[0]) != nil {
			c.text(plotLeft-4, y(v)+4, dim+right, strconv.FormatFloat(v, 'f', max(0, int(-math.Floor(math.Log10(tick)))), 64))
		}
	}
	for v := left; v <= rightEnd; v++ {
		c.line(x(v), plotTop, x(v), plotTop+plotHeight)
		c.text(x(v), plotTop+plotHeight+14, dim+middle, strconv.FormatFloat(math.Pow10(int(v)), 'f', -1, 64))
	}
	c.text(plotLeft+plotWidth/2, plotTop+plotHeight+30, dim+middle, "CPU cores, log scale")
	c.put(`<g transform="translate(14 %d) rotate(-90)">`, plotTop+plotHeight/2)
	c.text(0, 0, dim+middle, label)
	c.put(`</g>`)
	for _, r := range slices.Backward(g.rows) { // ours come first, so on top
		c.marker(x(decades(r)), y(height(r)), r, g)
	}

	const stepsEnd, coresEnd = panelWidth - 74, panelWidth - 22
	c.text(stepsEnd, plotTop+10, dim+right, "steps")
	c.text(coresEnd, plotTop+10, dim+right, "cores")
	for i, r := range g.rows {
		at, name := float64(plotTop+10+keyLine*(i+1)), r.Method
		if r.ours() && len(g.backends()) > 1 {
			name += ", " + r.Backend
		}
		c.marker(keyLeft, at-4, r, g)
		c.text(keyLeft+12, at, plain, shortened(name, 20))
		c.text(stepsEnd, at, right, cell(steps(r), 3))
		c.text(coresEnd, at, right, cell(&r.CPUCores, 3))
	}
}

// roundStep returns the least of 1, 2 and 5 times a power of ten that is at least v.
func roundStep(v float64) float64 {
	power := math.Pow10(int(math.Floor(math.Log10(v))))
	for _, times := range []float64{1, 2, 5} {
		if times*power >= v {
			return times * power
		}
	}
	return 10 * power
}
