package gpu

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func TestAnEarHearsOneContextAndSeldomChangesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var e ear
		defer e.close()
		k := &watch{alarm: new(loop.Alarm)}
		first, second := make(chan struct{}), make(chan struct{})
		require.True(t, e.hears(first, k, 1))
		require.True(t, e.hears(first, k, 2))
		require.False(t, e.hears(second, k, listenEvery))
		require.True(t, e.hears(second, k, listenEvery+1))
		require.False(t, e.hears(first, k, listenEvery+2))

		synctest.Wait()
		close(first)
		synctest.Wait()
		require.False(t, k.poked.Load(), "the first is still listened to")
		close(second)
		synctest.Wait()
		require.True(t, k.poked.Load())
	})
}

func TestAnEarAllocatesNothingForTheContextThatItHears(t *testing.T) {
	var e ear
	defer e.close()
	k, done, now := &watch{alarm: new(loop.Alarm)}, make(chan struct{}), int64(0)
	require.Zero(t, allocs.Warm(10, func() {
		now += listenEvery
		e.hears(done, k, now)
	}))
}
