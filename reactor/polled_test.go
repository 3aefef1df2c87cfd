package reactor_test

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/reactor"
)

func neverDone() (bool, error) { return false, nil }

func TestPolledSchedules(t *testing.T) {
	const us, ms = time.Microsecond, time.Millisecond
	for name, c := range map[string]struct {
		every, expected time.Duration
		checks          []time.Duration
	}{
		"default":  {0, 0, []time.Duration{0, 20 * us, 40 * us}},
		"every":    {3 * ms, 0, []time.Duration{0, 3 * ms, 6 * ms}},
		"expected": {0, 25 * ms, []time.Duration{0, 10 * ms, 20 * ms, 25 * ms, 25*ms + 20*us}},
		"both":     {ms, 5 * ms, []time.Duration{0, 5 * ms, 6 * ms}},
	} {
		t.Run(name, func(t *testing.T) {
			r := sourceReactor(t, "virtual")
			start, schedule := r.Now(), reactor.Schedule{Every: c.every}
			if c.expected != 0 {
				schedule.Expected = start.Add(c.expected)
			}
			var checks []time.Duration
			op := r.Polled(func() (bool, error) {
				checks = append(checks, r.Now().Sub(start))
				return len(checks) == len(c.checks), nil
			}, schedule)
			at, known := op.Predicted()
			require.Equal(t, c.expected != 0, known)
			require.True(t, at.Equal(schedule.Expected))
			first, second := op.Chan(), op.Chan()
			require.NoError(t, r.Advance(time.Second))
			require.Equal(t, c.checks, checks)
			require.NoError(t, errors.Join(resultOf(t, first), resultOf(t, second)))
			require.EqualValues(t, 2, r.Stats().Waits.Polled)
		})
	}
}

func TestPollAsksForOneCheck(t *testing.T) {
	r, checks := sourceReactor(t, "virtual"), 0
	op := r.Polled(func() (bool, error) { checks++; return checks == 2, nil }, reactor.Schedule{})
	for want := 1; want <= 2; want++ {
		requirePending(t, op)
		require.NoError(t, r.Advance(time.Second))
		require.Equal(t, want, checks)
	}
	requireEnded(t, op, nil)
}

func TestPolledResults(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		failure, checks := errors.New("the job failed"), 0
		cases := []struct {
			check func() (bool, error)
			want  error
		}{
			{func() (bool, error) { panic("a bug") }, gpuring.ErrPanic},
			{func() (bool, error) { runtime.Goexit(); return true, nil }, gpuring.ErrPanic},
			{func() (bool, error) { return false, failure }, failure},
			{func() (bool, error) { checks++; return checks == 5 && loop.Of(r).OnLoop(), nil }, nil},
			{nil, gpuring.ErrInvalid},
		}
		// Subscribed by one callback, they are all checked in one turn.
		results := make(chan (<-chan error), len(cases))
		require.NoError(t, r.Post(func() {
			for _, c := range cases {
				results <- r.Polled(c.check, reactor.Schedule{}).Chan()
			}
		}))
		for _, c := range cases {
			require.ErrorIs(t, resultOf(t, <-results), c.want)
		}
		require.EqualValues(t, 2, r.Stats().Panics)
		requireEnded(t, r.Polled(neverDone, reactor.Schedule{Every: -1}), gpuring.ErrInvalid)
	})
}
