package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// run is 1,000 waits in the last ten seconds of a minute. Its times are in milliseconds.
func run(waited, slept, cpu time.Duration) watch.State {
	const ms = time.Millisecond
	return watch.State{
		Totals:  shared.Totals{Waits: 1000, Waited: waited * ms, Slept: slept * ms, CPU: cpu * ms, ByCall: [4]uint64{990, 0, 0, 10}},
		Elapsed: time.Minute, Active: 10 * time.Second,
	}
}

func TestSummaryOfASaving(t *testing.T) {
	require.Equal(t, []string{
		"1000 waits for the GPU (990 on streams, 10 on copies) took 9.00 s in the 10.00 s since its first use",
		"sleeping saved 7.50 s of CPU (0.75 cores); the waits still used 1.50 s",
	}, Summary(run(9000, 8000, 1500), false, ""))
}

func TestSummarySaysWhyLittleWasSaved(t *testing.T) {
	blocking := run(9000, 0, 100)
	blocking.Seen = shared.SeenBlocking
	const loaded = shared.SeenLoaded
	for _, c := range []struct {
		state    watch.State
		observed bool
		want     string
	}{
		{run(30000, 8000, 1500), false, "took 30.00 s, summed over threads, in the 10.00 s"},
		{run(100, 50, 50), false, "hardly waits"},
		{run(9000, 100, 8900), false, "too short or too irregular"},
		{run(9000, 0, 8900), true, "burnt 8.90 s of CPU (0.89 cores): that is the most"},
		{run(9000, 0, 100), true, "nothing to save"},
		{blocking, false, "saved 0.0 ms of CPU (0.00 cores); the waits still used 100.0 ms\nsome waits were blocking ones already"},
		{watch.State{}, false, "never reported"},
		{watch.State{Seen: loaded}, false, "never loaded CUDA's driver"},
		{watch.State{Seen: loaded | shared.SeenDriver}, false, "gave the GPU no work"},
		{watch.State{Seen: loaded | shared.SeenHIP}, false, "HIP, whose waits are left alone"},
		{watch.State{Seen: loaded | shared.SeenHook, Totals: shared.Totals{Launches: 1}}, false, "finished no wait for it, so there is nothing to save"},
		{watch.State{Seen: loaded | shared.SeenHook, Stalls: 1}, true, "finished no wait for the GPU\n1 stall"},
		{watch.State{Seen: loaded | shared.SeenHook, Totals: shared.Totals{Slept: time.Second}}, false, "slept 1.00 s in those that its end cut short"},
	} {
		require.Contains(t, strings.Join(Summary(c.state, c.observed, ""), "\n"), c.want)
	}
}
