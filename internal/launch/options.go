package launch

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
)

const usage = `Usage: gpuring run [flags] -- PROGRAM [ARGS...]

Runs a CUDA program, unchanged, so that it sleeps while it waits for the GPU.`

type options struct {
	plan                            plan.Plan
	observe, polls, quiet, printEnv bool
	json, trace, dump, onStall      string
	metrics                         string // host:port, or "" for no server
	stallAfter, stallLimit          time.Duration
	command                         []string
}

// parse reads the command line. Asked for help, it prints that and returns flag.ErrHelp.
func parse(args []string, help io.Writer) (*options, error) {
	var o options
	f := flag.NewFlagSet("gpuring run", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	planText := f.String("plan", "auto", "the plan `text`: auto, auto:late_us=N or auto:cpu=F")
	f.BoolVar(&o.observe, "observe", false, "never sleep, and report where the time goes")
	f.BoolVar(&o.polls, "polls", false, "also sleep in the program's own loops of queries or of sched_yield")
	f.BoolVar(&o.quiet, "quiet", false, "print no summary at exit")
	f.StringVar(&o.json, "json", "", "write the summary to this `file` as one JSON object (- is standard output)")
	f.StringVar(&o.trace, "trace", "", "write a timeline for Perfetto to this `file`")
	f.StringVar(&o.metrics, "metrics", "", "serve /metrics and /healthz at this `address`; a bare port is on loopback")
	after := f.String("stall-after", "10s", "warn of a wait that has not returned in this `time`; 0 never warns")
	limit := f.String("stall-limit", "0", "end the program, with status 124, when a wait lasts this `time`; 0 never does")
	f.StringVar(&o.onStall, "on-stall", "", "run this shell `command` once for each stalled process, with GPURING_PID set")
	f.StringVar(&o.dump, "dump", "", "at a device fault or -stall-limit, name the kernel from a core dump of the GPU in this `folder`")
	f.BoolVar(&o.printEnv, "print-env", false, "run nothing, and print the variables that give the same waiting with no launcher")

	err := parseFlags(f, args)
	if errors.Is(err, flag.ErrHelp) {
		_, _ = fmt.Fprintln(help, usage)
		f.SetOutput(help)
		f.PrintDefaults()
		return nil, err
	} else if err != nil {
		return nil, errs.New(gpuring.ErrInvalid, "%w (see gpuring run -h; the program's own flags go after its name)", err)
	}
	o.command = f.Args()
	f.Visit(func(set *flag.Flag) {
		if err == nil {
			err = o.checkFlag(set.Name, set.Value.String())
		}
	})
	if err == nil {
		err = o.setPlan(*planText)
	}
	if err == nil {
		o.stallAfter, err = duration("stall-after", *after)
	}
	if err == nil {
		o.stallLimit, err = duration("stall-limit", *limit)
	}
	if err == nil && o.onStall != "" && o.stallAfter == 0 && o.stallLimit == 0 {
		err = errs.New(gpuring.ErrInvalid, "-on-stall would never run, since -stall-after and -stall-limit are both off")
	}
	if err == nil && o.metrics != "" {
		o.metrics, err = address(o.metrics)
	}
	if err == nil && !o.printEnv && (len(o.command) == 0 || o.command[0] == "") {
		err = errs.New(gpuring.ErrInvalid, "run needs a program: gpuring run [flags] -- PROGRAM [ARGS...]")
	}
	return &o, err
}

// parseFlags also takes the dashes that a word processor makes of "-" and "--". It
// touches nothing from the program's name on.
func parseFlags(f *flag.FlagSet, args []string) error {
	for {
		if err := typed.ParseFlags(f, args); err != nil || f.NArg() == 0 {
			return err
		}
		used := len(args) - f.NArg()
		name := strings.TrimLeftFunc(f.Arg(0), func(r rune) bool { return unicode.Is(unicode.Dash, r) })
		if name == f.Arg(0) || used > 0 && args[used-1] == "--" {
			return nil
		}
		args = append([]string{"--" + name}, f.Args()[1:]...)
	}
}

func (o *options) checkFlag(name, value string) error {
	takesText := name == "json" || name == "trace" || name == "metrics" || name == "dump" || name == "on-stall"
	switch {
	case o.printEnv && (takesText || name == "observe" && o.observe || strings.HasPrefix(name, "stall-")):
		return errs.New(gpuring.ErrInvalid, "-%s needs the launcher, so it cannot go with -print-env", name)
	case o.json == "-" && o.trace == "-":
		return errs.New(gpuring.ErrInvalid, "-json and -trace both name standard output: give one of them a file")
	case takesText && (strings.TrimSpace(value) == "" || len(value) > 1 && value[0] == '-'):
		return errs.New(gpuring.ErrInvalid, "-%s needs a value, and %q is none (see gpuring run -h)", name, value)
	}
	return nil
}

func (o *options) setPlan(text string) (err error) {
	if o.plan, err = plan.Parse(text); err != nil {
		return err
	}
	if bands := o.plan.Bands(); len(bands) > 1 || bands[0].Park != plan.Auto {
		return errs.New(gpuring.ErrPlan, "run cannot follow the plan %q: it takes auto, auto:late_us=N or auto:cpu=F, with no bands", o.plan)
	}
	return nil
}

func duration(name, text string) (time.Duration, error) {
	if typed.Word(text) == "off" {
		return 0, nil
	}
	d, ok := typed.Duration(text)
	if !ok {
		return 0, errs.New(gpuring.ErrInvalid, "-%s %q is no time: write it as 500ms, 30s or 2m, or 0 for never", name, text)
	}
	return d, nil
}

// address puts a port with no host on loopback, so that nothing is published unasked.
func address(text string) (string, error) {
	plain := strings.TrimPrefix(strings.ToLower(typed.Plain(text)), "http://")
	plain = strings.TrimSuffix(strings.TrimSuffix(plain, "/"), "/metrics")
	if !strings.Contains(plain, ":") {
		plain = ":" + plain
	}
	host, port, err := net.SplitHostPort(plain)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return "", errs.New(gpuring.ErrInvalid, "-metrics %q is no address: write a port of up to 65535, such as 9477, or HOST:PORT", text)
	}
	if host == "" {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}
