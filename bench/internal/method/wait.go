package method

import (
	"context"

	"github.com/gpuring/gpuring/bench/internal/load"
)

// wait is Mark.Wait in an ordinary goroutine for each stream.
func wait(d *Device, streams []*ourStream) (Runner, error) {
	return d.eachLane(func(i int, lane *load.Lane) error { return drive(waiting{streams[i], d.ctx}, lane) }), nil
}

type waiting struct {
	*ourStream
	ctx context.Context
}

func (w waiting) wait(slot int) error { return w.marks[slot].Wait(w.ctx) }
