package report

import (
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// Serve answers /metrics and /healthz until the listener is closed. It calls look for
// each request, on any goroutine.
func Serve(listener net.Listener, look func() watch.State) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(look))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		s := look()
		if wrong := slices.Concat(s.Faulted, s.Stalled); len(wrong) > 0 {
			http.Error(w, strings.Join(wrong, "\n"), http.StatusServiceUnavailable)
		} else {
			_, _ = io.WriteString(w, "ok\n")
		}
	})
	server := http.Server{
		Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0), // standard error is the program's
	}
	_ = server.Serve(listener)
}

type collector func() watch.State

// Describe describes nothing, since which labels there are is known only at a look.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (look collector) Collect(ch chan<- prometheus.Metric) {
	s := look()
	send := func(name, help string, value float64) {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(name, "_total") {
			kind = prometheus.CounterValue
		}
		ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("gpuring_run_"+name, help, nil, nil), kind, value)
	}
	healthy := 0.0
	if len(s.Stalled)+len(s.Faulted) == 0 {
		healthy = 1
	}
	send("healthy", "1 while /healthz succeeds.", healthy)
	send("processes", "Live processes that have used the GPU.", float64(s.Live))
	send("waits_total", "Synchronising calls that have returned.", float64(s.Waits))
	send("waited_seconds_total", "Time in them, and in other calls in which the driver waited.", toSeconds(s.WaitedNs))
	send("slept_seconds_total", "Time that gpuring slept in them.", toSeconds(s.SleptNs))
	send("wait_cpu_seconds_total", "CPU time that they used.", toSeconds(s.CpuNs))
	send("sleeps_total", "Sleeps that have ended.", float64(s.Sleeps))
	send("launches_total", "Kernels and graphs launched.", float64(s.Launches))
	send("held_launches_total", "Launches that waited behind a full queue.", float64(s.Holds))
	send("pending_calls", "Driver calls that have not returned.", float64(s.Pending))
	send("oldest_call_seconds", "The age of the oldest of them.", s.Oldest.Seconds())
	send("stalled_calls", "Those that are stalled.", float64(len(s.Stalled)))
	send("stalls_total", "Calls that were found stalled.", float64(s.StallCount))
	send("faults_total", "Device faults.", float64(s.FaultCount))
	for label, all := range map[string][]shared.Waits{"call": s.ByCall, "gpu": s.ByGPU} {
		counts := prometheus.NewDesc("gpuring_run_"+label+"_waits_total", "Calls that synchronised or waited, by "+label+".", []string{label}, nil)
		times := prometheus.NewDesc("gpuring_run_"+label+"_waited_seconds_total", "Time in them, by "+label+".", []string{label}, nil)
		for _, w := range all {
			ch <- prometheus.MustNewConstMetric(counts, prometheus.CounterValue, float64(w.Count), w.Name)
			ch <- prometheus.MustNewConstMetric(times, prometheus.CounterValue, w.Waited.Seconds(), w.Name)
		}
	}
}
