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

// virtual returns an engine whose time passes only by advance.
func virtual(t *testing.T, o gpu.Options, flags string) (e *engine, advance func(time.Duration)) {
	c, err := parseFlags(strings.Fields(flags), io.Discard)
	require.NoError(t, err)
	r, err := reactor.NewVirtual(reactor.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, r.Close(rig.Context(t))) })
	dev, err := sim.OpenWith(r, 0, o)
	require.NoError(t, err)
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
	assert.EqualValues(t, 1, e.steps.Load())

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
	e, advance := virtual(t, gpu.Options{}, "-streams 2 -rows 2 -queue 2 -window 0 -step-base 10ms -step-row 0")
	gone, leave := context.WithCancel(t.Context())
	var answers []<-chan uint32
	for i := range 8 {
		ctx := t.Context()
		if i == 4 {
			ctx = gone
		}
		answers = append(answers, submit(ctx, t, e, "p", 1))
	}
	served := func() (tokens []int) {
		for _, a := range answers {
			tokens = append(tokens, len(a))
		}
		return tokens
	}
	advance(5 * time.Millisecond)
	leave()
	advance(10 * time.Millisecond)
	assert.Equal(t, []int{1, 1, 1, 1, 0, 0, 0, 0}, served())
	advance(10 * time.Millisecond)
	assert.Equal(t, []int{1, 1, 1, 1, 0, 1, 1, 1}, served())
	assert.EqualValues(t, 1, e.cancelled.Load())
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
