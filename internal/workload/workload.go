// Package workload makes sequences of steps like those of real engines: seeded
// shapes, and recorded traces. The benchmark runs them on a device, and the
// tests of the waiting rule on virtual time.
package workload

import (
	"iter"
	"math/rand/v2"
	"time"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

// Step is one wait, and what leads up to it.
type Step struct {
	Before time.Duration // host work between the last wait and the launch
	Length time.Duration // of the device's work; with 0 nothing is launched
	During time.Duration // host work between the launch and the wait
	Kind   int           // steps that the program would give one point have one kind
	Rows   int           // the size of the batch, or 0
}

// Shape is a family of endless sequences.
type Shape struct {
	Name string
	next func(random *rand.Rand) func() Step
}

// Steps returns the sequence of that seed.
func (s Shape) Steps(seed uint64) iter.Seq[Step] {
	return func(yield func(Step) bool) {
		for next := s.next(rand.New(rand.NewPCG(seed, 2))); yield(next()); {
		}
	}
}

// Shapes lists the shapes. Each has a mean step of 1 to 4 ms.
var Shapes = []Shape{
	{"long-tiny", longTiny},
	{"draft-check", draftCheck},
	{"drift", drift},
	{"sizes", sizes},
	{"grow", grow},
	{"host-work", hostWork},
}

// longTiny is a forward pass, and then two small copies.
func longTiny(*rand.Rand) func() Step {
	return cycle(Step{Length: 4200 * us}, Step{Length: 25 * us, Kind: 1}, Step{Length: 12 * us, Kind: 2})
}

// draftCheck is speculative decoding: a small model drafts, and a large one checks.
func draftCheck(*rand.Rand) func() Step {
	draft := Step{Length: 450 * us}
	return cycle(draft, draft, draft, draft, Step{Length: 5200 * us, Kind: 1})
}

func cycle(steps ...Step) func() Step {
	i := -1
	return func() Step {
		i++
		return steps[i%len(steps)]
	}
}

// drift is continuous batching: requests join and leave, and one step in fifty
// is the prefill of a prompt.
func drift(random *rand.Rand) func() Step {
	rows := 16 + random.IntN(32)
	return func() Step {
		if random.IntN(50) == 0 {
			tokens := 128 + random.IntN(896)
			return Step{Length: 3*ms + time.Duration(tokens)*14*us, Kind: 1, Rows: tokens}
		}
		if random.IntN(2) == 0 {
			rows = min(max(rows+random.IntN(5)-2, 1), 64)
		}
		return Step{Length: 2*ms + time.Duration(rows)*25*us, Rows: rows}
	}
}

// sizes is a server that pads each batch to a power of two.
func sizes(random *rand.Rand) func() Step {
	return func() Step {
		rows := 1 << random.IntN(6)
		return Step{Length: 900*us + time.Duration(rows)*110*us, Rows: rows}
	}
}

// grow is attention over a context that grows until its request ends.
func grow(random *rand.Rand) func() Step {
	var rows, last int
	return func() Step {
		if rows++; rows > last {
			rows, last = 1, 60+random.IntN(60)
		}
		return Step{Length: 700*us + time.Duration(rows)*20*us, Rows: rows}
	}
}

// hostWork is an engine that prepares its next batch while this one runs.
func hostWork(random *rand.Rand) func() Step {
	return func() Step {
		return Step{Length: 3 * ms, During: time.Duration(random.Int64N(int64(2 * ms)))}
	}
}
