package metrics

import (
	"errors"
	"io"
	"log/slog"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

func open(t *testing.T) (*reactor.Reactor, *gpu.Device) {
	r, err := reactor.NewVirtual(reactor.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close(rig.Context(t))) })
	dev, err := sim.OpenWith(r, 0, gpu.Options{StallAfter: time.Second})
	require.NoError(t, err)
	return r, dev
}

func registry(collectors ...prometheus.Collector) *prometheus.Registry {
	reg := prometheus.NewPedanticRegistry()
	reg.MustRegister(collectors...)
	return reg
}

// page returns what a scraper would be sent.
func page(t *testing.T, reg *prometheus.Registry) string {
	w := httptest.NewRecorder()
	promhttp.HandlerFor(reg, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest("GET", "/metrics", nil))
	body, _ := io.ReadAll(w.Body)
	require.Equal(t, 200, w.Code, string(body))
	return string(body)
}

// samples returns the page's values by series, without the common prefix.
func samples(t *testing.T, reg *prometheus.Registry) map[string]float64 {
	all := map[string]float64{}
	for line := range strings.Lines(page(t, reg)) {
		if !strings.HasPrefix(line, "#") {
			space := strings.LastIndexByte(line, ' ')
			value, err := strconv.ParseFloat(strings.TrimSpace(line[space:]), 64)
			require.NoError(t, err, line)
			all[strings.TrimPrefix(line[:space], "gpuring_")] = value
		}
	}
	return all
}

// Dashboards and alerts depend on these, so a row may be added and never changed.
var families = []string{
	"gpuring_device_caller_asleep_seconds_total counter",
	"gpuring_device_caller_wakeups_total counter",
	"gpuring_device_health gauge",
	"gpuring_device_info gauge",
	"gpuring_device_late_waits_total counter",
	"gpuring_device_lateness_seconds histogram",
	"gpuring_device_oldest_wait_seconds gauge",
	"gpuring_device_pending_marks gauge",
	"gpuring_device_pending_waits gauge",
	"gpuring_device_stalled_streams gauge",
	"gpuring_device_stalls_total counter",
	"gpuring_device_streams gauge",
	"gpuring_device_wait_seconds histogram",
	"gpuring_device_waiting_cpu_seconds_total counter",
	"gpuring_device_waits_total counter",
	"gpuring_reactor_callbacks_total counter",
	"gpuring_reactor_fallback gauge",
	"gpuring_reactor_info gauge",
	"gpuring_reactor_lag_seconds histogram",
	"gpuring_reactor_loop_seconds_total counter",
	"gpuring_reactor_panics_total counter",
	"gpuring_reactor_pending_io gauge",
	"gpuring_reactor_pending_timers gauge",
	"gpuring_reactor_slow_callbacks_total counter",
	"gpuring_reactor_turns_total counter",
	"gpuring_reactor_waits_total counter",
	"gpuring_reactor_wakeups_total counter",
}

func TestTheNamesArePinnedLintedAndDocumented(t *testing.T) {
	r, dev := open(t)
	reg := registry(Reactor("", r), Device("", dev))
	var got []string
	for _, m := range regexp.MustCompile(`(?m)^# TYPE (.*)$`).FindAllStringSubmatch(page(t, reg), -1) {
		got = append(got, m[1])
	}
	assert.Equal(t, families, got)

	problems, err := testutil.GatherAndLint(reg)
	require.NoError(t, err)
	assert.Empty(t, problems)

	manual, err := os.ReadFile("../docs/observability.md")
	require.NoError(t, err)
	for _, family := range families {
		name, kind, _ := strings.Cut(family, " ")
		assert.True(t, strings.Contains(string(manual), "| `"+name+"` | "+kind+" |"), family)
	}
}

func TestEachPointHasItsSeries(t *testing.T) {
	p := gpu.PointStats{Name: "a\"\n\xff", CPU: 2 * time.Second, Surprises: 3, LateWakeups: 4, BusyLoops: 5, Bells: 6}
	p.Lateness.Counts[5], p.Lateness.Counts[6], p.Lateness.Sum = 7, 8, 9*time.Second
	twin := gpu.PointStats{Name: "a\"\n\\xff"}
	got := samples(t, registry(&collector{"device", "d", func(out scrape) { pointSeries(out, []gpu.PointStats{p, twin}) }}))
	const labels = `device="d",point="a\"\n\\xff"`
	for series, want := range map[string]float64{
		"device_waiting_cpu_seconds_total{" + labels + "}":            2,
		`device_late_waits_total{cause="surprise",` + labels + "}":    3,
		`device_late_waits_total{cause="late_wakeup",` + labels + "}": 4,
		`device_late_waits_total{cause="busy_loop",` + labels + "}":   5,
		`device_late_waits_total{cause="bell",` + labels + "}":        6,
		"device_lateness_seconds_bucket{" + labels + `,le="5e-05"}`:   7,
		"device_lateness_seconds_count{" + labels + "}":               15,
		"device_lateness_seconds_sum{" + labels + "}":                 9,
	} {
		assert.Equal(t, want, got[series], series)
	}
}

func TestEveryFieldReachesItsSeries(t *testing.T) {
	lag := reactor.Histogram{Sum: 90 * time.Second}
	lag.Counts[0], lag.Counts[3], lag.Counts[len(lag.Counts)-1] = 1, 2, 4
	waited := reactor.Histogram{Sum: 3 * time.Millisecond}
	waited.Counts[10] = 3
	got := samples(t, registry(
		&collector{"reactor", "r", func(out scrape) {
			reactorSeries(out, reactor.Stats{
				Backend: "epoll", Fallback: "seccomp", Timers: 2, PendingIO: 16,
				Waits: reactor.Waits{Marks: 3, Timers: 4, Words: 5, Descriptors: 6, Polled: 7},
				Turns: 8, Wakeups: 9, Callbacks: 10, SlowCallbacks: 11, Panics: 12,
				Asleep: 13 * time.Second, Spinning: 14 * time.Second, Filled: 15 * time.Second, Lag: lag,
			})
		}},
		&collector{"device", "d", func(out scrape) {
			deviceSeries(out, gpu.Info{Driver: "cuda", Ordinal: 1, Name: "card\xff", ID: "u", Version: "13"}, gpu.Stats{
				Streams: 21, PendingMarks: 22, PendingWaits: 23, OldestWait: 24 * time.Second,
				ServedByLoop: 25, ServedByCallers: 26, Cancelled: 27, Failed: 28, Stalls: 29,
				Wakeups: 30, Asleep: 31 * time.Second, WaitTime: waited,
			}, gpu.Health{Err: gpuring.ErrStuck, Stalled: make([]gpu.Stall, 2)})
		}},
	))
	assert.Subset(t, got, map[string]float64{
		`reactor_info{backend="epoll",fallback_reason="seccomp",reactor="r"}`: 1,

		`reactor_fallback{reactor="r"}`:                            1,
		`reactor_pending_io{reactor="r"}`:                          16,
		`reactor_pending_timers{reactor="r"}`:                      2,
		`reactor_waits_total{kind="mark",reactor="r"}`:             3,
		`reactor_waits_total{kind="timer",reactor="r"}`:            4,
		`reactor_waits_total{kind="word",reactor="r"}`:             5,
		`reactor_waits_total{kind="descriptor",reactor="r"}`:       6,
		`reactor_waits_total{kind="polled",reactor="r"}`:           7,
		`reactor_turns_total{reactor="r"}`:                         8,
		`reactor_wakeups_total{reactor="r"}`:                       9,
		`reactor_callbacks_total{reactor="r"}`:                     10,
		`reactor_slow_callbacks_total{reactor="r"}`:                11,
		`reactor_panics_total{reactor="r"}`:                        12,
		`reactor_loop_seconds_total{reactor="r",state="asleep"}`:   13,
		`reactor_loop_seconds_total{reactor="r",state="spinning"}`: 14,
		`reactor_loop_seconds_total{reactor="r",state="filled"}`:   15,
		`reactor_lag_seconds_bucket{reactor="r",le="1e-06"}`:       1,
		`reactor_lag_seconds_bucket{reactor="r",le="4e-06"}`:       1,
		`reactor_lag_seconds_bucket{reactor="r",le="8e-06"}`:       3,
		`reactor_lag_seconds_bucket{reactor="r",le="16.777216"}`:   3,
		`reactor_lag_seconds_bucket{reactor="r",le="+Inf"}`:        7,
		`reactor_lag_seconds_count{reactor="r"}`:                   7,
		`reactor_lag_seconds_sum{reactor="r"}`:                     90,

		`device_info{device="d",driver="cuda",id="u",model="card\\xff",ordinal="1",version="13"}`: 1,

		`device_health{device="d",state="ok"}`:                   0,
		`device_health{device="d",state="stuck"}`:                1,
		`device_stalled_streams{device="d"}`:                     2,
		`device_streams{device="d"}`:                             21,
		`device_pending_marks{device="d"}`:                       22,
		`device_pending_waits{device="d"}`:                       23,
		`device_oldest_wait_seconds{device="d"}`:                 24,
		`device_waits_total{device="d",result="done_on_loop"}`:   25,
		`device_waits_total{device="d",result="done_on_caller"}`: 26,
		`device_waits_total{device="d",result="cancelled"}`:      27,
		`device_waits_total{device="d",result="failed"}`:         28,
		`device_stalls_total{device="d"}`:                        29,
		`device_caller_wakeups_total{device="d"}`:                30,
		`device_caller_asleep_seconds_total{device="d"}`:         31,
		`device_wait_seconds_bucket{device="d",le="0.000512"}`:   0,
		`device_wait_seconds_bucket{device="d",le="0.001024"}`:   3,
		`device_wait_seconds_sum{device="d"}`:                    0.003,
	})
}

func TestScrapesFollowADeviceFromHealthyToLost(t *testing.T) {
	r, dev := open(t)
	other, err := sim.Open(r, 1)
	require.NoError(t, err)
	reg := registry(Reactor("", r), Device("a", dev), Device("", other))
	assert.Subset(t, samples(t, reg), map[string]float64{
		`device_health{device="a",state="ok"}`: 1,
		`reactor_fallback{reactor="default"}`:  0,
	})

	s, err := dev.NewStream()
	require.NoError(t, err)
	for _, d := range []time.Duration{time.Millisecond, time.Hour} {
		require.NoError(t, sim.Work(s, d))
		m, err := s.Mark()
		require.NoError(t, err)
		require.NoError(t, m.OnDone(func(error) {}))
	}
	require.NoError(t, r.Advance(2*time.Second))
	assert.Subset(t, samples(t, reg), map[string]float64{
		`device_health{device="a",state="ok"}`:                 0,
		`device_health{device="a",state="stalled"}`:            1,
		`device_stalled_streams{device="a"}`:                   1,
		`device_pending_waits{device="a"}`:                     1,
		`device_oldest_wait_seconds{device="a"}`:               2,
		`device_waits_total{device="a",result="done_on_loop"}`: 1,
		`device_wait_seconds_count{device="a"}`:                1,
		`device_health{device="sim:1",state="ok"}`:             1,
	})

	dev.Poison(errors.New("the cable is out"))
	require.NoError(t, r.Close(rig.Context(t)))
	assert.Subset(t, samples(t, reg), map[string]float64{
		`device_health{device="a",state="lost"}`:         1,
		`device_health{device="a",state="stalled"}`:      0,
		`device_pending_waits{device="a"}`:               0,
		`device_waits_total{device="a",result="failed"}`: 1,
		`device_health{device="sim:1",state="closed"}`:   1,
	})
}

func TestScrapesBesideWaitsLoseNoCount(t *testing.T) {
	const streams, steps = 4, 50
	r, err := reactor.New(reactor.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close(rig.Context(t))) })
	var reports atomic.Int64
	dev, err := sim.OpenWith(r, 0, gpu.Options{
		Plan: plan.MustParse("auto:late_us=1,cpu=0.001"), OnReport: func(string, plan.Report) { reports.Add(1) },
	})
	require.NoError(t, err)
	reg, ctx := registry(Device("d", dev)), rig.Context(t)
	var waiters sync.WaitGroup
	for i := range streams {
		s, err := dev.NewStream()
		require.NoError(t, err)
		waiters.Go(func() {
			for n := range steps {
				assert.NoError(t, sim.Work(s, 200*time.Microsecond))
				m, err := s.Mark(dev.Point(strconv.Itoa(n%5)), gpu.Rows(n))
				if assert.NoError(t, err) && i%2 == 0 {
					assert.NoError(t, m.Wait(ctx))
				} else {
					assert.NoError(t, <-m.Chan())
				}
			}
		})
	}
	counted := func() (waits float64) {
		for series, value := range samples(t, reg) {
			if strings.HasPrefix(series, "device_lateness_seconds_count") {
				waits += value
			}
		}
		return waits
	}
	ended := make(chan struct{})
	go func() { waiters.Wait(); close(ended) }()
	for last, running := 0.0, true; running; {
		select {
		case <-ended:
			running = false
		default:
		}
		waits := counted()
		assert.GreaterOrEqual(t, waits, last)
		last = waits
	}
	require.NoError(t, r.Close(ctx)) // a channel has its result before the loop makes the report
	require.Positive(t, reports.Load())
	require.EqualValues(t, reports.Load(), counted())
}

func TestOneRegistryHoldsManyButNoNameTwice(t *testing.T) {
	r1, d1 := open(t)
	r2, d2 := open(t)
	second := Device("b", d2)
	reg := registry(Reactor("a", r1), Reactor("b", r2), Device("a", d1), second)
	_, err := r2.AfterFunc(time.Hour, func(error) {})
	require.NoError(t, err)
	assert.Subset(t, samples(t, reg), map[string]float64{
		`reactor_pending_timers{reactor="a"}`: 0,
		`reactor_pending_timers{reactor="b"}`: 1,
	})

	assert.ErrorAs(t, reg.Register(Reactor("a", r2)), &prometheus.AlreadyRegisteredError{})
	assert.ErrorAs(t, reg.Register(Device("a", d2)), &prometheus.AlreadyRegisteredError{})
	assert.ErrorIs(t, reg.Register(Reactor("c", nil)), gpuring.ErrInvalid)
	assert.ErrorIs(t, reg.Register(Device("c", nil)), gpuring.ErrInvalid)

	assert.True(t, reg.Unregister(second))
	assert.NotContains(t, page(t, reg), `device="b"`)
}

func TestANameStaysText(t *testing.T) {
	r, dev := open(t)
	plain := len(samples(t, registry(Reactor("", r), Device("", dev))))
	printed := map[string]string{
		"x\"} 1\nforged_total 9": `x\"} 1\nforged_total 9`,
		`C:\gpu`:                 `C:\\gpu`,
		"卡 0 \ufffd":             "卡 0 \ufffd",
		"caf\xe9":                `caf\\xe9`,
		"caf\xe8":                `caf\\xe8`,
	}
	reg := registry()
	for name := range printed {
		reg.MustRegister(Reactor(name, r), Device(name, dev))
	}
	got := samples(t, reg)
	assert.Len(t, got, plain*len(printed))
	for _, label := range printed {
		assert.Contains(t, got, `reactor_fallback{reactor="`+label+`"}`)
		assert.Contains(t, got, `device_streams{device="`+label+`"}`)
	}
}
