// Readme draws the table of `gpuring run` in docs/figures.md as the README's chart.
//
//	go run ./bench/internal/chart/readme < docs/figures.md > docs/run.svg
package main

import (
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/gpuring/gpuring/bench/internal/chart"
)

const header = "| program | `gpuring run` | cores | blocking | cores | plain's cores |"

func main() {
	page, err := io.ReadAll(os.Stdin)
	check(err)
	_, rest, found := strings.Cut(string(page), header)
	if !found {
		log.Fatalf("standard input has no table that begins %s", header)
	}
	table, _, _ := strings.Cut(rest, "\n\n")
	p := chart.Panel{Title: "Speed and CPU of unchanged programs", SpeedTitle: "speed, against plain", Ways: []string{"plain", "gpuring run", "blocking"}}
	for _, line := range strings.Split(strings.TrimSpace(table), "\n")[2:] {
		cells := strings.Split(strings.ReplaceAll(line, "`", ""), "|")[1:]
		p.Names = append(p.Names, strings.Trim(cells[0], " †"))
		p.Speed = append(p.Speed, numbers("1", cells[1], cells[3]))
		p.CPU = append(p.CPU, numbers(cells[5], cells[2], cells[4]))
	}
	svg, err := chart.SVG(p)
	check(err)
	_, err = os.Stdout.Write(svg)
	check(err)
}

func numbers(cells ...string) []float64 {
	all := make([]float64, len(cells))
	for i, cell := range cells {
		if _, err := fmt.Sscan(cell, &all[i]); err != nil {
			log.Fatalf("the cell %q does not begin with a number", cell)
		}
	}
	return all
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
