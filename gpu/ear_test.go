package gpu

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/loop"
)

func TestAnEarHearsTheLastContextThatWasPolledForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var e ear
		defer e.close()
		k := &watch{alarm: new(loop.Alarm)}
		heardAfter := func(ctx context.Context) (looks int) {
			for ; looks <= cancelLooks && !e.hears(ctx, k); looks++ {
			}
			return looks
		}
		first, cancelFirst := context.WithCancel(t.Context())
		second, cancelSecond := context.WithCancel(t.Context())
		require.Equal(t, cancelLooks, heardAfter(first))
		require.Zero(t, heardAfter(context.WithValue(first, t, 1)), "it ends with the first")

		require.False(t, e.hears(second, k))
		require.Zero(t, heardAfter(first), "a short wait took its place")
		require.Equal(t, cancelLooks-1, heardAfter(second))
		require.False(t, e.hears(first, k))

		cancelFirst()
		synctest.Wait()
		require.False(t, k.poked.Load(), "the first is still registered")
		cancelSecond()
		synctest.Wait()
		require.True(t, k.poked.Load())
	})
}
