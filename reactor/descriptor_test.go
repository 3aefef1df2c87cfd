package reactor_test

import (
	"bytes"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/reactor"
)

// tooMuch is more than a socket takes while its peer does not read.
var tooMuch = bytes.Repeat([]byte{'a'}, 2<<20)

// connection is socketPair with our end left for the test to close.
func connection(t testing.TB) (ours, theirs int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	return fds[0], keepFD(t, fds[1], err)
}

func TestAClientThatDoesNotReadUsesUpOnlyItsOwnLimit(t *testing.T) {
	overThreads(t, reactor.Options{MaxPerDescriptor: 3}, func(t *testing.T, s *subject) {
		deaf, _ := connection(t)
		other, _ := socketPair(t)
		s.Write(deaf, tooMuch)
		s.Read(deaf, make([]byte, 1))
		last := s.Write(deaf, tooMuch)
		_, err := s.Write(deaf, tooMuch).Result()
		s.wantCode(gpuring.ErrLimit, err)
		require.ErrorContains(t, err, "MaxPerDescriptor")
		require.Equal(t, 3, s.Stats().PendingIO)
		requireIO(t, s.Write(other, []byte("x")), 1, nil)

		last.Cancel()
		requireIO(t, last, 0, gpuring.ErrCancelled)
		requirePending(t, s.Write(deaf, tooMuch).Op())
		require.NoError(t, s.CloseDescriptor(deaf).Wait(s.ctx()))
		require.Zero(t, s.Stats().PendingIO)
	})
}

func TestADescriptorIsBoundedByDefault(t *testing.T) {
	s := newSubject(t, reactor.Options{Backend: "epoll"})
	deaf, _ := socketPair(t)
	other, _ := socketPair(t)
	for range 4096 {
		s.Write(deaf, tooMuch)
	}
	requireEnded(t, s.Write(deaf, tooMuch).Op(), gpuring.ErrLimit)
	require.Equal(t, 4096, s.Stats().PendingIO)
	requireIO(t, s.Write(other, []byte("x")), 1, nil)
	s.close()
}

func TestNothingIsWrittenBehindAHole(t *testing.T) {
	for name, way := range map[string]struct {
		end  func(*reactor.IO)
		want error
	}{
		"cancel":   {(*reactor.IO).Cancel, gpuring.ErrCancelled},
		"deadline": {func(o *reactor.IO) { o.SetDeadline(time.Now()) }, os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
				ours, theirs := socketPair(t)
				first := r.Write(ours, tooMuch)
				behind := []*reactor.IO{r.Write(ours, []byte("b")), r.Write(ours, []byte("c"))}
				read := r.Read(ours, make([]byte, 1))
				requireIO(t, r.Readable(theirs), 0, nil)
				way.end(first)
				require.ErrorIs(t, first.Op().Wait(sourceContext(t)), way.want)
				behind = append(behind, r.Write(ours, []byte("d"))) // as by one who has not heard
				for _, o := range behind {
					requireIO(t, o, 0, gpuring.ErrIO)
					requireIO(t, o, 0, way.want)
				}
				requireIO(t, r.Write(theirs, []byte("x")), 1, nil)
				requireIO(t, read, 1, nil)

				sent, _ := first.Result()
				require.Positive(t, sent)
				rest := r.Write(ours, tooMuch[sent:])
				require.NoError(t, rest.Op().OnDone(func(error) { _ = unix.Shutdown(ours, unix.SHUT_WR) }))
				require.True(t, bytes.Equal(tooMuch, readToEnd(t, r, theirs)))
			})
		})
	}
}

func TestAHoleDoesNotPassToTheNextFileOfThatNumber(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ours, theirs := socketPair(t)
		first := r.Write(ours, tooMuch)
		requireIO(t, r.Readable(theirs), 0, nil)
		first.Cancel()
		require.Error(t, first.Op().Wait(sourceContext(t)))
		next, _ := socketPair(t)
		require.NoError(t, unix.Dup3(next, ours, unix.O_CLOEXEC))
		requireIO(t, r.Write(ours, []byte("new")), 3, nil)
	})
}

func TestCloseDescriptorEndsItsOperationsAndThenCloses(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ours, theirs := connection(t)
		pending := []*reactor.IO{s.Write(ours, tooMuch), s.Write(ours, []byte("b")), s.Read(ours, make([]byte, 1)), s.Readable(ours)}
		requireIO(t, s.Readable(theirs), 0, nil)
		release := s.jam()
		pending = append(pending, s.Write(ours, []byte("c")))
		closed := s.CloseDescriptor(ours)
		require.Equal(t, closed, s.CloseDescriptor(ours))
		requireEnded(t, s.Read(ours, make([]byte, 1)).Op(), gpuring.ErrClosed)
		requirePending(t, closed)
		release()

		require.NoError(t, closed.Wait(s.ctx()))
		for _, o := range pending {
			done, err := o.Op().Poll()
			require.True(t, done)
			s.wantCode(gpuring.ErrClosed, err)
		}
		sent, _ := pending[0].Result()
		require.True(t, bytes.Equal(tooMuch[:sent], readToEnd(t, s.Reactor, theirs)))
		err := s.CloseDescriptor(-1).Wait(s.ctx())
		s.wantCode(gpuring.ErrIO, err)
		require.ErrorIs(t, err, unix.EBADF)
	})
}

// nextClientAt gives a free number to a new connection, and returns its peer.
func nextClientAt(t *testing.T, number int) (theirs int) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	if fds[1] == number {
		fds[0], fds[1] = fds[1], fds[0]
	}
	if fds[0] != number {
		require.NoError(t, unix.Dup3(fds[0], number, unix.O_CLOEXEC))
		require.NoError(t, unix.Close(fds[0]))
	}
	return keepFD(t, fds[1], nil)
}

func TestALateAnswerDoesNotReachTheNextClientOfThatNumber(t *testing.T) {
	for name, closeIt := range map[string]func(*subject, *reactor.Descriptor, int) error{
		"Close":           func(s *subject, d *reactor.Descriptor, _ int) error { return d.Close().Wait(s.ctx()) },
		"CloseDescriptor": func(s *subject, _ *reactor.Descriptor, fd int) error { return s.CloseDescriptor(fd).Wait(s.ctx()) },
		"close(2)":        func(_ *subject, _ *reactor.Descriptor, fd int) error { return unix.Close(fd) },
	} {
		t.Run(name, func(t *testing.T) {
			overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
				number, _ := connection(t)
				first := s.Own(number)
				requireIO(t, first.Write([]byte("first")), 5, nil)
				require.NoError(t, closeIt(s, first, number))

				theirs := nextClientAt(t, number)
				second := s.Own(number)
				for _, o := range []*reactor.IO{first.Write([]byte("late")), first.Read(make([]byte, 1)), first.Readable(), first.Writable(), first.Accept()} {
					requireEnded(t, o.Op(), gpuring.ErrClosed)
				}
				done, _ := first.Close().Poll()
				require.True(t, done)
				requireIO(t, second.Write([]byte("second")), 6, nil)
				pending := second.Read(make([]byte, 1))
				require.NoError(t, second.Close().Wait(s.ctx()))
				requireEnded(t, pending.Op(), gpuring.ErrClosed)
				require.Equal(t, "second", string(readToEnd(t, s.Reactor, theirs)))
			})
		})
	}
}

func TestWritersThatRaceWithCloseReachOnlyTheirOwnClient(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ctx := s.ctx()
		var all sync.WaitGroup
		for server := range byte(4) {
			all.Go(func() {
				for client := range byte(50) {
					fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
					assert.NoError(t, err)
					ours, theirs, answer := s.Own(fds[0]), s.Own(fds[1]), []byte{server<<6 | client}
					all.Go(func() {
						for refused := 0; refused < 20; runtime.Gosched() {
							if _, err := ours.Write(answer).Wait(ctx); err != nil {
								refused++
							}
						}
						assert.NoError(t, ours.Close().Wait(ctx))
					})
					got := make([]byte, 64)
					n, err := theirs.Read(got).Wait(ctx)
					assert.NoError(t, err)
					assert.Equal(t, bytes.Repeat(answer, n), got[:n])
					assert.NoError(t, reactor.WaitAll(ctx, ours.Close(), theirs.Close()))
				}
			})
		}
		all.Wait()
	})
}

// The numbers are handed out again at once, to connections that must be served.
func TestClosedNumbersAreReused(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		ctx := s.ctx()
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() {
				for range 50 {
					fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
					assert.NoError(t, err)
					s.Read(fds[0], make([]byte, 1))
					peer := s.Read(fds[1], make([]byte, 1))
					closed := s.CloseDescriptor(fds[0])
					_, err = peer.Wait(ctx)
					assert.Same(t, io.EOF, err)
					assert.NoError(t, reactor.WaitAll(ctx, closed, s.CloseDescriptor(fds[1])))
				}
			})
		}
		all.Wait()
	})
}

func TestALingeringCloseHoldsUpNothing(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	for _, numbers := range []uint64{limit.Cur, 3} { // with none to spare, too
		overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
			listener, err := net.Listen("tcp4", "127.0.0.1:0")
			require.NoError(t, err)
			defer func() { _ = listener.Close() }()
			ours, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
			require.NoError(t, err)
			require.NoError(t, unix.Connect(ours, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: listener.Addr().(*net.TCPAddr).Port}))
			require.NoError(t, unix.SetsockoptLinger(ours, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 60}))
			for err == nil {
				_, err = unix.SendmsgN(ours, tooMuch, nil, nil, unix.MSG_DONTWAIT)
			}
			require.ErrorIs(t, err, unix.EAGAIN)

			require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: numbers, Max: limit.Max}))
			defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) }()
			closed := s.CloseDescriptor(ours)
			s.until(func() bool {
				_, err := unix.FcntlInt(uintptr(ours), unix.F_GETFD, 0)
				return err != nil
			})
			s.wantCode(gpuring.ErrIO, s.next(s.blocking(func() error { return s.Readable(-1).Op().Wait(t.Context()) })))
			require.NoError(t, listener.Close()) // which resets the connection
			require.NoError(t, closed.Wait(s.ctx()))
		})
	}
}

func TestCloseDescriptorAroundTheReactorsClose(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		var ours [3]int
		for i := range ours {
			ours[i], _ = connection(t) // the subject counts what is left open
			s.Read(ours[i], make([]byte, 1))
		}
		reachKernel(t, s.Reactor)
		var closed []reactor.Op
		require.NoError(t, s.onLoop(func() error {
			closed = append(closed, s.CloseDescriptor(ours[0]))
			err := s.Close(t.Context())
			closed = append(closed, s.CloseDescriptor(ours[1]))
			return err
		}))
		s.close()
		for _, op := range append(closed, s.CloseDescriptor(ours[2])) {
			require.NoError(t, op.Wait(s.ctx()))
		}
	})

	unused := newSubject(t, reactor.Options{Backend: "epoll"})
	unused.close()
	ours, _ := connection(t)
	requireEnded(t, sourceReactor(t, "virtual").CloseDescriptor(ours), gpuring.ErrUnsupported)
	requireEnded(t, sourceReactor(t, "naive").CloseDescriptor(ours), gpuring.ErrNoLoop)
	requireEnded(t, sourceReactor(t, "virtual").Own(ours).Close(), gpuring.ErrUnsupported)
	requireEnded(t, sourceReactor(t, "naive").Own(ours).Readable().Op(), gpuring.ErrNoLoop)
	require.NoError(t, unused.CloseDescriptor(ours).Wait(unused.ctx()))
	ours, _ = connection(t)
	late := unused.Own(ours)
	requireEnded(t, late.Writable().Op(), gpuring.ErrClosed)
	require.NoError(t, reactor.WaitAll(unused.ctx(), late.Close(), late.Close()))
}

func TestANewOwnerEndsTheWritesOfTheLast(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		number, peer := connection(t)
		first := s.Own(number)
		unsent := []*reactor.IO{first.Write(tooMuch), first.Write([]byte("first"))}
		for range 4 { // turns of the loop, after which the first write waits for room
			requireIO(t, s.Readable(peer), 0, nil)
		}
		release := s.jam()
		theirs := nextClientAt(t, number)
		second := s.Own(number)
		sent := second.Write([]byte("second"))
		release()
		for _, o := range unsent {
			s.wantCode(gpuring.ErrClosed, o.Op().Wait(s.ctx()))
		}
		requireIO(t, sent, 6, nil)
		require.NoError(t, second.Close().Wait(s.ctx()))
		require.Equal(t, "second", string(readToEnd(t, s.Reactor, theirs)))
	})
}
