package predict_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/plan"
)

func TestPredictSleepsToTheLeastOfItsWindowLessTheMargin(t *testing.T) {
	type samples = []time.Duration
	var rising samples
	for i := range 40 {
		rising = append(rising, ms+time.Duration(i)*10*us)
	}
	for name, c := range map[string]struct {
		fields  string
		samples samples
		sleeps  samples
	}{
		"no samples":               {"", nil, nil},
		"the least":                {"", samples{3 * ms, ms, 2 * ms}, samples{850 * us}},
		"the oldest in the window": {":window=3", samples{ms, 3 * ms, 2 * ms}, samples{850 * us}},
		"one past the window":      {":window=2", samples{ms, 3 * ms, 2 * ms}, samples{1850 * us}},
		"a window of one":          {":window=1", samples{ms, 3 * ms}, samples{2850 * us}},
		"the default window":       {"", rising, samples{1320*us - margin}},
		"the widest window":        {":window=16", rising, samples{1240*us - margin}},
		"no margin":                {":margin_us=0", samples{ms}, samples{ms}},
		"capped":                   {":max_sleep_us=300", samples{ms}, samples{300 * us}},
		"at the minimum":           {"", samples{170 * us}, samples{20 * us}},
		"below the minimum":        {"", samples{169 * us}, nil},
		"within the margin":        {":min_sleep_us=0", samples{100 * us}, nil},
		"work that was done":       {"", samples{ms, 0, ms}, nil},
		"the longest margin":       {":margin_us=9223372036854775", samples{ms}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			require.Equal(t, c.sleeps, newScene(t, "poll+predict"+c.fields).teach(c.samples...).wait(4*ms).sleeps)
		})
	}
}

func TestALateWakeHalvesThePrediction(t *testing.T) {
	s := newScene(t, "poll+predict").teach(4150 * us)
	for _, want := range []time.Duration{2000 * us, 925 * us} { // it woke before the prediction
		a := s.wait(ms)
		require.Equal(t, plan.Late, a.Outcome)
		require.False(t, a.Exact)
		require.Equal(t, want, a.Sample)
		length, known := s.estimate.Length(&s.band)
		require.True(t, known)
		require.Equal(t, int64(want), length)
	}
	a := s.wait(ms)
	require.Equal(t, plan.Parked, a.Outcome)
	require.Equal(t, ms, a.Sample)
}

// A Poll, or another lane, may be the one that sees the end.
func TestWorkThatWasSeenPendingIsNeverImmediate(t *testing.T) {
	for _, text := range []string{"poll+predict", "flag+predict", "bell+predict"} {
		s := newScene(t, text)
		var w predict.Wait
		w.Begin(s.now, predict.Work{Start: s.now}, &s.band, &s.estimate, s.means)
		require.True(t, w.Wake(s.now, false))
		w.Pending(s.now, s.conditions)
		r, _ := w.Done(s.now+int64(ms), &s.estimate)
		require.Equal(t, plan.Parked, r.Outcome, text)
		require.Equal(t, ms, r.Sample, text)
		require.Equal(t, 1, r.Queries, text)
	}
}

func TestAParkWithoutItsMeansStillEndsPromptly(t *testing.T) {
	for _, text := range []string{"flag", "bell"} {
		s := newScene(t, text)
		s.means = predict.Means{}
		a := s.wait(ms)
		require.False(t, a.Armed, text)
		require.Less(t, a.late, 200*us, text)
	}
}

func TestOnlyAWaitWithABellBlamesOne(t *testing.T) {
	for text, want := range map[string]plan.Cause{"poll+predict": plan.Surprise, "flag+predict": plan.Surprise, "bell+predict": plan.SlowBell} {
		s := newScene(t, text).teach(4 * ms)
		var w predict.Wait
		w.Begin(s.now, predict.Work{Start: s.now}, &s.band, &s.estimate, s.means)
		w.Wake(s.now, false)
		step := w.Pending(s.now, s.conditions)
		if step.Arm {
			w.Armed(true)
			step = w.Pending(s.now, s.conditions)
		}
		w.Wake(step.At, s.band.Park != plan.Poll)
		r, _ := w.Done(step.At, &s.estimate)
		require.Equal(t, want, r.Cause, text)
	}
}

// A process may be stopped for as long as its work takes.
func TestTheEndLiesBetweenTwoLooksThatAreADayApart(t *testing.T) {
	s := newScene(t, "auto")
	for range 5 {
		var w predict.Wait
		w.Begin(s.now, predict.Work{Start: s.now, Expect: predict.MaxExpect}, &s.band, &s.estimate, predict.Means{})
		w.Wake(s.now, false)
		w.Pending(s.now, s.conditions)
		done := s.now + predict.MaxExpect + int64(ms)
		_, end := w.Done(done, &s.estimate)
		require.True(t, s.now <= end && end <= done, "it ended after %v", time.Duration(end-s.now))
		s.now = done
	}
}
