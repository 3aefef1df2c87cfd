package dispatch_test

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func span(first, count int) dispatch.Range { return dispatch.Range{First: first, Count: count} }

// busy is one node of kernels that run for those lengths.
func (b *bench) busy(lengths ...time.Duration) dispatch.Submission {
	k := b.Kernel(kernels.Busy)
	return dispatch.Submission{Participants: 1, Nodes: []dispatch.Node{node("busy", func(e *dispatch.Encoder) {
		for _, length := range lengths {
			e.Launch(k, gpu.Shape{}, uint64(length), 0, 0)
		}
	})}}
}

func (b *bench) timing(r dispatch.Result) dispatch.Timing {
	b.t.Helper()
	timing, err := r.Timing(b.ctx)
	require.NoError(b.t, err)
	return timing
}

// layout is the spans without their times.
func layout(t dispatch.Timing) []dispatch.Span {
	spans := slices.Clone(t.Spans)
	for i := range spans {
		spans[i].Time = 0
	}
	return spans
}

func TestCommandsAreAttributedToNodesAndParticipants(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Blend)
		sub.Timed = true
		sub.Nodes = append(sub.Nodes, node("cache", func(e *dispatch.Encoder) {
			e.Attribute(dispatch.Initialisation, span(2, 1))
			e.Fill(b.scratch, 0)
			e.Attribute(dispatch.Compute, span(1, 3))
			e.Copy(b.scratch, b.in)
		}))
		sub.Nodes[1].Participants = span(1, 3)
		commands := []dispatch.Attribution{
			{}, {},
			{Node: kernels.Blend, Whole: span(0, 4), Participants: span(0, 4)},
			{Node: "cache", Whole: span(1, 3), Participants: span(2, 1), Phase: dispatch.Initialisation},
			{Node: "cache", Whole: span(1, 3), Participants: span(1, 3)},
		}
		gap := dispatch.Span{Commands: span(0, 2), Unavailable: true}

		r := b.submit(sub)
		eager := b.timing(r)
		require.Equal(t, commands, eager.Commands)
		require.Equal(t, []dispatch.Span{gap, {Commands: span(2, 1)}, {Commands: span(3, 1)}, {Commands: span(4, 1)}}, layout(eager))
		require.Empty(t, eager.Captured)

		b.capture(sub)
		replay := b.timing(b.submit(sub))
		require.Equal(t, commands, replay.Commands)
		require.Equal(t, []dispatch.Span{gap, {Commands: span(2, 3)}}, layout(replay))
		require.Equal(t, commands[2:], replay.Captured)

		clear(b.timing(r).Spans)
		require.Equal(t, eager, b.timing(r), "a timing is the caller's own, and outlives the reuse of its events")

		sub.Nodes = nil
		require.Equal(t, []dispatch.Span{gap}, b.timing(b.submit(sub)).Spans)
		sub.Timed = false
		_, err := b.submit(sub).Timing(b.ctx)
		require.Equal(t, gpuring.ErrInvalid, gpuring.CodeOf(err))
	})
}

// A gate keeps the host's delays out of the spans. Only the stand-ins, whose
// kernels are host threads, have no upper bound.
func TestDeviceTimesAreWithinFivePercentOfKnownKernels(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		rounds := 3
		if b.Kind.Real() {
			rounds = 100
		}
		sub := b.busy(slices.Repeat([]time.Duration{time.Millisecond}, 4)...)
		sub.Timed = true
		b.capture(sub)
		for name, policy := range map[string]dispatch.Policy{"eager": dispatch.Eager, "replayed": dispatch.Replay} {
			sub.Policy = policy
			b.timing(b.submit(sub))
			var ratios []float64
			for range rounds {
				open := b.Gate(b.s)
				r := b.submit(sub)
				open()
				for _, s := range b.timing(r).Spans {
					ratios = append(ratios, s.Time.Seconds()*1e3/float64(s.Commands.Count))
				}
			}
			slices.Sort(ratios)
			least, most := ratios[0], ratios[len(ratios)-1]
			t.Logf("%s: %d spans, measured over known length: least %.4f, median %.4f, most %.4f", name, len(ratios), least, ratios[len(ratios)/2], most)
			if least < 0.95 || most > 1.05 && b.Control == nil {
				t.Errorf("%s: a span is more than 5%% off", name)
			}
		}
	})
}

func TestEachSpanHasItsOwnCommandsTime(t *testing.T) {
	b := newBench(t, rig.Sim, rig.Config{}, dispatch.Options{})
	open := b.Gate(b.s)
	lengths := [][]time.Duration{{300_000, 100_000}, {50_000, 200_000, 70_000}}
	var results []dispatch.Result
	for _, batch := range lengths {
		sub := b.busy(batch...)
		sub.Timed = true
		results = append(results, b.submit(sub))
	}
	open()
	for i, r := range slices.Backward(results) {
		var got []time.Duration
		for _, s := range b.timing(r).Spans {
			got = append(got, s.Time)
		}
		require.Equal(t, lengths[i], got)
	}
}

func TestTimingEventsAreReusedThoughNobodyAsks(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.busy(10_000, 10_000)
		sub.Timed = true
		first, _ := b.run(sub)
		for range 20 {
			b.run(sub)
		}
		require.Equal(t, 3, b.TimingEvents())
		require.Positive(t, b.timing(first).Spans[1].Time)

		b.failNext("Launch", outOfMemory)
		_, err := b.Submit(sub)
		require.Error(t, err)
		b.run(sub)
		require.Equal(t, 3, b.TimingEvents())
	})
}

func TestAFailureToReadATime(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.busy(10_000, 10_000)
		sub.Timed = true
		b.failNext("Elapsed", outOfMemory)
		require.Equal(t, []dispatch.Span{{Commands: span(0, 1), Unavailable: true}, {Commands: span(1, 1)}}, layout(b.timing(b.submit(sub))))

		b.failNext("Elapsed", illegalAddress)
		_, err := b.submit(sub).Timing(b.ctx)
		require.ErrorIs(t, as[*dispatch.SubmittedError](t, err, gpuring.ErrSubmitted), gpuring.ErrDeviceLost)
	})
}

func TestCloseKeepsOnlyTheTimesOfFinishedWork(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.busy(10_000)
		sub.Timed = true
		finished := b.submit(sub)
		open := b.Gate(b.s)
		running := b.submit(sub)
		require.NoError(t, finished.Wait(b.ctx))
		require.NoError(t, b.Close())
		open()
		require.Positive(t, b.timing(finished).Spans[0].Time)
		require.NoError(t, running.Wait(b.ctx))
		_, err := running.Timing(b.ctx)
		require.ErrorIs(t, as[*dispatch.SubmittedError](t, err, gpuring.ErrSubmitted), gpuring.ErrClosed)
	})
}

type clockless struct{ driver.Driver }

func (c clockless) Info() driver.Info {
	info := c.Driver.Info()
	info.Timing = false
	return info
}

func TestADeviceWithoutTimingGivesUnavailableSpans(t *testing.T) {
	r := rig.New(t, rig.Sim, rig.Config{})
	dev, err := core.NewDevice(r.Reactor, clockless{simdriver.New(1, nil)}, gpu.Options{})
	require.NoError(t, err)
	r.Device = dev
	d, err := dispatch.New(r.Stream(), dispatch.Options{})
	require.NoError(t, err)
	buffer, _ := r.Words(1)
	result, err := d.Submit(dispatch.Submission{
		Participants: 1, Timed: true, Nodes: []dispatch.Node{node("fill", func(e *dispatch.Encoder) { e.Fill(buffer, 1) })},
	})
	require.NoError(t, err)
	timing, err := result.Timing(rig.Context(t))
	require.NoError(t, err)
	require.Equal(t, []dispatch.Span{{Commands: span(0, 1), Unavailable: true}}, timing.Spans)
}

func TestValidate(t *testing.T) {
	type timing = dispatch.Timing
	good := func() timing {
		start := dispatch.Attribution{Node: "a", Whole: span(0, 4), Participants: span(1, 2), Phase: dispatch.Initialisation}
		a := dispatch.Attribution{Node: "a", Whole: span(0, 4), Participants: span(0, 4)}
		b := dispatch.Attribution{Node: "b", Whole: span(2, 2), Participants: span(2, 2)}
		return timing{
			Participants: 4,
			Commands:     []dispatch.Attribution{start, a, {}, b},
			Spans:        []dispatch.Span{{Commands: span(0, 2), Time: 5}, {Commands: span(2, 1), Unavailable: true}, {Commands: span(3, 1), Time: 7}},
			Captured:     []dispatch.Attribution{start, a, b},
		}
	}
	for name, c := range map[string]struct {
		change func(*timing)
		want   string
	}{
		"an unavailable span in a gap": {func(*timing) {}, ""},
		"a gap with no span":           {func(t *timing) { t.Spans = slices.Delete(t.Spans, 1, 2) }, ""},
		"nothing measured":             {func(t *timing) { t.Spans = []dispatch.Span{{Commands: span(0, 4), Unavailable: true}} }, ""},
		"no replay":                    {func(t *timing) { t.Captured = nil }, ""},

		"a node past the batch":      {func(t *timing) { t.Participants = 3 }, "batch of 3"},
		"a negative batch":           {func(t *timing) { t.Participants = math.MinInt }, "batch of"},
		"a command past its node":    {func(t *timing) { t.Commands[0].Participants = span(3, 2) }, "no part of the node's"},
		"no participants":            {func(t *timing) { t.Commands[0].Participants.Count = 0 }, "no part of the node's"},
		"computing for a part":       {func(t *timing) { t.Commands[0].Phase = dispatch.Compute }, "initialisation alone"},
		"no name":                    {func(t *timing) { t.Commands[1].Node = "" }, "no node"},
		"another program":            {func(t *timing) { t.Captured[2].Node = "c" }, "captured"},
		"a shorter program":          {func(t *timing) { t.Captured = t.Captured[:2] }, "captured"},
		"a first command left out":   {func(t *timing) { t.Spans[0].Commands = span(1, 1) }, "command 0 of node \"a\" has no span"},
		"a last command left out":    {func(t *timing) { t.Spans = t.Spans[:2] }, "command 3 of node \"b\" has no span"},
		"a measured gap":             {func(t *timing) { t.Spans[1].Unavailable = false }, "command of no node"},
		"measured across a gap":      {func(t *timing) { t.Spans = []dispatch.Span{{Commands: span(0, 4), Time: 1}} }, "command of no node"},
		"overlapping spans":          {func(t *timing) { t.Spans[1].Commands = span(1, 2) }, "span 1 has commands"},
		"a span past the end":        {func(t *timing) { t.Spans[2].Commands.Count = math.MaxInt }, "span 2 has commands"},
		"a negative time":            {func(t *timing) { t.Spans[0].Time = -1 }, "time of -1ns"},
		"a time that is unavailable": {func(t *timing) { t.Spans[1].Time = 1 }, "time of 1ns"},
	} {
		got := good()
		c.change(&got)
		if err := got.Validate(); c.want == "" {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, c.want, name)
			require.Equal(t, gpuring.ErrInvalid, gpuring.CodeOf(err), name)
		}
	}
}
