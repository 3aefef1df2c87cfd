package main

import (
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
)

const (
	modeReactor = "reactor"
	modeSync    = "sync"

	maxStreams = 16

	// A step's length depends on its rows, and each band has an estimate of its own.
	defaultPlan = "auto;rows>=8:auto;rows>=24:auto;rows>=48:auto"
)

type config struct {
	addr, device, mode, backend   string
	ordinal, streams, rows, queue int
	plan                          plan.Plan
	window, stepBase, stepRow     time.Duration
	stallAfter, stallLimit        time.Duration
	writeTimeout, grace           time.Duration
	faultAfter                    uint64
}

// parseFlags writes any error that it returns to complaints.
func parseFlags(args []string, complaints io.Writer) (c config, err error) {
	f := flag.NewFlagSet("server", flag.ContinueOnError)
	f.SetOutput(complaints)
	f.StringVar(&c.addr, "addr", "127.0.0.1:8080", "where to listen; with port 0 the kernel chooses")
	f.StringVar(&c.device, "device", "auto", "cuda, sim, or auto: cuda if there is a GPU")
	f.IntVar(&c.ordinal, "ordinal", 0, "which device")
	f.StringVar(&c.mode, "mode", modeReactor, "reactor, or sync: a goroutine and the vendor's sync for each stream")
	f.StringVar(&c.backend, "backend", "io-uring", "the reactor's backend: io-uring or epoll")
	f.TextVar(&c.plan, "plan", plan.MustParse(defaultPlan), "how the reactor waits for a step")
	f.IntVar(&c.streams, "streams", 8, "GPU streams for kernels, each with a batch of its own")
	f.IntVar(&c.rows, "rows", 64, "the most requests in a batch")
	f.IntVar(&c.queue, "queue", 64, "the most requests waiting for each stream's batch")
	f.DurationVar(&c.window, "window", 300*time.Microsecond, "how long an idle stream gathers requests before its first step")
	f.DurationVar(&c.stepBase, "step-base", 2*time.Millisecond, "the length of a step, before its rows")
	f.DurationVar(&c.stepRow, "step-row", 60*time.Microsecond, "what each row adds to a step")
	f.DurationVar(&c.stallAfter, "stall-after", 5*time.Second, "how long a step may take before /healthz turns bad")
	f.DurationVar(&c.stallLimit, "stall-limit", 30*time.Second, "how long a step may take before the device is given up")
	f.DurationVar(&c.writeTimeout, "write-timeout", 10*time.Second, "how long a write to a client may block")
	f.DurationVar(&c.grace, "grace", 20*time.Second, "how long running requests may go on after SIGTERM")
	f.Uint64Var(&c.faultAfter, "fault-after", 0, "after this many steps, make one store to an illegal address; 0 for never")
	if err := typed.ParseFlags(f, args); err != nil {
		return c, err
	}
	for _, err := range []error{
		oneOf("device", &c.device, "auto", "cuda", "sim"),
		oneOf("mode", &c.mode, modeReactor, modeSync),
		within("streams", c.streams, 1, maxStreams),
		within("rows", c.rows, 1, model.MaxRows),
		within("queue", c.queue, 0, 1<<16),
		within("window", c.window, 0, time.Second),
		within("step-base", c.stepBase, 0, time.Second),
		within("step-row", c.stepRow, 0, time.Millisecond),
		within("stall-after", c.stallAfter, time.Millisecond, time.Hour),
		within("stall-limit", c.stallLimit, time.Millisecond, time.Hour),
		within("write-timeout", c.writeTimeout, time.Millisecond, time.Hour),
		within("grace", c.grace, 0, time.Hour),
		noArguments(f),
	} {
		if err != nil {
			_, _ = fmt.Fprintln(complaints, "server:", err)
			return c, err
		}
	}
	return c, nil
}

func oneOf(name string, value *string, choices ...string) error {
	word := typed.Word(*value)
	if !slices.Contains(choices, word) {
		return fmt.Errorf("-%s is %q, and must be one of %s", name, *value, strings.Join(choices, ", "))
	}
	*value = word
	return nil
}

func within[T int | time.Duration](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("-%s is %v, and must be from %v to %v", name, value, least, most)
	}
	return nil
}

func noArguments(f *flag.FlagSet) error {
	if f.NArg() > 0 {
		return fmt.Errorf("%q is not a flag: see -help", f.Arg(0))
	}
	return nil
}
