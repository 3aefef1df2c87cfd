package gpu

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/swap"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/reactor"
)

func needsBerths(t *testing.T) {
	t.Helper()
	if !swap.Allowed() {
		t.Skip("this release of Go has not been checked")
	}
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
}

func useProcessors(t *testing.T, n int) {
	before := runtime.GOMAXPROCS(n)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
}

// lodger is a guest of berths that have no desk, and so no fuse to rouse it.
type lodger struct {
	guest
	cancel chan struct{}
	woke   chan bool // whether with the seat
}

func newLodger(deadline int64) *lodger {
	cancel := make(chan struct{})
	return &lodger{guest{&Stream{}, &loop.Waiter{Ch: make(chan error, 1)}, cancel, deadline}, cancel, make(chan bool, 1)}
}

func (l *lodger) enter(t *testing.T, bs *berths, borrower *Stream) *lodger {
	t.Helper()
	booked := make(chan bool)
	go func() {
		b := bs.book(l.guest, borrower)
		if booked <- b != nil; b != nil {
			l.woke <- b.sleep(l.stream)
		}
	}()
	require.True(t, <-booked)
	return l
}

func (l *lodger) asleepIn(bs *berths) bool {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	b := l.stream.berth.Load()
	return b != nil && b.holds(l.stream)
}

func TestALenderTakesTheBerthOfItsBorrower(t *testing.T) {
	needsBerths(t)
	var bs berths
	defer bs.close()
	last := newLodger(sys.Never).enter(t, &bs, nil)
	for range 3 {
		next := newLodger(sys.Never).enter(t, &bs, last.stream)
		require.False(t, <-last.woke)
		last.stream.rouseGuest()
		require.True(t, next.asleepIn(&bs))
		last = next
	}
	require.Len(t, bs.taken, 1)
	require.True(t, bs.handSeat())
	require.False(t, bs.handSeat())
	require.True(t, <-last.woke)

	again := newLodger(sys.Never).enter(t, &bs, nil)
	again.stream.rouseGuest()
	require.False(t, <-again.woke)
	require.Len(t, bs.free, 1)
}

func TestWhoGetsNoBerth(t *testing.T) {
	needsBerths(t)
	var bs, others berths
	defer others.close()
	var all []*lodger
	for range maxBerths {
		all = append(all, newLodger(sys.Never).enter(t, &bs, nil))
	}
	require.Nil(t, bs.book(newLodger(sys.Never).guest, nil), "they are full")
	require.Nil(t, others.book(all[0].guest, nil), "its stream has a guest")
	require.Nil(t, others.book(newLodger(sys.Never).guest, all[0].stream), "the borrower is at another desk")
	served := newLodger(sys.Never)
	served.waiter.Ch <- nil
	require.Nil(t, others.book(served.guest, nil))

	bs.close()
	for _, l := range all {
		require.False(t, <-l.woke)
	}
}

// Nobody would run the timers of the processor on which the swaps happen.
func TestNobodyIsAdmittedWhileNoProcessorIsIdle(t *testing.T) {
	needsBerths(t)
	useProcessors(t, 2)
	var bs berths
	g, now := newLodger(sys.Never).guest, int64(0)
	admitted := func() bool {
		now += censusEvery
		return bs.admit(g, now, 1)
	}
	require.Eventually(t, admitted, time.Minute, time.Millisecond)
	require.Zero(t, allocs.Warm(10, func() { admitted() }))

	var stop atomic.Bool
	defer stop.Store(true)
	go func() {
		for !stop.Load() {
			continue
		}
	}()
	require.Eventually(t, func() bool {
		for range 100 {
			if admitted() {
				return false
			}
		}
		return true
	}, time.Minute, time.Millisecond)
}

func TestVisitsRouseTheGuestsWhoseContextsEnd(t *testing.T) {
	needsBerths(t)
	var bs berths
	defer bs.close()
	now := int64(time.Hour)
	cancelled := newLodger(sys.Never).enter(t, &bs, nil)
	timed := newLodger(now+nearDeadline+cancelEvery+lendFor).enter(t, &bs, nil)
	patient := newLodger(sys.Never).enter(t, &bs, nil)
	pass := func(ns int64) {
		for end := now + ns; now < end; now += lendFor {
			bs.visit(now, now+lendFor)
		}
	}
	pass(lendFor)
	close(cancelled.cancel)
	pass(cancelEvery)
	require.False(t, cancelled.asleepIn(&bs))
	require.True(t, timed.asleepIn(&bs))
	pass(timed.deadline - now - lendFor)
	require.False(t, timed.asleepIn(&bs))
	require.True(t, patient.asleepIn(&bs))
	bs.visit(now, now+cancelEvery+1)
	for _, l := range []*lodger{cancelled, timed, patient} {
		require.False(t, <-l.woke)
	}
}

// crowd is a device with one desk, whose callers are trusted however slow the host.
type crowd struct {
	t   *testing.T
	ctx context.Context
	drv *simdriver.Driver
	dev *Device
}

func newCrowd(t *testing.T) *crowd {
	t.Helper()
	needsBerths(t)
	useProcessors(t, 8) // so that some are idle
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	r, err := reactor.New(reactor.Options{Backend: "epoll"})
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, r.Close(ctx))
		cancel()
	})
	c := &crowd{t: t, ctx: ctx, drv: simdriver.New(0, nil)}
	c.dev, err = newDevice(r, c.drv, Options{Seats: 1})
	require.NoError(t, err)
	return c
}

func (c *crowd) stream() *Stream {
	s, err := c.dev.NewStream()
	require.NoError(c.t, err)
	return s
}

func (c *crowd) sync(ctx context.Context, s *Stream) error {
	s.prompt.leftAt.Store(0)
	s.prompt.score.Store(2 * forfeit)
	for _, k := range c.dev.allDesks() {
		k.loan.pausedUntil.Store(0)
	}
	return s.Sync(ctx)
}

// relay has callers pass a turn round, each ending the wait of the next, until the
// device fails. Some are locked to their threads.
func (c *crowd) relay(callers int, steps *atomic.Int64) (ended func() error) {
	var all sync.WaitGroup
	holds, failures := make(chan func(), callers), make([]error, callers)
	for i := range callers {
		s, random := c.stream(), rand.New(rand.NewPCG(1, uint64(i)))
		step := func() error {
			if random.IntN(16) == 0 {
				runtime.LockOSThread()
				defer runtime.UnlockOSThread()
			}
			release, err := c.drv.Hold(s.handle)
			if err != nil {
				return c.dev.Err()
			}
			var released atomic.Bool
			holds <- func() { released.Store(true); release() }
			if steps.Add(1) >= int64(callers) {
				(<-holds)()
			}
			if err = c.sync(c.ctx, s); err == nil && !released.Load() {
				return errors.New("a wait ended early")
			}
			return err
		}
		all.Go(func() {
			for failures[i] == nil && c.dev.Err() == nil {
				failures[i] = step()
			}
		})
	}
	return func() error {
		all.Wait()
		for len(holds) > 0 {
			(<-holds)()
		}
		for _, err := range failures {
			if err != nil && !errors.Is(err, c.dev.Err()) {
				return err
			}
		}
		return nil
	}
}

// berthed begins a wait that cannot end well, and returns once it sleeps in a berth.
func (c *crowd) berthed() (s *Stream, cancel func(), result <-chan error) {
	s = c.stream()
	release, err := c.drv.Hold(s.handle)
	require.NoError(c.t, err)
	c.t.Cleanup(release)
	for c.ctx.Err() == nil {
		ctx, cancel := context.WithCancel(c.ctx)
		ended := make(chan error, 1)
		go func() { ended <- c.sync(ctx, s) }()
		for soon := time.Now().Add(20 * time.Millisecond); time.Now().Before(soon); runtime.Gosched() {
			if s.berth.Load() != nil {
				return s, cancel, ended
			}
		}
		cancel() // it found the seat taken, and parked
		require.ErrorIs(c.t, <-ended, gpuring.ErrCancelled)
	}
	require.FailNow(c.t, "no caller slept in a berth")
	return nil, nil, nil
}

func TestEveryWaitEndsAmongFrequentLoans(t *testing.T) {
	for name, end := range map[string]func(*crowd) error{
		"poisoned": func(c *crowd) error { c.dev.Poison(errors.New("a test")); return gpuring.ErrDeviceLost },
		"closed":   func(c *crowd) error { assert.NoError(c.t, c.dev.Close(c.ctx)); return gpuring.ErrClosed },
	} {
		t.Run(name, func(t *testing.T) {
			c := newCrowd(t)
			var steps atomic.Int64
			ended := c.relay(12, &steps)
			for range 5 {
				_, cancel, result := c.berthed()
				cancel()
				require.ErrorIs(t, <-result, gpuring.ErrCancelled)

				s, cancel, result := c.berthed()
				require.NoError(t, s.Close())
				require.ErrorIs(t, <-result, gpuring.ErrClosed)
				cancel()
			}
			require.Eventually(t, func() bool { return steps.Load() > 2000 }, time.Minute, time.Millisecond)
			_, cancel, result := c.berthed()
			defer cancel()
			want := end(c)
			require.ErrorIs(t, <-result, want)
			require.NoError(t, ended())
		})
	}
}

func TestGuestsAreRousedUnlessTheFuseKeepsBurning(t *testing.T) {
	c := newCrowd(t)
	k, err := c.dev.pickDesk()
	require.NoError(t, err)
	<-k.seat
	k.loan.fuse, err = sys.NewFuse(k.recall)
	require.NoError(t, err)

	l, now := newLodger(sys.Never).enter(t, &k.berths, nil), sys.Now()
	k.beforeSleep(now, now+int64(time.Hour))
	require.False(t, <-l.woke)

	// The holder does not come back from this sleep, as if the driver held it.
	l = newLodger(sys.Never).enter(t, &k.berths, nil)
	k.loan.lentAt = sys.Now()
	k.beforeSleep(k.loan.lentAt, k.loan.lentAt)
	require.False(t, <-l.woke)

	l = newLodger(sys.Never).enter(t, &k.berths, nil)
	k.pass()
	require.True(t, <-l.woke)
	k.pass()
	require.Len(t, k.seat, 1)
}

// The fuse would rouse these too, but only once loans cease. This one does nothing.
func TestGuestsAreRousedWhileLoansGoOn(t *testing.T) {
	c := newCrowd(t)
	k, err := c.dev.pickDesk()
	require.NoError(t, err)
	<-k.seat
	defer k.pass()
	k.loan.fuse, err = sys.NewFuse(func() {})
	require.NoError(t, err)

	served := newLodger(sys.Never)
	served.stream = c.stream()
	m, err := served.stream.Mark()
	require.NoError(t, err)
	served.waiter.Tag = deskLane
	served.stream.mu.Lock()
	served.stream.subscribe(m.seq, served.waiter, sys.Now(), &k.watch)
	served.stream.mu.Unlock()
	served.enter(t, &k.berths, nil)
	served.stream.finish(m.seq, sys.Now(), nil)
	require.False(t, served.asleepIn(&k.berths))
	require.False(t, <-served.woke)

	cancelled := newLodger(sys.Never).enter(t, &k.berths, nil)
	close(cancelled.cancel)
	k.lastServed = served.stream
	require.False(t, k.lend(served.guest))
	require.False(t, cancelled.asleepIn(&k.berths))
	require.False(t, <-cancelled.woke)
	require.True(t, k.claim())
}
