// Package method is the ways of waiting that the benchmark compares.
//
// Ours use the public API with its defaults. The rivals sit directly on the
// driver, with no reactor in their process.
package method

import (
	"cmp"
	"runtime"
	"strings"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/internal/workload"
)

// Spin is the method that the others are compared with.
const Spin = "spin"

// Method is one way of waiting. Exactly one of ours and rival is set.
type Method struct {
	Name      string
	NeedsLoop bool
	Fills     bool // it runs in the fill scenario, and in no other
	Told      bool // it is given points and rows, or lengths, so it is no part of the default run

	ours  func(*Device, []*ourStream) (Runner, error)
	rival func(*rawStream) (waiter, error)
}

// All lists the methods in the order of a table.
var All = []Method{
	{Name: "wait", ours: wait},
	{Name: "ondone", ours: onDone, NeedsLoop: true},
	{Name: "wait-rows", ours: telling(pointAndRows), Told: true},
	{Name: "wait-expect", ours: telling(expectedLength), Told: true},
	{Name: "fill", ours: filling(fill.Options{}), NeedsLoop: true, Fills: true},
	{Name: "fill-blind", ours: filling(fill.Options{IgnoreDeadlines: true}), NeedsLoop: true, Fills: true},
	{Name: Spin, rival: newSpin},
	{Name: "blocking", rival: newBlocking},
	{Name: "hostfunc", rival: newHostFunc},
	{Name: "sleep-poll", rival: newSleepPoll},
	{Name: "nap-poll", rival: newNapPoll},
	{Name: "flag-predict", rival: newFlagPredict},
	{Name: "oracle", rival: newOracle, Told: true},
}

// Names lists the methods' names.
func Names() []string {
	var names []string
	for _, m := range All {
		names = append(names, m.Name)
	}
	return names
}

// Parse reads a method's name as people type it.
func Parse(text string) (Method, error) {
	for _, m := range All {
		if typed.Word(m.Name) == typed.Word(text) {
			return m, nil
		}
	}
	return Method{}, errs.New(gpuring.ErrInvalid, "there is no method %q: use all, %s", text, strings.Join(Names(), ", "))
}

// Ours reports whether the method runs on a reactor.
func (m Method) Ours() bool { return m.ours != nil }

// Serves reports whether the method takes part in a scenario.
func (m Method) Serves(s load.Scenario) bool {
	return m.Name == Spin || m.Fills == (s.Kind == load.Fill)
}

// Runner runs a lane on each of its streams, and returns when all have finished.
type Runner func(lanes []*load.Lane) error

// eachLane returns a Runner that gives every lane a goroutine.
func (d *Device) eachLane(run func(i int, lane *load.Lane) error) Runner {
	return func(lanes []*load.Lane) error {
		failures := make([]error, len(lanes))
		var running sync.WaitGroup
		for i, lane := range lanes {
			running.Go(func() {
				if d.locked {
					runtime.LockOSThread()
					defer runtime.UnlockOSThread()
				}
				failures[i] = run(i, lane)
			})
		}
		running.Wait()
		return cmp.Or(failures...)
	}
}

// steps is a stream as straight-line code uses it.
type steps interface {
	submit(lane *load.Lane, step *workload.Step, slot int) error
	wait(slot int) error
}

// drive keeps s as full as the lane allows, until the lane has finished.
func drive(s steps, lane *load.Lane) error {
	for {
		if step, slot, ok := lane.Next(); ok {
			if err := s.submit(lane, step, slot); err != nil {
				return err
			}
			continue
		}
		if lane.Finished() {
			return nil
		}
		if err := s.wait(lane.Oldest()); err != nil {
			return err
		}
		lane.Done()
	}
}
