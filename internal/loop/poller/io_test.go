package poller

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBytesArriveInOrder(t *testing.T) { eachChannel(t, streamsInOrder) }

// Both ends are on one thread, so a call that blocked would never return.
func streamsInOrder(t *testing.T, r *rig, from, to *file) {
	flags, _ := unix.FcntlInt(uintptr(to.fd), unix.F_GETFL, 0)
	_ = unix.SetsockoptInt(to.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<16)
	want := make([]byte, 150_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	got := make([]byte, len(want))
	type side struct {
		Request
		token uint64
	}
	sides := []*side{{Request: Request{Kind: Write, FD: to.fd, Buf: want}}, {Request: Request{Kind: Read, FD: from.fd, Buf: got}}}
	for len(sides[0].Buf)+len(sides[1].Buf) > 0 {
		for _, s := range sides {
			if s.token == 0 && len(s.Buf) > 0 {
				s.token = r.submit(s.Request)
			}
		}
		r.turn(patience)
		for _, s := range sides {
			if n, ok := r.ended[s.token]; ok {
				require.Positive(t, n)
				s.Buf, s.token = s.Buf[n:], 0
			}
		}
	}
	require.True(t, bytes.Equal(want, got))
	after, _ := unix.FcntlInt(uintptr(to.fd), unix.F_GETFL, 0)
	require.Equal(t, flags, after)
}

func TestCancelledReadTakesNothing(t *testing.T) {
	eachChannel(t, func(t *testing.T, r *rig, from, to *file) {
		lost, buf := make([]byte, 4), make([]byte, 4)
		r.cancelled(r.submit(Request{Kind: Read, FD: from.fd, Buf: lost}))
		r.cancelled(r.pending(Request{Kind: Read, FD: from.fd, Buf: lost}))
		require.Zero(t, r.do(Request{Kind: Writable, FD: to.fd}))
		ready := r.pending(Request{Kind: Readable, FD: from.fd})
		to.put(t, "ab")
		require.Zero(t, r.result(ready))
		require.EqualValues(t, 2, r.do(Request{Kind: Read, FD: from.fd, Buf: buf}))
		require.Equal(t, "ab\x00\x00", string(buf))
		require.Equal(t, make([]byte, 4), lost)
	})
}

func TestWriteThatNobodyReadsCanBeCancelled(t *testing.T) {
	eachChannel(t, func(t *testing.T, r *rig, _, to *file) {
		_ = unix.SetsockoptInt(to.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1<<14)
		for buf := make([]byte, 1<<20); ; {
			token := r.submit(Request{Kind: Write, FD: to.fd, Buf: buf})
			r.turn(0)
			if _, ok := r.ended[token]; !ok {
				r.settle()
			}
			r.Cancel(token)
			n := r.result(token)
			if n == failure(unix.ECANCELED) {
				return
			}
			require.Positive(t, n)
		}
	})
}

func TestOneDescriptorServesInOrderAndBothWays(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		a, b := sockets(t)
		buf := []byte("......")
		var reads []uint64
		for i := range buf {
			reads = append(reads, r.submit(Request{Kind: Read, FD: a.fd, Buf: buf[i : i+1]}))
		}
		a.fill(t)
		write := r.pending(Request{Kind: Write, FD: a.fd, Buf: []byte("w")})
		for _, i := range []int{2, 5, 0} {
			r.cancelled(reads[i])
		}
		b.drain()
		require.EqualValues(t, 1, r.result(write))
		b.put(t, "xyz")
		r.result(reads[4])
		require.Equal(t, ".x.yz.", string(buf))
		require.Equal(t, []uint64{reads[1], reads[3], reads[4]}, r.order[4:])
	})
}

// A client that has sent its request and shut its side may still read slowly.
func TestHalfClosedPeerDoesNotMakeAFullSocketWritable(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		a, b := sockets(t)
		require.NoError(t, unix.Shutdown(b.fd, unix.SHUT_WR))
		before := descriptors(t)
		for _, q := range []Request{{Kind: Writable, FD: a.fd}, {Kind: Write, FD: a.fd, Buf: []byte("x")}} {
			a.fill(t)
			r.cancelled(r.pending(q))
			r.cancelled(r.submit(q))
			token := r.pending(q)
			b.drain()
			require.EqualValues(t, len(q.Buf), r.result(token))
		}
		require.Equal(t, before, descriptors(t))
	})
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestClosedPeerEndsWhatWaits(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		from, to := pipe(t)
		read, ready := r.pending(Request{Kind: Read, FD: from.fd, Buf: make([]byte, 1)}), r.pending(Request{Kind: Readable, FD: from.fd})
		to.close()
		require.Zero(t, r.result(read))
		require.Zero(t, r.result(ready))

		from, to = pipe(t)
		to.fill(t)
		write, ready := r.pending(Request{Kind: Write, FD: to.fd, Buf: []byte("x")}), r.pending(Request{Kind: Writable, FD: to.fd})
		from.close()
		require.Equal(t, failure(unix.EPIPE), r.result(write))
		require.Zero(t, r.result(ready))
	})
}

func TestSocketWriteRaisesNoSIGPIPE(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		signals := make(chan os.Signal, 2)
		signal.Notify(signals, unix.SIGPIPE)
		a, b := sockets(t)
		b.close()
		result := r.do(Request{Kind: Write, FD: a.fd, Buf: []byte("x")})
		signal.Stop(signals) // waits for signals on their way
		require.Equal(t, failure(unix.EPIPE), result)
		require.Empty(t, signals)
	})
}

func TestAccept(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		listener, dial := listen(t)
		q := Request{Kind: Accept, FD: listener.fd}
		for _, nonblocking := range []bool{false, true} {
			require.NoError(t, unix.SetNonblock(listener.fd, nonblocking))
			r.cancelled(r.pending(q))
			first, second := r.pending(q), r.pending(q)
			for _, token := range []uint64{first, second} {
				dial().put(t, "hi")
				require.Positive(t, r.result(token))
				c := own(t, int(r.result(token)), nil)
				status, _ := unix.FcntlInt(uintptr(c.fd), unix.F_GETFL, 0)
				flags, _ := unix.FcntlInt(uintptr(c.fd), unix.F_GETFD, 0)
				require.Equal(t, []int{unix.O_NONBLOCK, unix.FD_CLOEXEC}, []int{status & unix.O_NONBLOCK, flags})
				require.EqualValues(t, 2, r.do(Request{Kind: Read, FD: c.fd, Buf: make([]byte, 8)}))
			}
		}
	})
}

func TestRegularFile(t *testing.T) { each(t, regularFile) }

func regularFile(t *testing.T, r *rig) {
	for _, mode := range []int{0, unix.O_NONBLOCK} {
		f := open(t, filepath.Join(t.TempDir(), "file"), unix.O_RDWR|unix.O_CREAT|mode)
		r.submit(Request{Kind: Write, FD: f.fd, Buf: []byte("abc")})
		require.EqualValues(t, 2, r.do(Request{Kind: Write, FD: f.fd, Buf: []byte("de")}))
		_, err := unix.Seek(f.fd, 1, 0)
		require.NoError(t, err)
		require.Zero(t, r.do(Request{Kind: Readable, FD: f.fd}))
		require.Zero(t, r.do(Request{Kind: Writable, FD: f.fd}))
		buf := make([]byte, 3)
		for _, want := range []string{"bcd", "e", ""} {
			require.Equal(t, want, string(buf[:r.do(Request{Kind: Read, FD: f.fd, Buf: buf})]))
		}
	}
}

func TestEventfdAndDevices(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		for _, mode := range []int{0, unix.EFD_NONBLOCK} {
			fd, err := unix.Eventfd(0, mode|unix.EFD_CLOEXEC)
			own(t, fd, err)
			three, buf := []byte{3, 7: 0}, make([]byte, 8)
			read := r.pending(Request{Kind: Read, FD: fd, Buf: buf})
			require.EqualValues(t, 8, r.do(Request{Kind: Write, FD: fd, Buf: three}))
			require.EqualValues(t, 8, r.result(read))
			require.Equal(t, three, buf)
		}
		null := open(t, "/dev/null", unix.O_RDWR)
		require.EqualValues(t, 3, r.do(Request{Kind: Write, FD: null.fd, Buf: []byte("abc")}))
		require.Zero(t, r.do(Request{Kind: Read, FD: null.fd, Buf: make([]byte, 1)}))
		require.Zero(t, r.do(Request{Kind: Readable, FD: null.fd}))
	})
}

func TestEmptyBufferEndsAtOnce(t *testing.T) {
	eachChannel(t, func(t *testing.T, r *rig, from, to *file) {
		require.Zero(t, r.do(Request{Kind: Read, FD: from.fd}))
		require.Zero(t, r.do(Request{Kind: Write, FD: to.fd}))
	})
}

func TestBadRequestEndsWithItsErrno(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		from, to := pipe(t)
		require.NoError(t, unix.SetNonblock(from.fd, false))
		require.NoError(t, unix.SetNonblock(to.fd, false))
		buf := make([]byte, 8)
		for kind := Readable; kind <= Accept; kind++ {
			for _, fd := range []int{-1, math.MaxInt32, 1<<32 + from.fd, r.waker.FD()} {
				require.Equal(t, failure(unix.EBADF), r.do(Request{Kind: kind, FD: fd, Buf: buf}), "kind %d, descriptor %d", kind, fd)
			}
		}
		for i, c := range []struct {
			kind Kind
			fd   int
			want unix.Errno
		}{
			{FutexWait + 1, from.fd, unix.EINVAL},
			{Read, to.fd, unix.EBADF},
			{Write, from.fd, unix.EBADF},
			{Read, open(t, t.TempDir(), unix.O_RDONLY).fd, unix.EISDIR},
			{Read, tcpSocket(t).fd, unix.ENOTCONN},
			{Accept, from.fd, unix.ENOTSOCK},
			{Accept, tcpSocket(t).fd, unix.EINVAL},
		} {
			require.Equal(t, failure(c.want), r.do(Request{Kind: c.kind, FD: c.fd, Buf: buf}), "case %d", i)
		}

		waiting := r.pending(Request{Kind: Readable, FD: from.fd})
		r.Submit(waiting, Request{Kind: Writable, FD: to.fd})
		r.Submit(MaxToken+1, Request{Kind: Writable, FD: to.fd})
		r.Cancel(MaxToken + 1)
		r.Cancel(waiting + 1)
		out, err := r.Wait(patience, false, nil)
		require.NoError(t, err)
		require.Equal(t, []Completion{{waiting, failure(unix.EEXIST)}, {MaxToken + 1, failure(unix.EINVAL)}}, out)
		r.Cancel(waiting)
		r.cancelled(waiting)
	})
}

func TestReusedNumberStartsAfresh(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		a, old := sockets(t)
		duplicate, err := unix.Dup(a.fd) // keeps the first socket, and its registration, alive
		own(t, duplicate, err)
		ready := r.pending(Request{Kind: Readable, FD: a.fd})
		old.put(t, "x")
		require.Zero(t, r.result(ready))

		from, to := pipe(t)
		require.NoError(t, unix.Dup3(from.fd, a.fd, unix.O_CLOEXEC))
		read := r.pending(Request{Kind: Read, FD: a.fd, Buf: make([]byte, 8)})
		old.put(t, "x")
		r.settle()
		to.put(t, "abc")
		require.EqualValues(t, 3, r.result(read))
	})
}

// More are in flight than any queue holds, and cancels race with data.
func TestEveryByteIsReadOnceWhateverIsCancelled(t *testing.T) {
	each(t, func(t *testing.T, r *rig) {
		const pairs = 300
		random := rand.New(rand.NewPCG(1, 2))
		var from, to [pairs]*file
		var reads [pairs][]uint64
		var unread [pairs]int
		for i := range pairs {
			from[i], to[i] = sockets(t)
		}
		for range 6000 {
			switch i, step := random.IntN(pairs), random.IntN(1000); {
			case step < 450:
				reads[i] = append(reads[i], r.submit(Request{Kind: Read, FD: from[i].fd, Buf: make([]byte, 1)}))
			case step < 750:
				to[i].put(t, "x")
				unread[i]++
			case step < 997:
				r.Cancel(r.last - random.Uint64N(min(r.last, 500)+1))
			default:
				r.turn(0)
			}
		}
		for token := range r.last {
			r.Cancel(token + 1)
		}
		for i := range pairs {
			for _, token := range reads[i] {
				if result := r.result(token); result != failure(unix.ECANCELED) {
					require.EqualValues(t, 1, result)
					unread[i]--
				}
			}
			left, _ := unix.Read(from[i].fd, make([]byte, 100))
			require.Equal(t, unread[i], max(left, 0))
		}
		require.True(t, slices.ContainsFunc(r.order, func(token uint64) bool { return r.ended[token] == 1 }))
	})
}
