package dispatch_test

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestBadUploadsAreRefusedFirst(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		freed, word := b.alloc(), b.slice(b.staged, 0, 4)
		require.NoError(t, freed.Free())
		for _, c := range []struct {
			dispatch.Upload
			text string
		}{
			{dispatch.Upload{From: b.slice(b.staged, 0, 6), To: b.in, ElemSize: 4}, "length of 6"},
			{dispatch.Upload{To: b.in}, "length of 0"},
			{dispatch.Upload{From: word, To: b.in, ElemSize: math.MaxInt}, "length of 4"},
			{dispatch.Upload{From: word, To: b.in, ElemSize: -4}, "-4 bytes"},
			{dispatch.Upload{From: word, To: b.in, Offset: 2, ElemSize: 4}, "not aligned"},
			{dispatch.Upload{From: word, To: b.slice(b.in, 1, 8), ElemSize: 4}, "not aligned"},
			{dispatch.Upload{From: b.staged, To: b.in, Offset: 1}, "not within"},
			{dispatch.Upload{From: word, To: b.in, Offset: -4}, "not within"},
			{dispatch.Upload{From: word, To: b.in, Offset: math.MaxInt - 3, ElemSize: 4}, "not within"},
			{dispatch.Upload{From: word}, "not within"},
			{dispatch.Upload{From: word, To: freed}, "freed"},
			{dispatch.Upload{From: word, To: b.staged}, "overlap"},
		} {
			sub := b.batch(kernels.Blend)
			sub.Uploads = append(sub.Uploads, c.Upload)
			sub.Participants, sub.Scratch = 0, []gpu.Buffer{{}} // wrong too, but looked at later
			b.refused(sub, dispatch.BadUpload, gpuring.ErrInvalid, c.text)
			b.refused(sub, dispatch.BadUpload, gpuring.ErrInvalid, "upload 1")
		}
		sub := b.batch(kernels.Blend)
		sub.Uploads = []dispatch.Upload{{From: b.slice(b.staged, 0, 24), To: b.slice(b.in, 4, 36), Offset: 12, ElemSize: 12}}
		b.run(sub)
	})
}

func TestARefusalSaysWhichPartWasBad(t *testing.T) {
	type sub = dispatch.Submission
	each(t, func(t *testing.T, b *bench) {
		then := func(fn func(*dispatch.Encoder)) func(*sub) {
			return func(s *sub) { s.Nodes = append(s.Nodes, node("second", fn)) }
		}
		over := func(r dispatch.Range) func(*sub) { return func(s *sub) { s.Nodes[0].Participants = r } }
		attribute := func(phase dispatch.Phase, first, count int) func(*sub) {
			return then(func(e *dispatch.Encoder) { e.Attribute(phase, dispatch.Range{First: first, Count: count}) })
		}
		for _, c := range []struct {
			reason dispatch.Reason
			text   string
			spoil  func(*sub)
		}{
			{dispatch.BadContract, "-1 participants", func(s *sub) { s.Participants = -1 }},
			{dispatch.BadContract, "no policy 3", func(s *sub) { s.Policy = 3 }},
			{dispatch.BadContract, "a name and a provider", func(s *sub) { s.Nodes[0].Name = "" }},
			{dispatch.BadContract, "a name and a provider", func(s *sub) { s.Nodes[0].Provider = nil }},
			{dispatch.BadContract, "batch of 4", over(dispatch.Range{First: 2, Count: 3})},
			{dispatch.BadContract, "batch of 4", over(dispatch.Range{First: -1, Count: 2})},
			{dispatch.BadContract, "batch of 4", over(dispatch.Range{First: 1})},
			{dispatch.BadContract, "batch of 4", over(dispatch.Range{First: math.MaxInt, Count: 2})},
			{dispatch.BadContract, "-1 rows", func(s *sub) { s.Mark = []gpu.MarkOption{gpu.Rows(-1)} }},
			{dispatch.BadContract, "nothing to queue", func(s *sub) { *s = sub{Participants: 1} }},
			{dispatch.BadInitialisation, "scratch 1", func(s *sub) { s.Scratch = append(s.Scratch, gpu.Buffer{}) }},
			{dispatch.BadInitialisation, "overlaps upload 0", func(s *sub) { s.Scratch[0] = b.slice(b.in, 8, 1) }},
			{dispatch.BadProvider, "kernel is nil", then(func(e *dispatch.Encoder) { e.Launch(nil, wide); e.Fill(b.in, 0) })},
			{dispatch.BadProvider, "out of range", then(func(e *dispatch.Encoder) { e.Launch(b.Kernel(kernels.Busy), gpu.Shape{SharedBytes: -1}) })},
			{dispatch.BadProvider, "slice the longer", then(func(e *dispatch.Encoder) { e.Copy(b.in, b.slice(b.out, 0, 4)) })},
			{dispatch.BadProvider, `node "second"`, then(func(e *dispatch.Encoder) { e.Fill(gpu.Buffer{}, 0) })},
			{dispatch.BadProvider, "initialisation alone", attribute(dispatch.Compute, 0, 3)},
			{dispatch.BadProvider, "no part of the node's", attribute(dispatch.Initialisation, 3, 2)},
			{dispatch.BadProvider, "no phase 2", attribute(2, 0, 4)},
		} {
			s := b.batch(kernels.Blend)
			c.spoil(&s)
			b.refused(s, c.reason, gpuring.ErrInvalid, c.text)
			_, err := b.Capture(s)
			require.Equal(t, c.reason, as[*dispatch.RefusedError](t, err, gpuring.ErrRefused).Reason)
		}

		s, own := b.batch(kernels.Blend), errors.New("no kernel for this shape")
		s.Nodes = append(s.Nodes, dispatch.Node{Name: "attention", Provider: func(*dispatch.Encoder, dispatch.Node) error { return own }})
		b.refused(s, dispatch.BadProvider, own, "attention")
		s.Nodes[1] = node("panics", func(*dispatch.Encoder) { panic("provider") })
		require.PanicsWithValue(t, "provider", func() { _, _ = b.Submit(s) })
		_, out := b.run(b.batch(kernels.Blend))
		require.Equal(t, blended(0), out)
	})
	_, err := dispatch.New(nil, dispatch.Options{})
	require.ErrorIs(t, err, gpuring.ErrInvalid)
}

func TestAStreamThatCannotTakeABatchRefusesIt(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		b := newBench(t, kind, rig.Config{Device: gpu.Options{MaxMarks: 2}}, dispatch.Options{})
		sub := b.batch(kernels.Blend)
		b.run(sub)
		open := b.Gate(b.s)
		b.submit(sub)
		b.submit(sub)
		b.refused(sub, dispatch.BadContract, gpuring.ErrLimit, "unfinished marks")
		open()
		rig.Eventually(t, "finished marks made room, though nobody awaited them", func() bool {
			_, err := b.Submit(sub)
			return err == nil
		})
		require.NoError(t, b.s.Close())
		b.refused(sub, dispatch.BadContract, gpuring.ErrClosed, "stream is closed")
		b.Device.Poison(errors.New("gone"))
		b.refused(sub, dispatch.BadContract, gpuring.ErrDeviceLost, "gone")
	})
}

// injection is a driver call that fails in a batch, and what that must give while
// the device stays healthy.
type injection struct {
	name, call string
	shape      func(*dispatch.Submission)
	want       gpuring.Code
}

func noUploads(s *dispatch.Submission) { s.Uploads = nil }
func nodesOnly(s *dispatch.Submission) { s.Uploads, s.FillScratch = nil, false }
func replayed(s *dispatch.Submission)  { s.Policy = dispatch.Replay }
func timed(s *dispatch.Submission)     { s.Timed = true }

var injections = []injection{
	{"reserving a timing event", "NewEvent", timed, gpuring.ErrRefused},
	{"asking about a capture", "Uncaptured", nil, gpuring.ErrRefused},
	{"an upload first", "Copy", nil, gpuring.ErrNotSubmitted},
	{"a scratch fill first", "Fill", noUploads, gpuring.ErrNotSubmitted},
	{"a launch first", "Launch", nodesOnly, gpuring.ErrNotSubmitted},
	{"a timed launch first", "Launch", func(s *dispatch.Submission) { nodesOnly(s); timed(s) }, gpuring.ErrNotSubmitted},
	{"a replay first", "LaunchGraph", func(s *dispatch.Submission) { nodesOnly(s); replayed(s) }, gpuring.ErrNotSubmitted},
	{"a later scratch fill", "Fill", nil, gpuring.ErrIndeterminate},
	{"a later launch", "Launch", nil, gpuring.ErrIndeterminate},
	{"a later timed launch", "Launch", timed, gpuring.ErrIndeterminate},
	{"a later replay", "LaunchGraph", replayed, gpuring.ErrIndeterminate},
	{"the mark", "Record", nil, gpuring.ErrIndeterminate},
	{"a timing record", "Record", timed, gpuring.ErrSubmitted},
}

// inject runs a good batch, and then one that fails as c says.
func (b *bench) inject(c injection, status int) (dispatch.Submission, dispatch.Result, error) {
	sub := b.batch(kernels.Blend)
	sub.Policy = dispatch.Eager
	b.capture(sub)
	b.run(sub)
	b.stage(0)
	if c.shape != nil {
		c.shape(&sub)
	}
	b.failNext(c.call, status)
	r, err := b.Submit(sub)
	cause, ok := errors.AsType[*gpuring.DriverError](err)
	require.True(b.t, ok, "%v", err)
	require.Equal(b.t, status, cause.Status)
	return sub, r, err
}

func TestARefusedDriverCallAtEveryStage(t *testing.T) {
	for _, c := range injections {
		t.Run(c.name, func(t *testing.T) {
			each(t, func(t *testing.T, b *bench) {
				sub, r, err := b.inject(c, outOfMemory)
				require.NoError(t, b.Device.Err())
				switch c.want {
				case gpuring.ErrRefused:
					require.Equal(t, dispatch.BadContract, as[*dispatch.RefusedError](t, err, c.want).Reason)
					r = b.submit(sub)
				case gpuring.ErrNotSubmitted:
					failure := as[*dispatch.NotSubmittedError](t, err, c.want)
					require.NoError(t, b.s.Sync(b.ctx))
					require.Equal(t, make([]byte, 4*elements), b.out.Bytes())
					clear(sub.Nodes) // the caller's again
					clear(sub.Uploads)
					r, err = failure.Retry()
					require.NoError(t, err)
					require.Equal(t, []uint64{2, 2, 3}, []uint64{failure.Attempt, r.RetryOf, r.Attempt})
				case gpuring.ErrIndeterminate:
					failure := as[*dispatch.IndeterminateError](t, err, c.want)
					b.refused(sub, dispatch.BadContract, gpuring.ErrInvalid, "attempt 2 owns")
					require.NoError(t, failure.Settle(b.ctx))
					r = b.submit(sub)
				case gpuring.ErrSubmitted:
					require.Equal(t, r.Mark, as[*dispatch.SubmittedError](t, err, c.want).Mark)
					timing, err := r.Timing(b.ctx)
					require.NoError(t, err)
					require.True(t, timing.Spans[1].Unavailable)
				}
				require.NoError(t, r.Mark.Wait(b.ctx))
				require.Equal(t, blended(0), b.out.Bytes())
			})
		})
	}
}

func TestAFaultAtEveryStageGivesNoRetryAndNeverSettles(t *testing.T) {
	for _, c := range injections {
		t.Run(c.name, func(t *testing.T) {
			each(t, func(t *testing.T, b *bench) {
				sub, _, err := b.inject(c, illegalAddress)
				require.ErrorIs(t, err, gpuring.ErrDeviceLost)
				if c.want == gpuring.ErrRefused {
					require.Equal(t, dispatch.BadContract, as[*dispatch.RefusedError](t, err, c.want).Reason)
				} else {
					err := as[*dispatch.IndeterminateError](t, err, gpuring.ErrIndeterminate).Settle(b.ctx)
					require.Equal(t, gpuring.ErrDoNotReuse, gpuring.CodeOf(err))
				}
				b.refused(sub, dispatch.BadContract, gpuring.ErrDeviceLost, "lost")
			})
		})
	}
}

func TestTheRightToRetryIsUsedOnce(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.failNext("Copy", outOfMemory)
		_, err := b.Submit(b.batch(kernels.Blend))
		first := as[*dispatch.NotSubmittedError](t, err, gpuring.ErrNotSubmitted)
		b.failNext("Copy", outOfMemory)
		_, err = first.Retry()
		second := as[*dispatch.NotSubmittedError](t, err, gpuring.ErrNotSubmitted)
		_, err = first.Retry()
		require.ErrorContains(t, as[*dispatch.RefusedError](t, err, gpuring.ErrRefused), "attempt 1 is used")

		var callers sync.WaitGroup
		var accepted atomic.Int32
		for range 8 {
			callers.Go(func() {
				if r, err := second.Retry(); err == nil && r.RetryOf == 2 {
					accepted.Add(1)
				}
			})
		}
		callers.Wait()
		require.EqualValues(t, 1, accepted.Load())
	})
}

func TestBuffersStayOwnedUntilTheWorkHasDrained(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.failNext("Record", outOfMemory)
		open := b.Gate(b.s)
		_, err := b.Submit(b.batch(kernels.Blend))
		failure := as[*dispatch.IndeterminateError](t, err, gpuring.ErrIndeterminate)
		b.failNext("Record", outOfMemory)
		require.Equal(t, gpuring.ErrDriver, gpuring.CodeOf(failure.Settle(b.ctx)))
		require.Equal(t, gpuring.ErrCancelled, gpuring.CodeOf(failure.Settle(cancelled())))

		fill := func(buffer gpu.Buffer) dispatch.Submission {
			return dispatch.Submission{Participants: 1, Nodes: []dispatch.Node{node("fill", func(e *dispatch.Encoder) { e.Fill(buffer, 0) })}}
		}
		for _, owned := range []gpu.Buffer{b.staged, b.in, b.slice(b.scratch, 100, 1)} {
			b.refused(fill(owned), dispatch.BadContract, gpuring.ErrInvalid, "until it is settled")
		}
		b.submit(fill(b.alloc()))

		openLater := b.Gate(b.s) // later work does not hold the recovery up
		open()
		require.NoError(t, errors.Join(failure.Settle(b.ctx), failure.Settle(b.ctx)))
		require.Equal(t, blended(0), b.out.Bytes())
		b.submit(fill(b.in))
		openLater()
	})
}

func TestAClosedStreamNeverSettles(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.failNext("Launch", outOfMemory)
		_, err := b.Submit(b.batch(kernels.Blend))
		require.NoError(t, b.s.Close())
		err = as[*dispatch.IndeterminateError](t, err, gpuring.ErrIndeterminate).Settle(b.ctx)
		require.Equal(t, gpuring.ErrDoNotReuse, gpuring.CodeOf(err))
	})
}

func TestACapturingStreamIsRefusedWithItsGraphUntouched(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Blend)
		graph, err := b.s.Capture(func() error {
			for _, sub.Timed = range []bool{false, true} {
				b.refused(sub, dispatch.BadContract, gpuring.ErrCapturing, "captur")
			}
			return b.s.Fill(b.scratch, 0)
		})
		require.NoError(t, err)
		require.NoError(t, errors.Join(b.s.LaunchGraph(graph), b.s.Sync(b.ctx)))
		require.Equal(t, make([]byte, 4*elements), b.out.Bytes())
		_, out := b.run(sub)
		require.Equal(t, blended(0), out)
	})
}

func TestAnotherCallerCannotTakeTheLastMarkFromABatch(t *testing.T) {
	b := newBench(t, rig.Sim, rig.Config{Device: gpu.Options{MaxMarks: 1}}, dispatch.Options{})
	b.Gate(b.s)
	inside, rival := make(chan struct{}), make(chan error, 1)
	go func() {
		<-inside
		_, err := b.s.Mark()
		rival <- err
	}()
	require.NoError(t, sim.Intercept(b.Device, func(call string) error {
		if call == "Launch" {
			close(inside)
			rig.UntilStack(t, "the rival waits for the stream", "gpu.(*Stream).begin(")
		}
		return nil
	}))
	b.submit(b.batch(kernels.Blend))
	require.ErrorIs(t, rig.Receive(t, rival), gpuring.ErrLimit)
}

func TestAFailureAfterSubmissionCarriesTheLiveMark(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Blend)
		sub.Timed = true
		b.run(sub)
		open := b.Gate(b.s)
		r := b.submit(sub)
		err := r.Wait(cancelled())
		require.ErrorIs(t, err, gpuring.ErrCancelled)
		failure := as[*dispatch.SubmittedError](t, err, gpuring.ErrSubmitted)
		released := make(chan error, 1)
		require.NoError(t, failure.Mark.OnRelease(func(err error) { released <- err }))
		require.Empty(t, released)
		open()
		require.NoError(t, rig.Receive(t, released))

		b.Gate(b.s)
		r = b.submit(sub)
		b.Device.Poison(errors.New("gone"))
		_, err = r.Timing(b.ctx)
		require.ErrorIs(t, err, gpuring.ErrDeviceLost)
		require.Equal(t, r.Mark, as[*dispatch.SubmittedError](t, err, gpuring.ErrSubmitted).Mark)
		require.Equal(t, gpuring.ErrInvalid, gpuring.CodeOf(dispatch.Result{}.Wait(b.ctx)))
	})
}

func TestAFailedCaptureLeavesNothingBehind(t *testing.T) {
	for _, call := range []string{"NewStream", "BeginCapture", "Launch", "EndCapture"} {
		t.Run(call, func(t *testing.T) {
			each(t, func(t *testing.T, b *bench) {
				sub := b.batch(kernels.Blend)
				b.failNext(call, outOfMemory)
				_, err := b.Capture(sub)
				require.ErrorIs(t, as[*dispatch.RefusedError](t, err, gpuring.ErrRefused), gpuring.ErrDriver)
				require.Equal(t, 1, b.Device.Stats().Streams)
				if b.Control != nil {
					require.Zero(t, b.Control.Live().Graphs)
				}
				r, out := b.run(sub)
				require.False(t, r.Replayed)
				require.Equal(t, blended(0), out)
				b.capture(sub)
			})
		})
	}
}
