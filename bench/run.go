package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/bench/internal/report"
	"github.com/gpuring/gpuring/bench/internal/worker"
	"github.com/gpuring/gpuring/internal/errs"
)

// spareThreads is how many threads a child may gain and still serve the next
// scenario. The Go runtime starts a few in any program.
const spareThreads = 3

// openPatience allows for HIP kernels, which a child compiles as it opens.
const openPatience = 2 * time.Minute

// turnPatience is how long a child may take beyond the work it was given.
var turnPatience = 30 * time.Second

// entrant is a method on a backend, and the child that runs it.
type entrant struct {
	method  method.Method
	backend string
	child   *child
	threads int  // when the child had opened its device
	spent   bool // the child would carry something into another scenario
	turns   []worker.Reply
}

func (e *entrant) name() string {
	if e.method.Ours() {
		return e.method.Name + " on " + e.backend
	}
	return e.method.Name
}

// run measures every scenario, and gives emit the rows of each as it ends. An
// entrant that fails in a turn loses that row alone, and the run goes on.
func (o *options) run(ctx context.Context, progress io.Writer, emit func([]report.Row) error) error {
	var all []*entrant
	for _, m := range o.methods {
		backends := o.backends
		if !m.Ours() {
			backends = []string{method.NoBackend}
		}
		for _, backend := range backends {
			if o.runsOn(m, backend) {
				all = append(all, &entrant{method: m, backend: backend})
			}
		}
	}
	defer func() {
		var stopping sync.WaitGroup
		for _, e := range all {
			stopping.Go(e.retire)
		}
		stopping.Wait()
	}()

	var failures []error
	for i, s := range o.scenarios {
		entrants := slices.DeleteFunc(slices.Clone(all), func(e *entrant) bool { return !e.method.Serves(s) })
		_, _ = fmt.Fprintf(progress, "[%d/%d] %s\n", i+1, len(o.scenarios), s.Name)
		if err := o.readyAll(ctx, entrants); err != nil {
			return errors.Join(append(failures, err)...)
		}
		for round := range o.rounds {
			turn := worker.Turn{Scenario: s, Round: round, Span: o.span(), Script: s.Script(o.span(), round)}
			// Each round starts one place later, so nobody always goes first.
			for j := range entrants {
				e := entrants[(j+round)%len(entrants)]
				if e.child == nil {
					continue
				}
				err := e.take(ctx, turn)
				if ctx.Err() != nil {
					return errors.Join(append(failures, errInterrupted)...)
				}
				if err != nil {
					failures = append(failures, errs.New(gpuring.CodeOf(err), "%s: %w", s.Name, err))
				}
			}
		}
		if err := emit(o.rows(s, entrants)); err != nil {
			return errors.Join(append(failures, err)...)
		}
	}
	return errors.Join(failures...)
}

// readyAll readies the entrants in parallel, and returns the first failure.
func (o *options) readyAll(ctx context.Context, entrants []*entrant) error {
	failures := make([]error, len(entrants))
	var running sync.WaitGroup
	for i, e := range entrants {
		running.Go(func() { failures[i] = e.ready(ctx, o) })
	}
	running.Wait()
	return cmp.Or(failures...)
}

// ready gives e a child that is fit for a new scenario. Opening a GPU is slow,
// so the last one is kept if it can be.
func (e *entrant) ready(ctx context.Context, o *options) (err error) {
	e.turns = nil
	if e.child != nil && !e.spent {
		return nil
	}
	e.retire()
	if e.child, err = startChild(e.name(), o.cores); err != nil {
		return err
	}
	setup := method.Setup{Method: e.method.Name, Device: o.device, Backend: e.backend, Plan: o.plan, Adopt: o.adopt}
	opened, err := e.child.ask(ctx, setup, openPatience)
	if err != nil {
		e.child = nil
	}
	e.threads, e.spent = opened.Threads, false
	return err
}

func (e *entrant) retire() {
	if e.child != nil {
		e.child.stop()
		e.child = nil
	}
}

func (e *entrant) take(ctx context.Context, t worker.Turn) error {
	reply, err := e.child.ask(ctx, t, turnPatience+4*(t.Span+2*(t.Scenario.Length+t.Scenario.Longest)))
	if err != nil {
		e.child, e.turns = nil, nil
		return err
	}
	e.turns = append(e.turns, reply)
	// Go keeps idle threads, and returns a heap in the background.
	e.spent = reply.Threads > e.threads+spareThreads || t.Scenario.Kind == load.Busy
	return nil
}

func (o *options) rows(s load.Scenario, entrants []*entrant) []report.Row {
	var spin []worker.Reply
	for _, e := range entrants {
		if e.method.Name == method.Spin {
			spin = e.turns
		}
	}
	var rows []report.Row
	for _, e := range entrants {
		if len(e.turns) == 0 {
			continue
		}
		row := report.NewRow(s, e.method.Name, e.turns, spin)
		if e.method.Ours() {
			row.Plan, row.Adopted = o.plan.String(), o.adopt
		}
		rows = append(rows, row)
	}
	return rows
}
