package gpu

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/reactor"
)

// Whichever caller is lent the seat, it goes away for good, and the other is still served.
func TestASeatLentToACallerWhoLeavesIsRecalled(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for borrower := range 2 {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		defer cancel()
		r, err := reactor.New(reactor.Options{Backend: "epoll"})
		require.NoError(t, err)
		drv := simdriver.New(0, nil)
		d, err := newDevice(r, drv, Options{Seats: 1})
		require.NoError(t, err)

		var release [2]func()
		var ended [2]chan error
		for i := range 2 {
			s, err := d.NewStream()
			require.NoError(t, err)
			s.prompt.score.Store(trusted)
			release[i], err = drv.Hold(s.handle)
			require.NoError(t, err)
			ended[i] = make(chan error, 1)
			go func() { ended[i] <- s.Sync(ctx) }()
			require.Eventually(t, func() bool {
				desks := d.allDesks()
				return len(desks) == 1 && desks[0].leading.Load() != nil && int(desks[0].count.Load()) == i+1 && d.gate.busy.Load() == 0
			}, 30*time.Second, time.Millisecond)
		}
		for _, i := range []int{borrower, 1 - borrower} {
			release[i]()
			require.NoError(t, <-ended[i])
		}
		require.NoError(t, r.Close(ctx))
		require.NotNil(t, d.allDesks()[0].loan.fuse, "the seat was never lent")
	}
}

// Otherwise callers that leave together would each hold up the rest for a fuse.
func TestARecallPausesLoans(t *testing.T) {
	r, err := reactor.New(reactor.Options{Backend: "epoll"})
	require.NoError(t, err)
	defer func() { require.NoError(t, r.Close(context.Background())) }()
	d, err := newDevice(r, simdriver.New(0, nil), Options{Seats: 1})
	require.NoError(t, err)
	k, err := d.pickDesk()
	require.NoError(t, err)
	k.served, k.lastServed = 1, &Stream{}
	k.lastServed.prompt.score.Store(trusted)
	k.count.Store(1)
	require.True(t, k.mayLend())

	<-k.seat
	k.loan.borrower.Store(&k.lastServed.prompt)
	before := sys.Now()
	k.recall()
	require.GreaterOrEqual(t, k.loan.pausedUntil.Load(), before+lendPause)
	require.False(t, k.lastServed.prompt.fits(1), "the borrower is still trusted")
	k.lastServed.prompt.rate(forfeit)
	k.loan.pausedUntil.Store(sys.Never)
	require.False(t, k.mayLend())
	k.loan.pausedUntil.Store(before)
	require.True(t, k.mayLend())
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
	for want := lendPause; want <= mostPause; want *= 2 {
		require.Equal(t, want, pauseAfter(2*lendFor))
	}
	require.Equal(t, mostPause, pauseAfter(2*lendFor))
	require.Equal(t, lendPause, pauseAfter(mostPause))
	require.Equal(t, lendPause, pauseAfter(lendPause))
}

// caller comes back to Wait on a clock of its own, and each wait takes 2 ms.
type caller struct {
	promptness
	now int64
}

const callerStay = int64(2 * time.Millisecond)

func (c *caller) comeBack(times int32, gaps ...int64) *caller {
	for range times {
		for _, gap := range gaps {
			c.now += callerStay
			c.leftAt.Store(c.now)
			c.now += gap
			c.arrive(c.now)
		}
	}
	return c
}

func TestOnlyPromptCallersAreTrusted(t *testing.T) {
	const quick = promptGap / 6
	require.False(t, new(caller).comeBack(100, 3*promptGap).fits(1))
	require.False(t, new(caller).comeBack(100, promptGap*3/2).fits(1))
	require.False(t, new(caller).comeBack(100, quick, 3*promptGap).fits(1), "it is slow too often")
	require.False(t, new(caller).comeBack(trusted-1, quick).fits(1))

	require.True(t, new(caller).comeBack(10, slices.Concat(slices.Repeat([]int64{quick}, 2*int(trusted)), []int64{int64(time.Second)})...).fits(1),
		"short bursts of prompt steps earn no loan")

	c := new(caller).comeBack(2*forfeit, quick)
	require.True(t, c.fits(1))
	require.True(t, c.comeBack(1, 3*promptGap).fits(1), "one slowish return is forgiven")
	require.True(t, c.comeBack(2, int64(time.Second)).fits(1), "and so is a pause between two bursts of work")
	require.False(t, c.comeBack(20, quick, quick, lendFor).fits(1))
	require.False(t, c.comeBack(trusted, quick).fits(1), "a caller that is often away must earn more")
	require.True(t, c.comeBack(forfeit, quick).fits(1))
}

// Otherwise the contention that loans would end keeps them from starting.
func TestCallersAreJudgedByTheirBetterReturns(t *testing.T) {
	const alone, contended = callerStay / 128, callerStay / 32
	c := new(caller).comeBack(100, alone, contended)
	require.True(t, c.fits(64))
	require.False(t, c.fits(128))
	require.False(t, c.comeBack(100, contended*3/4).fits(64))
}

func TestLoansPauseWhenTheCallersAreTooMuchForOneThread(t *testing.T) {
	const callers, each = 10, promptGap
	var l loan
	var now int64
	lend := func(times int) int64 {
		for range times {
			now += each
			l.count(now, callers)
		}
		return l.pausedUntil.Load()
	}
	for range 3 {
		require.Zero(t, lend(lapsBusy*callers))
		l.busy = 0 // an idle round
	}
	until := lend(lapsBusy*callers + 1)
	require.Greater(t, until, now+4*lapsBusy*callers*each)
}
