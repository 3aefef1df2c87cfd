package dispatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver"
)

// timer lends timing events to submissions, and takes them back whether or not
// anybody asks for their times.
type timer struct {
	dev *gpu.Device

	mu      sync.Mutex
	spare   []driver.Event
	frees   []func() error // of every event
	running []*timedRun    // oldest first
}

// timedRun is one timed submission. Once it is followed, it is under timer.mu.
type timedRun struct {
	timer   *timer
	mark    gpu.Mark
	events  []driver.Event // around the last len(events)-1 spans; nil once they are read
	stamped int
	broken  error // why no further event was recorded
	timing  Timing
	err     error // why there is no timing
}

func attributions(commands []command) []Attribution {
	all := make([]Attribution, len(commands))
	for i := range commands {
		all[i] = commands[i].Attribution
	}
	return all
}

// begin lays out the spans of what e holds, all unavailable until they are read.
func (t *timer) begin(e *Encoder) (*timedRun, error) {
	run := &timedRun{timer: t, timing: Timing{Participants: e.batch, Commands: attributions(e.commands)}}
	add := func(first, count int) {
		run.timing.Spans = append(run.timing.Spans, Span{Commands: Range{first, count}, Unavailable: true})
	}
	if e.preamble > 0 {
		add(0, e.preamble)
	}
	measured := len(e.commands) - e.preamble
	if e.program != nil {
		run.timing.Captured = attributions(e.program.commands)
		add(e.preamble, measured)
		measured = 1
	} else {
		for i := range measured {
			add(e.preamble+i, 1)
		}
	}
	if measured == 0 || !t.dev.Info().Timing {
		return run, nil
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	t.collect()
	for len(t.spare) <= measured {
		event, free, err := core.NewEvent(t.dev, driver.TimingEvent)
		if err != nil {
			return nil, fmt.Errorf("no timing event: %w", err)
		}
		t.spare, t.frees = append(t.spare, event), append(t.frees, free)
	}
	rest := len(t.spare) - measured - 1
	run.events, t.spare = slices.Clone(t.spare[rest:]), t.spare[:rest]
	return run, nil
}

// stamp records the next event, if run is timed. Only a lost device is an error
// here, since a batch is worth more than its timing.
func (run *timedRun) stamp(drv driver.Driver, s driver.Stream) error {
	if run == nil || run.events == nil || run.broken != nil {
		return nil
	}
	if run.broken = drv.Record(s, run.events[run.stamped], 0, 0); run.broken == nil {
		run.stamped++
	} else if errors.Is(run.broken, gpuring.ErrDeviceLost) {
		return run.broken
	}
	return nil
}

// discard takes back the events of a run that got no mark. Recording a pending
// event again is harmless.
func (t *timer) discard(run *timedRun) {
	if run != nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.spare = append(t.spare, run.events...)
	}
}

// follow notes the mark of a run, and returns why some of its times will be missing.
func (t *timer) follow(run *timedRun, mark gpu.Mark) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if run.mark = mark; run.events != nil {
		t.running = append(t.running, run)
	}
	if run.broken != nil {
		return fmt.Errorf("a timing event was not recorded: %w", run.broken)
	}
	return nil
}

// collect reads the runs that have ended, from the oldest on. It needs mu.
func (t *timer) collect() {
	for len(t.running) > 0 {
		run := t.running[0]
		done, err := run.mark.Poll()
		if !done {
			return
		}
		if err == nil {
			t.read(run)
		} else {
			t.finish(run, err)
		}
		t.running[0], t.running = nil, t.running[1:]
	}
}

// read fills in the spans of a run whose work is done. It needs mu.
func (t *timer) read(run *timedRun) {
	if run.events == nil {
		return
	}
	spans := run.timing.Spans[len(run.timing.Spans)-len(run.events)+1:]
	t.finish(run, core.Call(t.dev, func(drv driver.Driver) error {
		for i := range run.stamped - 1 {
			elapsed, err := drv.Elapsed(run.events[i], run.events[i+1])
			if errors.Is(err, gpuring.ErrDeviceLost) {
				return err
			}
			if err == nil && elapsed >= 0 {
				spans[i].Time, spans[i].Unavailable = elapsed, false
			}
		}
		return nil
	}))
}

// finish needs mu.
func (t *timer) finish(run *timedRun, err error) {
	if run.events != nil {
		t.spare = append(t.spare, run.events...)
		run.events, run.err = nil, err
	}
}

func (t *timer) close() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.collect()
	for _, run := range t.running {
		t.finish(run, errClosed)
	}
	for _, free := range t.frees {
		err = errors.Join(err, free())
	}
	t.spare, t.frees, t.running = nil, nil, nil
	return err
}

// Timing waits as Wait does, and returns the submission's device times. A span
// that the driver cannot measure is marked unavailable.
//
// It fails with gpuring.ErrInvalid unless the submission was Timed. Any other
// failure is a SubmittedError: that of the wait, a device that was lost or closed
// before the times were read, or a dispatcher closed before the work ended.
func (r Result) Timing(ctx context.Context) (Timing, error) {
	run := r.timed
	if run == nil {
		return Timing{}, invalid("the submission was not timed, or not queued")
	}
	if err := r.Wait(ctx); err != nil {
		return Timing{}, err
	}
	run.timer.mu.Lock()
	run.timer.read(run)
	run.timer.mu.Unlock()
	err, t := run.err, run.timing
	if err == nil {
		err = t.Validate()
	}
	if err != nil {
		return Timing{}, submitted(r, err)
	}
	return Timing{t.Participants, slices.Clone(t.Commands), slices.Clone(t.Spans), slices.Clone(t.Captured)}, nil
}
