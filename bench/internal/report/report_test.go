package report

import (
	"bytes"
	"encoding/xml"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/bench/internal/worker"
)

func turns(backend string, rates ...float64) (replies []worker.Reply) {
	for i, rate := range rates {
		replies = append(replies, worker.Reply{
			Device: "cuda", Card: "a card", Backend: backend, Cores: 4, Threads: 10 + i, DriverThreads: 3,
			Outcome: load.Outcome{Rate: rate, Ideal: 1000, LateP50: 1500, LateP99: 9000},
			Wall:    2 * time.Second, CPU: time.Duration(i+1) * 100 * time.Millisecond,
			Counters: method.Counters{ByLoop: 1, ByCallers: 3, Wakeups: 50, Filled: time.Second, WaitingCPU: time.Second / 10},
		})
		replies[i].Counters.Lateness.Counts[5] = 4
	}
	return replies
}

func sample() []Row {
	s, spin := load.Scenario{Name: "fill", Kind: load.Fill, Streams: 1}, turns(method.NoBackend, 100, 500, 1000)
	return []Row{NewRow(s, "fill", turns("epoll", 90, 200, 950), spin), NewRow(s, method.Spin, spin, spin)}
}

func TestRowsAreMediansAndRatiosAreTakenByRound(t *testing.T) {
	rows := sample()
	require.Equal(t, Row{
		Scenario: "fill", Method: "fill", Device: "cuda", Backend: "epoll", Card: "a card", Cores: 4, Rounds: 3, Streams: 1,
		StepsPerS: 200, CPUCores: 0.1, LateP50: 1.5, LateP99: 9, Threads: 12, OwnThreads: 9,
		IdealShare: new(0.2), VsSpin: new(0.9), LoopShare: new(0.25), Wakeups: new(25.0), FillShare: new(0.5),
		StatsCores: new(0.05), StatsLate: new(50.0),
	}, rows[0])
	require.Nil(t, rows[1].Wakeups)
	require.Nil(t, rows[1].LoopShare)
	require.Nil(t, NewRow(load.Scenario{}, "wait", turns("epoll", 1), nil).VsSpin)
}

func TestStatisticsThatSayNothingAreLeftOut(t *testing.T) {
	replies := turns("epoll", 1, 1, 1)
	row := func(counts ...[20]uint64) Row {
		for i := range replies {
			replies[i].Counters.Lateness.Counts = counts[i]
		}
		return NewRow(load.Scenario{}, "wait", replies, nil)
	}
	none, usual, beyond := [20]uint64{}, [20]uint64{5: 4}, [20]uint64{19: 4}
	uncounted := row(none, none, none) // as under the plan block
	require.Nil(t, uncounted.StatsLate)
	require.Nil(t, uncounted.StatsCores)
	require.Nil(t, row(usual, beyond, beyond).StatsLate)
	require.Equal(t, new(50.0), row(usual, beyond, usual).StatsLate)
}

func TestSavedRowsReadBack(t *testing.T) {
	var saved bytes.Buffer
	require.NoError(t, WriteJSON(&saved, sample()))
	for _, text := range []string{saved.String(), "\ufeff" + strings.ReplaceAll(saved.String(), "\n", "\r\n\r\n")} {
		rows, err := ReadJSON(strings.NewReader(text))
		require.NoError(t, err)
		require.Equal(t, sample(), rows)
	}
	for text, cause := range map[string]string{"": "no rows", saved.String() + "oops": "line 3", "{}": "lacks a scenario"} {
		_, err := ReadJSON(strings.NewReader(text))
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, cause)
	}
}

func TestTable(t *testing.T) {
	var out strings.Builder
	table := Table{Out: &out}
	require.NoError(t, table.Write(sample()))
	require.NoError(t, table.Write(append(sample(), sample()...)))
	require.Equal(t, 1, strings.Count(out.String(), "a card (cuda), 4 cores, median of 3 rounds\n"))
	require.Equal(t, 3, strings.Count(out.String(), "\nfill\n"))
	require.Equal(t, strings.Fields("fill epoll 200.0 0.9000 0.2000 0.100 2 9 9 0.25 25 0.500"), strings.Fields(strings.Split(out.String(), "\n")[4]))
}

// parseChart returns a chart's text, and the names of its elements.
func parseChart(t *testing.T, rows []Row) (text string, elements map[string]int) {
	chart, err := Chart(rows)
	require.NoError(t, err)
	require.NotRegexp(t, `NaN|Inf|%!`, string(chart))
	elements = map[string]int{}
	for decoder := xml.NewDecoder(bytes.NewReader(chart)); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) {
			return text, elements
		}
		require.NoError(t, err)
		switch token := token.(type) {
		case xml.StartElement:
			elements[token.Name.Local]++
		case xml.CharData:
			text += string(token)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	rows := sample()
	for i := range rows {
		rows[i].Scenario, rows[i].Card = `<b>"a" & b</b>`, "]]></text>\x1b[2J\x00"
	}
	text, elements := parseChart(t, rows)
	require.Contains(t, text, `<b>"a" & b</b>`)
	require.NotContains(t, elements, "b")
	var out strings.Builder
	require.NoError(t, (&Table{Out: &out}).Write(rows))
	require.NotContains(t, out.String(), "\x1b")
}

func TestChartPanels(t *testing.T) {
	rows := append(sample(),
		Row{Scenario: "streams-8", Method: "wait", Device: "sim", Streams: 8, VsSpin: new(7.0), IdealShare: new(0.875)},
		Row{Scenario: "idle", Method: "wait"},
		Row{Scenario: "odd", Method: "other", CPUCores: 1e300, VsSpin: new(1e300)},
		Row{Scenario: "odd", Method: "another", CPUCores: -1, VsSpin: new(-1.0)},
	)
	text, elements := parseChart(t, rows)
	for _, want := range []string{"ratio to spin", "0.900", "share of ideal", "0.875", "no steps", SimNote} {
		require.Contains(t, text, want)
	}
	require.Contains(t, text, "fill, epollspin")
	require.Contains(t, text, "1.0000.900", "each bar has its own figure, from the bottom up")
	require.NotContains(t, text, "7.000")
	require.Less(t, elements["text"], 100)
}
