package method

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/sys"
)

func open(t *testing.T, m Method, adopt bool) (*Device, *simdriver.Driver) {
	d, err := Open(Setup{Method: m.Name, Device: "sim", Backend: "epoll", Adopt: adopt})
	require.NoError(t, err)
	t.Cleanup(func() {
		if m.Ours() {
			require.NoError(t, d.gpu.Reactor().Close(context.Background()))
		} else {
			require.NoError(t, d.driver.Close(false))
		}
	})
	return d, d.driver.(*simdriver.Driver)
}

func prepare(t *testing.T, d *Device, name string) (load.Scenario, Runner) {
	s, err := load.Parse(name)
	require.NoError(t, err)
	run, err := d.Prepare(s)
	require.NoError(t, err)
	return s, run
}

func scenariosOf(m Method) []string {
	if m.Fills {
		return []string{"fill"}
	}
	return []string{"streams-3", "threads-2", "pipeline", "steady-500us"}
}

func TestEveryMethodWaitsForItsKernels(t *testing.T) {
	for _, m := range All {
		t.Run(m.Name, func(t *testing.T) {
			d, sim := open(t, m, false)
			for _, name := range scenariosOf(m) {
				s, run := prepare(t, d, name)
				streams, _, _, _, _ := sim.Live()
				require.Contains(t, []int{s.Streams, 2 * s.Streams}, streams, "the last scenario's streams are left")
				for range 2 {
					lanes := s.Lanes(10*time.Millisecond, 0)
					load.Start(lanes, sys.Now())
					require.NoError(t, run(lanes))
					o := load.Sum(lanes)
					require.GreaterOrEqual(t, o.Steps, s.Streams*s.Depth, name)
					require.LessOrEqual(t, o.Rate, o.Ideal, "%s: a wait returned early", name)
					for _, lane := range lanes {
						require.True(t, lane.Finished(), name)
					}
				}
			}
			require.NoError(t, d.Release())
			streams, _, _, _, _ := sim.Live()
			require.Zero(t, streams)
		})
	}
}

func TestAFailedLaunchEndsTheRun(t *testing.T) {
	for _, m := range All {
		t.Run(m.Name, func(t *testing.T) {
			d, sim := open(t, m, false)
			s, run := prepare(t, d, scenariosOf(m)[0])
			sim.Intercept(func(call string) error {
				if call == "Launch" {
					return gpuring.ErrDriver
				}
				return nil
			})
			require.ErrorIs(t, run(s.Lanes(time.Second, 0)), gpuring.ErrDriver)
		})
	}
}

func TestAdoptUsesOutsideStreams(t *testing.T) {
	for adopt, want := range map[bool]int{false: 0, true: 3} {
		d, sim := open(t, All[0], adopt)
		adopted := 0
		sim.Intercept(func(call string) error {
			if call == "Adopt" {
				adopted++
			}
			return nil
		})
		prepare(t, d, "streams-3")
		sim.Intercept(nil)
		require.Equal(t, want, adopted)
		require.NoError(t, d.Release())
		streams, _, _, _, _ := sim.Live()
		require.Zero(t, streams)
	}
}
