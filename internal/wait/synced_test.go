package wait

import (
	"context"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
)

type threads struct{ atomic.Int32 }

func (n *threads) Syncs() int { return int(n.Load()) }

func TestAWaitWithADeadlineEndsByAHelpersQueryIfItsSyncIsLate(t *testing.T) {
	for _, locked := range []bool{false, true} {
		_, g := newGroup(t, false, 1)
		f := newFake(g, Stream)
		f.Syncer, f.lagging = new(threads), true
		var askedByCaller atomic.Bool
		require.NoError(t, receive(t, inBackground(func() (err error) {
			if locked {
				runtime.LockOSThread()
			}
			for i := 0; i < 20 && err == nil; i++ {
				finish, asked := f.work(), f.count("stream")
				f.on("stream", func() error {
					if strings.Contains(string(debug.Stack()), "(*fake).sync(") {
						askedByCaller.Store(true)
					}
					if f.count("stream") > asked+1 {
						finish()
					}
					return nil
				})
				err = f.sync(context.Background(), Timed)
			}
			return err
		})))
		require.False(t, askedByCaller.Load())
	}
}

func TestAShortWaitWithADeadlineGetsAThreadOnceItIsOverdueAndOneIsFree(t *testing.T) {
	p, taken := newPaced(t), new(threads)
	p.Syncer = taken
	timed := func() uint64 {
		defer p.untilQuiet(t)
		return p.begin(t, Timed)
	}
	for range 2 * promptWaits {
		p.step(time.Millisecond, timed)
	}
	clear(p.calls)
	for range 20 {
		p.step(time.Millisecond, timed)
	}
	require.Zero(t, p.count("record"))

	taken.Store(mostSyncs)
	finish := p.work()
	result := loop.NewOp(&p.Track, timed()).Chan()
	require.NoError(t, p.r.Advance(10*time.Millisecond))
	require.Zero(t, p.count("record"))
	taken.Store(0)
	require.NoError(t, p.r.Advance(5*time.Millisecond))
	require.Equal(t, 1, p.count("record"))
	p.work()
	finish()
	require.NoError(t, p.r.Advance(5*time.Millisecond))
	require.NoError(t, receive(t, result))
	timed()
	require.Equal(t, 2, p.count("record"), "its stream may be kept fed")
}

func TestAWaitThatJoinsALaterOneDoesNotPutOffItsThread(t *testing.T) {
	_, g := newGroup(t, false, 1)
	f, taken := newFake(g, Stream), new(threads)
	f.Syncer = taken
	taken.Store(mostSyncs)
	f.work()
	resume := f.holdUp(t, "stream")
	require.Equal(t, f.begin(t, Later), f.begin(t, Timed))
	resume()
	until(t, "it was recorded", func() bool { return f.count("record") == 1 })
}

func TestAMarkGetsItsThreadThoughItsHelperIsHeldUp(t *testing.T) {
	_, g := newGroup(t, false, 1)
	f := newFake(g, Stream)
	f.Syncer = new(threads)
	finish, seq := f.work(), f.begin(t, Timed)
	defer f.Fail(context.Canceled)
	resumed := make(chan struct{})
	defer close(resumed)
	f.on("stream", func() error {
		if strings.Contains(string(debug.Stack()), "(*cursor).lookAside(") {
			<-resumed
		}
		return nil
	})
	result := inBackground(func() error { return f.Wait(context.Background(), seq) })
	until(t, "it was recorded", func() bool { return f.count("record") == 1 })
	f.work()
	finish()
	require.NoError(t, receive(t, result))
}

func TestWaitsThatAreGivenUpLeaveFewHelpers(t *testing.T) {
	_, g := newGroup(t, false, 1)
	f := newFake(g, Stream)
	f.Syncer, f.point.Band = new(threads), plan.MustParse("auto:late_us=100000").Bands()[0]
	f.work()
	seq, err := f.Begin(Description{Estimator: &f.point, Told: int64(time.Minute)}, Timed)
	require.NoError(t, err)
	for range 100 {
		ended, _ := f.WaitUntil(seq, nil, sys.Now()+int64(100*time.Microsecond))
		require.False(t, ended)
		require.LessOrEqual(t, g.aside.Load(), int32(mostAside))
	}
	until(t, "they ended", func() bool { return g.aside.Load() == 0 })
}
