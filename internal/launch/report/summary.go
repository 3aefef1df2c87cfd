// Package report gives the record of a run to people and to programs: as a summary, as JSON,
// as metrics and health, and as a trace.
package report

import (
	"fmt"
	"strings"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// little is the share of the time below which a thing is not worth saving, or telling of.
const little = 0.05

// Run is how a program was run.
type Run struct {
	Observed, Polls bool
	Obstacle        string // why the library could not be loaded into the program, if that is known
}

// Summary returns a few sentences, one a line.
func Summary(s watch.State, run Run) (lines []string) {
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	const elsewhere = "a process that was started with LD_PRELOAD or GPURING_RUN_MEMORY cleared, as another user, in a container or by a server"
	const debug = "GPURING_DEBUG=1 shows what was found"
	switch {
	case s.Seen&shared.SeenHook != 0 || len(s.Processes) > 0:
		lines = account(s, run)
	case s.Garbled:
		say("no waits were counted")
	case s.Seen&shared.SeenUnhooked != 0:
		say("no hook was reached: the driver's functions could not be replaced, so the program ran as it does plain. %s", debug)
	case s.Seen&shared.SeenDriver != 0:
		say("no hook was reached: the program loaded CUDA's driver, but made no call, or made them in a way that gpuring does not see, "+
			"and ran as it does plain. %s", debug)
	case s.Seen&shared.SeenHIP != 0:
		say("no hook was reached, and nothing was changed")
	case s.Seen&shared.SeenLoaded != 0:
		say("no hook was reached: the program never loaded CUDA's driver. It used no NVIDIA GPU, or did so by dlmopen or in %s. %s", elsewhere, debug)
	case run.Obstacle != "":
		say("no hook was reached: the program %s", run.Obstacle)
	default:
		say("no hook was reached: the preload library never reported. The program may be a script for a static or setuid interpreter, " +
			"or the library may be of another version of gpuring (see gpuring doctor)")
	}
	if s.Seen&shared.SeenHIP != 0 {
		say("the program loaded HIP, whose waits are left alone: only CUDA's are served")
	}
	if s.Seen&shared.SeenFull != 0 {
		say("more than %d processes or %d threads used the GPU at once: the rest were counted, but not watched for stalls", shared.MaxProcesses, shared.MaxThreads)
	}
	if s.StallCount+s.FaultCount > 0 {
		say("%s and %s were seen", count(s.StallCount, "stall", "stalls"), count(s.FaultCount, "device fault", "device faults"))
	}
	return lines
}

// account says where the time went.
func account(s watch.State, run Run) []string {
	span := s.Active
	if span <= 0 {
		span = s.Elapsed
	}
	ran := fmt.Sprintf("ran for %s, the last %s of it with the GPU", seconds(s.Elapsed), seconds(span))
	if s.Launches+s.Waits+s.CopyingNs == 0 {
		ran = fmt.Sprintf("ran for %s, and was not seen to give a GPU work", seconds(s.Elapsed))
	} else if s.Busy != nil {
		ran += fmt.Sprintf(", which was %.0f%% busy", 100**s.Busy)
	}
	if len(s.Processes) > 1 {
		ran += fmt.Sprintf(", in %d processes", len(s.Processes))
	}
	lines := []string{ran, waits(s, span), fmt.Sprintf("used %s of CPU, %s of it in waits; %s", seconds(s.CPU), seconds(s.CpuNs), saving(s, span, run))}
	if s.Throttled.Seconds() >= little*span.Seconds() {
		lines = append(lines, "was throttled by a CPU quota for "+seconds(s.Throttled))
	}
	if s.Queued.Seconds() >= little*span.Seconds() {
		lines = append(lines, "queued for a core for "+seconds(s.Queued))
	}
	if !run.Polls && toSeconds(s.PolledNs) >= little*span.Seconds() {
		lines = append(lines, fmt.Sprintf("spun for %s in its own loops of queries: try -polls, which sleeps there too", seconds(s.PolledNs)))
	}
	verdict := verdictOf(s)
	if verdict == boundByCores && run.Observed && toSeconds(s.CpuNs) >= s.CPU.Seconds()/4 {
		return append(lines, "verdict: bound by too few cores. Run it without -observe, so that its waits leave them to its work")
	}
	return append(lines, "verdict: "+advice[verdict])
}

func waits(s watch.State, span time.Duration) string {
	const mostCalls = 3
	if s.Waits+s.WaitedNs == 0 {
		return "finished no wait for the GPU"
	}
	var calls []string
	for i, c := range s.ByCall {
		if i < mostCalls && (i == 0 || c.Waited >= s.ByCall[0].Waited/100) {
			calls = append(calls, fmt.Sprintf("%s in %d × %s", seconds(c.Waited), c.Count, c.Name))
		}
	}
	line := "waited " + seconds(s.WaitedNs)
	if time.Duration(s.WaitedNs) > span {
		line += ", summed over threads"
	}
	return strings.TrimSuffix(line+": "+strings.Join(calls, ", "), ": ")
}

func saving(s watch.State, span time.Duration, run Run) string {
	cores := func(ns uint64) float64 { return float64(ns) / float64(span) }
	// What a blocking wait leaves unused is not ours, nor is the cost of waking.
	saved, unserved := min(s.SleptNs, s.WaitedNs-min(s.CpuNs, s.WaitedNs)), s.UnservedNs
	yielded, blocked := s.Seen&shared.SeenYield != 0, s.Seen&shared.SeenBlocking != 0
	switch {
	case cores(saved) >= little || saved > s.CpuNs:
		return fmt.Sprintf("sleeping saved %s (%.2f cores)", seconds(saved), cores(saved))
	case blocked && 2*(s.CpuNs+uint64(s.Queued+s.Throttled)) < s.WaitedNs && 8*unserved < s.WaitedNs:
		return "they were blocking ones already, and were left alone"
	case 2*unserved > s.CpuNs && (!yielded || cores(unserved) >= little):
		return "nothing could be saved, since this driver did not call sched_yield in them, which is where gpuring sleeps (see gpuring doctor)"
	case cores(s.CpuNs) >= little && run.Observed:
		return fmt.Sprintf("that is the most (%.2f cores) that running without -observe can save", cores(s.CpuNs))
	case cores(s.CpuNs) >= little:
		return fmt.Sprintf("sleeping saved only %s: they were too short or too irregular to sleep through", seconds(saved))
	case !yielded && cores(s.CopyingNs) >= little:
		return "nothing could be saved: its copies had nothing to wait for, or this driver does not yield in them (see gpuring doctor)"
	case !yielded || cores(s.PolledNs) >= little || s.StallCount > 0 || len(s.Open) > 0:
		return "none was saved"
	}
	return "the program hardly waits, so there is nothing to save"
}

func count(n uint64, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

func seconds[T time.Duration | uint64](ns T) string {
	if d := time.Duration(ns); d >= time.Second {
		return fmt.Sprintf("%.2f s", d.Seconds())
	}
	return fmt.Sprintf("%.1f ms", float64(ns)/1e6)
}
