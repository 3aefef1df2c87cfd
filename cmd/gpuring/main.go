// Command gpuring runs a CUDA program so that it sleeps while it waits for the GPU.
// It also says what runs on this machine, checks plan text, and compares ways of waiting.
//
//	gpuring run [flags] -- PROGRAM [ARGS...]
//	gpuring doctor [-json] [-backend NAME] [-strict]
//	gpuring plan TEXT
//	gpuring bench [flags]
//	gpuring version
//
// It exits with 2 for a bad command line, 130 when interrupted, and 1 for any
// other failure. Once run has started a program, the status is that program's.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/launch"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/plan"
)

// version is also the Python package's.
const version = "0.3.0"

const usage = `Usage:
  gpuring run [flags] -- PROGRAM [ARGS...]           run a CUDA program on less CPU
  gpuring doctor [-json] [-backend NAME] [-strict]   what runs here, and why
  gpuring plan TEXT                                  the full form of a plan
  gpuring bench [flags]                              compare ways of waiting
  gpuring version

The first four take -h.
`

const planUsage = `Usage: gpuring plan TEXT

Prints a plan with every field stated, or says what is wrong with it. Example:

  gpuring plan 'flag:park_us=50+predict;rows>=32:poll'
`

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

func run(args []string, stdout, stderr io.Writer) (status int) {
	if len(args) == 0 {
		_, _ = io.WriteString(stderr, usage)
		return 2
	}
	var err error
	switch typed.Word(args[0]) {
	case "run":
		status, err = launch.Main(args[1:], stdout, stderr)
	case "doctor":
		err = doctor(args[1:], stdout)
	case trialCommand:
		err = trialWait()
	case "plan":
		err = printPlan(args[1:], stdout)
	case "bench":
		err = bench.Main(args[1:], stdout, stderr)
	case "version":
		_, err = fmt.Fprintln(stdout, "gpuring", version)
	case "help", "h":
		_, err = io.WriteString(stdout, usage)
	default:
		err = errs.New(gpuring.ErrInvalid, "there is no command %q: use run, doctor, plan, bench or version", args[0])
	}
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return status
	}
	_, _ = fmt.Fprintln(stderr, err)
	switch code := gpuring.CodeOf(err); {
	case status != 0:
		return status
	case errors.Is(err, gpuring.ErrCancelled):
		return 130
	case code == gpuring.ErrInvalid || code == gpuring.ErrPlan:
		return 2
	}
	return 1
}

// printPlan joins its arguments, since a shell splits text that has spaces.
func printPlan(args []string, out io.Writer) error {
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	text := strings.Join(args, " ")
	if word := typed.Word(text); word == "h" || word == "help" {
		_, err := io.WriteString(out, planUsage)
		return err
	}
	p, err := plan.Parse(text)
	if err == nil {
		_, err = fmt.Fprintln(out, p)
	}
	return err
}
