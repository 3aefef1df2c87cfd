package load

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/workload"
)

func mustParse(t *testing.T, text string) Scenario {
	s, err := Parse(text)
	require.NoError(t, err, text)
	return s
}

func lengthsOf(l *Lane) (lengths []time.Duration) {
	for _, s := range l.steps {
		lengths = append(lengths, s.Length)
	}
	return lengths
}

func TestNamesAsTyped(t *testing.T) {
	for _, name := range Names {
		require.Equal(t, name, mustParse(t, name).Name)
	}
	for text, name := range map[string]string{
		" Steady_500µs ": "steady-500us", "steady–0.5ms": "steady-500us", `"STREAMS 64"`: "streams-64", "ｓｔｅａｄｙ－１．５ｍｓ": "steady-1.5ms",
		"steady-1500us": "steady-1.5ms", "\ufeffjitter\r": "jitter", "long-3s": "long-3s", "streams-008": "streams-8", "Threads 6": "threads-6",
	} {
		require.Equal(t, mustParse(t, name), mustParse(t, text), text)
	}
	require.Equal(t, 1500*us, mustParse(t, "steady-1.5ms").Length)
	for _, text := range []string{"", "steady", "steady-5", "steady-0us", "steady-2h", "streams-0", "streams-1.5", "streams-1025", "threads-0", "jitter-3", "fast"} {
		_, err := Parse(text)
		require.ErrorIs(t, err, gpuring.ErrInvalid, text)
		require.ErrorContains(t, err, `"`+text+`"`)
	}
}

func TestLengths(t *testing.T) {
	lanes := mustParse(t, "streams-64").Lanes(10*ms, 0)
	require.Len(t, lanes, 64)
	for i, l := range lanes {
		require.Equal(t, []time.Duration{time.Duration(1500+i*1000/64) * us}, slices.Compact(lengthsOf(l)))
	}

	jitter := func(round int) []time.Duration { return lengthsOf(mustParse(t, "jitter").Lanes(time.Second, round)[0]) }
	require.Equal(t, jitter(1), jitter(1))
	require.NotEqual(t, jitter(1), jitter(2))
	require.InDelta(t, 250*us, slices.Min(jitter(1)), float64(50*us))
	require.InDelta(t, 4950*us, slices.Max(jitter(1)), float64(50*us))

	cycle := slices.Concat(slices.Repeat([]time.Duration{5 * ms}, 50), slices.Repeat([]time.Duration{500 * us}, 50))
	require.Equal(t, cycle, lengthsOf(mustParse(t, "shift").Lanes(ms, 0)[0]))
	require.Equal(t, slices.Repeat(cycle, 2), lengthsOf(mustParse(t, "shift").Lanes(600*ms, 0)[0]))
	require.Equal(t, []time.Duration{2 * time.Second}, lengthsOf(mustParse(t, "long").Lanes(time.Minute, 0)[0]))
}

func TestRoundsOfAScriptFollowEachOther(t *testing.T) {
	var got []workload.Step
	for round := range 3 {
		part := mustParse(t, "grow").Script(50*ms, round)
		got = slices.Concat(got, part.WarmUp, part.Steps)
	}
	for step := range workload.Shapes[4].Steps(1) {
		require.Equal(t, step, got[0])
		if got = got[1:]; len(got) == 0 {
			break
		}
	}
}

func TestHostWorkIsDoneAndIsNoLateness(t *testing.T) {
	_, lanes := Script{Steps: []workload.Step{{Before: ms, Length: us, During: 2 * ms}}}.Lanes()
	start := sys.Now()
	Start(lanes, start)
	_, _, ok := lanes[0].Next()
	require.True(t, ok)
	lanes[0].Launched()
	lanes[0].Done()
	o, took := Sum(lanes), time.Duration(sys.Now()-start)
	require.GreaterOrEqual(t, took, 3*ms)
	require.Greater(t, o.HostWork, ms)
	require.LessOrEqual(t, o.LateP50, took-3*ms)
	require.InEpsilon(t, 1000.0/3, o.Ideal, 1e-9)
}

func TestLaneKeepsItsDepthAndDrains(t *testing.T) {
	l := mustParse(t, "pipeline").Lanes(time.Minute, 0)[0]
	Start([]*Lane{l}, sys.Now())
	for want := range MaxDepth {
		_, slot, ok := l.Next()
		require.True(t, ok)
		require.Equal(t, want, slot)
	}
	_, _, ok := l.Next()
	require.False(t, ok)
	require.Zero(t, allocs.Warm(100, func() {
		oldest := l.Oldest()
		l.Done()
		if _, slot, ok := l.Next(); !ok || slot != oldest {
			t.Error("the slot that came free was not given out")
		}
	}))

	l.start -= int64(time.Minute)
	for range MaxDepth {
		require.False(t, l.Finished())
		l.Done()
		_, _, ok = l.Next()
		require.False(t, ok)
	}
	require.True(t, l.Finished())
}

// played is a lane on a device that idles for gap between queued kernels.
func played(n, depth int, length, gap time.Duration, late func(i int) time.Duration) *Lane {
	l := scripted(slices.Repeat([]time.Duration{length}, n), depth)[0]
	var end int64
	for i := range l.steps {
		s := &l.steps[i]
		if i >= depth {
			s.launchAt = l.steps[i-depth].doneAt
		}
		end = max(s.launchAt, end+int64(gap)) + int64(length)
		s.doneAt = end + int64(late(i))
	}
	l.launched, l.done = n, n
	return l
}

func TestSum(t *testing.T) {
	o := Sum([]*Lane{
		played(100, 1, ms, 0, func(int) time.Duration { return 250 * us }),
		played(50, 1, 4*ms, 0, func(int) time.Duration { return ms }),
	})
	require.Equal(t, 150, o.Steps)
	require.InDelta(t, 800+200, o.Rate, 1e-6)
	require.InDelta(t, 1000+250, o.Ideal, 1e-6)
	require.Equal(t, 250*us, o.LateP50)
	require.Equal(t, ms, o.LateP99)
	require.Zero(t, Sum(nil))
}

func TestGapsBetweenQueuedKernelsDoNotAddUp(t *testing.T) {
	for _, gap := range []time.Duration{0, 2 * us, 97 * us} {
		random := rand.New(rand.NewPCG(1, 2))
		o := Sum([]*Lane{played(2000, MaxDepth, 500*us, gap, func(int) time.Duration {
			return 50*us + time.Duration(random.Int64N(int64(100*us)))
		})})
		require.InDelta(t, 100*us+gap, o.LateP50, float64(10*us), gap)
	}
}
