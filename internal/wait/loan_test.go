package wait

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/reactor"
)

// Whichever caller is lent the seat, it goes away for good, and the other is still served.
func TestASeatLentToACallerWhoLeavesIsRecalled(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for borrower := range 2 {
		for began := time.Now(); !servesTwoByRecall(t, borrower); {
			require.Less(t, time.Since(began), 30*time.Second, "the seat was never lent and recalled")
		}
	}
}

// servesTwoByRecall ends the waits of two prompt callers, and reports whether their seat was
// lent and recalled. On a crowded host a query may seem stuck, and then others serve them.
func servesTwoByRecall(t *testing.T, borrower int) bool {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	r, g := newGroup(t, false, 1)
	var release [2]func()
	var ended [2]chan error
	for i := range 2 {
		s := newFake(g, Stream)
		s.habits.prompt = promptReturns
		release[i] = s.work()
		seq := s.mark(t)
		ended[i] = make(chan error, 1)
		go func() { ended[i] <- s.Wait(ctx, seq) }()
		require.Eventually(t, func() bool {
			seats := g.allSeats()
			return len(seats) == 1 && seats[0].leader.Load() != nil && int(seats[0].count.Load()+g.onLoop.count.Load()) == i+1 && g.Limiter.busy.Load() == 0
		}, 30*time.Second, time.Millisecond)
	}
	for _, i := range []int{borrower, 1 - borrower} {
		release[i]()
		require.NoError(t, <-ended[i])
	}
	require.NoError(t, r.Close(ctx))
	return g.allSeats()[0].loan.pausedUntil.Load() != 0
}

// seatOf returns a seat on a virtual clock, with so many prompt callers.
func seatOf(t *testing.T, callers int) (*reactor.Reactor, *seat) {
	r, g := newGroup(t, true, 0)
	var k *seat
	for range callers {
		var err error
		track := &Track{group: g, habits: habits{prompt: promptReturns}}
		k, err = g.sharedSeats.join(&blockedCaller{track: track, began: g.Loop.Now(), wake: make(chan struct{}, 1)}, 1)
		require.NoError(t, err)
	}
	t.Cleanup(func() {
		for len(k.callers) > 0 {
			k.leave(k.callers[0])
		}
	})
	return r, k
}

// Otherwise callers that leave together would each hold up the rest.
func TestARecallPausesLoans(t *testing.T) {
	r, k := seatOf(t, 2)
	mayLendAfter := func(ns int64) bool {
		require.NoError(t, r.Advance(time.Duration(ns)))
		k.behindSince = k.group.Loop.Now()
		return k.mayLend(k.callers[0], k.behindSince)
	}
	require.True(t, mayLendAfter(0))
	require.True(t, k.lend())
	require.True(t, mayLendAfter(longestLoan*9/10))
	require.Nil(t, k.leader.Load())
	require.False(t, mayLendAfter(longestLoan/5))
	require.Same(t, k.callers[1], k.leader.Load())
	require.False(t, mayLendAfter(leastPause/2))
	require.True(t, mayLendAfter(leastPause/2))
}

func TestASeatThatIsBehindItsLooksIsNotLent(t *testing.T) {
	_, k := seatOf(t, 2)
	k.behindSince = k.group.Loop.Now()
	require.True(t, k.mayLend(k.callers[0], k.behindSince+promptGap))
	require.False(t, k.mayLend(k.callers[0], k.behindSince+longestLoan))
}

func TestPausesGrowOnlyWhileRecallsKeepComing(t *testing.T) {
	var l loan
	now := int64(time.Hour)
	pauseAfter := func(lending int64) int64 {
		now += lending
		l.recalled(now)
		pause := l.pausedUntil.Load() - now
		now += pause
		return pause
	}
	for want := leastPause; want <= mostPause; want *= 2 {
		require.Equal(t, want, pauseAfter(2*longestLoan))
	}
	require.Equal(t, mostPause, pauseAfter(2*longestLoan))
	require.Equal(t, leastPause, pauseAfter(mostPause))
	require.Equal(t, leastPause, pauseAfter(leastPause))
}

const stay = int64(2 * time.Millisecond)

// after returns the habits of a caller that has stayed away for those times in turn.
func after(gaps ...[]int64) *habits {
	h, now := new(habits), int64(1)
	for _, gap := range slices.Concat(gaps...) {
		h.leftAt = now + stay
		now += stay + gap
		h.arrive(now)
	}
	return h
}

func times(n int, gap time.Duration) []int64 { return slices.Repeat([]int64{int64(gap)}, n) }

func TestOnlyPromptCallersEarnALoan(t *testing.T) {
	const quick, slow = 10 * time.Microsecond, 300 * time.Microsecond
	require.True(t, after(times(promptReturns, quick)).earnLoan(stay, 63))
	require.False(t, after(times(promptReturns-1, quick)).earnLoan(stay, 63))
	require.False(t, after(times(100, slow)).earnLoan(stay, 1))
	require.True(t, after(times(100, quick), times(1, slow)).earnLoan(stay, 63), "a rare absence is forgiven")
	require.False(t, after(times(100, quick), times(1, slow), times(absence-1, quick), times(1, slow)).earnLoan(stay, 1))
	require.False(t, after(times(100, quick)).earnLoan(stay, 0), "nobody else is there")

	locked := after(times(100, quick))
	locked.locked = true
	require.False(t, locked.earnLoan(stay, 1))
}

func TestCallersThatDoNotFitOneThreadEarnNoLoan(t *testing.T) {
	h := after(times(100, 50*time.Microsecond))
	require.True(t, h.earnLoan(stay, 30))
	require.False(t, h.earnLoan(stay, 63))
}

func TestCallersAreJudgedByTheirBetterReturns(t *testing.T) {
	const quick, contended = 10 * time.Microsecond, 100 * time.Microsecond
	require.True(t, after(times(100, quick), times(5, contended)).earnLoan(stay, 63))
	require.False(t, after(times(100, quick), times(30, contended)).earnLoan(stay, 63))
}
