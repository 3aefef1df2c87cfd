// Load compares the two modes of the example server under a bounded load, and
// then injects a fault into each. It starts every server as its own child on
// loopback, talks to nothing else, and checks every token. It exits with 1 if a
// token is wrong, a request fails, or a client misses the fault's error.
//
//	go build -o build/ ./examples/server ./examples/server/load
//	build/load [flags] [-- flags for the servers]
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/gpuring/gpuring/internal/typed"
)

var modes = []string{"reactor", "sync"}

type options struct {
	server           string
	serverFlags      []string
	clients, rounds  int
	warmUp, duration time.Duration
	faultAfter       int
	json             bool
}

func main() {
	self, _ := os.Executable() // without it, -server must be given
	var o options
	flag.StringVar(&o.server, "server", filepath.Join(filepath.Dir(self), "server"), "the server's executable")
	flag.IntVar(&o.clients, "clients", 256, "clients, each with one request at a time")
	flag.IntVar(&o.rounds, "rounds", 3, "turns that each mode takes on each set of cores")
	flag.DurationVar(&o.warmUp, "warm-up", 300*time.Millisecond, "load before each turn's measurement")
	flag.DurationVar(&o.duration, "duration", 1500*time.Millisecond, "the length of each turn's measurement")
	flag.IntVar(&o.faultAfter, "fault-after", 800, "steps before the injected fault; 0 for no fault runs")
	flag.BoolVar(&o.json, "json", false, "print one JSON object a line")
	_ = typed.ParseFlags(flag.CommandLine, os.Args[1:]) // exits on an error
	o.serverFlags = flag.Args()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	err := run(ctx, o, os.Stdout, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "load:", err)
		os.Exit(1)
	}
}

func (o options) check() error {
	switch {
	case o.clients < 1 || o.clients > 4096:
		return fmt.Errorf("-clients is %d, and must be from 1 to 4096", o.clients)
	case o.rounds < 1 || o.rounds > 100:
		return fmt.Errorf("-rounds is %d, and must be from 1 to 100", o.rounds)
	case o.duration <= 0 || o.duration > time.Minute:
		return fmt.Errorf("-duration is %v, and must be above 0 and at most 1m", o.duration)
	case o.warmUp < 0 || o.warmUp > time.Minute:
		return fmt.Errorf("-warm-up is %v, and must be from 0 to 1m", o.warmUp)
	case o.faultAfter < 0:
		return fmt.Errorf("-fault-after is %d, and must not be negative", o.faultAfter)
	}
	return nil
}

// run goes on after a part that fails, and returns all the failures.
func run(ctx context.Context, o options, out, progress io.Writer) error {
	if err := o.check(); err != nil {
		return err
	}
	all, err := allowedCPUs()
	if err != nil {
		return err
	}
	placements := []placement{{name: "all", server: all, clients: all}}
	if n := len(all); n > 2 {
		placements = append(placements, placement{name: "two", server: all[n-2:], clients: all[:n-2]})
	} else {
		_, _ = fmt.Fprintln(progress, "With at most two cores there is no pinned run, and the clients share them with the server.")
	}

	show := func(row fmt.Stringer) {
		if o.json {
			_ = json.NewEncoder(out).Encode(row)
		} else {
			_, _ = fmt.Fprintln(out, row)
		}
	}
	var failures []error
	for _, p := range placements {
		results, err := compare(ctx, o, p, progress)
		failures = append(failures, err, pinSelf(all))
		for _, r := range results {
			show(r)
		}
	}
	for _, mode := range modes {
		if o.faultAfter == 0 || ctx.Err() != nil {
			break
		}
		result, err := faultRun(ctx, o, mode, all)
		if err != nil {
			failures = append(failures, fmt.Errorf("the fault run of mode %s: %w", mode, err))
		}
		if result.Device != "" {
			show(result)
		}
	}
	return errors.Join(failures...)
}

// placement is the CPUs that each side runs on.
type placement struct {
	name            string
	server, clients []int
}

// compare starts a server in each mode, and loads them in turns. The one whose
// turn it is not has no requests, and so uses neither CPU nor GPU.
func compare(ctx context.Context, o options, p placement, progress io.Writer) (results []loadResult, err error) {
	var servers []*child
	defer func() {
		for _, s := range servers {
			err = errors.Join(err, s.stop(0))
		}
	}()
	for _, mode := range modes {
		s, err := start(ctx, o, mode, p.server)
		if err != nil {
			return nil, err
		}
		servers = append(servers, s)
	}
	if err := pinSelf(p.clients); err != nil {
		return nil, err
	}
	turns := make([][]turn, len(servers))
	for round := range o.rounds {
		for k := range servers {
			i := (k + round) % len(servers) // so that neither mode always goes first
			t, err := measure(ctx, o, servers[i], uint64(round))
			if err != nil {
				return nil, fmt.Errorf("mode %s on %s cores: %w", modes[i], p.name, err)
			}
			turns[i] = append(turns[i], t)
			_, _ = fmt.Fprintf(progress, "round %d: %v\n", round+1, summarise(o, servers[i], p, []turn{t}))
		}
	}
	for i, s := range servers {
		results = append(results, summarise(o, s, p, turns[i]))
	}
	return results, nil
}

// loadResult is all the turns of one mode on one placement.
type loadResult struct {
	Run        string  `json:"run"`
	Mode       string  `json:"mode"`
	Device     string  `json:"device"`
	Cores      string  `json:"cores"`
	ServerCPUs []int   `json:"server_cpus"`
	Clients    int     `json:"clients"`
	TokensPerS float64 `json:"tokens_per_s"`
	GapP50     float64 `json:"gap_p50_ms"`
	GapP99     float64 `json:"gap_p99_ms"`
	CPUCores   float64 `json:"cpu_cores"`
	Threads    int     `json:"threads"`
	Checked    int     `json:"tokens_checked"`
}

func (r loadResult) String() string {
	return fmt.Sprintf("%-7s on %s cores (%d): %7.0f tokens/s, gap p50 %5.2f ms, p99 %6.2f ms, %5.2f cores, %2d threads; %d tokens checked on %s",
		r.Mode, r.Cores, len(r.ServerCPUs), r.TokensPerS, r.GapP50, r.GapP99, r.CPUCores, r.Threads, r.Checked, r.Device)
}

func summarise(o options, s *child, p placement, turns []turn) loadResult {
	var sum turn
	for _, t := range turns {
		sum.elapsed += t.elapsed
		sum.cpu += t.cpu
		sum.threads = max(sum.threads, t.threads)
		sum.add(t.tally)
	}
	slices.Sort(sum.gaps)
	return loadResult{
		Run: "load", Mode: s.mode, Device: s.device, Cores: p.name, ServerCPUs: p.server, Clients: o.clients,
		TokensPerS: float64(sum.timed) / sum.elapsed.Seconds(),
		GapP50:     milliseconds(percentile(sum.gaps, 50)),
		GapP99:     milliseconds(percentile(sum.gaps, 99)),
		CPUCores:   sum.cpu.Seconds() / sum.elapsed.Seconds(),
		Threads:    sum.threads,
		Checked:    sum.checked,
	}
}

// percentile returns the least of the sorted values that p in 100 do not exceed.
func percentile(sorted []time.Duration, p int) time.Duration {
	return sorted[(len(sorted)*p+99)/100-1]
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
