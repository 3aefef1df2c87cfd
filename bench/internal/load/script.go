package load

import (
	"iter"
	"math"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/workload"
)

// The warm-up of a script's first round lasts this long, and has at least so many
// steps. That of a later round has only so many.
const (
	firstWarmUp = 100 * ms
	warmUpSteps = 4
)

// Replay returns the scenario of the trace in a file.
func Replay(path string) (Scenario, error) {
	f, err := os.Open(path)
	if err != nil {
		return Scenario{}, errs.New(gpuring.ErrIO, "-replay: %w", err)
	}
	defer func() { _ = f.Close() }()
	all, err := workload.ReadTrace(f)
	if err != nil {
		return Scenario{}, errs.New(gpuring.CodeOf(err), "-replay %s: %w", path, err)
	}

	// A call with nothing to wait for is the same for every method, and counts as host work.
	var steps []workload.Step
	var idle, sum, longest time.Duration
	for _, s := range all {
		if idle += s.Before; s.Length > 0 {
			s.Before, idle = idle, 0
			steps, sum, longest = append(steps, s), sum+span(s), max(longest, span(s))
		}
	}
	name := "replay-" + strings.TrimSuffix(filepath.Base(path), filepath.Ext(path))
	return Scenario{
		Name: name, Kind: Scripted, Streams: 1, Depth: 1,
		Length: sum / time.Duration(len(steps)), Longest: longest, trace: &steps,
	}, nil
}

// span returns how long a step takes if its end is seen at once.
func span(s workload.Step) time.Duration { return s.Before + max(s.Length, s.During) }

// Script is the steps of one turn of a Scripted scenario.
type Script struct{ WarmUp, Steps []workload.Step }

// Script returns a round's part of the scenario's sequence, which lasts about d.
// Each round goes on where the last one ended, and a trace starts again at its end.
func (s Scenario) Script(d time.Duration, round int) (part Script) {
	if s.Kind != Scripted {
		return part
	}
	next, stop := iter.Pull(s.sequence())
	defer stop()
	take := func(d time.Duration, least int) (steps []workload.Step) {
		for d > 0 || len(steps) < least {
			step, _ := next()
			steps, d = append(steps, step), d-span(step)
		}
		return steps
	}
	for warmUp := firstWarmUp; round >= 0; round, warmUp = round-1, 0 {
		part = Script{take(warmUp, warmUpSteps), take(d, 1)}
	}
	return part
}

func (s Scenario) sequence() iter.Seq[workload.Step] {
	for _, shape := range workload.Shapes {
		if shape.Name == s.Name {
			return shape.Steps(1)
		}
	}
	return func(yield func(workload.Step) bool) {
		for i := 0; yield((*s.trace)[i]); i = (i + 1) % len(*s.trace) {
		}
	}
}

// Lanes returns the lanes of the warm-up, and of the measured run.
func (p Script) Lanes() (warmUp, lanes []*Lane) {
	lane := func(steps []workload.Step) []*Lane {
		l := &Lane{steps: make([]step, len(steps)), depth: 1, limit: math.MaxInt64}
		for i, s := range steps {
			l.steps[i].Step = s
		}
		return []*Lane{l}
	}
	return lane(p.WarmUp), lane(p.Steps)
}
