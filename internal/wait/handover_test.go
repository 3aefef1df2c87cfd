package wait

import (
	"context"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALeaderWithADeadlineAsksNoOtherStream(t *testing.T) {
	_, g := newGroup(t, false, 1)
	timed, untimed := newFake(g, Stream), newFake(g, Stream)
	for range 3 { // so that its waits are known to be short
		finish := untimed.work()
		untimed.on("event", func() error { finish(); return nil })
		require.NoError(t, untimed.Wait(context.Background(), untimed.mark(t)))
	}
	recorded := untimed.count("record")

	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	finishTimed, seq := timed.work(), timed.mark(t)
	leader := inBackground(func() error { return timed.Wait(ctx, seq) })
	until(t, "it leads", func() bool { return timed.Status().Watched })

	var askedByLeader atomic.Bool
	untimed.on("stream", func() error {
		if strings.Contains(string(debug.Stack()), "(*pollSet).round(") {
			askedByLeader.Store(true)
		}
		return nil
	})
	finish := untimed.work()
	follower := inBackground(func() error { return untimed.sync(context.Background(), Untimed) })
	until(t, "a helper recorded", func() bool { return untimed.count("record") > recorded })
	finish()
	require.NoError(t, receive(t, follower))
	finishTimed()
	require.NoError(t, receive(t, leader))
	require.False(t, askedByLeader.Load())
}

func TestAKeptStreamIsAskedWhileRecordsAreHeldUp(t *testing.T) {
	_, g := newGroup(t, false, 1)
	f := newFake(g, Stream).lent()
	f.Keep(true)
	f.lagging = true
	finish, seq := f.work(), f.mark(t)
	f.holdUp(t, "clear")
	result := inBackground(func() error { return f.Wait(context.Background(), seq) })
	until(t, "it was doubted", func() bool { return f.count("stream")+f.count("clear") > 0 })
	finish()
	require.NoError(t, receive(t, result))
}

func TestPollReturnsWhileAMarkIsBeingRecorded(t *testing.T) {
	_, g := newGroup(t, false, 1)
	f := newFake(g, Stream).lent()
	f.work()
	resumeClear := f.holdUp(t, "clear")
	seq := f.begin(t, Timed)
	require.Error(t, f.Wait(gone, seq))
	resume := f.holdUp(t, "record")
	marked := inBackground(func() error { _, err := f.record(new(f.described())); return err })
	until(t, "it records", func() bool { return f.count("record") > 0 })
	require.NoError(t, receive(t, inBackground(func() error { _, err := f.Poll(seq); return err })))
	resumeClear()
	resume()
	require.NoError(t, receive(t, marked))
}
