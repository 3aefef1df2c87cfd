package poller

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/ring"
)

// patience is how long a test waits for what must happen, before it fails.
const patience = int64(10 * time.Second)

type backend struct {
	name  string
	uring bool
	open  func(wakeFD int) (Poller, error)
}

func uringWith(o ring.Options, multishot bool) func(int) (Poller, error) {
	return func(fd int) (Poller, error) { return openURing(fd, o, multishot) }
}

var backends = []backend{
	{"io-uring", true, func(fd int) (Poller, error) { return Open(IOUring, fd) }},
	{"io-uring-tiny", true, uringWith(ring.Options{Entries: 1}, true)},
	{"io-uring-6.1", true, uringWith(ring.Options{Without: ring.NoIOWait | ring.Futex}, true)},
	{"io-uring-5.19", true, uringWith(ring.Options{Without: ring.NoIOWait | ring.Futex | ring.DeferTaskRun}, true)},
	{"io-uring-5.11", true, uringWith(ring.Options{Entries: 2, Without: ^ring.Feature(0)}, false)},
	{"epoll", false, func(fd int) (Poller, error) { return Open(Epoll, fd) }},
	{"epoll-no-pwait2", false, func(fd int) (Poller, error) { return openEpoll(fd, false) }},
}

// rig is an open poller on the test's own locked thread.
type rig struct {
	Poller
	t     *testing.T
	waker *sys.Waker
	last  uint64
	ended map[uint64]int32
	order []uint64
	out   []Completion
	keep  []Request // their memory must outlive them
}

// each runs a test over every backend and fallback.
func each(t *testing.T, test func(*testing.T, *rig)) {
	for _, b := range backends {
		t.Run(b.name, func(t *testing.T) {
			if b.uring {
				nouringtest.NeedURing(t)
			}
			test(t, newRig(t, b.open))
		})
	}
}

func newWaker(t *testing.T) *sys.Waker {
	w, err := sys.NewWaker()
	require.NoError(t, err)
	t.Cleanup(w.Close)
	return w
}

func newRig(t *testing.T, open func(int) (Poller, error)) *rig {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	r := &rig{t: t, waker: newWaker(t), ended: map[uint64]int32{}}
	var err error
	r.Poller, err = open(r.waker.FD())
	require.NoError(t, err)
	t.Cleanup(func() {
		if !t.Failed() && !t.Skipped() {
			require.Len(t, r.ended, int(r.last), "every request ends")
		}
		require.NoError(t, r.Close())
	})
	return r
}

func (r *rig) submit(q Request) uint64 {
	r.last++
	r.keep = append(r.keep, q)
	r.Submit(r.last, q)
	return r.last
}

// turn is one Wait. It fails the test if that had to run out of patience.
func (r *rig) turn(ns int64) {
	r.t.Helper()
	start := sys.Now()
	var err error
	r.out, err = r.Wait(ns, r.last%2 == 0, r.out[:0])
	require.NoError(r.t, err)
	require.Less(r.t, sys.Now()-start, patience, "nothing ended the wait")
	for _, c := range r.out {
		if _, twice := r.ended[c.Token]; twice {
			r.t.Fatalf("request %d ended twice", c.Token)
		}
		r.ended[c.Token], r.order = c.Result, append(r.order, c.Token)
	}
}

func (r *rig) result(token uint64) int32 {
	r.t.Helper()
	for deadline := sys.Now() + patience; sys.Now() < deadline; r.turn(patience) {
		if result, ok := r.ended[token]; ok {
			return result
		}
	}
	r.t.Fatalf("request %d did not end", token)
	return 0
}

func (r *rig) do(q Request) int32 {
	r.t.Helper()
	return r.result(r.submit(q))
}

// settle turns the poller until a Wait sleeps its whole time, which one that
// spins on some event never does.
func (r *rig) settle() {
	r.t.Helper()
	const nap = int64(2 * time.Millisecond)
	for range 200 {
		start := sys.Now()
		if r.turn(nap); len(r.out) == 0 && sys.Now()-start >= nap {
			return
		}
	}
	r.t.Fatal("the poller never sleeps")
}

// pending submits a request, and checks that it waits.
func (r *rig) pending(q Request) uint64 {
	r.t.Helper()
	token := r.submit(q)
	r.settle()
	require.NotContains(r.t, r.ended, token)
	return token
}

func (r *rig) cancelled(token uint64) {
	r.t.Helper()
	r.Cancel(token)
	require.Equal(r.t, failure(unix.ECANCELED), r.result(token))
}

// file is a descriptor that the test may close early.
type file struct{ fd int }

func own(t *testing.T, fd int, err error) *file {
	t.Helper()
	require.NoError(t, err)
	f := &file{fd}
	t.Cleanup(f.close)
	return f
}

func (f *file) close() {
	if f.fd >= 0 {
		_ = unix.Close(f.fd)
		f.fd = -1
	}
}

func (f *file) put(t *testing.T, text string) {
	t.Helper()
	n, err := unix.Write(f.fd, []byte(text))
	require.NoError(t, err)
	require.Equal(t, len(text), n)
}

// fill writes to a non-blocking f until it takes no more.
func (f *file) fill(t *testing.T) {
	t.Helper()
	var err error
	for chunk := make([]byte, 4096); err == nil; {
		_, err = unix.Write(f.fd, chunk)
	}
	require.ErrorIs(t, err, unix.EAGAIN)
}

// drain reads a non-blocking f until it is empty.
func (f *file) drain() {
	for n, chunk := 1, make([]byte, 1<<16); n > 0; {
		n, _ = unix.Read(f.fd, chunk)
	}
}

func open(t *testing.T, path string, flags int) *file {
	fd, err := unix.Open(path, flags|unix.O_CLOEXEC|unix.O_NOCTTY, 0o600)
	return own(t, fd, err)
}

func sockets(t *testing.T) (a, b *file) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return own(t, fds[0], err), own(t, fds[1], err)
}

func pipe(t *testing.T) (from, to *file) {
	var fds [2]int
	err := unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC)
	return own(t, fds[0], err), own(t, fds[1], err)
}

func fifo(t *testing.T) (from, to *file) {
	path := filepath.Join(t.TempDir(), "fifo")
	require.NoError(t, unix.Mkfifo(path, 0o600))
	return open(t, path, unix.O_RDONLY|unix.O_NONBLOCK), open(t, path, unix.O_WRONLY|unix.O_NONBLOCK)
}

func terminal(t *testing.T) (master, slave *file) {
	if _, err := os.Stat("/dev/pts/ptmx"); err != nil {
		t.Skip("there are no pseudo-terminals:", err)
	}
	master = open(t, "/dev/ptmx", unix.O_RDWR|unix.O_NONBLOCK)
	require.NoError(t, unix.IoctlSetPointerInt(master.fd, unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(master.fd, unix.TIOCGPTN)
	require.NoError(t, err)
	slave = open(t, fmt.Sprint("/dev/pts/", n), unix.O_RDWR|unix.O_NONBLOCK)
	raw := unix.Termios{Cflag: unix.CS8 | unix.CREAD | unix.B38400}
	raw.Cc[unix.VMIN] = 1
	require.NoError(t, unix.IoctlSetTermios(slave.fd, unix.TCSETS, &raw))
	return master, slave
}

func tcpSocket(t *testing.T) *file {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	return own(t, fd, err)
}

// listen returns a blocking loopback listener, and a way to connect to it.
func listen(t *testing.T) (listener *file, dial func() *file) {
	listener = tcpSocket(t)
	require.NoError(t, unix.Bind(listener.fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	require.NoError(t, unix.Listen(listener.fd, 8))
	address, err := unix.Getsockname(listener.fd)
	require.NoError(t, err)
	return listener, func() *file {
		client := tcpSocket(t)
		err := unix.Connect(client.fd, address)
		for err == unix.EINTR { //nolint:errorlint // a bare errno
			err = unix.Connect(client.fd, address)
		}
		require.NoError(t, err)
		require.NoError(t, unix.SetNonblock(client.fd, true))
		return client
	}
}

func tcp(t *testing.T) (a, b *file) {
	listener, dial := listen(t)
	a = dial()
	fd, _, err := unix.Accept4(listener.fd, acceptFlags)
	return a, own(t, fd, err)
}

// eachChannel runs a test over every backend and every kind of byte stream,
// blocking and not.
func eachChannel(t *testing.T, test func(t *testing.T, r *rig, from, to *file)) {
	for name, connect := range map[string]func(*testing.T) (*file, *file){
		"unix": sockets, "tcp": tcp, "pipe": pipe, "fifo": fifo, "terminal": terminal,
	} {
		for mode, nonblocking := range map[string]bool{"blocking": false, "nonblocking": true} {
			t.Run(name+"-"+mode, func(t *testing.T) {
				each(t, func(t *testing.T, r *rig) {
					from, to := connect(t)
					require.NoError(t, unix.SetNonblock(from.fd, nonblocking))
					require.NoError(t, unix.SetNonblock(to.fd, nonblocking))
					test(t, r, from, to)
				})
			})
		}
	}
}
