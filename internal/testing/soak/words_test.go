package soak

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

var core = bridge.Into((*gpu.Device)(nil))

// At eight bytes a stream, this leak would take a long simulation to show.
func TestARefusalAtOneCloseCostsOnlyThatStreamsWord(t *testing.T) {
	r := must(reactor.NewVirtual(reactor.Options{}))
	dev := must(sim.OpenWith(r, 0, gpu.Options{Plan: must(plan.Parse("flag"))}))
	for i := range 2000 {
		s := must(dev.NewStream())
		must(s.Mark())
		if i == 0 {
			require.NoError(t, sim.Intercept(dev, func(string) error { return errRefused }))
		}
		require.NoError(t, s.Close())
		require.NoError(t, sim.Intercept(dev, nil))
	}
	_, _, pages, _, _ := core.Driver(dev).(*simdriver.Driver).Live()
	require.NoError(t, r.Close(t.Context()))
	require.Equal(t, 1, pages)
}
