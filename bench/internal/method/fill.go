package method

import (
	"context"
	"time"

	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/internal/sys"
)

// slice is how long the filler works between yields, whatever time is left.
const slice = 100 * time.Microsecond

// filling awaits the steps in one task, while another fills the thread.
func filling(o fill.Options) func(*Device, []*ourStream) (Runner, error) {
	return func(d *Device, streams []*ourStream) (Runner, error) {
		executor, err := fill.New(d.gpu.Reactor(), o)
		if err != nil {
			return nil, err
		}
		d.later(func() error { return executor.Close(context.Background()) })
		return func(lanes []*load.Lane) error {
			return executor.Run(d.ctx, func(t *fill.Task) error {
				filler, err := executor.Go(d.filler)
				if err != nil {
					return err
				}
				defer filler.Cancel()
				return drive(awaiting{streams[0], t}, lanes[0])
			})
		}, nil
	}
}

// filler times itself, so that none of the executor's own time counts as filled.
func (d *Device) filler(t *fill.Task) error {
	for err := t.Err(); err == nil; err = t.Yield() {
		start := sys.Now()
		now := start
		for now-start < int64(slice) {
			now = sys.Now()
		}
		d.filled.Add(now - start)
	}
	return nil
}

type awaiting struct {
	*ourStream
	task *fill.Task
}

func (a awaiting) wait(slot int) error { return a.task.Await(a.marks[slot].Op()) }
