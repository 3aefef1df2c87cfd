package predict_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/plan"
)

const (
	us = time.Microsecond
	ms = time.Millisecond
)

// scene drives the state machine as a lane does, on a clock of its own, on which
// a query takes no time and a look that follows at once comes 1 µs later.
type scene struct {
	t          *testing.T
	band       plan.Band
	estimate   predict.Estimate
	means      predict.Means
	conditions predict.Conditions
	mute       bool                                    // no word arrives and no bell rings
	overshoot  func(sleep time.Duration) time.Duration // or nil
	now        int64
}

// account is a wait as its thread saw it.
type account struct {
	plan.Report
	took    time.Duration
	late    time.Duration
	spun    time.Duration
	sleeps  []time.Duration // as asked for
	queries int
}

func parsed(t testing.TB, text string) plan.Plan {
	p, err := plan.Parse(text)
	require.NoError(t, err)
	return p
}

func newScene(t *testing.T, text string) *scene {
	return &scene{
		t: t, band: parsed(t, text).Bands()[0], now: int64(time.Second),
		means: predict.Means{Word: true, Bell: true}, conditions: predict.Conditions{Streams: 1, MaySpin: true},
	}
}

// teach gives a predicting plan these samples, as waits that never slept do.
func (s *scene) teach(samples ...time.Duration) *scene {
	band := s.band
	s.band.Park, s.band.Predict.MinSleep = plan.Poll, time.Hour
	for _, sample := range samples {
		require.Equal(s.t, sample, s.wait(sample).Sample)
	}
	s.band = band
	return s
}

// wait runs one wait, for work that starts with it.
func (s *scene) wait(work time.Duration) (a account) {
	var w predict.Wait
	began, end := s.now, s.now+int64(work)
	w.Begin(began, predict.Work{Start: began}, &s.band, &s.estimate, s.means)
	belled, signalled := false, false
	for range 1_000_000 {
		if w.Wake(s.now, signalled) {
			if a.queries++; s.now >= end {
				a.Report, _ = w.Done(s.now, &s.estimate)
				a.took, a.late = time.Duration(s.now-began), time.Duration(s.now-end)
				return a
			}
		}
		step := w.Pending(s.now, s.conditions)
		next := max(step.At, s.now+int64(us))
		if signalled = !s.mute && (step.Watch || belled) && next >= end; signalled {
			next = max(end, s.now)
		}
		switch {
		case step.Arm:
			w.Armed(true)
			belled, next = true, s.now
		case step.Watch || step.At <= s.now:
			a.spun += time.Duration(next - s.now)
		default:
			sleep := time.Duration(step.At - s.now)
			a.sleeps = append(a.sleeps, sleep)
			if s.overshoot != nil {
				next += int64(s.overshoot(sleep))
			}
		}
		s.now = next
	}
	s.t.Fatalf("a wait for %v of work does not end", work)
	return a
}
