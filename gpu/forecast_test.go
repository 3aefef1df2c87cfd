package gpu_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

func TestPredictedFollowsTheMarksAheadAndWhatIsLearntElsewhere(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{Plan: plan.MustParse("poll+predict:window=1,margin_us=5000")})
	point, s, teacher := v.Point("step"), got(v.NewStream()), got(v.NewStream())
	marks := []gpu.Mark{v.work(s, time.Hour, point), got(s.Mark(point)), got(s.Mark(point))}
	_, known := marks[2].Op().Predicted()
	require.False(t, known)

	for _, length := range []time.Duration{time.Millisecond, 3 * time.Millisecond} {
		v.work(teacher, length, point).Chan()
		v.advance(2 * length)
		last, _ := marks[2].Op().Predicted()
		first, known := marks[0].Op().Predicted()
		require.True(t, known)
		require.InEpsilon(t, 2*length, last.Sub(first), 0.01)
	}
}

// The time for each mark must not grow with their number.
func BenchmarkPredictedOfEveryPendingMark(b *testing.B) {
	for _, n := range []int{1000, 100_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			r := rig.New(b, rig.Sim, rig.Config{})
			s := r.Stream()
			r.Gate(s)
			marks := make([]gpu.Mark, n)
			for i := range marks {
				marks[i] = r.Mark(s)
			}
			for i := 0; b.Loop(); i++ {
				marks[i%n].Op().Predicted()
			}
		})
	}
}
