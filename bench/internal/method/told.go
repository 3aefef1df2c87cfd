package method

import (
	"fmt"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/workload"
)

// telling is wait, with marks that tell makes.
func telling(tell func(*ourStream, *workload.Step) (gpu.Mark, error)) func(*Device, []*ourStream) (Runner, error) {
	return func(d *Device, streams []*ourStream) (Runner, error) {
		for _, s := range streams {
			s.tell = tell
		}
		return wait(d, streams)
	}
}

// pointAndRows gives each kind of step of each stream a point of its own.
func pointAndRows(s *ourStream, step *workload.Step) (gpu.Mark, error) {
	for len(s.points) <= step.Kind {
		s.points = append(s.points, s.dev.gpu.Point(fmt.Sprint("kind ", len(s.points))).WithPlan(s.dev.plan))
	}
	return s.Mark(s.points[step.Kind], gpu.Rows(step.Rows))
}

func expectedLength(s *ourStream, step *workload.Step) (gpu.Mark, error) {
	return s.Mark(gpu.Expect(step.Length))
}
