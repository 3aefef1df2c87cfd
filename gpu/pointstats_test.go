package gpu_test

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// paced is one simulated stream on virtual time.
type paced struct {
	t        *testing.T
	r        *reactor.Reactor
	dev      *gpu.Device
	s        *gpu.Stream
	last     plan.Report
	warnings []error
}

func newPaced(t *testing.T, text string) *paced {
	p := &paced{t: t}
	var err error
	p.r, err = reactor.NewVirtual(reactor.Options{
		Logger: slog.New(slog.DiscardHandler), SlowCallback: time.Hour,
		OnWarning: func(err error) { p.warnings = append(p.warnings, err) },
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.r.Close(context.Background())) })
	p.dev, err = sim.OpenWith(p.r, 0, gpu.Options{Plan: plan.MustParse(text), OnReport: func(_ string, r plan.Report) { p.last = r }})
	require.NoError(t, err)
	p.s, err = p.dev.NewStream()
	require.NoError(t, err)
	return p
}

// step runs work with host work beside it, and returns how late its end was seen.
func (p *paced) step(work, hostWork time.Duration, options ...gpu.MarkOption) time.Duration {
	late, end := time.Duration(-1), p.r.Now().Add(work)
	require.NoError(p.t, sim.Work(p.s, work))
	require.NoError(p.t, p.r.Advance(hostWork))
	m, err := p.s.Mark(options...)
	require.NoError(p.t, err)
	require.NoError(p.t, m.OnDone(func(error) { late = p.r.Now().Sub(end) }))
	for require.NoError(p.t, p.r.Advance(work-hostWork)); late < 0; {
		require.NoError(p.t, p.r.Advance(100*time.Microsecond))
	}
	return late
}

func TestShortStepsAreLearntAgainAfterLongOnes(t *testing.T) {
	p := newPaced(t, "auto")
	for i := range time.Duration(16) {
		p.step((40+5*i)*time.Millisecond, 0)
	}
	for range 50 {
		p.step(1300*time.Microsecond, 0)
	}
	require.Less(t, p.step(1300*time.Microsecond, 0), 5*time.Microsecond)
}

func TestRowsAndExpectReachTheRule(t *testing.T) {
	for name, tell := range map[string]func(rows int, work time.Duration) gpu.MarkOption{
		"Rows":   func(rows int, _ time.Duration) gpu.MarkOption { return gpu.Rows(rows) },
		"Expect": func(_ int, work time.Duration) gpu.MarkOption { return gpu.Expect(work) },
	} {
		p, random := newPaced(t, "auto"), rand.New(rand.NewPCG(1, 1))
		var late time.Duration
		for i := range 140 {
			rows := 1 + random.IntN(3000)
			work := time.Millisecond + time.Duration(rows)*time.Microsecond
			if l := p.step(work, time.Duration(random.IntN(500))*time.Microsecond, tell(rows, work)); i >= 100 {
				late += l
			}
		}
		require.Less(t, late/40, 5*time.Microsecond, name)
	}
}

func TestExpectIsCheckedAndAllocatesNothing(t *testing.T) {
	p := newPaced(t, "auto")
	for _, bad := range []time.Duration{-1, 25 * time.Hour} {
		_, err := p.s.Mark(gpu.Expect(bad))
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, bad.String())
	}
	n := 1000
	require.Zero(t, allocs.Warm(100, func() {
		n++
		if _, err := p.s.Mark(gpu.Expect(n), gpu.Rows(n)); err != nil {
			t.Error(err)
		}
	}))
}

func TestPointStatsAddUpTheReportsAndNameTheCause(t *testing.T) {
	p := newPaced(t, "auto")
	decode, want := p.dev.Point("decode"), gpu.PointStats{Name: "decode"}
	p.dev.Point("unused")
	run := func(point *gpu.Point, work time.Duration) plan.Cause {
		require.LessOrEqual(t, p.step(work, 0, point), p.last.Lateness)
		want.Waits, want.CPU, want.Lateness.Sum = want.Waits+1, want.CPU+p.last.CPU, want.Lateness.Sum+p.last.Lateness
		return p.last.Cause
	}
	for range 200 {
		run(decode, 2*time.Millisecond)
	}
	before := p.dev.PointStats()[1]
	require.LessOrEqual(t, before.Lateness.Quantile(0.9), 10*time.Microsecond)

	require.Equal(t, plan.Surprise, run(decode, 700*time.Microsecond))
	_, err := p.r.AfterFunc(1900*time.Microsecond, func(error) { assert.NoError(t, p.r.Advance(3*time.Millisecond)) })
	require.NoError(t, err)
	require.Equal(t, plan.BusyLoop, run(decode, 2*time.Millisecond))
	require.Equal(t, plan.SlowBell, run(decode.WithPlan(plan.MustParse("bell")), 2*time.Millisecond))
	require.NoError(t, p.s.Sync(t.Context()))

	all := p.dev.PointStats()
	require.Len(t, all, 2)
	require.Equal(t, gpu.PointStats{Waits: 1, Lateness: gpu.Lateness{Counts: [20]uint64{1}}}, all[0])
	want.Lateness.Counts, want.Surprises, want.BusyLoops, want.Bells = all[1].Lateness.Counts, before.Surprises+1, 1, 1
	require.Equal(t, want, all[1])
	require.Equal(t, 5*time.Millisecond, all[1].Lateness.Quantile(1))
	require.Equal(t, want.Waits+1, p.dev.Stats().Waiting.Waits)
}

func TestAnObjectiveThatIsOutOfReachGivesOneWarning(t *testing.T) {
	p := newPaced(t, "auto:late_us=50")
	for range 100 {
		p.step(time.Millisecond, 0)
	}
	require.Empty(t, p.warnings)
	for range 100 {
		_, err := p.r.AfterFunc(900*time.Microsecond, func(error) { assert.NoError(t, p.r.Advance(400*time.Microsecond)) })
		require.NoError(t, err)
		p.step(time.Millisecond, 0, p.dev.Point("decode"))
	}
	require.Len(t, p.warnings, 1)
	require.ErrorIs(t, p.warnings[0], gpuring.ErrPlan)
	require.Regexp(t, `late_us=50 \(.* about [34]\d\d µs\).* point "decode"`, p.warnings[0].Error())
}
