package predict_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/workload"
	"github.com/gpuring/gpuring/plan"
)

func napping(t *testing.T, steps []workload.Step) outcome {
	h := newVirtualHost(t, "auto")
	h.naps = true
	return h.run(steps)
}

func told(t *testing.T, tell telling, steps []workload.Step) outcome {
	h := newVirtualHost(t, "auto")
	h.tell = tell
	return h.run(steps)
}

func TestEachShapeIsFastAndCheapWithNoHelp(t *testing.T) {
	for _, shape := range workload.Shapes {
		naps := napping(t, first(200, shape.Steps(0)))
		for seed := range uint64(3) {
			h, steps := newVirtualHost(t, "auto"), first(600, shape.Steps(seed))
			h.random = rand.New(rand.NewPCG(seed, 1))
			auto := h.run(steps)
			t.Logf("%s: %v; naps %v", shape.Name, auto, naps)
			assert.Greater(t, auto.speed, 0.995, shape.Name)
			assert.Less(t, auto.cores, 0.75*naps.cores, shape.Name)
			assert.Less(t, auto.p99(), 200*us, shape.Name)
		}
	}
}

func TestNapsBeatAutoOnNoTrace(t *testing.T) {
	for name, steps := range traces(t) {
		naps := napping(t, steps)
		for _, tell := range []telling{{}, {launches: true, points: true}} {
			auto := told(t, tell, steps)
			t.Logf("%s: %v; naps %v", name, auto, naps)
			assert.Greater(t, auto.speed, max(0.99, naps.speed-0.003), name)
			assert.Less(t, auto.cores, naps.cores+0.02, name)
		}
	}
}

func TestAfterAnyHistoryASteadyLengthIsLearntWithinFiftyWaits(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 3))
		h := newVirtualHost(t, "auto")
		h.conditions.MaySpin, h.conditions.Streams = random.IntN(2) == 0, 1<<random.IntN(4)
		h.run(anyHistory(random))
		h.conditions.MaySpin, h.conditions.Streams = true, 1
		length := 20*us + time.Duration(random.Int64N(int64(20*us)<<random.IntN(11)))
		h.run(steady(49, length))
		o := h.run(steady(15, length))
		require.Less(t, slices.Sorted(slices.Values(o.late))[7], 5*us+length/1000, "seed %d, %v", seed, length)
		require.Less(t, o.cores*float64(length), float64(100*us+length/16), "seed %d, %v", seed, length)
	}
}

// A CPU objective sleeps for up to the usual length, which one long wait moves far.
func TestOneVeryLongWaitIsForgottenWithinFiftyWaits(t *testing.T) {
	for _, text := range []string{"auto:cpu=0.01", "auto:cpu=0.002"} {
		for _, length := range []time.Duration{300 * us, 2 * ms} {
			h := newVirtualHost(t, text)
			h.run(steady(500, length))
			before := h.run(steady(50, length))
			h.run(steady(1, 20*time.Second))
			h.run(steady(49, length))
			after := h.run(steady(50, length))
			assert.Less(t, 1-after.speed, 1.25*(1-before.speed)+0.001, "%v under %s", length, text)
		}
	}
}

// Where nothing spins, no look falls just before the end unless the rule seeks one.
func TestWorkThatGetsShorterIsFollowedWithoutSpinning(t *testing.T) {
	for _, c := range []predict.Conditions{{Streams: 1}, {Streams: 64, MaySpin: true}} {
		for shorter := 1000 * us; shorter <= 2000*us; shorter += 50 * us {
			h := newVirtualHost(t, "auto")
			h.conditions.Streams, h.conditions.MaySpin = c.Streams, c.MaySpin
			h.run(steady(100, 2500*us))
			h.run(steady(49, shorter))
			require.Less(t, h.run(steady(50, shorter)).p99(), 100*us, "%v, %+v", shorter, c)
		}
	}
}

func TestARareShortStepIsSeenSoonAfterTheFirst(t *testing.T) {
	h := newVirtualHost(t, "auto")
	cycle := append(steady(80, 12*ms), steady(1, 500*us)...)
	require.Less(t, slices.Max(h.run(cycle).late), 3*ms)
	require.Less(t, slices.Max(h.run(cycle).late), 300*us)
}

func TestTheFirstSurpriseAfterLongStepsIsSeenWithinThreeMilliseconds(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.run(steady(50, 100*ms))
	require.Less(t, h.run(steady(1, 200*us)).late[0], 3*ms)
}

// Its lengths vary by milliseconds, so a deep sleep that is taken too soon hides an end.
func TestAnEncoderIsNeverVeryLateWhileItIsBeingLearnt(t *testing.T) {
	steps := traces(t)["torch-embed.tsv"]
	for from := 0; from < len(steps)-100; from += 3 {
		require.Less(t, slices.Max(told(t, telling{}, steps[from:from+100]).late), 400*us, "from step %d", from)
	}
}

func TestAPatternOfShortStepsIsLearnt(t *testing.T) {
	cycle := slices.Concat(steady(1, 60*us), steady(1, 400*us), steady(2, 150*us))
	steps := slices.Repeat(cycle, 200)
	inOrder := told(t, telling{}, steps)
	rand.New(rand.NewPCG(1, 8)).Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
	require.Less(t, inOrder.cores, 0.75*told(t, telling{}, steps).cores)
}

func anyRows(n int) (steps []workload.Step) {
	random := rand.New(rand.NewPCG(1, 4))
	for range n {
		rows := 1 + random.IntN(5000) // so few counts come twice
		steps = append(steps, workload.Step{Length: 800*us + time.Duration(rows)*us/2, Rows: rows})
	}
	return steps
}

func TestRowsAndLengthsHelpAndAWrongLengthCostsLittle(t *testing.T) {
	steps, random := anyRows(500), rand.New(rand.NewPCG(2, 4))
	plain := told(t, telling{}, steps)
	for name, tell := range map[string]telling{
		"rows":            {rows: true},
		"the length":      {length: func(s workload.Step) time.Duration { return s.Length }},
		"a biased length": {length: func(s workload.Step) time.Duration { return s.Length + ms }},
	} {
		o := told(t, tell, steps)
		assert.Greater(t, o.speed, 0.998, name)
		assert.Less(t, o.cores, 0.6*plain.cores, name)
	}

	steps = shape(t, "draft-check", 500)
	plain = told(t, telling{}, steps)
	for name, length := range map[string]func(workload.Step) time.Duration{
		"random":   func(workload.Step) time.Duration { return 1 + time.Duration(random.Int64N(int64(20*ms))) },
		"tiny":     func(workload.Step) time.Duration { return 1 },
		"the most": func(workload.Step) time.Duration { return time.Duration(predict.MaxExpect) },
	} {
		o := told(t, telling{length: length}, steps)
		assert.Greater(t, o.speed, plain.speed-0.003, name)
		assert.Less(t, o.cores, plain.cores+0.02, name)
	}
}

func TestHostWorkAfterAWaitRulesOutDeepSleeps(t *testing.T) {
	wakeups := func(before time.Duration) int {
		o := newVirtualHost(t, "auto").run(slices.Repeat([]workload.Step{{Before: before, Length: 15 * ms}}, 100))
		return o.reports[99].Queries
	}
	require.Less(t, wakeups(0), 70)
	require.Greater(t, wakeups(800*us), 80)
}

func TestObjectivesHold(t *testing.T) {
	for _, name := range []string{"drift", "sizes", "grow"} {
		steps := shape(t, name, 1100)
		for text, holds := range map[string]func(outcome) bool{
			"auto:late_us=50":   func(o outcome) bool { return o.p99() <= 50*us && o.cores < 0.25 },
			"auto:late_us=3000": func(o outcome) bool { return o.p99() <= 3*ms && o.cores < 0.05 },
			"auto:cpu=0.04":     func(o outcome) bool { return o.cores <= 0.04 && o.speed > 0.95 },
		} {
			h := newVirtualHost(t, text)
			o := h.run(steps)
			assert.True(t, holds(o), "%s under %s: %v", name, text, o)
			assert.Empty(t, h.unmet, "%s under %s", name, text)
		}
	}
}

func TestATightObjectiveHoldsOnLengthsThatCannotBeLearnt(t *testing.T) {
	h, random := newVirtualHost(t, "auto:late_us=30"), rand.New(rand.NewPCG(1, 9))
	h.jitter = 4 * us
	steps := make([]workload.Step, 1000)
	for i := range steps {
		steps[i].Length = 200*us + time.Duration(random.Int64N(int64(2*ms)))
	}
	require.LessOrEqual(t, h.run(steps).p99(), 30*us)
}

func TestLatenessWinsAndWhatIsOutOfReachIsReported(t *testing.T) {
	h := newVirtualHost(t, "auto:late_us=50,cpu=0.02")
	o := h.run(shape(t, "sizes", 1100))
	require.LessOrEqual(t, o.p99(), 50*us)
	require.Len(t, h.unmet, 1)
	require.Zero(t, h.unmet[0].Late)
	require.InEpsilon(t, o.cores, h.unmet[0].CPU, 0.2)

	h = newVirtualHost(t, "auto:late_us=50")
	h.slowTimers, h.conditions.MaySpin = 400*us, false
	h.run(shape(t, "sizes", 100))
	require.NotEmpty(t, h.unmet)
	require.InEpsilon(t, float64(410*us), float64(h.unmet[0].Late), 0.2)
}

// bursts is cycles of so many short steps, the last of which follows a pause.
func bursts(cycles, n int, pause time.Duration) []workload.Step {
	return slices.Repeat(append(steady(n-1, 100*us), workload.Step{Before: pause, Length: 100 * us}), cycles)
}

func TestACPUObjectiveIsReportedByWhatItReachesOnceSettled(t *testing.T) {
	for _, c := range []struct {
		plan  string
		steps []workload.Step
		unmet bool
	}{
		// The last wait before each review is a cheap one.
		{"auto:cpu=0.003", bursts(100, 10, 3*ms), true},
		{"auto:cpu=0.003", bursts(20, 50, 30*ms), true},
		{"auto:cpu=0.01", slices.Repeat(append(steady(9, 300*us), steady(1, 10*ms)...), 100), true},
		// These overspend only while they settle.
		{"auto:cpu=0.02", bursts(200, 10, 3*ms), false},
		{"auto:cpu=0.0135", slices.Repeat(append(steady(9, 300*us), steady(1, 10*ms)...), 200), false},
	} {
		h := newVirtualHost(t, c.plan)
		h.run(c.steps)
		unmet, began, cpu := h.unmet, h.now, time.Duration(0)
		for _, r := range h.run(c.steps).reports {
			cpu += r.CPU
		}
		cores := float64(cpu) / float64(h.now-began)
		require.Equal(t, c.unmet, cores > h.band.CPU, "%s takes %v", c.plan, cores)
		if !c.unmet {
			assert.Empty(t, h.unmet, c.plan)
		} else if assert.Len(t, unmet, 1, c.plan) {
			assert.InEpsilon(t, cores, unmet[0].CPU, 0.1, c.plan)
		}
	}
}

// dearNaps is a spell in which naps take much CPU time, and then one deep sleep.
func (h *host) dearNaps() {
	for range 1000 {
		h.observe(int64(50*us), int64(5*us), int64(300*us))
	}
	h.observe(int64(ms), int64(30*us), int64(deepCost))
}

func TestNapsAreTriedAgainAfterASpellInWhichTheyWereDear(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.dearNaps()
	h.run(steady(500, 300*us))
	require.Less(t, h.run(steady(50, 300*us)).cores, 0.2)
}

func TestReportsBoundTheLatenessAndAddUpToTheCPU(t *testing.T) {
	h := newVirtualHost(t, "auto")
	began := h.now
	o := h.run(shape(t, "drift", 500))
	var cpu time.Duration
	causes := map[plan.Cause]int{}
	for i, r := range o.reports {
		require.GreaterOrEqual(t, r.Lateness, o.late[i])
		require.Equal(t, r.Lateness > 50*us, r.Cause != plan.OnTime)
		cpu += r.CPU
		causes[r.Cause]++
	}
	require.InEpsilon(t, o.cores, float64(cpu)/float64(h.now-began), 0.15)
	require.Positive(t, causes[plan.Surprise])

	h.slowTimers = 5 * ms
	require.Equal(t, plan.LateWakeup, h.run(steady(1, ms)).reports[0].Cause)
}

func TestAWarmWaitAllocatesNothing(t *testing.T) {
	band, now := parsed(t, "auto:late_us=100,cpu=0.5").Bands()[0], int64(time.Second)
	var e predict.Estimate
	var w predict.Wait
	require.Zero(t, allocs.Warm(100, func() {
		rows := int(now % 50)
		end := now + int64(ms) + int64(rows)*int64(30*us)
		w.Begin(now, predict.Work{Start: now, Rows: rows}, &band, &e, predict.Means{})
		for w.Wake(now, false); now < end; w.Wake(now, false) {
			now = w.Pending(now, predict.Conditions{Streams: 1, MaySpin: true}).At + 1001
		}
		w.Done(now, &e)
	}))
}

// BenchmarkRule gives the time of the rule's calls, with the virtual host's own.
func BenchmarkRule(b *testing.B) {
	for name, steps := range map[string][]workload.Step{"steady": steady(100, 2*ms), "sizes": shape(b, "sizes", 100), "any": anyRows(100)} {
		b.Run(name, func(b *testing.B) {
			h, looks := newVirtualHost(b, "auto"), 0
			for i := 0; b.Loop(); i++ {
				r, _, _ := h.wait(steps[i%len(steps)])
				looks += r.Queries
			}
			b.ReportMetric(float64(b.Elapsed())/float64(looks), "ns/look")
		})
	}
}

func TestNapsThatAreEvenlyLateCostLittleSpinning(t *testing.T) {
	prompt, late := newVirtualHost(t, "auto"), newVirtualHost(t, "auto")
	late.slowTimers = 25 * us
	var outcomes []outcome
	for _, h := range []*host{prompt, late} {
		h.run(steady(200, 500*us))
		outcomes = append(outcomes, h.run(steady(500, 500*us)))
	}
	require.Less(t, outcomes[1].cores, 1.25*outcomes[0].cores)
	require.InDelta(t, outcomes[0].speed, outcomes[1].speed, 0.002)
}

func TestOneOfManySteadyStreamsIsLookedAtAboutThreeTimesAStep(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.conditions.Streams = 64
	h.run(steady(300, 2*ms))
	queries := 0
	for _, r := range h.run(steady(500, 2*ms)).reports {
		queries += r.Queries
	}
	require.Less(t, queries, 500*7/2)
}

func TestOneLateTimerDoesNotEndTheDeepSleeps(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.run(steady(300, 12*ms))
	before := h.run(steady(100, 12*ms))
	h.slowTimers = 500 * us
	h.run(steady(1, 12*ms))
	h.slowTimers = 0
	after := h.run(steady(100, 12*ms))
	require.Less(t, after.cores, 1.2*before.cores)
}
