package dispatch_test

import (
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestUploadsScratchCommandsAndMarkRunInOrder(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		const half = 2 * elements
		sub := b.batch(kernels.Leaky)
		sub.ScratchByte = 1
		sub.Uploads = []dispatch.Upload{
			{From: b.slice(b.staged, half, half), To: b.in, ElemSize: 4},
			{From: b.slice(b.staged, 0, half), To: b.in, Offset: half},
		}
		copied, _ := b.Words(elements / 2)
		sub.Nodes = append(sub.Nodes, dispatch.Node{
			Name: "keep", Participants: dispatch.Range{First: 1, Count: 2},
			Provider: func(e *dispatch.Encoder, n dispatch.Node) error {
				require.Equal(t, "keep [1, 3)", n.Name+" "+n.Participants.String())
				e.Copy(copied, b.out)
				e.Fill(b.slice(copied, 0, 4), 0xee)
				e.Fill(b.slice(copied, 0, 0), 0)
				return nil
			},
		})
		r, out := b.run(sub)
		require.Equal(t, words(func(i uint64) uint32 { return uint32(kernels.Mix((i+elements/2)%elements)) + 0x01010101 }), out)
		require.Equal(t, append([]byte{0xee, 0xee, 0xee, 0xee}, out[4:]...), copied.Bytes())
		require.Equal(t, dispatch.Result{Mark: r.Mark, Attempt: 1}, r)
	})
}

func TestTheMarkTakesItsOptions(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Blend)
		b.run(sub)
		sub.Mark = []gpu.MarkOption{b.Device.Point("decode"), gpu.Rows(4)}
		open := b.Gate(b.s)
		ended := b.submit(sub).Mark.Chan()
		require.Equal(t, "decode", b.Device.Pending()[0].Point)
		open()
		require.NoError(t, rig.Receive(t, ended))
	})
}

func TestScratchIsLeftAloneOrFilled(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Leaky)
		plus := func(add uint32) []byte { return words(func(i uint64) uint32 { return uint32(kernels.Mix(i)) + add }) }
		for _, step := range []struct {
			fill  bool
			value byte
			adds  uint32
		}{{true, 0, 0}, {true, 0xa5, 0xa5a5a5a5}, {false, 1, 0xa5a5a5a5}} {
			sub.FillScratch, sub.ScratchByte = step.fill, step.value
			_, out := b.run(sub)
			require.Equal(t, plus(step.adds), out)
		}
	})
}

func TestEagerAndReplayedRunsGiveTheSameBytesUnderTwoFills(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		seeds := uint64(3)
		if b.Kind.Real() {
			seeds = 250
		}
		for _, kernel := range []string{kernels.Blend, kernels.Leaky} {
			sub := b.batch(kernel)
			b.capture(sub)
			for seed := range seeds {
				var outs [][]byte
				for _, sub.ScratchByte = range []byte{0x00, 0xff} {
					for _, sub.Policy = range []dispatch.Policy{dispatch.Eager, dispatch.Replay} {
						b.stage(seed)
						r, out := b.run(sub)
						require.Equal(t, sub.Policy == dispatch.Replay, r.Replayed)
						outs = append(outs, out)
					}
				}
				if kernel == kernels.Blend {
					require.Equal(t, slices.Repeat([][]byte{blended(seed)}, 4), outs)
					continue
				}
				// The check can fail: a kernel that reads stale scratch is found out.
				require.Equal(t, [][]byte{outs[0], outs[0], outs[2], outs[2]}, outs)
				require.NotEqual(t, outs[0], outs[2])
			}
		}
		t.Logf("%d inputs of %d bytes: the same bytes eager and replayed under fills 0x00 and 0xff, and a leaky kernel told apart", seeds, 4*elements)
	})
}

func TestPoliciesFollowWhatWasCaptured(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		under := func(p dispatch.Policy) dispatch.Submission {
			sub := b.batch(kernels.Blend)
			sub.Policy = p
			return sub
		}
		replayed := func(p dispatch.Policy) bool {
			b.stage(7)
			r, out := b.run(under(p))
			require.Equal(t, blended(7), out)
			return r.Replayed
		}
		require.False(t, replayed(dispatch.Adaptive))
		b.refused(under(dispatch.Replay), dispatch.BadContract, gpuring.ErrInvalid, "no captured program")

		b.stage(1)
		p := b.capture(under(dispatch.Eager))
		require.Same(t, p, b.capture(under(dispatch.Replay)))
		require.NoError(t, b.s.Sync(b.ctx))
		require.Equal(t, make([]byte, 4*elements), b.out.Bytes(), "capturing runs nothing")
		require.True(t, replayed(dispatch.Adaptive))
		require.True(t, replayed(dispatch.Replay))
		require.False(t, replayed(dispatch.Eager))

		require.NoError(t, p.Close())
		require.False(t, replayed(dispatch.Adaptive))
		require.NotSame(t, p, b.capture(under(dispatch.Eager)))
		require.NoError(t, p.Close())
		require.True(t, replayed(dispatch.Replay), "closing the old program again spares the new")
	})
}

func TestAnyDifferenceInAProgramIsNoMatch(t *testing.T) {
	type program struct {
		participants int
		name, kernel string
		shape        gpu.Shape
		n            uint64
		phase        dispatch.Phase
		dst, src     gpu.Buffer
		fill         gpu.Buffer
		value        byte
	}
	each(t, func(t *testing.T, b *bench) {
		build := func(p program) dispatch.Submission {
			return dispatch.Submission{Participants: p.participants, Policy: dispatch.Replay, Nodes: []dispatch.Node{node(p.name, func(e *dispatch.Encoder) {
				e.Attribute(p.phase, dispatch.Range{Count: p.participants})
				e.Copy(p.dst, p.src)
				e.Fill(p.fill, p.value)
				e.Launch(b.Kernel(p.kernel), p.shape, b.in.Addr(), b.scratch.Addr(), b.out.Addr(), p.n)
			})}}
		}
		captured := program{4, "step", kernels.Blend, wide, elements, dispatch.Compute, b.in, b.staged, b.scratch, 0}
		b.capture(build(captured))
		for _, change := range []func(*program){
			func(p *program) { p.participants++ },
			func(p *program) { p.name = "stop" },
			func(p *program) { p.kernel = kernels.Leaky },
			func(p *program) { p.shape.Grid[2] = 2 },
			func(p *program) { p.shape.Block[0] = 64 },
			func(p *program) { p.shape.SharedBytes = 8 },
			func(p *program) { p.n-- },
			func(p *program) { p.phase = dispatch.Initialisation },
			func(p *program) { p.dst = b.scratch },
			func(p *program) { p.src = b.out },
			func(p *program) { p.fill = b.slice(p.fill, 0, 4) },
			func(p *program) { p.value++ },
		} {
			other := captured
			change(&other)
			b.refused(build(other), dispatch.BadContract, gpuring.ErrInvalid, "no captured program")
		}
		captured.shape.Grid[1] = 1 // which 0 means too
		_, out := b.run(build(captured))
		require.Equal(t, blended(0), out)
	})
}

func TestEveryReplayHasItsOwnCompletion(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.batch(kernels.Blend)
		sub.Policy = dispatch.Replay
		b.capture(sub)
		b.run(sub)
		gate, word := b.Words(1) // now, since allocating may wait for a running gate
		openSecond := func() { word[0].Store(1) }
		defer openSecond()
		openFirst := b.Gate(b.s)
		first := b.submit(sub)
		require.NoError(t, b.s.Launch(b.Kernel(kernels.Gate), gpu.Shape{}, gate.Addr(), uint64(rig.Patience)))
		second := b.submit(sub)
		pending := func(r dispatch.Result) bool { done, _ := r.Mark.Poll(); return !done }
		require.True(t, pending(first))
		openFirst()
		require.NoError(t, first.Wait(b.ctx))
		require.True(t, pending(second))
		openSecond()
		require.NoError(t, second.Wait(b.ctx))
	})
}

func TestTheDefaultStreamReplays(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		s, err := b.Device.Adopt(0)
		require.NoError(t, err)
		b.Dispatcher, err = dispatch.New(s, dispatch.Options{})
		require.NoError(t, err)
		b.capture(b.batch(kernels.Blend))
		r, out := b.run(b.batch(kernels.Blend))
		require.True(t, r.Replayed)
		require.Equal(t, blended(0), out)
	})
}

func TestPastTheMostProgramsCaptureIsRefused(t *testing.T) {
	b := newBench(t, rig.Sim, rig.Config{}, dispatch.Options{})
	sub := b.batch(kernels.Blend)
	var last *dispatch.Program
	for i := range 4096 {
		sub.Participants = i + 1
		last = b.capture(sub)
	}
	require.Same(t, last, b.capture(sub))
	sub.Participants++
	_, err := b.Capture(sub)
	require.ErrorIs(t, err, gpuring.ErrLimit)
	require.NoError(t, last.Close())
	b.capture(sub)
}

func TestHostTimingIsByStage(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		var got []dispatch.HostTiming
		b := newBench(t, kind, rig.Config{}, dispatch.Options{OnHostTiming: func(h dispatch.HostTiming) { got = append(got, h) }})
		var now, reads int64
		b.SetClock(func() int64 { now, reads = now+reads, reads+1; return now })
		sub := b.batch(kernels.Blend)
		sub.Nodes = append(sub.Nodes, node("slow", func(*dispatch.Encoder) { now += 1000 }))
		b.run(sub)
		reads, sub.Policy = 0, dispatch.Replay
		b.refused(sub, dispatch.BadContract, gpuring.ErrInvalid, "Replay")
		reads, sub.Participants = 0, 0
		b.refused(sub, dispatch.BadContract, gpuring.ErrInvalid, "0 participants")
		require.Equal(t, []dispatch.HostTiming{
			{Attempt: 1, Validate: 1, Encode: 1002, Reserve: 3, Submit: 4, Arm: 5},
			{Attempt: 2, Validate: 1, Encode: 1002, Reserve: 3},
			{Attempt: 3, Validate: 1},
		}, got)
	})
}

func TestWithNoSinkNoClockIsRead(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		b.SetClock(func() int64 { t.Error("the clock was read"); return 0 })
		sub := b.batch(kernels.Blend)
		b.run(sub)
		b.capture(sub)
		sub.Timed = true
		b.run(sub)
	})
}

func TestAWarmUntimedDispatchAllocatesNothing(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		sub := b.busy(0, 0)
		sub.Uploads, sub.Mark = b.batch("").Uploads, []gpu.MarkOption{b.Device.Point("step")}
		b.capture(sub)
		for _, sub.Policy = range []dispatch.Policy{dispatch.Eager, dispatch.Replay} {
			require.Zero(t, allocs.Warm(50, func() {
				if r, err := b.Submit(sub); err != nil || r.Wait(b.ctx) != nil {
					t.Error("the batch failed", err)
				}
			}))
		}
	})
}

func TestConcurrentBatchesDoNotInterleave(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		var callers sync.WaitGroup
		for caller := range byte(4) {
			out, _ := b.Words(elements / 2)
			sub := dispatch.Submission{
				Participants: 1, Scratch: []gpu.Buffer{b.scratch}, FillScratch: true, ScratchByte: caller + 1, Timed: caller%2 == 0,
				Nodes: []dispatch.Node{node("read", func(e *dispatch.Encoder) { e.Copy(out, b.scratch) })},
			}
			callers.Go(func() {
				for i := range 30 {
					var p *dispatch.Program
					var err error
					if i%10 == 0 {
						p, err = b.Capture(sub)
					}
					r, failure := b.Submit(sub)
					if p != nil {
						err = p.Close()
					}
					assert.NoError(t, errors.Join(err, failure, r.Wait(b.ctx)))
					assert.Equal(t, slices.Repeat([]byte{caller + 1}, out.Len()), out.Bytes())
				}
			})
		}
		callers.Wait()
	})
}

func TestClosingEitherTheDispatcherOrTheDeviceReleasesAll(t *testing.T) {
	for _, closer := range []string{"dispatcher", "device"} {
		t.Run(closer, func(t *testing.T) {
			each(t, func(t *testing.T, b *bench) {
				sub := b.batch(kernels.Blend)
				sub.Timed = true
				b.capture(sub)
				b.run(sub)
				if closer == "device" {
					require.NoError(t, errors.Join(b.staged.Free(), b.out.Free(), b.Device.Close(b.ctx)))
					if b.Control != nil {
						require.Zero(t, b.Control.Live())
					}
					require.NoError(t, b.Close())
					return
				}
				if b.Control != nil {
					want := b.Control.Live()
					want.Graphs, want.Events = 0, want.Events-2
					defer func() { require.Equal(t, want, b.Control.Live()) }()
				}
				require.NoError(t, errors.Join(b.Close(), b.Close()))
				b.refused(sub, dispatch.BadContract, gpuring.ErrClosed, "dispatcher")
				_, err := b.Capture(sub)
				require.ErrorIs(t, err, gpuring.ErrClosed)
			})
		})
	}
}
