package poller

import (
	"math"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/ring"
)

// Only a signal may end a sleep early, and the runtime sends few.
func TestTimeoutsRunTheirLength(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		r.turn(0)
		for _, ns := range []int64{1, 30_000, 999_999, 1_500_000, 5_000_000} {
			full := 0
			for range 8 {
				start := sys.Now()
				if r.turn(ns); sys.Now()-start >= ns {
					full++
				}
			}
			require.GreaterOrEqual(t, full, 5, "sleeps of %d ns", ns)
		}
	})
}

func TestEveryWakeEndsOneWait(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		for _, ns := range []int64{patience, -1, math.MaxInt64, patience} {
			r.waker.Wake()
			r.waker.Wake()
			r.turn(ns)
			require.Empty(t, r.out)
			r.settle()
		}
	})
}

func TestWakeBeforeOpenIsKept(t *testing.T) {
	for _, b := range backends {
		t.Run(b.name, func(t *testing.T) {
			if b.uring {
				nouringtest.NeedURing(t)
			}
			r := newRig(t, func(fd int) (Poller, error) {
				(&file{fd}).put(t, "\x01\x00\x00\x00\x00\x00\x00\x00")
				return b.open(fd)
			})
			r.turn(patience)
			r.settle()
		})
	}
}

func TestNoWakeIsLostInARace(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		const rounds = 120
		var posted atomic.Int64
		next := make(chan struct{}, 1)
		defer close(next)
		go func() {
			for range next {
				posted.Add(1)
				r.waker.Wake()
			}
		}()
		for i := range int64(rounds) {
			r.last, r.ended[uint64(i)] = uint64(i+1), 0 // with and without handoff
			next <- struct{}{}
			for posted.Load() == i {
				r.turn(patience)
			}
		}
	})
}

func TestSignalEndsAWaitWithoutError(t *testing.T) {
	each(t, func(_ *testing.T, r *rig) {
		thread := unix.Gettid()
		var stop atomic.Bool
		stopped := make(chan struct{})
		defer func() { stop.Store(true); <-stopped }()
		go func() {
			defer close(stopped)
			for ; !stop.Load(); time.Sleep(time.Millisecond) {
				_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			}
		}()
		for range 5 {
			r.turn(patience)
		}
	})
}

// A spinning loop calls Wait only when Quiet is false.
func TestQuietHidesNoCompletion(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		r.settle()
		require.True(t, r.Quiet())
		var peers []*file
		for range 100 {
			a, b := sockets(t)
			r.submit(Request{Kind: Readable, FD: a.fd})
			peers = append(peers, b)
		}
		require.False(t, r.Quiet())
		r.settle()
		for _, b := range peers {
			b.put(t, "x")
		}
		for deadline := sys.Now() + patience; len(r.ended) < len(peers); runtime.Gosched() {
			require.Less(t, sys.Now(), deadline, "%d completions seen", len(r.ended))
			if !r.Quiet() {
				r.turn(0)
			}
		}
		r.settle()
		require.True(t, r.Quiet())
	})
}

func TestFutexWait(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		word := new(uint32)
		if !r.Futexes() {
			require.Equal(t, failure(unix.EOPNOTSUPP), r.do(Request{Kind: FutexWait, Word: word}))
			return
		}
		require.Equal(t, failure(unix.EFAULT), r.do(Request{Kind: FutexWait}))
		require.Equal(t, failure(unix.EAGAIN), r.do(Request{Kind: FutexWait, Word: word, Expect: 1}))
		*word = math.MaxUint32
		for op, shared := range map[uintptr]bool{1: true, 129: false} { // FUTEX_WAKE, and its private form
			q := Request{Kind: FutexWait, Word: word, Expect: *word, Shared: shared}
			first, second, third := r.pending(q), r.pending(q), r.pending(q)
			r.cancelled(second)
			require.EqualValues(t, 2, outcome(unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), op, math.MaxInt32)))
			require.Zero(t, r.result(first))
			require.Zero(t, r.result(third))
		}
	})
}

func TestWarmTurnsDoNotAllocate(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		a, b := sockets(t)
		from, to := pipe(t)
		in, text, word := make([]byte, 8), []byte("x"), new(uint32)
		out := make([]Completion, 0, 16)
		wait := func(ns int64, handoff bool) {
			var err error
			if out, err = r.Wait(ns, handoff, out); err != nil {
				t.Fatal(err)
			}
		}
		require.Zero(t, allocs.Warm(1, func() {
			for i := range 20 {
				out = out[:0]
				r.Submit(1, Request{Kind: Read, FD: a.fd, Buf: in[:4]})
				r.Submit(2, Request{Kind: Read, FD: from.fd, Buf: in[4:]})
				r.Submit(3, Request{Kind: Readable, FD: b.fd})
				r.Submit(4, Request{Kind: FutexWait, Word: word, Expect: 1})
				wait(0, false)
				wait(1000, i%2 == 0)
				r.waker.Wake()
				r.Submit(5, Request{Kind: Write, FD: b.fd, Buf: text})
				r.Submit(6, Request{Kind: Write, FD: to.fd, Buf: text})
				r.Cancel(3)
				for len(out) < 6 {
					wait(patience, i%2 == 0)
				}
			}
		}))
	})
}

func TestCloseLeavesTheEventfdAndEndsWaits(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.Close())
		_, err := r.Wait(-1, false, nil)
		require.ErrorIs(t, err, gpuring.ErrClosed)
		r.waker.Wake()
		require.False(t, r.waker.Sleep(patience, false))
	})
}

func TestOpenNamesWhatIsWrong(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_, err := Open("kqueue", newWaker(t).FD())
	require.ErrorIs(t, err, gpuring.ErrBackend)
	require.ErrorContains(t, err, `"kqueue": use "io-uring" or "epoll"`)
	for _, name := range []string{Epoll, IOUring} {
		t.Run(name, func(t *testing.T) {
			if name == IOUring {
				nouringtest.NeedURing(t)
			}
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			_, err := Open(name, -1)
			require.Equal(t, gpuring.ErrBackend, gpuring.CodeOf(err))
			require.ErrorIs(t, err, unix.EBADF)
			require.ErrorContains(t, err, "eventfd")
		})
	}
}

func TestRefusedEpollGivesTheRemedy(t *testing.T) {
	for errno, remedy := range map[unix.Errno]string{unix.EPERM: "allow epoll_create1", unix.EMFILE: "ulimit -n", unix.ENOMEM: "memory"} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			if nouringtest.Refusing(t, errno, unix.SYS_EPOLL_CREATE1) {
				_, err := Open(Epoll, newWaker(t).FD())
				require.ErrorIs(t, err, gpuring.ErrBackend)
				require.ErrorIs(t, err, errno)
				require.ErrorContains(t, err, remedy)
			}
		})
	}
}

// An old container profile refuses every call that is newer than itself.
func TestEpollServesWhereNewCallsAreRefused(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EPERM, unix.ENOSYS} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			if !nouringtest.Refusing(t, errno, unix.SYS_IO_URING_SETUP, unix.SYS_EPOLL_PWAIT2,
				unix.SYS_PREADV2, unix.SYS_PWRITEV2, unix.SYS_STATX) {
				return
			}
			_, err := Open(IOUring, newWaker(t).FD())
			require.ErrorIs(t, err, gpuring.ErrBackend)
			require.ErrorContains(t, err, "seccomp")

			r := newRig(t, func(fd int) (Poller, error) { return Open(Epoll, fd) })
			require.False(t, r.Poller.(*epoll).pwait2)
			from, to := pipe(t)
			require.NoError(t, unix.SetNonblock(from.fd, false))
			require.NoError(t, unix.SetNonblock(to.fd, false))
			streamsInOrder(t, r, from, to)
			regularFile(t, r)
		})
	}
}

// Only the kernel's own retries of a send show the miss at will, so the test
// starts one in the ring as the poller would not.
func TestCancelThatMissesIsRepeated(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		p, ok := r.Poller.(*uring)
		if !ok {
			t.Skip("epoll's cancels cannot miss")
		}
		a, b := sockets(t)
		a.fill(t)
		require.NoError(t, unix.Shutdown(b.fd, unix.SHUT_WR))
		r.last++
		q := p.admit(r.last, Request{Kind: Write, FD: a.fd, Buf: []byte("x")})
		p.ring.Push(r.last, ring.Send(a.fd, q.Buf, 0))
		r.cancelled(r.last)
	})
}
