package ring

import (
	"flag"
	"fmt"
	"math"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/asleep"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
)

func TestMain(m *testing.M) {
	flag.Parse()
	if err := nouringtest.Refusal(); err != nil {
		// An example cannot skip itself.
		fmt.Println("skipping the examples: io_uring is refused here:", err)
		skip := flag.Lookup("test.skip").Value
		pattern := "^Example"
		if skip.String() != "" {
			pattern += "|" + skip.String()
		}
		_ = skip.Set(pattern)
	}
	os.Exit(m.Run())
}

// patience is how long a test waits for what must happen, before it fails.
const patience = 10 * time.Second

// kernels maps a release of Linux to what it lacks.
var kernels = map[string]Feature{
	"this": 0,
	"6.7":  NoIOWait,
	"5.19": NoIOWait | Futex | DeferTaskRun,
	"5.11": ^Feature(0),
}

func open(t *testing.T, o Options) *Ring {
	nouringtest.NeedURing(t)
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	r, err := New(o)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func each(t *testing.T, entries int, test func(*testing.T, *Ring)) {
	for name, lacks := range kernels {
		t.Run(name, func(t *testing.T) { test(t, open(t, Options{Entries: entries, Without: lacks})) })
	}
}

// collect returns the results of n operations by token.
func collect(t *testing.T, r *Ring, n int) map[uint64]int32 {
	t.Helper()
	results := map[uint64]int32{}
	for start := time.Now(); len(results) < n; {
		require.NoError(t, r.Enter(patience, len(results)%2 == 0))
		require.Less(t, time.Since(start), patience, "%d of %d completions came", len(results), n)
		for c, ok := r.Next(); ok; c, ok = r.Next() {
			if _, twice := results[c.Token]; twice {
				t.Fatalf("operation %d completed twice", c.Token)
			}
			results[c.Token] = c.Result
		}
	}
	return results
}

// pending submits op, and checks that it waits.
func pending(t *testing.T, r *Ring, token uint64, op Op) {
	t.Helper()
	r.Push(token, op)
	require.NoError(t, r.Enter(time.Millisecond, false))
	c, ok := r.Next()
	require.False(t, ok, "%+v", c)
}

func eventfd(t *testing.T) *sys.Waker {
	w, err := sys.NewWaker()
	require.NoError(t, err)
	t.Cleanup(w.Close)
	return w
}

func failed(errno unix.Errno) int32 { return -int32(errno) }

func TestEventfdReadAndPoll(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		w, buf := eventfd(t), make([]byte, 8)
		pending(t, r, 1, Poll(w.FD(), unix.POLLIN))
		w.Wake()
		require.Equal(t, map[uint64]int32{1: unix.POLLIN}, collect(t, r, 1))
		w.Wake()
		r.Push(math.MaxUint64, Read(w.FD(), buf))
		require.Equal(t, map[uint64]int32{math.MaxUint64: 8}, collect(t, r, 1))
		require.EqualValues(t, 2, buf[0])

		require.NoError(t, unix.SetNonblock(w.FD(), false))
		pending(t, r, 2, Read(w.FD(), buf))
		five := []byte{5, 7: 0}
		r.Push(3, Write(w.FD(), five).Async())
		require.Equal(t, map[uint64]int32{2: 8, 3: 8}, collect(t, r, 2))
		require.Equal(t, five, buf)
	})
}

func TestMultishotPollFiresAtEachWrite(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		w := eventfd(t)
		pending(t, r, 1, PollMultishot(w.FD(), unix.POLLIN))
		for range 3 {
			w.Wake()
			require.NoError(t, r.Enter(patience, false))
			c, _ := r.Next()
			require.Equal(t, Completion{Token: 1, Result: unix.POLLIN, More: true}, c)
		}
		r.Push(2, Cancel(1))
		require.Equal(t, map[uint64]int32{1: failed(unix.ECANCELED), 2: 0}, collect(t, r, 2))
	})
}

// The queue is shorter than the list, so the times' slots are reused.
func TestTimeoutsAreNeverEarlyAndCanBeCancelled(t *testing.T) {
	each(t, 2, func(t *testing.T, r *Ring) {
		lengths := []time.Duration{3 * time.Millisecond, math.MaxInt64, 0, time.Hour, -time.Hour, 50 * time.Microsecond}
		start := time.Now()
		for i, d := range lengths {
			r.Push(uint64(i), Timeout(d))
		}
		for left := 4; left > 0; {
			require.NoError(t, r.Enter(patience, false))
			require.Less(t, time.Since(start), patience)
			for c, ok := r.Next(); ok; c, ok = r.Next() {
				require.Equal(t, failed(unix.ETIME), c.Result)
				require.GreaterOrEqual(t, time.Since(start), lengths[c.Token])
				left--
			}
		}
		r.Push(10, Cancel(1))
		r.Push(11, Cancel(3))
		r.Push(12, Cancel(0))
		require.Equal(t, map[uint64]int32{1: failed(unix.ECANCELED), 3: failed(unix.ECANCELED), 10: 0, 11: 0, 12: failed(unix.ENOENT)},
			collect(t, r, 5))
	})
}

// Only a signal may end a sleep early, and the runtime sends few.
func TestEnterSleepsItsTimeout(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		for _, d := range []time.Duration{0, 1, longSleep - 1, longSleep, 4 * longSleep} {
			full := 0
			for i := range 8 {
				start := time.Now()
				require.NoError(t, r.Enter(d, i%2 == 0))
				if time.Since(start) >= d {
					full++
				}
			}
			require.GreaterOrEqual(t, full, 5, "sleeps of %v", d)
		}
	})
}

func TestASleepEndsAtACompletion(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		w, thread, buf := eventfd(t), unix.Gettid(), make([]byte, 8)
		for _, d := range []time.Duration{patience, -1} {
			pending(t, r, 1, Poll(w.FD(), unix.POLLIN))
			var waker sync.WaitGroup
			waker.Go(func() {
				asleep.Await(t, thread)
				w.Wake()
			})
			var late atomic.Bool
			rescue := time.AfterFunc(patience/2, func() {
				late.Store(true)
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			})
			for r.ready() == 0 && !late.Load() {
				require.NoError(t, r.Enter(d, true))
			}
			rescue.Stop()
			waker.Wait()
			require.False(t, late.Load(), "the completion did not end a sleep of %v", d)
			r.Push(2, Read(w.FD(), buf))
			require.Equal(t, map[uint64]int32{1: unix.POLLIN, 2: 8}, collect(t, r, 2))
		}
	})
}

func TestARingThatIsPolledDefersNothing(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		require.NotEqual(t, DeferTaskRun, r.Features()&(DeferTaskRun|NoIOWait))
	})
}

func TestFutexWaitAndWake(t *testing.T) {
	r := open(t, Options{})
	if r.Features()&Futex == 0 {
		t.Skip("this kernel has no ring futexes")
	}
	word := new(uint32)
	wake := func(most uintptr, shared bool) int {
		const futexWake = 1
		op := map[bool]uintptr{false: futexWake | futexPrivate, true: futexWake}[shared]
		woken, _, _ := unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), op, most)
		return int(woken)
	}
	for _, shared := range []bool{false, true} {
		*word = math.MaxUint32
		r.Push(0, FutexWait(word, 0, shared))
		require.Equal(t, map[uint64]int32{0: failed(unix.EAGAIN)}, collect(t, r, 1))
		for token := range uint64(4) {
			pending(t, r, token, FutexWait(word, math.MaxUint32, shared))
		}
		atomic.StoreUint32(word, 1)
		require.Zero(t, wake(1, !shared), "neither a store nor the other kind of wake counts")
		r.Push(11, Cancel(3))
		require.Equal(t, failed(unix.ECANCELED), collect(t, r, 2)[3])
		require.Equal(t, 1, wake(1, shared))
		require.Equal(t, map[uint64]int32{0: 0}, collect(t, r, 1))
		require.Equal(t, 2, wake(math.MaxInt32, shared))
		require.Equal(t, map[uint64]int32{1: 0, 2: 0}, collect(t, r, 2))
	}
}

func TestFullQueuesLoseNothingAndKeepOrder(t *testing.T) {
	each(t, 3, func(t *testing.T, r *Ring) {
		const n = 1000
		for token := range uint64(n) {
			r.Push(token, Op{})
			if token%300 == 299 {
				require.NoError(t, r.Enter(0, false))
			}
		}
		require.NotZero(t, atomic.LoadUint32(r.sqFlags)&sqOverflow)
		for next, start := uint64(0), time.Now(); next < n; {
			require.False(t, r.Quiet())
			require.NoError(t, r.Enter(patience, false))
			require.Less(t, time.Since(start), patience)
			for c, ok := r.Next(); ok; c, ok = r.Next() {
				require.Equal(t, Completion{Token: next}, c)
				next++
			}
		}
		require.NoError(t, r.Enter(0, false)) // a burst ends with an Enter that finds nothing
		require.True(t, r.Quiet())
	})
}

// One write ends more polls than an Enter runs, or the small queue holds.
func TestQuietHidesNoBurst(t *testing.T) {
	for _, entries := range []int{1, 256} {
		each(t, entries, func(t *testing.T, r *Ring) {
			const n = 200
			w := eventfd(t)
			for token := range uint64(n) {
				r.Push(token, Poll(w.FD(), unix.POLLIN))
			}
			require.NoError(t, r.Enter(0, false))
			require.True(t, r.Quiet())
			w.Wake()
			seen := 0
			for !r.Quiet() {
				require.NoError(t, r.Enter(0, false))
				for _, ok := r.Next(); ok; _, ok = r.Next() {
					seen++
				}
			}
			require.Equal(t, n, seen, "%d entries", entries)
		})
	}
}

func TestBadOperationSparesTheRest(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		w := eventfd(t)
		r.Push(1, Op{entry: sqe{opcode: 255}})
		r.Push(2, Poll(1<<32+w.FD(), unix.POLLOUT))
		r.Push(3, Send(w.FD(), nil, 0))
		r.Push(4, Accept(-1, 0))
		r.Push(5, Op{})
		require.Equal(t, map[uint64]int32{
			1: failed(unix.EINVAL), 2: failed(unix.EBADF), 3: failed(unix.ENOTSOCK), 4: failed(unix.EBADF), 5: 0,
		}, collect(t, r, 5))
	})
}

func TestSignalsEndASleepAndLoseNothing(t *testing.T) {
	each(t, 0, func(t *testing.T, r *Ring) {
		w, thread := eventfd(t), unix.Gettid()
		var stop atomic.Bool
		var sender sync.WaitGroup
		defer sender.Wait()
		defer stop.Store(true)
		sender.Go(func() {
			for ; !stop.Load(); time.Sleep(time.Millisecond) {
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			}
		})
		r.Push(1, Poll(w.FD(), unix.POLLIN))
		for i, d := range []time.Duration{-1, -1, patience, math.MaxInt64} {
			require.NoError(t, r.Enter(d, i%2 == 0))
		}
		w.Wake()
		require.Equal(t, map[uint64]int32{1: unix.POLLIN}, collect(t, r, 1))
	})
}

// iowaiters puts n rings to sleep, each with a request in flight, and returns
// the least number of threads that the system then counts as in iowait.
func iowaiters(t *testing.T, n int, o Options, sleep func(*Ring)) int {
	w := eventfd(t)
	var armed, ended sync.WaitGroup
	defer ended.Wait()
	defer w.Wake()
	armed.Add(n)
	for range n {
		ended.Go(func() {
			runtime.LockOSThread() // the thread ends with the goroutine
			r, err := New(o)
			armed.Done()
			if !assert.NoError(t, err) {
				return
			}
			r.Push(1, Poll(w.FD(), unix.POLLIN))
			for r.ready() == 0 {
				sleep(r)
			}
			assert.NoError(t, r.Close())
		})
	}
	armed.Wait()
	least := math.MaxInt
	for i := range 20 {
		time.Sleep(5 * time.Millisecond) // the time between samples
		stat, err := os.ReadFile("/proc/stat")
		require.NoError(t, err)
		count, err := strconv.Atoi(string(regexp.MustCompile(`procs_blocked (\d+)`).FindSubmatch(stat)[1]))
		require.NoError(t, err)
		if i >= 10 {
			least = min(least, count)
		}
	}
	return least
}

func TestIdleRingIsNotIOWait(t *testing.T) {
	nouringtest.NeedURing(t)
	const n = 32
	plainly := func(r *Ring) {
		r.features &^= NoIOWait
		_ = r.enter(-1, true)
	}
	if iowaiters(t, n, Options{}, plainly) < n/2 {
		t.Skip("this kernel counts no ring as iowait")
	}
	for name, lacks := range kernels {
		for _, d := range []time.Duration{-1, time.Hour} {
			idle := func(r *Ring) { assert.NoError(t, r.Enter(d, true)) }
			assert.Less(t, iowaiters(t, n, Options{Without: lacks}, idle), n/2, "kernel %s, timeout %v", name, d)
		}
	}
}

func TestWarmRingDoesNotAllocate(t *testing.T) {
	each(t, 2, func(t *testing.T, r *Ring) {
		w, buf := eventfd(t), make([]byte, 8)
		require.Zero(t, allocs.Warm(1, func() {
			for i := range 20 {
				w.Wake()
				r.Push(1, Read(w.FD(), buf))
				r.Push(2, Timeout(time.Microsecond))
				r.Push(3, Cancel(9))
				for left := 3; left > 0; {
					if err := r.Enter(patience, i%2 == 0); err != nil {
						t.Fatal(err)
					}
					for _, ok := r.Next(); ok; _, ok = r.Next() {
						left--
					}
				}
			}
		}))
	})
}

func TestAnotherThreadIsTold(t *testing.T) {
	r := open(t, Options{})
	if r.Features()&DeferTaskRun == 0 {
		t.Skip("this kernel does not know a ring's thread")
	}
	result := make(chan error)
	go func() { result <- r.Enter(0, false) }()
	err := <-result
	require.ErrorIs(t, err, gpuring.ErrInvalid)
	require.ErrorContains(t, err, "LockOSThread")
}

func TestClosedRingIsInert(t *testing.T) {
	r := open(t, Options{})
	fd := r.fd
	r.Push(1, Op{})
	require.NoError(t, r.Enter(0, false))
	require.NoError(t, r.Close())
	r.Push(2, Op{})
	_, ok := r.Next()
	require.False(t, ok)
	require.True(t, r.Quiet())
	require.ErrorIs(t, r.Enter(-1, false), gpuring.ErrClosed)
	link, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	require.NotContains(t, link+string(maps), "io_uring")
}

func TestStructuresHaveTheKernelsSizes(t *testing.T) {
	require.Equal(t, []uintptr{64, 16, 120, 24, 16 + 256*8},
		[]uintptr{unsafe.Sizeof(sqe{}), unsafe.Sizeof(cqe{}), unsafe.Sizeof(params{}), unsafe.Sizeof(waitArg{}), unsafe.Sizeof(probe{})})
}
