package predict_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
)

// These bounds are far from what auto reaches, so that its constants can be
// tuned. They fail when a mechanism is lost.

// newHost is auto on a host whose timers are late, and more so after long sleeps.
func newHost(t *testing.T) *scene {
	s, random := newScene(t, "auto"), rand.New(rand.NewPCG(1, 2))
	s.conditions.Lateness = new(predict.Lateness)
	s.overshoot = func(sleep time.Duration) time.Duration {
		usual := min(6*us+sleep/20, 60*us)
		late := usual/2 + time.Duration(random.Int64N(int64(usual)))
		s.conditions.Lateness.Observe(int64(sleep), int64(late))
		return late
	}
	return s
}

type mean struct {
	late, spun time.Duration
	wakeups    float64
}

func (s *scene) repeat(n int, work func() time.Duration) (m mean) {
	for range n {
		a := s.wait(work())
		m.late, m.spun, m.wakeups = m.late+a.late, m.spun+a.spun, m.wakeups+float64(len(a.sleeps))
	}
	return mean{m.late / time.Duration(n), m.spun / time.Duration(n), m.wakeups / float64(n)}
}

func always(work time.Duration) func() time.Duration { return func() time.Duration { return work } }

func TestAutoIsPromptAndMostlyAsleepOnSteadyWork(t *testing.T) {
	for _, work := range []time.Duration{200 * us, 500 * us, 2 * ms, 5 * ms, 12 * ms} {
		s := newHost(t)
		s.repeat(100, always(work))
		m := s.repeat(300, always(work))
		t.Logf("%v: %+v", work, m)
		require.Less(t, m.late, 5*us+work/200)
		require.Less(t, m.spun, 50*us+work/10)
		if work < 2500*us { // shallow naps all the way
			require.Less(t, m.wakeups, 4+float64(work/(120*us)))
		} else {
			require.Less(t, m.wakeups, 12.0)
		}
	}
}

func TestAShortStepSleepsButBearsALateTimer(t *testing.T) {
	s, sleeps := newHost(t), 0
	usual := s.overshoot
	s.repeat(100, always(60*us))
	s.overshoot = func(sleep time.Duration) time.Duration {
		if sleeps++; sleeps%20 == 0 {
			return 25 * us
		}
		return usual(sleep)
	}
	for range 100 {
		a := s.wait(60 * us)
		require.Less(t, a.late, 3*us)
		require.NotEmpty(t, a.sleeps)
	}
}

func TestAutoNapsThroughWorkOfAnyLength(t *testing.T) {
	s, random := newHost(t), rand.New(rand.NewPCG(3, 4))
	m := s.repeat(500, func() time.Duration { return 200*us + time.Duration(random.Int64N(int64(4800*us))) })
	t.Logf("%+v", m)
	require.Less(t, m.late, 250*us)
	require.Less(t, m.spun, 250*us)
	require.Less(t, m.wakeups, 200.0)
}

func TestAutoFollowsWorkThatChanges(t *testing.T) {
	for _, c := range []struct{ from, to, first time.Duration }{
		{5 * ms, 500 * us, 4 * ms},
		{500 * ms, 500 * us, 20 * ms},
		{500 * us, 5 * ms, ms},
	} {
		for _, bell := range []bool{false, true} {
			s := newHost(t)
			s.means.Bell = bell
			s.repeat(50, always(c.from))
			require.Less(t, s.wait(c.to).late, c.first, "%+v", c)
			s.repeat(8, always(c.to))
			soon := s.repeat(10, always(c.to))
			t.Logf("%+v: %+v", c, soon)
			require.Less(t, soon.late, c.to/5, "%+v", c)
			s.repeat(30, always(c.to))
			require.Less(t, s.repeat(50, always(c.to)).late, c.to/25, "%+v", c)
		}
	}
}

func TestAutoWakesSeldomInALongWait(t *testing.T) {
	for _, c := range []struct {
		bell, mute bool
		late       time.Duration
		perSecond  int
	}{
		{bell: true, late: ms, perSecond: 50},
		{bell: true, mute: true, late: 200 * ms, perSecond: 50},
		{late: 11 * ms, perSecond: 600},
	} {
		s := newHost(t)
		s.means.Bell, s.mute = c.bell, c.mute
		for range 3 { // with no estimate, and then with one
			a := s.wait(20 * time.Second)
			t.Logf("%+v: %v late, %d wake-ups", c, a.late, len(a.sleeps))
			require.Equal(t, c.bell, a.Armed)
			require.Less(t, a.late, c.late)
			require.Less(t, len(a.sleeps), 20*c.perSecond)
			require.Less(t, a.spun, ms)
		}
	}
}

// The last look of such a wait may be 80 ms old, but the bell is not that late.
func TestAWaitThatIsLeftToABellMeetsAnObjectiveThatAllowsForOne(t *testing.T) {
	for _, busy := range []time.Duration{0, 100 * ms} {
		s, random := newScene(t, "auto:late_us=2000"), rand.New(rand.NewPCG(1, 1))
		s.overshoot = func(time.Duration) time.Duration { return busy }
		unmet := false
		for range 60 {
			a := s.wait(200*ms + time.Duration(random.Int64N(int64(400*ms))))
			require.True(t, a.Armed)
			require.LessOrEqual(t, a.late, busy+us)
			_, now := s.estimate.Review(&s.band)
			unmet = unmet || now
		}
		require.Equal(t, busy > 0, unmet)
	}
}

func TestAWaitOfUnknownLengthIsUnderAMillisecondLateWithNoBell(t *testing.T) {
	for work := 100 * ms; work < 2*time.Second; work += 171*ms + 130*us {
		s := newHost(t)
		s.means.Bell = false
		require.Less(t, s.wait(work).late, ms, work)
	}
}

func TestEveryWaitEndsAndNoneSpinsWithoutACoreToSpare(t *testing.T) {
	for _, text := range everyPlan {
		t.Run(text, func(t *testing.T) {
			s, random := newHost(t), rand.New(rand.NewPCG(5, 6))
			s.band = parsed(t, text).Bands()[0]
			var work time.Duration
			for i := range 1500 {
				if i%25 == 0 {
					work = time.Duration(random.Int64N(int64(us) << random.IntN(15)))
					s.means = predict.Means{Word: random.IntN(2) == 0, Bell: random.IntN(2) == 0}
					s.conditions.Streams, s.conditions.Fed = 1<<random.IntN(8), random.IntN(3) == 0
					s.conditions.MaySpin, s.mute = random.IntN(2) == 0, random.IntN(4) == 0
				}
				a := s.wait(work)
				if a.Waited != a.took || a.late > 200*ms || a.Sample < 0 || a.Sample > a.took || !s.conditions.MaySpin && a.spun > 0 {
					t.Fatalf("wait %d, for %v under %+v: %+v", i, work, s.conditions, a)
				}
			}
		})
	}
}
