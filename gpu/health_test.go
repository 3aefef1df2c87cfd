package gpu_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestHealthThatIsAskedFindsAFaultThatNoWaitMet(t *testing.T) {
	for _, every := range []time.Duration{10 * time.Millisecond, time.Second, 10 * time.Second} {
		v := newVirtualScene(t, gpu.Options{})
		for range 3 {
			v.advance(every)
			require.NoError(t, v.Health().Err)
		}
		require.NoError(t, sim.Fault(v.Device))
		for waited := time.Duration(0); v.Err() == nil; waited += 10 * time.Millisecond {
			require.Less(t, waited, time.Second)
			if v.advance(10 * time.Millisecond); every < time.Second {
				v.Health()
			}
		}
		requireCode(t, gpuring.ErrDeviceLost, v.Health().Err)
	}
	rig.EachInjectable(t, onBothLoops(gpu.Options{}, func(_ *testing.T, c *scene) {
		c.Fault()
		c.untilHealth(gpuring.ErrDeviceLost)
	}))
}

func TestHealthCausesNoWakeUpsOnceNobodyAsks(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	for range 3 {
		require.NoError(t, v.Health().Err)
		v.advance(time.Second)
	}
	v.advance(2 * time.Second)
	asked := v.queries.Load()
	require.Positive(t, asked)
	require.LessOrEqual(t, v.turnsIn(time.Hour), uint64(1))
	require.Equal(t, asked, v.queries.Load())
}
