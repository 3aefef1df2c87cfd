package predict_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/workload"
)

// crowd is busy processes on the waiter's core, under a fair scheduler. Each is owed
// the CPU time that the waiter takes. If the waiter wakes in debt, each gets a turn first.
type crowd struct {
	busy   int
	repaid bool // a sleep pays off debt, as when Linux has one rival to run
	debt   time.Duration
}

const turn = 3 * ms

func (c *crowd) use(cpu time.Duration) { c.debt += cpu * time.Duration(c.busy) }

// wake returns how long the waiter queues after a sleep.
func (c *crowd) wake(slept time.Duration) time.Duration {
	if c.repaid && c.debt > 0 {
		c.debt = max(c.debt-slept, 0)
	}
	if c.debt <= 0 || c.busy == 0 {
		return 0
	}
	queued := turn * time.Duration(c.busy)
	c.debt -= queued
	return queued
}

func withHostWork(n int, before, length time.Duration) []workload.Step {
	return slices.Repeat([]workload.Step{{Before: before, Length: length}}, n)
}

func TestBesideBusyProcessesAWaitWakesSeldomAndLosesLittle(t *testing.T) {
	for _, c := range []struct {
		crowd crowd
		steps []workload.Step
		speed float64
	}{
		{crowd{busy: 3}, steady(1500, 2*ms), 0.955},
		{crowd{busy: 3}, steady(1500, ms), 0.94},
		{crowd{busy: 1, repaid: true}, withHostWork(1500, 400*us, 1100*us), 0.95},
	} {
		h := newVirtualHost(t, "auto")
		free := h.run(c.steps)
		h.crowd = c.crowd
		h.run(c.steps[:500])
		before := h.sleeps
		o := h.run(c.steps)
		sleeps := float64(h.sleeps-before) / float64(len(c.steps))
		t.Logf("%+v: %v, %.1f sleeps a wait", c.crowd, o, sleeps)
		assert.Greater(t, o.speed, c.speed, "%+v", c.crowd)
		assert.Less(t, sleeps, 4.0, "%+v", c.crowd)

		h.crowd = crowd{}
		h.run(c.steps)
		assert.Greater(t, h.run(c.steps).speed, free.speed-0.001, "once they have gone")
	}
}

func TestTheQueueForACoreIsMetWhileTheGPUIsBusy(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.crowd.busy = 3
	h.run(steady(500, 2*ms))
	queued := slices.DeleteFunc(h.run(steady(2000, 2*ms)).late, func(late time.Duration) bool { return late < ms })
	slices.Sort(queued)
	require.Less(t, queued[len(queued)/3], 3*turn-ms, "hardly any turn of the others began early in a wait")
}

func TestAProcessThatWasStoppedGoesOnAsBefore(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.run(steady(100, 2*ms))
	h.observe(int64(100*us), int64(time.Minute), int64(napCost))
	require.Greater(t, h.run(steady(200, 2*ms)).speed, 0.999)
}

// A quota stops a thread whose core then idles, so a deep sleep would slow its work and use more of the quota.
func TestAQuotaIsNotTakenForABusyCore(t *testing.T) {
	h := newVirtualHost(t, "auto")
	var cpu float64
	for range 50 {
		cpu += h.run(withHostWork(50, 400*us, 1100*us)).cores / 50
		h.observe(int64(100*us), int64(25*ms), int64(napCost))
	}
	require.Less(t, cpu, 1.1*newVirtualHost(t, "auto").run(withHostWork(500, 400*us, 1100*us)).cores)
}

func TestTimersThatAreAlwaysLateAreAllowedFor(t *testing.T) {
	h := newVirtualHost(t, "auto")
	h.slowTimers = 150 * us
	h.run(steady(1000, 2*ms))
	require.Greater(t, h.run(steady(200, 2*ms)).speed, 0.997)
}

func TestASleepIsSplitOnlyWhereNapsAreCheaper(t *testing.T) {
	for sleep, want := range map[time.Duration]time.Duration{180 * us: 180 * us, 200 * us: 100 * us, 510 * us: 170 * us, ms: ms} {
		require.Equal(t, want, time.Duration(predict.Nap(int64(sleep))))
	}
}
