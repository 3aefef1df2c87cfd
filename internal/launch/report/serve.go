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

func (look collector) Describe(ch chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(collector(func() watch.State { return watch.State{} }), ch)
}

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
	send("waits_total", "Waits that have ended.", float64(s.Waits))
	send("waited_seconds_total", "Time in waits and held launches that have ended.", s.Waited.Seconds())
	send("slept_seconds_total", "Time that gpuring slept in them.", s.Slept.Seconds())
	send("wait_cpu_seconds_total", "CPU time that they used.", s.CPU.Seconds())
	send("sleeps_total", "Sleeps that have ended.", float64(s.Sleeps))
	send("launches_total", "Kernels and graphs launched.", float64(s.Launches))
	send("held_launches_total", "Launches that waited behind a full queue.", float64(s.Holds))
	send("pending_calls", "Driver calls that have not returned.", float64(s.Pending))
	send("oldest_call_seconds", "The age of the oldest of them.", s.Oldest.Seconds())
	send("stalled_calls", "Those that are stalled.", float64(len(s.Stalled)))
	send("stalls_total", "Calls that were found stalled.", float64(s.Stalls))
	send("faults_total", "Device faults.", float64(s.Faults))
}
