// Package chart draws speed beside CPU as bars. It alone imports the charting
// library, so that no program that uses gpuring links it.
package chart

import (
	"errors"
	"fmt"
	"slices"

	"github.com/go-analyze/charts"
)

// The layout, in pixels.
const (
	width      = 940
	split      = 560 // between the two halves of a panel; the left one has the names too
	headHeight = 56
	nameGap    = 10
	barHeight  = 14
	slack      = 24 // beside the names, since a viewer's font may be wider than the one measured
)

// Panel compares things by speed and CPU. Each has one bar, or one for each of Ways.
type Panel struct {
	Title, Note string
	Names       []string
	Ways        []string
	SpeedTitle  string
	Speed, CPU  [][]float64 // by name, then by way
}

func (p Panel) height() int {
	return headHeight + 48 + len(p.Names)*(barHeight*max(len(p.Ways), 1)+nameGap)
}

// SVG draws the panels one below the other.
func SVG(panels ...Panel) ([]byte, error) {
	height := 0
	for _, p := range panels {
		height += p.height()
	}
	theme := charts.GetTheme(charts.ThemeLight)
	page := charts.NewPainter(charts.PainterOptions{OutputFormat: charts.ChartOutputSVG, Width: width, Height: height, Theme: theme})
	page.FilledRect(0, 0, width, height, charts.ColorWhite, charts.ColorWhite, 0)
	top := 0
	for _, p := range panels {
		page.Text(p.Title, 12, top+24, 0, font(13))
		page.Text(p.Note, 12, top+44, 0, font(9))
		half := func(left, right int) *charts.Painter {
			return page.Child(charts.PainterBoxOption(charts.NewBox(left, top+headHeight, right, top+p.height())))
		}
		speed, cpu := p.bars(p.SpeedTitle, p.Speed), p.bars("CPU cores", p.CPU)
		cpu.CategoryAxis.Show = new(false)
		if err := errors.Join(half(0, split).BarChart(speed), half(split, width).BarChart(cpu)); err != nil {
			return nil, err
		}
		top += p.height()
	}
	return page.Bytes()
}

func font(size float64) charts.FontStyle {
	return charts.FontStyle{FontSize: size, FontColor: charts.ColorBlack}
}

func (p Panel) bars(title string, byName [][]float64) charts.BarChartOption {
	names := slices.Clone(p.Names)
	slices.Reverse(names) // the library draws from the bottom up
	longest := 1.0
	series := make(charts.BarSeriesList, len(byName[0]))
	for way := range series {
		for _, values := range slices.Backward(byName) {
			length := min(max(values[way], 0), 1e6) // a saved row may hold anything
			series[way].Values, longest = append(series[way].Values, length), max(longest, length)
		}
		series[way].Label = charts.SeriesLabel{Show: new(true), FontStyle: font(8), ValueFormatter: func(v float64) string {
			return fmt.Sprintf("%.3f", v)
		}}
	}
	return charts.BarChartOption{
		Horizontal: true,
		SeriesList: series,
		Padding:    charts.NewBox(slack, 0, 44, 8),
		Legend:     charts.LegendOption{SeriesNames: p.Ways, FontStyle: font(9), Offset: charts.OffsetRight},
		CategoryAxis: charts.CategoryAxisOption{
			Labels: names, LabelCount: len(names), LabelFontStyle: font(9), LabelOffset: charts.OffsetInt{Left: 4 - slack},
		},
		ValueAxis: []charts.ValueAxisOption{{
			Title: title, TitleFontStyle: font(9), LabelFontStyle: font(8), Min: new(0.0), Max: &longest, LabelCount: 2,
		}},
	}
}
