package soak

import (
	"flag"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/internal/typed"
)

var (
	waits = flag.Int("waits", 30_000, "how many simulated waits to run")
	races = flag.Int("races", 8_000, "how many real-time races to run")
	seed  = flag.Uint64("seed", 0, "run only the simulation with this seed")
)

func TestMain(m *testing.M) {
	_ = typed.ParseFlags(flag.CommandLine, os.Args[1:]) // exits on an error
	goleak.VerifyTestMain(m)
}

var quiet = slog.New(slog.DiscardHandler)

// hang is the real time after which a step that takes microseconds is taken
// never to end.
const hang = time.Minute

// flat is how much the live heap may grow once pools and rings are warm.
const flat = 256 << 10

func liveHeap() int64 {
	runtime.GC()
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func requireFlat(t *testing.T, warm, end int64) {
	t.Helper()
	t.Logf("live heap: %d KiB when warm, %d KiB at the end", warm>>10, end>>10)
	require.Less(t, end-warm, int64(flat), "memory is not flat")
}

func replay(seed uint64) string {
	return fmt.Sprintf("seed %d; replay it with: go test ./internal/testing/soak -run 'TestSimulation$' -seed %[1]d", seed)
}

const waitsPerSeed = 2000

func simulate(seed uint64) *world {
	stuck := time.AfterFunc(hang, func() { panic("the simulation hangs: " + replay(seed)) })
	defer stuck.Stop()
	w := newWorld(seed, true)
	w.run(waitsPerSeed)
	w.end()
	return w
}

func TestSimulation(t *testing.T) {
	if *seed != 0 {
		w := simulate(*seed)
		require.NoError(t, w.violation)
		t.Log(w.seen)
		return
	}
	var (
		next  atomic.Uint64
		mu    sync.Mutex
		total tally
	)
	runUntil := func(goal int) {
		var workers sync.WaitGroup
		for range 4 { // closing a busy device sleeps in real time
			workers.Go(func() {
				for more := true; more && !t.Failed(); {
					seed := next.Add(1)
					w := simulate(seed)
					if w.violation != nil {
						t.Errorf("%v\n%s", w.violation, replay(seed))
					}
					mu.Lock()
					total.add(w.seen)
					more = total[begun] < goal
					mu.Unlock()
				}
			})
		}
		workers.Wait()
	}
	runUntil(*waits / 10)
	warm := liveHeap()
	if runUntil(*waits); t.Failed() {
		return
	}
	t.Logf("%d seeds: %v", next.Load(), total)
	requireFlat(t, warm, liveHeap())
	for e, n := range total {
		require.Positive(t, n, "no seed had any %s, so that went untested", eventNames[e])
	}
}

func TestSimulationIsDeterministic(t *testing.T) {
	traces, seeds := map[uint64]bool{}, min(max(*waits/10_000, 2), 8)
	for seed := uint64(1); seed <= uint64(seeds); seed++ {
		first, second := simulate(seed), simulate(seed)
		require.Equal(t, first.trace, second.trace, replay(seed))
		require.Equal(t, first.seen, second.seen, replay(seed))
		traces[first.trace] = true
	}
	require.Len(t, traces, seeds, "the trace does not tell seeds apart")
}

// What a device or a reactor hoards shows only while it lives.
func TestSimulationOfOneLongLifeKeepsMemoryFlat(t *testing.T) {
	const long = 40_000
	w, life := newWorld(1, false), max(*waits/10, min(*waits/3, long))
	w.run(long / 2)
	warm := liveHeap()
	w.run(life)
	end := liveHeap()
	w.end()
	require.NoError(t, w.violation)
	t.Log(w.seen)
	requireFlat(t, warm, end)
	require.Less(t, end-warm, int64(life)*flat/long, "a shorter life may hoard no more for each wait")
}
