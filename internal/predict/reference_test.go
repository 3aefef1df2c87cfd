package predict_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// The reference cases run twice: on the bare state machine, and through package
// gpu and the simulated device on a virtual reactor.

type reference struct {
	plan      string
	work      time.Duration
	sleep     time.Duration // that the estimate calls for; 0 for no estimate
	overshoot time.Duration
	mute      bool // the word never arrives
}

const margin = 150 * us // predict's default

func (c reference) onMachine(t *testing.T) (plan.Report, time.Duration) {
	s := newScene(t, c.plan)
	if c.sleep > 0 && s.band.Predict.Window > 0 {
		s.teach(c.sleep + margin)
	}
	s.mute, s.overshoot = c.mute, func(time.Duration) time.Duration { return c.overshoot }
	a := s.wait(c.work)
	require.Equal(t, a.queries, a.Queries)
	return a.Report, a.took
}

func (c reference) onDevice(t *testing.T) (plan.Report, time.Duration) {
	b := newBench(t, c.plan)
	if c.sleep > 0 {
		b.onDone(c.sleep + margin)
		require.NoError(t, b.r.Advance(us-b.r.Now().Sub(b.epoch)%us))
	}
	require.NoError(t, sim.Signals(b.dev, func(bool) (time.Duration, bool) { return 0, c.mute }))
	if c.overshoot > 0 { // the loop is held up just before it should wake
		b.holdUp(c.sleep-us, us+c.overshoot)
	}
	if c.work > us && (c.overshoot == 0 || c.work < c.sleep || c.work > c.sleep+c.overshoot+us) {
		b.holdUp(c.work.Truncate(us)-us, us) // so that a store comes before a look at the same instant
	}
	return b.onDone(c.work)
}

// bench is a simulated stream on a virtual reactor, whose driver calls are counted.
type bench struct {
	t       *testing.T
	r       *reactor.Reactor
	epoch   time.Time
	dev     *gpu.Device
	stream  *gpu.Stream
	other   *gpu.Stream
	reports []plan.Report
	calls   map[string]int
}

func newBench(t *testing.T, text string) *bench {
	r, err := reactor.NewVirtual(reactor.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	b := &bench{t: t, r: r, epoch: r.Now(), calls: map[string]int{}}
	t.Cleanup(func() { require.NoError(t, r.Close(context.Background())) })
	b.dev, err = sim.OpenWith(r, 0, gpu.Options{
		Plan:     parsed(t, text),
		OnReport: func(_ string, report plan.Report) { b.reports = append(b.reports, report) },
	})
	require.NoError(t, err)
	b.stream, err = b.dev.NewStream()
	require.NoError(t, err)
	b.other, err = b.dev.NewStream()
	require.NoError(t, err)
	require.NoError(t, sim.Intercept(b.dev, func(call string) error { b.calls[call]++; return nil }))
	return b
}

// holdUp has a callback take so long, while the device goes on.
func (b *bench) holdUp(after, length time.Duration) {
	_, err := b.r.AfterFunc(after, func(err error) {
		if err == nil {
			assert.NoError(b.t, b.r.Advance(length))
			assert.NoError(b.t, sim.Work(b.other, 0)) // any call brings the device up to date
		}
	})
	require.NoError(b.t, err)
}

func (b *bench) mark(work time.Duration) gpu.Mark {
	require.NoError(b.t, sim.Work(b.stream, work))
	m, err := b.stream.Mark()
	require.NoError(b.t, err)
	b.reports = nil
	clear(b.calls)
	return m
}

// await returns a mark's result, and how long that took.
func (b *bench) await(m gpu.Mark) (took time.Duration, result error) {
	began, results := b.r.Now(), 0
	require.NoError(b.t, m.OnDone(func(err error) { took, result = b.r.Now().Sub(began), err; results++ }))
	for results == 0 {
		require.NoError(b.t, b.r.Advance(ms))
		require.Less(b.t, b.r.Now().Sub(began), time.Second, "the wait does not end")
	}
	require.Equal(b.t, 1, results)
	return took, result
}

func (b *bench) onDone(work time.Duration) (plan.Report, time.Duration) {
	took, err := b.await(b.mark(work))
	require.NoError(b.t, err)
	require.Len(b.t, b.reports, 1)
	require.Equal(b.t, b.calls["Query"], b.reports[0].Queries)
	return b.reports[0], took
}

func bothWays(t *testing.T, c reference, check func(t *testing.T, r plan.Report, took time.Duration)) {
	for name, run := range map[string]func(*testing.T) (plan.Report, time.Duration){"machine": c.onMachine, "device": c.onDevice} {
		t.Run(fmt.Sprintf("%s/%+v", name, c), func(t *testing.T) {
			r, took := run(t)
			check(t, r, took)
		})
	}
}

func TestReferenceCases(t *testing.T) {
	const sleep = 800 * us
	for c, want := range map[reference]plan.Report{
		// The work is done already.
		{plan: "poll+predict", sleep: sleep}: {Park: plan.Poll, Outcome: plan.Immediate, Queries: 1, Sampled: true, Exact: true},
		{plan: "flag+predict", sleep: sleep}: {Park: plan.Flag, Outcome: plan.Immediate, Queries: 1, Sampled: true, Exact: true},

		// A query at the start, one on waking, and then one each microsecond or one for the word.
		{plan: "poll+predict", work: ms, sleep: sleep}: {
			Park: plan.Poll, Outcome: plan.Parked, Slept: sleep, Waited: ms, Queries: 202, Sampled: true, Exact: true, Sample: ms,
		},
		{plan: "flag+predict", work: ms, sleep: sleep}: {
			Park: plan.Flag, Outcome: plan.Parked, Slept: sleep, Waited: ms, Queries: 3, Armed: true, Parks: 2, Sampled: true, Exact: true, Sample: ms,
		},

		// The sleep overshoots. The sample is half the prediction of 950 µs.
		{plan: "poll+predict", work: ms, sleep: sleep, overshoot: 400 * us}: {
			Park: plan.Poll, Outcome: plan.Late, Slept: 1200 * us, Waited: 1200 * us, Queries: 2, Sampled: true, Sample: 475 * us,
		},
		{plan: "flag+predict", work: ms, sleep: sleep, overshoot: 400 * us}: {
			Park: plan.Flag, Outcome: plan.Late, Slept: 1200 * us, Waited: 1200 * us, Queries: 2, Armed: true, Sampled: true, Sample: 475 * us,
		},

		// No predict, or no estimate yet.
		{plan: "poll", work: ms, sleep: sleep}: {Park: plan.Poll, Outcome: plan.Parked, Waited: ms, Queries: 1001},
		{plan: "flag", work: ms, sleep: sleep}: {Park: plan.Flag, Outcome: plan.Parked, Waited: ms, Queries: 2, Armed: true, Parks: 10},
		{plan: "poll+predict", work: ms}:       {Park: plan.Poll, Outcome: plan.Parked, Waited: ms, Queries: 1001, Sampled: true, Exact: true, Sample: ms},
		{plan: "flag+predict", work: ms}: {
			Park: plan.Flag, Outcome: plan.Parked, Waited: ms, Queries: 2, Armed: true, Parks: 10, Sampled: true, Exact: true, Sample: ms,
		},

		// The word never arrives.
		{plan: "flag", work: ms, mute: true}: {Park: plan.Flag, Outcome: plan.Parked, Waited: ms, Queries: 2, Backstops: 1, Armed: true, Parks: 10},
	} {
		bothWays(t, c, func(t *testing.T, r plan.Report, took time.Duration) {
			require.LessOrEqual(t, took-c.work, r.Lateness)
			r.Lateness, r.Cause, r.CPU = 0, 0, 0          // these depend on how each of the two spins
			if c.overshoot > 0 && r.Slept == c.sleep-us { // on the device a callback is what holds the loop up
				r.Slept = want.Slept
			}
			require.Equal(t, want, r)
			require.Equal(t, want.Waited, took)
		})
	}
}

func TestABellEndsTheSleepAndItsBackstopCoversForIt(t *testing.T) {
	for mute, want := range map[bool]time.Duration{false: ms, true: 50 * ms} {
		bothWays(t, reference{plan: "bell", work: ms, mute: mute}, func(t *testing.T, r plan.Report, took time.Duration) {
			require.InDelta(t, want, took, float64(us))
			require.InDelta(t, want, r.Slept, float64(us))
			require.True(t, r.Armed)
			require.Equal(t, mute, r.Backstops == 1)
			require.LessOrEqual(t, r.Queries, 3)
		})
	}
}

// block runs a blocking wait, which needs a goroutine beside the clock's.
func (b *bench) block(work time.Duration) plan.Report {
	m, result := b.mark(work), make(chan error, 1)
	go func() { result <- m.Wait(context.Background()) }()
	for b.dev.Stats().PendingWaits == 0 && len(result) == 0 {
		runtime.Gosched()
	}
	require.NoError(b.t, b.r.Advance(max(work-1, 0)))
	require.True(b.t, work == 0 || len(result) == 0, "early")
	require.NoError(b.t, b.r.Advance((work+us-1).Truncate(us)-max(work-1, 0)))
	for len(result) == 0 { // it may set the device's alarm after the clock has stopped
		runtime.Gosched()
		require.NoError(b.t, b.r.Advance(0))
	}
	require.NoError(b.t, <-result)
	require.Len(b.t, b.reports, 1)
	return b.reports[0]
}

func TestBlockIsOneBlockingCall(t *testing.T) {
	want := plan.Report{Park: plan.Block, Outcome: plan.Blocked, Blocks: 1, Waited: ms}
	require.Equal(t, want, predict.Blocked(5, 5+int64(ms)))
	b := newBench(t, "block")
	require.Equal(t, want, b.block(ms))
	require.Equal(t, map[string]int{"SyncEvent": 1}, b.calls)
}

var everyPlan = []string{"auto", "block", "poll", "flag", "bell", "poll+predict", "flag+predict", "bell+predict"}

func TestNoWaitEndsBeforeItsWork(t *testing.T) {
	for _, work := range []time.Duration{0, 10 * us, 170 * us, 999_999, ms, 7 * ms} {
		require.GreaterOrEqual(t, newBench(t, "block").block(work).Waited, work)
		for _, text := range everyPlan {
			for _, sleep := range [][2]time.Duration{{0, 0}, {500 * us, 0}, {3 * ms, 2 * ms}} {
				for _, mute := range []bool{false, true} {
					c := reference{text, work, sleep[0], sleep[1], mute}
					t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
						r, took := c.onDevice(t)
						require.GreaterOrEqual(t, took, work)
						require.Equal(t, took, r.Waited)
						require.LessOrEqual(t, r.Slept, r.Waited)
					})
				}
			}
		}
	}
}

func TestAFailingQueryEndsTheWaitWithTheDevicesError(t *testing.T) {
	cause := errors.New("the query failed")
	for _, text := range everyPlan {
		for _, good := range []int{0, 1} {
			t.Run(fmt.Sprint(text, "/after ", good), func(t *testing.T) {
				b := newBench(t, text)
				b.onDone(950 * us)
				m := b.mark(ms)
				require.NoError(t, sim.Intercept(b.dev, func(call string) error {
					if b.calls[call]++; call == "Query" && b.calls[call] > good {
						return cause
					}
					return nil
				}))
				_, err := b.await(m)
				require.ErrorIs(t, err, cause)
				require.ErrorIs(t, err, gpuring.ErrDeviceLost)
				require.Equal(t, b.dev.Err(), err)
				require.Empty(t, b.reports)
			})
		}
	}
}

func TestAWaitLeavesNoTimerBehind(t *testing.T) {
	for _, text := range everyPlan {
		t.Run(text, func(t *testing.T) {
			b := newBench(t, text)
			// With no estimate; with one; and with the work done before the sleep is.
			for _, work := range []time.Duration{20 * ms, 20 * ms, ms} {
				m := b.mark(work)
				require.NoError(t, m.OnDone(func(err error) { assert.NoError(t, err) }))
				require.NoError(t, b.r.Advance(work))
				done, err := m.Poll()
				require.True(t, done)
				require.NoError(t, err)
				require.NoError(t, b.r.Advance(10*us))

				turns := b.r.Stats().Turns
				require.NoError(t, b.r.Advance(200*ms))
				require.Equal(t, turns+1, b.r.Stats().Turns, "Advance itself takes one turn")
				require.NoError(t, b.r.Advance(time.Second)) // the watchdog's last tick
			}
			require.Zero(t, b.r.Stats().Timers)
		})
	}
}
