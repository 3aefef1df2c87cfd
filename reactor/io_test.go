package reactor_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/reactor"
)

func keepFD(t testing.TB, fd int, err error) int {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
	return fd
}

// socketPair returns two blocking sockets.
func socketPair(t testing.TB) (ours, theirs int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	return keepFD(t, fds[0], err), keepFD(t, fds[1], err)
}

func requireIO(t testing.TB, o *reactor.IO, count int, want error) {
	t.Helper()
	n, err := o.Wait(sourceContext(t))
	require.ErrorIs(t, err, want)
	require.Equal(t, count, n)
	requireEnded(t, o.Op(), want)
}

func readToEnd(t testing.TB, r *reactor.Reactor, fd int) (all []byte) {
	ctx, buf := sourceContext(t), make([]byte, 64<<10)
	for {
		n, err := r.Read(fd, buf).Wait(ctx)
		if all = append(all, buf[:n]...); err != nil {
			require.Same(t, io.EOF, err)
			return all
		}
	}
}

func TestReadinessReadAndErrors(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		buf := make([]byte, 8)
		readable, read := r.Readable(ours), r.Read(ours, buf)
		requireIO(t, r.Writable(ours), 0, nil)
		requirePending(t, readable.Op())
		_, err := read.Result()
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		requireIO(t, r.Write(theirs, []byte("token")), 5, nil)
		requireIO(t, readable, 0, nil)
		requireIO(t, read, 5, nil)
		require.Equal(t, "token", string(buf[:5]))
		requireIO(t, r.Read(ours, nil), 0, nil)
		require.EqualValues(t, 5, r.Stats().Waits.Descriptors)

		require.NoError(t, unix.Shutdown(theirs, unix.SHUT_RDWR))
		requireIO(t, r.Read(ours, buf), 0, io.EOF)
		broken := r.Write(ours, buf)
		requireIO(t, broken, 0, unix.EPIPE)
		requireIO(t, broken, 0, gpuring.ErrIO)
		requireIO(t, r.Read(-1, buf), 0, unix.EBADF)
		requireIO(t, r.Accept(ours), -1, unix.EINVAL)

		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		read = r.Read(keepFD(t, fd, err), buf)
		requireIO(t, r.Write(fd, []byte{7, 7: 0}), 8, nil)
		requireIO(t, read, 8, nil)
		require.Equal(t, []byte{7, 7: 0}, buf)
	})
}

func TestWritesAreWholeAndInOrder(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		var writes []*reactor.IO
		var parts [][]byte
		for i := range byte(6) {
			parts = append(parts, make([]byte, 1<<20))
			_, _ = rand.NewChaCha8([32]byte{i}).Read(parts[i])
			writes = append(writes, r.Write(ours, parts[i]))
		}
		requireIO(t, r.Readable(theirs), 0, nil)
		for _, i := range []int{2, 5} { // in the middle of the queue, and last
			writes[i].Cancel()
			requireIO(t, writes[i], 0, gpuring.ErrCancelled)
		}
		last := r.Write(ours, parts[5])
		require.NoError(t, last.Op().OnDone(func(error) { _ = unix.Shutdown(ours, unix.SHUT_WR) }))
		want := slices.Concat(parts[0], parts[1], parts[3], parts[4], parts[5])
		require.True(t, bytes.Equal(want, readToEnd(t, r, theirs)))
		requireIO(t, last, 1<<20, nil)
	})
}

func TestDeadlinesAndContexts(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		buf := make([]byte, 1)
		read, deadline := r.Read(ours, buf), r.Now().Add(2*time.Millisecond)
		read.SetDeadline(deadline.Add(time.Hour))
		read.SetDeadline(deadline)
		requireIO(t, read, 0, os.ErrDeadlineExceeded)
		requireIO(t, read, 0, gpuring.ErrTimeout)
		require.False(t, r.Now().Before(deadline))

		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		read = r.Read(ours, buf)
		_, _ = read.Wait(ctx)
		requireEnded(t, read.Op(), gpuring.ErrTimeout)

		read = r.Read(ours, buf)
		onLoop := make(chan error, 1)
		require.NoError(t, r.Post(func() {
			read.SetDeadline(r.Now())
			read.SetDeadline(time.Time{})
			_, err := read.Wait(ctx)
			onLoop <- err
		}))
		require.ErrorIs(t, resultOf(t, onLoop), gpuring.ErrSelfWait)
		require.ErrorIs(t, read.Op().Wait(ctx), gpuring.ErrTimeout)
		reachKernel(t, r)
		requireIO(t, r.Write(theirs, []byte{9}), 1, nil)
		requireIO(t, read, 1, nil)
	})
}

// raceCancel cancels at a moment that varies with the round.
func raceCancel(t *testing.T, o *reactor.IO, round int, supply func()) (int, error) {
	for range round % 50 {
		runtime.Gosched()
	}
	if round%2 == 0 {
		o.Cancel()
	}
	supply()
	o.Cancel()
	return o.Wait(sourceContext(t))
}

func TestCancelLosesNoBytes(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		for round := range 500 {
			buf := []byte{0}
			n, err := raceCancel(t, r.Read(ours, buf), round, func() { _, _ = unix.Write(theirs, []byte{byte(round)}) })
			if errors.Is(err, gpuring.ErrCancelled) {
				require.Equal(t, []byte{0}, buf)
				n, _, err = unix.Recvfrom(ours, buf, unix.MSG_DONTWAIT)
			}
			require.NoError(t, err)
			require.Equal(t, []byte{byte(round)}, buf[:n])
		}
	})
}

func TestCancelLosesNoConnection(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		address := &unix.SockaddrUnix{Name: filepath.Join(t.TempDir(), "s")}
		listener, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		require.NoError(t, unix.Bind(keepFD(t, listener, err), address))
		require.NoError(t, unix.Listen(listener, 8))
		for round := range 200 {
			client, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
			require.NoError(t, err)
			fd, err := raceCancel(t, r.Accept(listener), round, func() { require.NoError(t, unix.Connect(client, address)) })
			if errors.Is(err, gpuring.ErrCancelled) {
				require.Equal(t, -1, fd)
				fd, err = r.Accept(listener).Wait(sourceContext(t))
			}
			require.NoError(t, err)
			require.NoError(t, unix.Close(fd))
			requireIO(t, r.Read(client, []byte{0}), 0, io.EOF) // so nobody else holds it
			require.NoError(t, unix.Close(client))
		}
	})
}

func TestMaxIO(t *testing.T) {
	overThreads(t, reactor.Options{MaxPerDescriptor: 1 << 16}, func(t *testing.T, r *subject) {
		ours, theirs := socketPair(t)
		var last *reactor.IO
		for range 1 << 16 {
			last = r.Readable(ours)
		}
		requireEnded(t, r.Writable(ours).Op(), gpuring.ErrLimit)
		last.Cancel()
		requireIO(t, last, 0, gpuring.ErrCancelled)
		requireIO(t, r.Writable(theirs), 0, nil)
		require.NoError(t, r.Close(sourceContext(t)))
	})
}

func TestVirtualReactorServesNoDescriptors(t *testing.T) {
	o := sourceReactor(t, "virtual").Readable(0)
	o.Cancel()
	o.SetDeadline(time.Now())
	requireIO(t, o, 0, gpuring.ErrUnsupported)
}

func TestIOAllocatesOnlyItsHandle(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		ctx, in, out := sourceContext(t), []byte{0}, []byte{1}
		require.LessOrEqual(t, allocs.Warm(50, func() {
			read, write := r.Read(ours, in), r.Write(theirs, out)
			if err := reactor.WaitAll(ctx, read.Op(), write.Op()); err != nil {
				t.Fatal(err)
			}
		}), 2*50)
	})
}

// A defined type keeps the methods of its embedded fields.
func TestAnOperationShowsNothingOfTheLoop(t *testing.T) {
	var names []string
	for method := range reflect.TypeFor[*reactor.IO]().Methods() {
		names = append(names, method.Name)
	}
	require.Equal(t, []string{"Cancel", "Op", "Result", "SetDeadline", "Wait"}, names)
}
