package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

const ms = 1_000_000

// run is 1,000 waits in the last ten seconds of a minute, beside a second of work. Its times are in milliseconds.
func run(waited, slept, cpu uint64, changes ...func(*watch.State)) watch.State {
	s := watch.State{
		Totals:  shared.Totals{Waits: 1000, WaitedNs: waited * ms, SleptNs: slept * ms, CpuNs: cpu * ms},
		ByCall:  []shared.Waits{{Name: "cuStreamSynchronize", Count: 990, Waited: time.Duration(waited * ms)}, {Name: "cuMemcpy", Count: 10}},
		Seen:    shared.SeenHook | shared.SeenYield,
		Elapsed: time.Minute, Active: 10 * time.Second, CPU: time.Duration((cpu + 1000) * ms), Processes: make([]watch.Process, 1),
	}
	for _, change := range changes {
		change(&s)
	}
	return s
}

func busy(share float64) func(*watch.State) { return func(s *watch.State) { s.Busy = &share } }

func TestSummaryOfASaving(t *testing.T) {
	require.Equal(t, []string{
		"ran for 60.00 s, the last 10.00 s of it with the GPU, which was 92% busy",
		"waited 9.00 s: 9.00 s in 990 × cuStreamSynchronize",
		"used 2.50 s of CPU, 1.50 s of it in waits; sleeping saved 7.50 s (0.75 cores)",
		"verdict: " + advice[boundByGPU],
	}, Summary(run(9000, 8000, 1500, busy(0.92)), Run{}))
}

func TestSummarySaysWhyLittleWasSaved(t *testing.T) {
	const loaded = shared.SeenLoaded
	for want, c := range map[string]struct {
		state    watch.State
		observed bool
	}{
		"30.00 s, summed over threads":              {state: run(30000, 8000, 1500)},
		"hardly waits, so there is nothing to save": {state: run(100, 50, 50)},
		"too short or too irregular":                {state: run(9000, 100, 8900)},
		"that is the most (0.89 cores)":             {run(9000, 0, 8900), true},
		"blocking ones already":                     {state: run(9000, 0, 100, func(s *watch.State) { s.Seen |= shared.SeenBlocking })},
		"nothing to save\nqueued for a core":        {state: run(100, 0, 40, func(s *watch.State) { s.Seen, s.Queued = s.Seen|shared.SeenBlocking, 3*time.Second })},
		"this driver did not call sched_yield":      {run(9000, 0, 8900, func(s *watch.State) { s.UnservedNs = s.CpuNs }), true},
		"none was saved\nspun for 9.00 s":           {state: run(0, 0, 0, func(s *watch.State) { s.PolledNs = 9000 * ms })},
		"throttled by a CPU quota for 5.00 s":       {state: run(3000, 2000, 1000, func(s *watch.State) { s.Throttled = 5 * time.Second })},
		"never reported":                            {},
		"never loaded CUDA's driver":                {state: watch.State{Seen: loaded}},
		"made no call":                              {state: watch.State{Seen: loaded | shared.SeenDriver}},
		"could not be replaced":                     {state: watch.State{Seen: loaded | shared.SeenUnhooked}},
		"HIP, whose waits are left alone":           {state: watch.State{Seen: loaded | shared.SeenHIP}},
		"finished no wait for the GPU":              {state: watch.State{Seen: loaded | shared.SeenHook, Elapsed: time.Second}},
	} {
		text := strings.Join(Summary(c.state, Run{Observed: c.observed}), "\n")
		require.Contains(t, text, want)
		require.Equal(t, strings.Contains(want, "nothing to save"), strings.Contains(text, "nothing to save"), text)
	}
}

func TestVerdicts(t *testing.T) {
	working := func(s *watch.State) { s.CPU += 9 * time.Second }
	queued := func(s *watch.State) { s.Queued = 5 * time.Second }
	for name, c := range map[string]struct {
		state watch.State
		want  string
	}{
		"waiting for a busy GPU":      {run(9000, 8000, 1000, busy(0.95)), boundByGPU},
		"waiting, with no NVML":       {run(9000, 8000, 1000), boundByGPU},
		"the same, after loading":     {run(7500, 7000, 1000, busy(0.78)), boundByGPU},
		"queued, but the GPU is fed":  {run(9000, 8000, 1000, busy(0.95), queued), boundByGPU},
		"working, with the GPU idle":  {run(500, 0, 500, busy(0.2), working), boundByCPU},
		"staging":                     {run(1000, 0, 1000, busy(0.2), working, func(s *watch.State) { s.CopyingNs = 7000 * ms }), boundByCopies},
		"queued":                      {run(500, 0, 500, busy(0.2), queued), boundByCores},
		"a server with no requests":   {run(500, 400, 100, busy(0.05)), unclear},
		"worked only while it loaded": {run(500, 400, 100, busy(0.05), working, func(s *watch.State) { s.CPUBefore = 9 * time.Second }), unclear},
		"half and half":               {run(5000, 4000, 1000, busy(0.7), working), unclear},
		"beside a busy neighbour":     {run(100, 0, 100, busy(1), working), unclear},
		"asleep beside one":           {run(100, 0, 100, busy(1)), unclear},
		"stalled":                     {run(9000, 8000, 1000, busy(1), func(s *watch.State) { s.StallCount = 1 }), unclear},
	} {
		require.Equal(t, c.want, verdictOf(c.state), name)
	}
}
