package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/reactor"
	"github.com/gpuring/gpuring/ring"
)

// checkup is what doctor found. The JSON names are fixed, and no list is null.
type checkup struct {
	Backend  string   `json:"backend"`            // "" if none could start
	Fallback string   `json:"fallback,omitempty"` // the reason and the remedy
	Error    string   `json:"error,omitempty"`
	Warnings []string `json:"warnings"`

	Kernel       string         `json:"kernel"`
	Ring         ringReport     `json:"ring"`
	Cores        int            `json:"cores"`
	CPUQuota     float64        `json:"cpu_quota"`
	HardwarePark string         `json:"hardware_park"`
	Drivers      []driverReport `json:"drivers"`
	Run          runReport      `json:"run"`
}

type ringReport struct {
	Available bool     `json:"available"`
	Error     string   `json:"error,omitempty"`
	Features  []string `json:"features"`
	Missing   []string `json:"missing"`
}

var ringFeatures = []struct {
	bit           ring.Feature
	name, without string
}{
	{ring.DeferTaskRun, "defer_task_run", "completions cost a little more; it is used from Linux 6.15"},
	{ring.Futex, "futex", "words shared between processes are polled; Linux 6.7 has it"},
	{ring.NoIOWait, "no_iowait", "the ring cannot be told that its sleep is no iowait; Linux 6.15 has it"},
}

func doctor(args []string, out io.Writer) error {
	f := flag.NewFlagSet("gpuring doctor", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	asJSON := f.Bool("json", false, "print one JSON object")
	backend := f.String("backend", "io-uring", "the `name` of the backend to ask for: io-uring, epoll or naive")
	strict := f.Bool("strict", false, "fail instead of falling back to another backend")
	switch err := f.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		_, _ = fmt.Fprintln(out, "Usage: gpuring doctor [flags]\n\nSays what runs here and why, with the remedy for each thing missing.")
		f.SetOutput(out)
		f.PrintDefaults()
		return err
	case err != nil:
		return errs.New(gpuring.ErrInvalid, "%w (see gpuring doctor -h)", err)
	case f.NArg() > 0:
		return errs.New(gpuring.ErrInvalid, "doctor takes only flags, and %q is none", f.Arg(0))
	}

	c := checkup{Warnings: []string{}}
	refusal := c.checkBackend(reactor.Options{Backend: *backend, Strict: *strict})
	if errors.Is(refusal, gpuring.ErrInvalid) {
		return refusal
	}
	c.checkHost()
	c.checkDrivers()
	c.checkRun()
	if *asJSON {
		encoder := json.NewEncoder(out)
		encoder.SetEscapeHTML(false)
		return errors.Join(refusal, encoder.Encode(c))
	}
	_, err := io.WriteString(out, c.String())
	return errors.Join(refusal, err)
}

func message(err error) string { return strings.TrimPrefix(err.Error(), "gpuring: ") }

func (c *checkup) warn(format string, args ...any) {
	c.Warnings = append(c.Warnings, fmt.Sprintf(format, args...))
}

func (c *checkup) checkBackend(o reactor.Options) error {
	o.Logger = slog.New(slog.DiscardHandler)
	r, err := reactor.New(o)
	if err != nil {
		c.Error = message(err)
		return err
	}
	c.Backend = r.Backend()
	if warning := r.Fallback(); warning != nil {
		c.Fallback = message(warning)
		c.warn("%s", c.Fallback)
	}
	return r.Close(context.Background())
}

func (c *checkup) checkHost() {
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		c.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	c.Ring, c.HardwarePark = probeRing(), hwpark.Kind()
	c.Cores, c.CPUQuota = runtime.NumCPU(), sys.CPUs()
}

func probeRing() ringReport {
	report := ringReport{Features: []string{}, Missing: []string{}}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r, err := ring.New(ring.Options{})
	if err != nil {
		report.Error = message(err)
		return report
	}
	defer func() { _ = r.Close() }()
	report.Available = true
	for _, f := range ringFeatures {
		if r.Features()&f.bit != 0 {
			report.Features = append(report.Features, f.name)
		} else {
			report.Missing = append(report.Missing, f.name)
		}
	}
	return report
}

// String is the report for people.
func (c *checkup) String() string {
	var b strings.Builder
	line := func(topic, format string, args ...any) {
		fmt.Fprintf(&b, "%-14s %s\n", topic, fmt.Sprintf(format, args...))
	}
	switch {
	case c.Backend == "":
		line("backend", "none: %s", c.Error)
	case c.Fallback != "":
		line("backend", "%s, as a fallback: see the warning", c.Backend)
	default:
		line("backend", "%s", c.Backend)
	}
	line("kernel", "%s", c.Kernel)
	switch {
	case c.Ring.Available:
		line("io_uring", "%s", strings.Join(append([]string{"available"}, c.Ring.Features...), ", "))
	case c.Fallback != "" || c.Backend == "":
		line("io_uring", "not available")
	default:
		line("io_uring", "%s", c.Ring.Error)
	}
	for _, f := range ringFeatures {
		if slices.Contains(c.Ring.Missing, f.name) {
			line("", "no %s: %s", f.name, f.without)
		}
	}
	line("cpu", "can keep %g of %d cores busy (the least of affinity, GOMAXPROCS and the cgroup's quota)", c.CPUQuota, c.Cores)
	if c.HardwarePark == "spin" {
		line("hardware park", "none, so gpu.Options.HardwarePark spins: it needs a processor, and a hypervisor, that offers UMWAIT, MWAITX or WFE")
	} else {
		line("hardware park", "%s, used only with gpu.Options.HardwarePark", c.HardwarePark)
	}
	for _, d := range c.Drivers {
		d.print(line)
	}
	c.printRun(line)
	for _, warning := range c.Warnings {
		line("warning", "%s", warning)
	}
	return b.String()
}
