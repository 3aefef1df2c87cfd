package loop

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/sys"
)

func TestAListBehavesAsASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var lists [2]List
	var models [2][]*Waiter
	for range 20_000 {
		i := random.IntN(2)
		q, model := &lists[i], models[i]
		switch move := random.IntN(8); {
		case move < 3 || len(model) == 0:
			w := new(Waiter)
			q.Push(w)
			model = append(model, w)
		case move < 5:
			require.Same(t, model[0], q.Pop())
			model = model[1:]
		case move < 7:
			at := random.IntN(len(model))
			q.Remove(model[at])
			model = slices.Delete(model, at, at+1)
		default:
			q.splice(&lists[1-i])
			model, models[1-i] = append(model, models[1-i]...), nil
		}
		models[i] = model
		for i := range lists {
			require.Equal(t, len(models[i]) == 0, lists[i].Empty())
		}
	}
	require.Nil(t, new(List).Pop())
}

func TestThePoolOfWaitersIsBounded(t *testing.T) {
	l := NewVirtual(Config{})
	var burst []*Waiter
	for range maxPooled + 10 {
		burst = append(burst, l.Borrow())
	}
	for _, w := range burst {
		l.Return(w)
	}
	require.Equal(t, maxPooled, l.blockers.count)
	require.Same(t, burst[maxPooled-1], l.Borrow())
}

// rings returns an alarm, and a function that takes the count of its eventfd.
func rings(t *testing.T) (*Alarm, func() uint64) {
	waker, err := sys.NewWaker()
	require.NoError(t, err)
	t.Cleanup(waker.Close)
	return &Alarm{Waker: waker}, func() uint64 {
		var count [8]byte
		if _, err := unix.Read(waker.FD(), count[:]); err != nil {
			require.ErrorIs(t, err, unix.EAGAIN)
		}
		return binary.NativeEndian.Uint64(count[:])
	}
}

func TestRingsMergeIntoOneWrite(t *testing.T) {
	a, writes := rings(t)
	a.RingBy(0)
	require.Zero(t, writes(), "it is awake")

	until := sys.Add(sys.Now(), time.Hour)
	a.Sleep(sys.Now(), until, func() int64 { return until }, func(int64, bool) {
		a.RingBy(until)
		require.Zero(t, writes(), "it wakes by then anyway")
		var group sync.WaitGroup
		for i := range int64(64) {
			group.Go(func() { a.RingBy(until - 1 - i) })
		}
		group.Wait()
	})
	require.Equal(t, uint64(1), a.Wakeups.Load())
	a.RingBy(0)
	require.Equal(t, uint64(1), writes())
}

// Work that comes as the sleeper lies down is either seen, or rings.
func TestAnAlarmLosesNoWakeup(t *testing.T) {
	a, writes := rings(t)
	a.Sleep(sys.Now(), sys.Never, func() int64 { return 0 }, func(int64, bool) { t.Error("it slept on work") })
	a.Sleep(sys.Now(), sys.Never, func() int64 {
		a.RingBy(0) // just after the sleeper's last look
		return sys.Never
	}, func(ns int64, _ bool) { require.Negative(t, ns) })
	require.Equal(t, uint64(1), writes())
}

func TestTicksRoundAwayFromEarly(t *testing.T) {
	for ns, want := range map[int64][2]uint64{
		0: {0, 0}, 1: {1, 0}, 999: {1, 0}, 1000: {1, 1}, 1001: {2, 1},
		sys.Never: {math.MaxInt64/1000 + 1, math.MaxInt64 / 1000},
	} {
		require.Equal(t, want, [2]uint64{Tick(ns), TickPassed(ns)}, "%d ns", ns)
	}
	require.Zero(t, Tick(math.MinInt64))
}

func TestAMetersBucketsEndAtPowersOfTwo(t *testing.T) {
	for ns, bucket := range map[int64]int{-5: 0, 0: 0, 1000: 0, 1001: 1, 2000: 1, 2001: 2, 1024_000: 10, 1024_001: 11, math.MaxInt64: Buckets - 1} {
		var m Meter
		m.Observe(ns)
		var want [Buckets]uint64
		want[bucket] = 1
		counts, _ := m.Read()
		require.Equal(t, want, counts, "%d ns", ns)
	}
}

func TestAResultThatRacedWithCloseIsStillDelivered(t *testing.T) {
	l := NewVirtual(Config{})
	require.NoError(t, l.Close(t.Context()))
	results := make(chan error)
	var q List
	for range 2 {
		q.Settle(&Waiter{Fn: func(err error) { results <- err; panic("the next is owed too") }}, errClosed)
	}
	l.Run(&q)
	require.Equal(t, errClosed, <-results)
	require.Equal(t, errClosed, <-results)
}
