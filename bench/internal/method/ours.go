package method

import (
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/workload"
)

// ourStream is a stream of the library, with its marks in flight.
type ourStream struct {
	*gpu.Stream
	dev    *Device
	marks  [load.MaxDepth]gpu.Mark
	tell   func(*ourStream, *workload.Step) (gpu.Mark, error) // makes the mark, or is nil
	points []*gpu.Point                                       // by kind of step
}

func (d *Device) prepareOurs(s load.Scenario) (Runner, error) {
	streams := make([]*ourStream, s.Streams)
	for i := range streams {
		stream, err := d.ourStream()
		if err != nil {
			return nil, err
		}
		d.later(stream.Close)
		streams[i] = &ourStream{Stream: stream, dev: d}
	}
	return d.method.ours(d, streams)
}

func (d *Device) ourStream() (*gpu.Stream, error) {
	if !d.adopt {
		return d.gpu.NewStream()
	}
	raw, err := d.newStream()
	if err != nil {
		return nil, err
	}
	return d.gpu.Adopt(uintptr(raw))
}

// submit launches a kernel and marks it.
func (s *ourStream) submit(lane *load.Lane, step *workload.Step, slot int) error {
	err := s.Launch(s.dev.kernel, gpu.Shape{}, uint64(step.Length), 0, 0)
	if err != nil {
		return err
	}
	if lane.Launched(); s.tell != nil {
		s.marks[slot], err = s.tell(s, step)
	} else {
		s.marks[slot], err = s.Mark()
	}
	return err
}
