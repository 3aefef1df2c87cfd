package load

import (
	"math"
	"slices"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/workload"
)

// Lane is one stream's part of a run. A method calls Next, launches and calls
// Launched, until Next refuses, and calls Done as it resumes from each wait, until Finished.
// Those calls allocate nothing, and one goroutine makes them at a time.
type Lane struct {
	steps          []step
	depth          int
	limit          time.Duration // no step begins later in the run than this
	start          int64
	launched, done int
	hostWork       time.Duration
}

type step struct {
	workload.Step
	launchAt, doneAt int64
}

// newLane writes every step, so that a run takes no page faults for them.
func newLane(lengths []time.Duration, depth int, limit time.Duration) *Lane {
	l := &Lane{steps: make([]step, len(lengths)), depth: depth, limit: limit}
	for i, length := range lengths {
		l.steps[i].Length = length
	}
	return l
}

func scripted(lengths []time.Duration, depth int) []*Lane {
	return []*Lane{newLane(lengths, depth, math.MaxInt64)}
}

// Start begins a run on every lane at once.
func Start(lanes []*Lane, now int64) {
	for _, l := range lanes {
		l.start = now
	}
}

// Next does the host work that comes before a launch. It returns the step to
// launch now, and the slot below the scenario's depth that is free for it. Next
// refuses while the stream is full, and once the run is over.
func (l *Lane) Next() (_ *workload.Step, slot int, ok bool) {
	if l.launched == len(l.steps) || l.launched-l.done == l.depth ||
		l.done > 0 && l.steps[l.done-1].doneAt-l.start >= int64(l.limit) {
		return nil, 0, false
	}
	s := &l.steps[l.launched]
	slot = l.launched % l.depth
	l.launched++
	if s.launchAt = sys.Now(); s.Before > 0 {
		s.launchAt = l.work(s.launchAt, s.launchAt+int64(s.Before))
	}
	return &s.Step, slot, true
}

// Launched does the host work between the last launch and its mark.
func (l *Lane) Launched() {
	if s := &l.steps[l.launched-1]; s.During > 0 {
		l.work(sys.Now(), s.launchAt+int64(s.During))
	}
}

// work keeps the thread busy, and returns the time.
func (l *Lane) work(from, until int64) (now int64) {
	for now = from; now < until; {
		now = sys.Now()
	}
	l.hostWork += time.Duration(now - from)
	return now
}

// Oldest returns the slot of the kernel to wait for.
func (l *Lane) Oldest() int { return l.done % l.depth }

// Done notes that the wait for the oldest kernel has returned.
func (l *Lane) Done() {
	l.steps[l.done].doneAt = sys.Now()
	l.done++
}

// Finished reports, after Next has refused, that nothing is in flight.
func (l *Lane) Finished() bool { return l.done == l.launched }

// Outcome is what a run's lanes recorded.
type Outcome struct {
	Steps            int
	Rate, Ideal      float64 // steps a second: as run, and with no time between kernels
	LateP50, LateP99 time.Duration
	HostWork         time.Duration
}

// Sum returns the outcome of finished lanes. A lane's rate is over whole steps,
// from an empty stream to an empty stream, so no step is cut or got for free.
func Sum(lanes []*Lane) Outcome {
	var o Outcome
	var late []time.Duration
	for _, l := range lanes {
		if l.done == 0 {
			continue
		}
		steps := l.steps[:l.done]
		var work time.Duration
		for _, s := range steps {
			work += span(s.Step)
		}
		o.Steps += l.done
		o.HostWork += l.hostWork
		o.Rate += float64(l.done) / time.Duration(steps[l.done-1].doneAt-l.start).Seconds()
		o.Ideal += float64(l.done) / work.Seconds()
		late = appendLateness(late, steps, l.depth)
	}
	if slices.Sort(late); len(late) > 0 {
		o.LateP50, o.LateP99 = late[len(late)/2], late[len(late)*99/100]
	}
	return o
}

// appendLateness adds, for each step, the time of resuming less the later of
// its launch and the previous kernel's end, less its length.
func appendLateness(late []time.Duration, steps []step, depth int) []time.Duration {
	var gap, end int64
	if depth > 1 {
		gap = queueGap(steps)
	}
	for _, s := range steps {
		late = append(late, time.Duration(s.doneAt-max(s.launchAt, end))-max(s.Length, s.During))
		end = min(max(s.launchAt, end+gap)+int64(s.Length), s.doneAt)
	}
	return late
}

// queueGap estimates how long a device idles between queued kernels of one
// length, which would otherwise add up and pass for lateness. The host cannot
// see a kernel end, but the promptest waits of the run's two ends show how
// fast the ends drift.
func queueGap(steps []step) int64 {
	n := len(steps)
	if n < 2 {
		return 0
	}
	length := int64(steps[0].Length)
	var gap int64
	for range 4 { // which wait was the promptest depends on the gap
		lag := func(i int) int64 { return steps[i].doneAt - int64(i)*(length+gap) }
		promptest := func(from, to int) int {
			best := from
			for i := from; i < to; i++ {
				if lag(i) < lag(best) {
					best = i
				}
			}
			return best
		}
		part := max(1, n/4)
		a, b := promptest(0, part), promptest(n-part, n)
		gap = max(0, (steps[b].doneAt-steps[a].doneAt)/int64(b-a)-length)
	}
	return gap
}
