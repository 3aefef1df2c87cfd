package bench

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

const (
	defaultScenarios = "steady-50us,steady-500us,steady-5ms,streams-64"
	untold           = "untold" // stands for the methods that are told nothing of the work

	maxRounds   = 1000
	minSpan     = time.Millisecond
	maxDuration = time.Hour
	maxSteps    = 1 << 22 // in one turn: every step's times are kept
)

// options are the command line, checked.
type options struct {
	device    string
	backends  []string // that run
	fallbacks []error
	plan      plan.Plan
	traces    []string
	scenarios []load.Scenario
	methods   []method.Method
	duration  time.Duration
	rounds    int
	cores     *unix.CPUSet
	adopt     bool

	json      bool
	svg, from string
}

// span is the measured length of one turn.
func (o *options) span() time.Duration { return o.duration / time.Duration(o.rounds) }

func (o *options) runsOn(m method.Method, backend string) bool {
	return !m.NeedsLoop || backend != loop.Naive
}

// parse reads the command line. Asked for help, it prints that and returns
// flag.ErrHelp.
func parse(args []string, help io.Writer) (*options, error) {
	var o options
	f := flag.NewFlagSet("gpuring bench", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.StringVar(&o.device, "device", "auto", "the device `kind`: auto, sim, cuda or hip")
	backends := f.String("backend", "io-uring", "the `backends` that our methods run on: io-uring, epoll, naive")
	planText := f.String("plan", "auto", "the plan `text` of our methods")
	scenarios := f.String("scenario", defaultScenarios, "`names`: all, "+strings.Join(load.Names, ", ")+",\nor any steady-<length>, long-<length>, streams-<count> or threads-<count>")
	methods := f.String("method", untold, "`names`: "+untold+", all, "+strings.Join(method.Names(), ", "))
	f.Func("replay", "run the trace in this `file` as a scenario; may be repeated", func(path string) error {
		o.traces = append(o.traces, path)
		return nil
	})
	duration := f.String("duration", "1s", "the measured `time` for each method and scenario, over all rounds")
	f.IntVar(&o.rounds, "rounds", 5, "the `number` of rounds in which the methods take turns")
	cores := f.Int("cores", 0, "run on this `number` of cores (default all)")
	f.BoolVar(&o.adopt, "adopt", false, "run our methods on streams made outside the library")
	f.BoolVar(&o.json, "json", false, "print one JSON object a line instead of a table")
	f.StringVar(&o.svg, "svg", "", "also draw steps beside CPU in this `file`")
	f.StringVar(&o.from, "from", "", "measure nothing, and read the rows from this `file` of JSON lines (- is standard input)")

	switch err := typed.ParseFlags(f, args); {
	case errors.Is(err, flag.ErrHelp):
		_, _ = fmt.Fprintln(help, "Usage: gpuring bench [flags]\n\nCompares ways of waiting for a GPU. Lists are separated by commas.")
		f.SetOutput(help)
		f.PrintDefaults()
		return nil, err
	case err != nil:
		return nil, errs.New(gpuring.ErrInvalid, "%w (see gpuring bench -h)", err)
	case f.NArg() > 0:
		return nil, errs.New(gpuring.ErrInvalid, "bench takes only flags, and %q is none: quote a list that has spaces", f.Arg(0))
	case o.from != "":
		f.Visit(func(set *flag.Flag) {
			if set.Name != "from" && set.Name != "json" && set.Name != "svg" {
				err = errs.New(gpuring.ErrInvalid, "-from measures nothing, so -%s cannot go with it", set.Name)
			}
		})
		return &o, err
	}
	named := len(o.traces) == 0 // a trace takes the place of the default scenarios
	f.Visit(func(set *flag.Flag) { named = named || set.Name == "scenario" })
	for _, check := range []func() error{
		o.checkDevice,
		func() error { return o.plan.UnmarshalText([]byte(*planText)) },
		func() error { return o.setTime(*duration) },
		func() error { return o.setCores(*cores) },
		func() error { return o.setBackends(*backends) },
		func() error { return o.setMatrix(*scenarios, named, *methods) },
	} {
		if err := check(); err != nil {
			return nil, err
		}
	}
	return &o, nil
}

// list splits a flag's value, and drops empty items.
func list(name, text string) ([]string, error) {
	items := strings.FieldsFunc(typed.Clean(text), func(r rune) bool { return strings.ContainsRune(",;\n", r) })
	items = slices.DeleteFunc(items, func(item string) bool { return typed.Word(item) == "" })
	if len(items) == 0 {
		return nil, errs.New(gpuring.ErrInvalid, "-%s names nothing", name)
	}
	for i := range items {
		items[i] = strings.TrimSpace(items[i])
	}
	return items, nil
}

// checkDevice leaves "auto" to the children, so the parent loads no driver.
func (o *options) checkDevice() (err error) {
	if word := typed.Word(o.device); word != "auto" && word != "" {
		o.device, err = devices.Resolve(o.device)
	}
	return err
}

func (o *options) setTime(text string) error {
	var ok bool
	switch o.duration, ok = typed.Duration(text); {
	case !ok || o.duration > maxDuration:
		return errs.New(gpuring.ErrInvalid, "-duration %q is no time of up to %v: write it as 500ms or 2.5s", text, maxDuration)
	case o.rounds < 1 || o.rounds > maxRounds:
		return errs.New(gpuring.ErrInvalid, "-rounds %d is not from 1 to %d", o.rounds, maxRounds)
	case o.span() < minSpan:
		return errs.New(gpuring.ErrInvalid, "-duration %v leaves less than %v for each of %d rounds", o.duration, minSpan, o.rounds)
	}
	return nil
}

func (o *options) setCores(n int) error {
	if n == 0 {
		return nil
	}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return errs.New(gpuring.ErrIO, "-cores needs the process's affinity: %w", err)
	}
	if n < 0 || n > allowed.Count() {
		return errs.New(gpuring.ErrInvalid, "-cores %d is not from 1 to the %d that this process may use", n, allowed.Count())
	}
	o.cores = new(unix.CPUSet)
	for cpu := 0; o.cores.Count() < n; cpu++ {
		if allowed.IsSet(cpu) {
			o.cores.Set(cpu)
		}
	}
	return nil
}

// setBackends starts each backend once, to learn what runs in its name.
func (o *options) setBackends(text string) error {
	names, err := list("backend", text)
	if err != nil {
		return err
	}
	for _, name := range names {
		r, err := reactor.New(reactor.Options{Backend: name, Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			return err
		}
		if warning := r.Fallback(); warning != nil {
			o.fallbacks = append(o.fallbacks, warning)
		}
		if !slices.Contains(o.backends, r.Backend()) {
			o.backends = append(o.backends, r.Backend())
		}
		if err := r.Close(context.Background()); err != nil {
			return err
		}
	}
	return nil
}

// expand reads a list in which the names of groups may stand, without repeats. named has the
// items that were asked for by name.
func expand[T any](flagName, text string, groups map[string][]string, parse func(string) (T, error), nameOf func(T) string) (items, named []T, err error) {
	words, err := list(flagName, text)
	if err != nil {
		return nil, nil, err
	}
	for _, word := range words {
		names, isGroup := groups[typed.Word(word)]
		if !isGroup {
			names = []string{word}
		}
		for _, name := range names {
			item, err := parse(name)
			if err != nil {
				return nil, nil, err
			}
			if !slices.ContainsFunc(items, func(old T) bool { return nameOf(old) == nameOf(item) }) {
				items = append(items, item)
			}
			if !isGroup {
				named = append(named, item)
			}
		}
	}
	return items, named, nil
}

// setMatrix chooses scenarios and methods. What "all" brings in is dropped
// where it cannot run, and what was named must run.
func (o *options) setMatrix(scenarioText string, useText bool, methodText string) error {
	scenarios, namedScenarios, err := expand("scenario", scenarioText, map[string][]string{"all": load.Names}, load.Parse, func(s load.Scenario) string { return s.Name })
	if err != nil {
		return err
	}
	if !useText {
		scenarios, namedScenarios = nil, nil
	}
	for _, path := range o.traces {
		s, err := load.Replay(path)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(scenarios, func(old load.Scenario) bool { return old.Name == s.Name }) {
			return errs.New(gpuring.ErrInvalid, "-replay %s: another trace has the name %s too", path, s.Name)
		}
		scenarios, namedScenarios = append(scenarios, s), append(namedScenarios, s)
	}
	groups := map[string][]string{"all": method.Names()}
	for _, m := range method.All {
		if !m.Told {
			groups[untold] = append(groups[untold], m.Name)
		}
	}
	methods, namedMethods, err := expand("method", methodText, groups, method.Parse, func(m method.Method) string { return m.Name })
	if err != nil {
		return err
	}
	noBackend := func(m method.Method) bool {
		return !slices.ContainsFunc(o.backends, func(backend string) bool { return o.runsOn(m, backend) })
	}
	for _, m := range namedMethods {
		if noBackend(m) {
			return errs.New(gpuring.ErrInvalid, "method %s needs a loop, and the naive backend has none", m.Name)
		}
		if !slices.ContainsFunc(scenarios, m.Serves) {
			return errs.New(gpuring.ErrInvalid, "method %s runs in none of these scenarios: %s", m.Name, fillRule)
		}
	}
	o.methods = slices.DeleteFunc(methods, noBackend)
	for _, s := range scenarios {
		switch steps := int64(o.span()/s.Length) * int64(s.Streams); {
		case steps > maxSteps:
			return errs.New(gpuring.ErrLimit, "a round of %s could take %d steps, and the most is %d: use more -rounds", s.Name, steps, maxSteps)
		case slices.ContainsFunc(o.methods, func(m method.Method) bool { return m.Serves(s) }):
			o.scenarios = append(o.scenarios, s)
		case slices.Contains(namedScenarios, s):
			return errs.New(gpuring.ErrInvalid, "scenario %s has none of these methods: %s", s.Name, fillRule)
		}
	}
	return nil
}

const fillRule = "scenario fill takes spin, fill and fill-blind, and the last two run nowhere else"
