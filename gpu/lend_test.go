package gpu

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/internal/host"
	"github.com/gpuring/gpuring/internal/simdriver"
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
	k.loan.out.Store(true)
	before := host.Now()
	k.recall()
	require.GreaterOrEqual(t, k.loan.pausedUntil.Load(), before+lendPause)
	k.loan.pausedUntil.Store(host.Never)
	require.False(t, k.mayLend())
	k.loan.pausedUntil.Store(before)
	require.True(t, k.mayLend())
}

func TestOnlyPromptCallersAreTrusted(t *testing.T) {
	var p promptness
	now := int64(1)
	comeBack := func(times int, gap int64) bool {
		for range times {
			p.leftAt.Store(now)
			now += gap
			p.arrive(now)
		}
		return p.score.Load() >= trusted
	}
	require.False(t, comeBack(100, 2*promptGap))
	require.True(t, comeBack(100, promptGap))
	require.True(t, comeBack(1, 2*promptGap), "one slowish return is forgiven")
	require.False(t, comeBack(1, lendFor))
	require.False(t, comeBack(int(trusted), promptGap), "a caller that was away must earn more")
}
