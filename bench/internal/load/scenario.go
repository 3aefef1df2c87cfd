// Package load is the benchmark's workloads: which kernels run on which
// streams, and the record of when each was launched and seen done.
package load

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
	"github.com/gpuring/gpuring/internal/workload"
)

const (
	us = time.Microsecond
	ms = time.Millisecond

	// MaxDepth is the most kernels that a scenario keeps in flight on a stream.
	MaxDepth = 4

	maxStreams = 1024
	maxLength  = time.Minute
	shiftSteps = 50
)

// Names lists the scenarios that "all" stands for.
var Names = []string{
	"steady-50us", "steady-500us", "steady-5ms", "jitter", "shift", "pipeline",
	"streams-8", "streams-64", "threads-6", "busy", "long", "idle", "fill",
	"long-tiny", "draft-check", "drift", "sizes", "grow", "host-work",
}

// Kind is a family of scenarios.
type Kind int

// The kinds.
const (
	Steady Kind = iota // each stream has one length
	Jitter
	Shift
	Busy // Steady beside Noise
	Long // one kernel, on a stream of which nothing has been learnt
	Idle
	Fill     // Steady, with filler for the waiting thread
	Scripted // a shape or a trace
)

// Scenario is one workload.
type Scenario struct {
	Name    string
	Kind    Kind
	Streams int
	Depth   int           // kernels in flight on each stream
	Length  time.Duration // of the first stream's kernels; the mean where they vary
	Spread  time.Duration // stream i's are longer by i/Streams of this
	Locked  bool          // each stream's caller is locked to a thread, as one from C or Python is
	Longest time.Duration // of a trace's steps

	trace *[]workload.Step // stays in the process that read it
}

// Parse reads a scenario's name as people type it.
func Parse(text string) (Scenario, error) {
	word := typed.Quantity(text)
	s := Scenario{Name: word, Streams: 1, Depth: 1, Length: 500 * us}
	for _, shape := range workload.Shapes {
		if typed.Word(shape.Name) == word {
			s.Name, s.Kind, s.Length = shape.Name, Scripted, ms
			return s, nil
		}
	}
	switch word {
	case "jitter":
		s.Kind, s.Length = Jitter, 2600*us
	case "shift":
		s.Kind = Shift
	case "pipeline":
		s.Depth = MaxDepth
	case "busy":
		s.Kind = Busy
	case "long":
		s.Kind, s.Length = Long, 2*time.Second
	case "idle":
		s.Kind = Idle
	case "fill":
		s.Kind, s.Length = Fill, 2*ms
	default:
		return s.withNumber(text)
	}
	return s, nil
}

// withNumber reads the names that carry a length or a count.
func (s Scenario) withNumber(text string) (Scenario, error) {
	number := strings.TrimLeft(s.Name, "abcdefghijklmnopqrstuvwxyz")
	switch family := strings.TrimSuffix(s.Name, number); family {
	case "steady", "long":
		length, err := time.ParseDuration(number)
		if err != nil || length < us || length > maxLength {
			return s, errs.New(gpuring.ErrInvalid, "scenario %q needs a length from 1us to %v, as in %s-800us", text, maxLength, family)
		}
		if family == "long" {
			s.Kind = Long
		}
		s.Name, s.Length = family+"-"+strings.Replace(length.String(), "µ", "u", 1), length
	case "streams", "threads":
		n, err := strconv.Atoi(number)
		if err != nil || n < 1 || n > maxStreams {
			return s, errs.New(gpuring.ErrInvalid, "scenario %q needs a count from 1 to %d, as in %s-16", text, maxStreams, family)
		}
		s.Name, s.Streams, s.Length, s.Spread = fmt.Sprint(family, "-", n), n, 1500*us, ms
		if family == "threads" {
			s.Length, s.Spread, s.Locked = ms, 0, true
		}
	default:
		return s, errs.New(gpuring.ErrInvalid, "there is no scenario %q: use all, %s, steady-<length>, long-<length>, streams-<count> or threads-<count>",
			text, strings.Join(Names, ", "))
	}
	return s, nil
}

// WarmUp returns the lanes of the unmeasured start of a turn. The first on new
// streams is long enough to learn a length.
func (s Scenario) WarmUp(first bool) []*Lane {
	steps := time.Duration(3)
	if first {
		steps = 16
	}
	switch s.Kind {
	case Shift: // the end of a cycle, so that the measured one starts with a shift
		return scripted(slices.Repeat([]time.Duration{500 * us}, shiftSteps), s.Depth)
	case Long:
		return scripted([]time.Duration{ms}, s.Depth)
	case Jitter:
		return s.Lanes(steps*s.Length, -1)
	default:
		return s.Lanes(min(max(steps*(s.Length+s.Spread), 10*ms), time.Second), 0)
	}
}

// Lanes returns a lane for each stream, for a run of about d. Where lengths
// vary, every method gets the same ones in a round, and runs them all.
func (s Scenario) Lanes(d time.Duration, round int) []*Lane {
	var lengths []time.Duration
	switch s.Kind {
	case Long:
		lengths = append(lengths, s.Length)
	case Jitter:
		random := rand.New(rand.NewPCG(uint64(round), 1))
		for sum := time.Duration(0); sum < d; sum += lengths[len(lengths)-1] {
			lengths = append(lengths, 200*us+time.Duration(random.Int64N(int64(4800*us))))
		}
	case Shift:
		const cycle = shiftSteps * (5*ms + 500*us)
		for range max(1, (d+cycle/2)/cycle) {
			lengths = append(lengths, slices.Repeat([]time.Duration{5 * ms}, shiftSteps)...)
			lengths = append(lengths, slices.Repeat([]time.Duration{500 * us}, shiftSteps)...)
		}
	default:
		lanes := make([]*Lane, s.Streams)
		for i := range lanes {
			length := s.Length + (s.Spread * time.Duration(i) / time.Duration(s.Streams)).Truncate(us)
			lanes[i] = newLane(slices.Repeat([]time.Duration{length}, int(d/length)+s.Depth), s.Depth, d)
		}
		return lanes
	}
	return scripted(lengths, s.Depth)
}
