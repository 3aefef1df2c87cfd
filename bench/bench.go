// Package bench is the command "gpuring bench", which docs/command.md describes.
//
// It is no part of the API: the command line and its JSON are fixed, and this
// package may change or go at any time.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/report"
	"github.com/gpuring/gpuring/internal/errs"
)

// Main runs the command, with the arguments that follow "bench". It starts the
// running program again with "bench" and arguments that must reach Main too.
// No such child is left when it returns. After help it returns flag.ErrHelp, and
// after SIGINT or SIGTERM gpuring.ErrCancelled.
func Main(args []string, stdout, stderr io.Writer) error {
	if len(args) == 1 && args[0] == workerFlag {
		return serveParent()
	}
	o, err := parse(args, stdout)
	if err != nil {
		return err
	}
	if err := checkWritable(o.svg); err != nil {
		return err
	}

	var all []report.Row
	table := report.Table{Out: stdout}
	emit := func(rows []report.Row) error {
		all = append(all, rows...)
		if o.json {
			return report.WriteJSON(stdout, rows)
		}
		return table.Write(rows)
	}
	if o.from != "" {
		err = replay(o.from, emit)
	} else {
		for _, warning := range o.fallbacks {
			_, _ = fmt.Fprintln(stderr, "warning:", warning)
		}
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		err = o.run(ctx, stderr, emit)
	}
	if o.svg != "" && len(all) > 0 { // what was measured before a failure is drawn too
		err = errors.Join(err, draw(o.svg, all))
	}
	return err
}

func replay(path string, emit func([]report.Row) error) error {
	in := os.Stdin
	if path != "-" {
		var err error
		if in, err = os.Open(path); err != nil {
			return errs.New(gpuring.ErrIO, "-from: %w", err)
		}
		defer func() { _ = in.Close() }()
	}
	rows, err := report.ReadJSON(in)
	if err != nil {
		return errs.New(gpuring.CodeOf(err), "-from %s: %w", path, err)
	}
	return emit(rows)
}

// checkWritable refuses a bad path before the run instead of after it, and
// leaves the file as it was.
func checkWritable(path string) error {
	if path == "" {
		return nil
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err == nil {
		err = os.Remove(path)
	} else if errors.Is(err, os.ErrExist) {
		f, err = os.OpenFile(path, os.O_WRONLY, 0)
	}
	_ = f.Close() // nil is allowed
	if err != nil {
		return errs.New(gpuring.ErrIO, "-svg: %w", err)
	}
	return nil
}

func draw(path string, rows []report.Row) error {
	svg, err := report.Chart(rows)
	if err == nil {
		err = os.WriteFile(path, svg, 0o666)
	}
	if err != nil {
		return errs.New(gpuring.ErrIO, "-svg: %w", err)
	}
	return nil
}
