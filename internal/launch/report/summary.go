// Package report gives what the launcher has seen to people and to programs: as a
// summary, as JSON, as metrics and health, and as a trace.
package report

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

// little is the share below which the summary says that there is nothing to save.
const little = 0.05

// Summary returns a few sentences, one a line. obstacle is why the library could not
// be loaded into the program, if that is known.
func Summary(s watch.State, observed bool, obstacle string) (lines []string) {
	say := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	const elsewhere = "a process that was started with LD_PRELOAD or GPURING_RUN_MEMORY cleared, as another user, in a container or by a server"
	switch {
	case s.Waits > 0 || s.Holds > 0:
		lines = savings(s, observed)
	case s.Slept > 0:
		say("the program finished no wait for the GPU, and slept %s in those that its end cut short", seconds(s.Slept))
	case s.Stalls > 0:
		say("the program finished no wait for the GPU")
	case s.Seen&shared.SeenHook != 0: // with no count of launches, which a killed program leaves short
		say("the program used the GPU but finished no wait for it, so there is nothing to save")
	case s.Garbled:
		say("no waits were counted")
	case s.Seen&shared.SeenDriver != 0:
		say("no hook was reached: the program loaded CUDA's driver, but gave the GPU no work, or reached the driver in a way that gpuring does not see")
	case s.Seen&shared.SeenHIP != 0:
		say("no hook was reached, and nothing was changed")
	case s.Seen&shared.SeenLoaded != 0:
		say("no hook was reached: the program never loaded CUDA's driver. It used no NVIDIA GPU, or did so in %s", elsewhere)
	case obstacle != "":
		say("no hook was reached: the program %s", obstacle)
	default:
		say("no hook was reached: the preload library never reported. The program may be a script for a static or setuid interpreter, " +
			"or the library may be of another version of gpuring (see gpuring doctor)")
	}
	if s.Seen&shared.SeenHIP != 0 {
		say("the program loaded HIP, whose waits are left alone: only CUDA's are served")
	}
	if s.Seen&shared.SeenBlocking != 0 {
		say("some waits were blocking ones already, and were left alone")
	}
	if s.Seen&shared.SeenFull != 0 {
		say("more than %d processes or %d threads used the GPU at once: the rest were counted, but not watched for stalls", shared.MaxProcesses, shared.MaxThreads)
	}
	if s.Stalls > 0 || s.Faults > 0 {
		say("%s and %s were seen", count(s.Stalls, "stall", "stalls"), count(s.Faults, "device fault", "device faults"))
	}
	return lines
}

func savings(s watch.State, observed bool) []string {
	what := count(s.Waits, "wait", "waits") + " for the GPU"
	var kinds []string
	for i, name := range []string{"streams", "events", "the device", "copies"} {
		if n := s.ByCall[i]; n > 0 {
			kinds = append(kinds, fmt.Sprintf("%d on %s", n, name))
		}
	}
	if len(kinds) > 0 {
		what += " (" + strings.Join(kinds, ", ") + ")"
	}
	if s.Holds > 0 {
		what += " and " + count(s.Holds, "launch", "launches") + " behind a full queue"
	}
	// A wait that the program's end cut short has its sleeps counted, and not its length.
	waited, span := max(s.Waited, s.Slept), s.Active
	if span <= 0 {
		span = s.Elapsed
	}
	took := seconds(waited)
	if waited > span {
		took += ", summed over threads,"
	}
	first := fmt.Sprintf("%s took %s in the %s since its first use", what, took, seconds(span))
	if len(s.Processes) > 1 {
		first += fmt.Sprintf(", in %d processes", len(s.Processes))
	}
	// What a blocking wait leaves unused is not ours, nor is the cost of waking.
	saved := max(min(s.Slept, waited-s.CPU), 0)
	cores := func(d time.Duration) float64 { return d.Seconds() / span.Seconds() }
	burnt := fmt.Sprintf("they burnt %s of CPU (%.2f cores)", seconds(s.CPU), cores(s.CPU))
	switch {
	case cores(waited) < little:
		return []string{first, "the program hardly waits, so there is nothing to save"}
	case observed && cores(s.CPU) < little:
		return []string{first, burnt + ", so there is nothing to save"}
	case observed:
		return []string{first, burnt + ": that is the most that running without -observe can save"}
	case saved.Seconds() < little*waited.Seconds() && cores(s.CPU) >= little:
		return []string{first, burnt + ", and sleeping saved only " + seconds(saved) + ": they were too short or too irregular to sleep through"}
	}
	return []string{first, fmt.Sprintf("sleeping saved %s of CPU (%.2f cores); the waits still used %s", seconds(saved), cores(saved), seconds(s.CPU))}
}

func count(n uint64, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

func seconds(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%.1f ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.2f s", d.Seconds())
}

// The JSON names are fixed, and no list is null.
type totalsJSON struct {
	Waits  uint64  `json:"waits"`
	Waited float64 `json:"waited_s"`
	Slept  float64 `json:"slept_s"`
}

type processJSON struct {
	Pid int `json:"pid"`
	totalsJSON
}

func toJSON(t shared.Totals) totalsJSON {
	return totalsJSON{t.Waits, max(t.Waited, t.Slept).Seconds(), t.Slept.Seconds()}
}

// WriteJSON writes the summary as one object, on one line.
func WriteJSON(w io.Writer, s watch.State) error {
	processes, sum := []processJSON{}, s.Totals
	sum.Waited = 0
	for _, p := range s.Processes {
		processes = append(processes, processJSON{p.Pid, toJSON(p.Totals)})
		sum.Waited += max(p.Waited, p.Slept)
	}
	return json.NewEncoder(w).Encode(struct {
		totalsJSON
		Processes []processJSON `json:"processes"`
	}{toJSON(sum), processes})
}
