package main

import (
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/examples/server/internal/model"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

const copyTime = 10 * time.Microsecond

// virtual returns an engine whose time passes only by advance.
func virtual(t *testing.T, o gpu.Options, flags string) (e *engine, advance func(time.Duration)) {
	c, err := parseFlags(strings.Fields(flags), io.Discard)
	require.NoError(t, err)
	r, err := reactor.NewVirtual(reactor.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close(rig.Context(t))) })
	dev, err := sim.OpenWith(r, 0, o)
	require.NoError(t, err)
	require.NoError(t, sim.DelayWrites(dev, copyTime)) // so that a missing dependency gives wrong tokens
	e, err = newEngine(dev, c)
	require.NoError(t, err)
	return e, func(d time.Duration) { require.NoError(t, r.Advance(d)) }
}

func submit(ctx context.Context, t *testing.T, e *engine, prompt string, count int) <-chan uint32 {
	tokens, err := e.submit(ctx, prompt, count)
	require.NoError(t, err)
	return tokens
}

func TestAWindowGathersOneBatchWhoseRowsChooseItsLengthAndBand(t *testing.T) {
	var reports []plan.Report
	e, advance := virtual(t, gpu.Options{OnReport: func(_ string, r plan.Report) { reports = append(reports, r) }},
		"-window 300us -step-base 1ms -step-row 500us -plan flag;rows>=3:poll")
	long := submit(t.Context(), t, e, "a", 2)
	advance(200 * time.Microsecond)
	submit(t.Context(), t, e, "b", 1)
	advance(99 * time.Microsecond)
	short := submit(t.Context(), t, e, "c", 1)
	assert.Zero(t, e.steps.Load())
	advance(2 * time.Microsecond)
	assert.Positive(t, e.steps.Load())

	advance(time.Second)
	assert.EqualValues(t, 2, e.steps.Load())
	require.Len(t, reports, 2)
	assert.Equal(t, plan.Poll, reports[0].Park)
	assert.InDelta(t, 2500, reports[0].Waited.Microseconds(), 50)
	assert.Equal(t, plan.Flag, reports[1].Park)
	assert.InDelta(t, 1500, reports[1].Waited.Microseconds(), 50)
	assert.Equal(t, model.Next(model.Start("a")), rig.Receive(t, long))
	assert.Equal(t, model.Next(model.Start("c")), rig.Receive(t, short))
	assert.Zero(t, e.inFlight())
}

func TestRequestsSpreadOverStreamsAndQueueInOrder(t *testing.T) {
	e, advance := virtual(t, gpu.Options{}, "-streams 2 -rows 1 -queue 3 -window 0 -step-base 10ms -step-row 0")
	gone, leave := context.WithCancel(t.Context())
	var answers []<-chan uint32
	for i := range 8 {
		ctx := t.Context()
		if i == 4 {
			ctx = gone
		}
		answers = append(answers, submit(ctx, t, e, "p", 1))
	}
	advance(5 * time.Millisecond)
	leave()
	for _, want := range [][]int{{1, 1, 0, 0, 0, 0, 0, 0}, {1, 1, 1, 1, 0, 0, 0, 0}, {1, 1, 1, 1, 0, 1, 1, 0}, {1, 1, 1, 1, 0, 1, 1, 1}} {
		advance(10 * time.Millisecond)
		var served []int
		for _, a := range answers {
			served = append(served, len(a))
		}
		assert.Equal(t, want, served)
	}
	assert.EqualValues(t, 1, e.cancelled.Load())
	assert.Zero(t, e.inFlight())
}

func requireTokens(t *testing.T, answer <-chan uint32, prompt string, count int) {
	t.Helper()
	require.Len(t, answer, count)
	for token := model.Start(prompt); count > 0; count-- {
		token = model.Next(token)
		require.Equal(t, token, <-answer)
	}
}

func TestCopiesLeaveNoGapBetweenSteps(t *testing.T) {
	e, advance := virtual(t, gpu.Options{}, "-streams 1 -window 0 -step-base 1ms -step-row 0")
	counts := map[string]int{"a": 3, "b": 200, "c": 50, "d": 199} // so that rows move up as others end
	answers := map[string]<-chan uint32{}
	for _, prompt := range []string{"a", "b", "c", "d"} {
		answers[prompt] = submit(t.Context(), t, e, prompt, counts[prompt])
	}
	advance(200*time.Millisecond + 50*copyTime) // one copy between two steps would take 200
	for prompt, answer := range answers {
		requireTokens(t, answer, prompt, counts[prompt])
	}
	assert.EqualValues(t, 200, e.steps.Load())
}

func TestARequestJoinsTheStepAfterTheRunningOne(t *testing.T) {
	e, advance := virtual(t, gpu.Options{}, "-streams 1 -window 0 -step-base 10ms -step-row 0")
	long := submit(t.Context(), t, e, "a", 42)
	advance(402 * time.Millisecond)
	early := submit(t.Context(), t, e, "b", 1)
	advance(6 * time.Millisecond)
	assert.Len(t, long, 40)
	assert.EqualValues(t, 42, e.steps.Load(), "the next step is queued before this one is read")

	advance(10 * time.Millisecond) // the last step is running, and none is wanted
	late := submit(t.Context(), t, e, "c", 1)
	advance(0)
	assert.EqualValues(t, 43, e.steps.Load())
	advance(3 * time.Millisecond)
	requireTokens(t, early, "b", 1)
	advance(10 * time.Millisecond)
	requireTokens(t, late, "c", 1)
}

func TestFlags(t *testing.T) {
	c, err := parseFlags([]string{"-mode", " “Sync”\r\n"}, io.Discard)
	require.NoError(t, err)
	assert.Equal(t, modeSync, c.mode)
	assert.Equal(t, "127.0.0.1:8080", c.addr)
	assert.Greater(t, len(c.plan.Bands()), 1)

	for args, cause := range map[string]string{
		"-mode fast":     `-mode is "fast"`,
		"-device hip":    `-device is "hip"`,
		"-streams 17":    "-streams is 17, and must be from 1 to 16",
		"-streams 017":   "-streams is 17",
		"-rows 0":        "-rows is 0",
		"-step-base 1h":  "-step-base is 1h",
		"-window -1ms":   "-window is -1ms",
		"-plan flag:x=1": "-plan",
		"8080":           `"8080" is not a flag`,
	} {
		var said strings.Builder
		_, err := parseFlags(strings.Fields(args), &said)
		assert.ErrorContains(t, err, cause)
		assert.Contains(t, said.String(), cause)
	}
}
