package report

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
)

// group is the rows of one scenario in one run.
type group struct {
	rows []Row
}

// groups splits rows wherever the scenario or the machine changes, or a method
// comes again, as in the saved lines of several runs.
func groups(rows []Row) []group {
	var all []group
	for _, r := range rows {
		if n := len(all); n == 0 || !all[n-1].takes(r) {
			all = append(all, group{})
		}
		last := &all[len(all)-1]
		last.rows = append(last.rows, r)
	}
	return all
}

func (g group) takes(r Row) bool {
	return g.rows[0].Scenario == r.Scenario && machine(g.rows[0]) == machine(r) &&
		!slices.ContainsFunc(g.rows, func(old Row) bool { return old.Method == r.Method && old.Backend == r.Backend })
}

// title names the scenario, and what is unusual in how ours ran it.
func (g group) title() string {
	title := g.rows[0].Scenario
	if i := slices.IndexFunc(g.rows, Row.ours); i >= 0 {
		if g.rows[i].Adopted {
			title += ", adopted streams"
		}
		if p := g.rows[i].Plan; p != "" && p != "auto" {
			title += ", plan " + p
		}
	}
	return printable(title)
}

func machine(r Row) string {
	text := fmt.Sprintf("%s (%s), %s, median of %s", r.Card, r.Device, count(r.Cores, "core"), count(r.Rounds, "round"))
	if r.Device == "sim" {
		text += "; " + SimNote
	}
	return printable(text)
}

func count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// printable keeps a saved file's text from steering a terminal, or breaking XML.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}

// Table prints rows as they come, a scenario at a time.
type Table struct {
	Out     io.Writer
	machine string
}

// Write prints whole scenarios.
func (t *Table) Write(rows []Row) error {
	const layout = "  %-13s %-8s %9s %7s %8s %6s %8s %8s %7s %7s %7s"
	var b strings.Builder
	for _, g := range groups(rows) {
		if m := machine(g.rows[0]); m != t.machine {
			t.machine = m
			fmt.Fprintf(&b, "%s\n\n", m)
		}
		fills := slices.ContainsFunc(g.rows, func(r Row) bool { return r.FillShare != nil })
		line := func(fill, sim string, cells ...any) {
			fmt.Fprintf(&b, layout, cells...)
			if fills {
				fmt.Fprintf(&b, " %6s", fill)
			}
			if g.rows[0].SimCores != nil {
				fmt.Fprintf(&b, " %9s", sim)
			}
			b.WriteByte('\n')
		}
		fmt.Fprintln(&b, g.title())
		line("filler", "sim cores", "method", "backend", "steps/s", "vs spin", "of ideal", "cores", "late p50", "p99 µs", "threads", "by loop", "wakes/s")
		for _, r := range g.rows {
			backend := r.Backend
			if !r.ours() {
				backend = "-"
			}
			line(cell(r.FillShare, 3), cell(r.SimCores, 3),
				printable(r.Method), printable(backend), cell(&r.StepsPerS, 1), cell(r.VsSpin, 4), cell(r.IdealShare, 4), cell(&r.CPUCores, 3),
				cell(&r.LateP50, 0), cell(&r.LateP99, 0), fmt.Sprint(r.OwnThreads), cell(r.LoopShare, 2), cell(r.Wakeups, 0))
		}
		b.WriteByte('\n')
	}
	_, err := io.WriteString(t.Out, b.String())
	return err
}

func cell(v *float64, decimals int) string {
	if v == nil {
		return "-"
	}
	return fmt.Sprintf("%.*f", decimals, *v)
}
