package report

import (
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// The verdicts are fixed words.
const (
	boundByGPU    = "gpu"
	boundByCPU    = "cpu"
	boundByCopies = "copies"
	boundByCores  = "cores"
	unclear       = "unclear"
)

var advice = map[string]string{
	boundByGPU:    "bound by the GPU. Faster kernels will help most: find the longest with a profiler",
	boundByCPU:    "bound by the program's own CPU work, which leaves the GPU idle. Give it more work for each launch, with larger batches or CUDA graphs",
	boundByCopies: "bound by copies to or from pageable memory. Use pinned memory, as with PyTorch's pin_memory=True",
	boundByCores:  "bound by too few cores. Raise its CPU quota, or give it cores of its own",
	unclear:       "unclear",
}

// verdictOf says what limits the program, by shares of the time since its first use of the GPU.
// The thresholds leave room between them, so that a mixed case is unclear.
func verdictOf(s watch.State) string {
	if s.Active < time.Second || s.Launches+s.Waits+s.CopyingNs == 0 || s.Garbled || s.StallCount+s.FaultCount > 0 {
		return unclear
	}
	share := func(ns uint64) float64 { return float64(ns) / float64(s.Active) }
	waiting := share(s.WaitedNs + s.PolledNs)
	own := (s.CPU-s.CPUBefore).Seconds()/s.Active.Seconds() - share(s.CpuNs+s.CopyingNs+s.PolledNs)
	// NVML counts a neighbour's kernels too. Without it, one process's waiting stands for the GPU's work.
	busy, idle := waiting >= 0.85 && waiting <= 1 && len(s.Processes) == 1, waiting < 0.15
	if s.Busy != nil {
		busy, idle = *s.Busy >= 0.75, *s.Busy < 0.6
	}
	switch starved := share(uint64(max(s.Throttled, s.Queued))); {
	case starved >= 0.25 && (s.Busy == nil || !busy):
		return boundByCores
	case share(s.CopyingNs) >= 0.4 && s.Seen&shared.SeenYield != 0:
		return boundByCopies
	case busy && waiting >= 0.15:
		return boundByGPU
	case idle && own >= 0.7 && waiting < 0.3:
		return boundByCPU
	}
	return unclear
}
