package wait

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func TestAListenerHearsOneContextAndSeldomChangesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l cancelListener
		defer l.close()
		waker, err := sys.NewWaker()
		require.NoError(t, err)
		defer waker.Close()
		alarm := &loop.Alarm{Waker: waker}
		alarm.Set(sys.Never, func() int64 { return sys.Never })
		first, second := make(chan struct{}), make(chan struct{})
		require.True(t, l.hears(first, alarm, 1))
		require.True(t, l.hears(first, alarm, 2))
		require.False(t, l.hears(second, alarm, listenEvery))
		require.True(t, l.hears(second, alarm, listenEvery+1))
		require.False(t, l.hears(first, alarm, listenEvery+2))

		synctest.Wait()
		close(first)
		synctest.Wait()
		require.True(t, waker.Sleep(0, false), "the first is still listened to")
		close(second)
		synctest.Wait()
		require.False(t, waker.Sleep(0, false), "the second is not listened to")
	})
}

func TestAListenerAllocatesNothingForTheContextThatItHears(t *testing.T) {
	var l cancelListener
	defer l.close()
	alarm, done, now := new(loop.Alarm), make(chan struct{}), int64(0)
	require.Zero(t, allocs.Warm(10, func() {
		now += listenEvery
		l.hears(done, alarm, now)
	}))
}
