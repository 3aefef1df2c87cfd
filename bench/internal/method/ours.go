package method

import (
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/gpu"
)

// ourStream is a stream of the library, with its marks in flight.
type ourStream struct {
	*gpu.Stream
	kernel *gpu.Kernel
	marks  [load.MaxDepth]gpu.Mark
}

func (d *Device) prepareOurs(s load.Scenario) (Runner, error) {
	streams := make([]*ourStream, s.Streams)
	for i := range streams {
		stream, err := d.ourStream()
		if err != nil {
			return nil, err
		}
		d.later(stream.Close)
		streams[i] = &ourStream{Stream: stream, kernel: d.kernel}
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
func (s *ourStream) submit(ns uint64, slot int) error {
	err := s.Launch(s.kernel, gpu.Shape{}, ns, 0, 0)
	if err == nil {
		s.marks[slot], err = s.Mark()
	}
	return err
}
