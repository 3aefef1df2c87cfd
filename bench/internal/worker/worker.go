// Package worker is the benchmark's child process: one method on one device,
// which takes turns when its parent says, and is idle in between.
//
// Its input and output are JSON. It reads a method.Setup and answers with a
// Reply, and then does the same for each Turn, until its input ends.
package worker

import (
	"encoding/json"
	"errors"
	"io"
	"runtime"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/internal/sys"
)

// Turn asks for one measurement.
type Turn struct {
	Scenario load.Scenario
	Round    int
	Span     time.Duration
	Script   load.Script // of a Scripted scenario
}

// Reply answers a Setup with the first two groups, and a Turn with all three.
type Reply struct {
	Code  gpuring.Code
	Error string

	Device, Card, Backend  string
	Cores                  int
	Threads, DriverThreads int

	load.Outcome
	Wall, CPU time.Duration // CPU leaves out Counters.SimCPU and HostWork
	Counters  method.Counters
}

// settle is the time between the last wait and the start of idle.
const settle = 20 * time.Millisecond

type worker struct {
	device        *method.Device
	driverThreads int
	scenario      load.Scenario // that run was prepared for
	run           method.Runner
}

// Serve is the child's main function. A failure of the device goes to the
// parent in a Reply; the error returned is one of in or out.
func Serve(in io.Reader, out io.Writer) error {
	requests, replies := json.NewDecoder(in), json.NewEncoder(out)
	var setup method.Setup
	if err := requests.Decode(&setup); err != nil {
		return err
	}
	var w worker
	reply, err := w.open(setup)
	for err == nil {
		if err := replies.Encode(reply); err != nil {
			return err
		}
		var turn Turn
		if err := requests.Decode(&turn); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		reply, err = w.take(turn)
	}
	return replies.Encode(Reply{Code: gpuring.CodeOf(err), Error: err.Error()})
}

func (w *worker) open(setup method.Setup) (_ Reply, err error) {
	if w.device, err = method.Open(setup); err != nil {
		return Reply{}, err
	}
	if w.driverThreads, err = foreignThreads(); err != nil {
		return Reply{}, err
	}
	return w.describe()
}

func (w *worker) describe() (Reply, error) {
	info := w.device.Info()
	r := Reply{Device: info.Driver, Card: info.Name, Backend: w.device.Backend(), Cores: runtime.NumCPU(), DriverThreads: w.driverThreads}
	if w.device.Counters().SimCPU > 0 {
		r.DriverThreads++ // the simulated device starts its thread on demand
	}
	var err error
	r.Threads, err = threads()
	return r, err
}

func (w *worker) take(t Turn) (_ Reply, err error) {
	s := t.Scenario
	first := s != w.scenario || s.Kind == load.Long
	if first {
		if w.run, err = w.device.Prepare(s); err != nil {
			return Reply{}, err
		}
		w.scenario = s
	}
	var warmUp, lanes []*load.Lane
	switch s.Kind {
	case load.Scripted:
		warmUp, lanes = t.Script.Lanes()
	case load.Idle:
		warmUp = s.WarmUp(first)
	default:
		warmUp, lanes = s.WarmUp(first), s.Lanes(t.Span, t.Round)
	}
	if s.Kind == load.Busy {
		defer load.Noise()()
	}
	load.Start(warmUp, sys.Now())
	if err = w.run(warmUp); err != nil {
		return Reply{}, err
	}
	switch s.Kind {
	case load.Idle:
		time.Sleep(settle)
		return w.measure(nil, func([]*load.Lane) error { time.Sleep(t.Span); return nil })
	case load.Long:
		if w.run, err = w.device.Prepare(s); err != nil {
			return Reply{}, err
		}
	default:
	}
	return w.measure(lanes, w.run)
}

// measure reads the clocks just before and after the run, and does nothing
// meanwhile.
func (w *worker) measure(lanes []*load.Lane, run method.Runner) (Reply, error) {
	before := w.device.Counters()
	cpu, start := processCPU(), sys.Now()
	load.Start(lanes, start)
	if err := run(lanes); err != nil {
		return Reply{}, err
	}
	wall, cpu := time.Duration(sys.Now()-start), processCPU()-cpu
	after := w.device.Counters()

	r, err := w.describe()
	r.Counters = after.Since(before)
	r.Outcome, r.Wall = load.Sum(lanes), wall
	r.CPU = max(0, cpu-r.Counters.SimCPU-r.HostWork)
	return r, err
}
