// Package metrics gives the statistics of reactors and devices to Prometheus.
//
//	registry.MustRegister(metrics.Reactor("main", r), metrics.Device("gpu0", dev))
//
// A collector reads a snapshot at each scrape, and costs nothing in between. It
// makes no driver call and does not wait for the loop, so it works on a stuck,
// lost or closed device. Any goroutine may call anything here.
package metrics

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// Reactor returns a collector for r, whose series have the label reactor=name.
// An empty name is "default", and a byte that is not UTF-8 is written as \xNN.
//
// One registry takes any number of reactors. It refuses a name that it has
// already, and a nil r with gpuring.ErrInvalid.
func Reactor(name string, r *reactor.Reactor) prometheus.Collector {
	if r == nil {
		return invalid{errs.New(gpuring.ErrInvalid, "the reactor for the metrics %q is nil", name)}
	}
	return &collector{"reactor", cmp.Or(name, "default"), func(out scrape) { reactorSeries(out, r.Stats()) }}
}

// Device is Reactor for a device, with the label device=name. An empty name is
// the device's own, such as "cuda:0".
func Device(name string, d *gpu.Device) prometheus.Collector {
	if d == nil {
		return invalid{errs.New(gpuring.ErrInvalid, "the device for the metrics %q is nil", name)}
	}
	return &collector{"device", cmp.Or(name, d.String()), func(out scrape) {
		deviceSeries(out, d.Info(), d.Stats(), d.Health())
		pointSeries(out, d.PointStats())
	}}
}

func reactorSeries(out scrape, s reactor.Stats) {
	out.gauge("info", "Always 1. The backend that runs, and why, if another was asked for.", 1, "backend", s.Backend, "fallback_reason", s.Fallback)
	out.gauge("fallback", "1 if another backend runs than was asked for.", bit(s.Fallback != ""))
	out.gauge("pending_timers", "Timers that have not fired.", float64(s.Timers))
	out.gauge("pending_io", "Operations on descriptors that have not ended.", float64(s.PendingIO))
	for kind, n := range map[string]uint64{
		"mark": s.Waits.Marks, "timer": s.Waits.Timers, "word": s.Waits.Words, "descriptor": s.Waits.Descriptors, "polled": s.Waits.Polled,
	} {
		out.counter("waits_total", "Waits that have ended, by what they were for.", float64(n), "kind", kind)
	}
	out.counter("turns_total", "Turns of the loop.", float64(s.Turns))
	out.counter("wakeups_total", "Sleeps of the loop that have ended.", float64(s.Wakeups))
	out.counter("callbacks_total", "Callbacks run.", float64(s.Callbacks))
	out.counter("slow_callbacks_total", "Callbacks that held up the loop.", float64(s.SlowCallbacks))
	out.counter("panics_total", "Callbacks that panicked.", float64(s.Panics))
	for state, seconds := range map[string]float64{
		"asleep": s.Asleep.Seconds(), "spinning": s.Spinning.Seconds(), "filled": s.Filled.Seconds(),
	} {
		out.counter("loop_seconds_total", "Time that the loop spent asleep, spinning, or filled with tasks.", seconds, "state", state)
	}
	out.histogram("lag_seconds", "How long after its time the loop woke.", s.Lag)
}

// states names the codes that Health.Err can have.
var states = map[gpuring.Code]string{
	0: "ok", gpuring.ErrStalled: "stalled", gpuring.ErrStuck: "stuck", gpuring.ErrDeviceLost: "lost", gpuring.ErrClosed: "closed",
}

func deviceSeries(out scrape, info gpu.Info, s gpu.Stats, h gpu.Health) {
	out.gauge("info", "Always 1. What the device is.", 1,
		"driver", info.Driver, "ordinal", strconv.Itoa(info.Ordinal), "model", info.Name, "id", info.ID, "version", info.Version)
	for code, state := range states {
		out.gauge("health", "1 for the state that the device is in.", bit(gpuring.CodeOf(h.Err) == code), "state", state)
	}
	out.gauge("streams", "Open streams.", float64(s.Streams))
	out.gauge("stalled_streams", "Awaited streams that make no progress.", float64(len(h.Stalled)))
	out.gauge("pending_marks", "Marks not yet seen done.", float64(s.PendingMarks))
	out.gauge("pending_waits", "Waits that have not ended.", float64(s.PendingWaits))
	out.gauge("oldest_wait_seconds", "The age of the oldest pending wait.", s.OldestWait.Seconds())
	for result, n := range map[string]uint64{
		"done_on_loop": s.ServedByLoop, "done_on_caller": s.ServedByCallers, "cancelled": s.Cancelled, "failed": s.Failed,
	} {
		out.counter("waits_total", "Waits that have ended, by how.", float64(n), "result", result)
	}
	out.counter("stalls_total", "Times that a stream was found stalled.", float64(s.Stalls))
	out.counter("caller_wakeups_total", "Sleeps that have ended, of callers that wait on their own threads.", float64(s.Wakeups))
	out.counter("caller_asleep_seconds_total", "Time in those sleeps.", s.Asleep.Seconds())
	out.histogram("wait_seconds", "How long waits took.", s.WaitTime)
}

func pointSeries(out scrape, points []gpu.PointStats) {
	bounds, seen := gpu.LatenessBounds(), map[string]bool{}
	for _, p := range points {
		if seen[text(p.Name)] { // one name spells out another's bad bytes, and a twin would spoil the scrape
			continue
		}
		seen[text(p.Name)] = true
		out.buckets("lateness_seconds", "At most how long after the end of their work waits saw it.",
			p.Lateness.Counts[:], func(i int) time.Duration { return bounds[i] }, p.Lateness.Sum, "point", p.Name)
		out.counter("waiting_cpu_seconds_total", "CPU time spent on spinning and waking.", p.CPU.Seconds(), "point", p.Name)
		for cause, n := range map[plan.Cause]uint64{
			plan.Surprise: p.Surprises, plan.LateWakeup: p.LateWakeups, plan.BusyLoop: p.BusyLoops, plan.SlowBell: p.Bells,
		} {
			out.counter("late_waits_total", "Waits that may have been late, by why.", float64(n), "point", p.Name, "cause", cause.String())
		}
	}
}

func bit(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

// collector has one function that both describes and collects, so the two
// cannot differ. That function must give the same families every time.
type collector struct {
	subject string // "reactor" or "device": in each metric's name, and the label of name
	name    string
	series  func(scrape)
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, ch) }
func (c *collector) Collect(ch chan<- prometheus.Metric) { c.series(scrape{c, ch}) }

// invalid is a collector that no registry accepts.
type invalid struct{ err error }

func (i invalid) Describe(ch chan<- *prometheus.Desc) { ch <- prometheus.NewInvalidDesc(i.err) }
func (i invalid) Collect(ch chan<- prometheus.Metric) {
	ch <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(i.err), i.err)
}

// scrape sends series. Their labels come as name, value, name, value.
type scrape struct {
	of *collector
	to chan<- prometheus.Metric
}

func (s scrape) desc(metric, help string, labels []string) (desc *prometheus.Desc, values []string) {
	var names []string
	for i := 0; i < len(labels); i += 2 {
		names, values = append(names, labels[i]), append(values, text(labels[i+1]))
	}
	owner := prometheus.Labels{s.of.subject: text(s.of.name)}
	return prometheus.NewDesc(prometheus.BuildFQName("gpuring", s.of.subject, metric), help, names, owner), values
}

func (s scrape) gauge(metric, help string, value float64, labels ...string) {
	desc, values := s.desc(metric, help, labels)
	s.to <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, values...)
}

func (s scrape) counter(metric, help string, value float64, labels ...string) {
	desc, values := s.desc(metric, help, labels)
	s.to <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, values...)
}

func (s scrape) histogram(metric, help string, h reactor.Histogram) {
	s.buckets(metric, help, h.Counts[:], h.Bound, h.Sum)
}

func (s scrape) buckets(metric, help string, counts []uint64, bound func(int) time.Duration, sum time.Duration, labels ...string) {
	var count uint64
	buckets := make(map[float64]uint64, len(counts))
	for i, n := range counts {
		count += n
		if i < len(counts)-1 { // the last is +Inf, which Prometheus takes from the count
			// One division rounds once, so a bound prints as its exact decimal.
			buckets[float64(bound(i))/1e9] = count
		}
	}
	desc, values := s.desc(metric, help, labels)
	s.to <- prometheus.MustNewConstHistogram(desc, count, sum.Seconds(), buckets, values...)
}

// text makes s valid UTF-8, which a label must be. It spells bad bytes out, so
// that names which differ only in those stay apart.
func text(s string) string {
	var b strings.Builder
	for s != "" {
		r, size := utf8.DecodeRuneInString(s)
		if r == utf8.RuneError && size == 1 {
			fmt.Fprintf(&b, `\x%02x`, s[0])
		} else {
			b.WriteString(s[:size])
		}
		s = s[size:]
	}
	return b.String()
}
