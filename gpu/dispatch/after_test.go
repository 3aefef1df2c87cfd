package dispatch_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/internal/driver/kernels"
)

func TestDependenciesPrecedeUploadsAndReplays(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		copies, landed := b.Stream(), b.alloc()
		sub := b.batch(kernels.Blend)
		sub.Uploads[0].From = landed
		b.capture(sub)
		for seed, policy := range []dispatch.Policy{dispatch.Eager, dispatch.Replay} {
			b.stage(uint64(seed))
			open := b.Gate(copies)
			require.NoError(t, copies.Copy(landed, b.staged))
			sub.After, sub.Policy = []gpu.Mark{b.Mark(b.s), b.Mark(copies)}, policy
			r := b.submit(sub)
			done, _ := r.Mark.Poll()
			require.False(t, done)
			open()
			require.NoError(t, r.Wait(b.ctx))
			require.Equal(t, blended(uint64(seed)), b.out.Bytes())
		}
	})
}

func TestBadDependencyIsARefusal(t *testing.T) {
	each(t, func(t *testing.T, b *bench) {
		closed := b.Stream()
		open := b.Gate(closed)
		failed := b.Mark(closed)
		require.NoError(t, closed.Close())
		open()
		for cause, m := range map[gpuring.Code]gpu.Mark{gpuring.ErrInvalid: {}, gpuring.ErrClosed: failed} {
			sub := b.batch(kernels.Blend)
			sub.After = []gpu.Mark{m}
			_, err := b.Submit(sub)
			refused, ok := errors.AsType[*dispatch.RefusedError](err)
			require.True(t, ok, err)
			require.Equal(t, dispatch.BadContract, refused.Reason)
			require.ErrorIs(t, err, cause)
			require.ErrorContains(t, err, "dependency 0")
		}
		require.NoError(t, b.s.Sync(b.ctx))
		require.Equal(t, make([]byte, b.out.Len()), b.out.Bytes())
	})
}
