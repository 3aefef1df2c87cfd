package reactor_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/reactor"
)

func newWord(t testing.TB, open func(*uint32) (*reactor.Word, error)) *reactor.Word {
	w, err := open(new(uint32))
	require.NoError(t, err)
	return w
}

// plainWake is what a producer that knows nothing of gpuring does.
func plainWake(t testing.TB, p *uint32, flags uintptr) (woken int) {
	n, _, errno := unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(p)), 1|flags, math.MaxInt32)
	require.Zero(t, errno)
	return int(n)
}

func TestWordRefusesBadAddresses(t *testing.T) {
	r := sourceReactor(t, "virtual")
	for _, p := range []*uint32{nil, (*uint32)(unsafe.Add(unsafe.Pointer(new([2]uint32)), 1))} {
		_, err := r.Word(p)
		require.Equal(t, gpuring.ErrInvalid, gpuring.CodeOf(err))
		require.Equal(t, gpuring.ErrInvalid, gpuring.CodeOf(reactor.WakeWord(p)))
	}
}

// The model latches each Op at the first value that is at or past its own.
func TestWordAgainstAModel(t *testing.T) {
	r := sourceReactor(t, "virtual")
	random := rand.New(rand.NewPCG(1, 2))
	value := uint32(math.MaxUint32 - 50)
	p := new(value)
	w, err := r.Word(p)
	require.NoError(t, err)
	type wait struct {
		op      reactor.Op
		target  uint32
		reached bool
		result  <-chan error
	}
	var waits []*wait
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for range 1500 {
		switch target := value + uint32(random.IntN(60)-10); random.IntN(4) {
		case 0:
			waits = append(waits, &wait{op: w.Reach(target), target: target})
		case 1:
			waits = append(waits, &wait{op: w.Reach(target), target: target, result: w.Reach(target).Chan()})
		case 2:
			require.Equal(t, int32(value-target) >= 0, w.Reach(target).Wait(cancelled) == nil)
		default:
			value += uint32(random.IntN(20) - 7)
			w.Store(value)
		}
		for i, m := range waits {
			m.reached = m.reached || int32(value-m.target) >= 0
			if done, err := m.op.Poll(); err != nil || done != m.reached || m.result != nil && m.reached != (len(m.result) == 1) {
				t.Fatalf("wait %d for %d, at %d: reached %v, Poll %v %v, results %d", i, m.target, value, m.reached, done, err, len(m.result))
			}
		}
	}
	require.Less(t, value, uint32(1<<20), "the word has wrapped")

	op := w.Reach(value + 1)
	for range 9 {
		w.Add(1 << 30)
		requireEnded(t, op, nil)
	}
}

func TestWordPingPong(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		const rounds = 3000
		ctx, ping, pong := sourceContext(t), newWord(t, r.Word), newWord(t, r.SharedWord)
		var data uint32 // the race detector checks that the words order it
		var answer func(error)
		answer = func(err error) {
			if data++; err == nil && pong.Add(1) < rounds {
				_ = ping.Reach(data + 1).OnDone(answer)
			}
		}
		require.NoError(t, ping.Reach(1).OnDone(answer))
		for i := uint32(1); i <= rounds; i++ {
			ping.Store(i)
			require.NoError(t, pong.Reach(i).Wait(ctx))
		}
		require.GreaterOrEqual(t, r.Stats().Waits.Words, uint64(1))
	})
}

func TestWakeWordServesEveryReactor(t *testing.T) {
	p := new(uint32)
	var words []*reactor.Word
	var results []<-chan error
	for _, backend := range []string{"virtual", "epoll", "epoll", "virtual", "epoll", "epoll"} {
		w, err := sourceReactor(t, backend).Word(p)
		require.NoError(t, err)
		words, results = append(words, w), append(results, w.Reach(5).Chan())
	}
	words[2].Close()
	require.ErrorIs(t, resultOf(t, results[2]), gpuring.ErrClosed)
	atomic.StoreUint32(p, 9)
	require.NoError(t, reactor.WakeWord(p))
	for _, result := range append(results[:2], results[3:]...) {
		require.NoError(t, resultOf(t, result))
	}
}

// untilSlept is reachKernel for a test that fails if the loop was too late to sleep.
func untilSlept(t *testing.T, r *reactor.Reactor) {
	ctx, awake := sourceContext(t), make(chan error, 1)
	var before uint64
	require.NoError(t, r.Post(func() { before = r.Stats().Wakeups; awake <- nil }))
	require.NoError(t, resultOf(t, awake))
	for r.Stats().Wakeups == before {
		require.NoError(t, errors.Join(r.After(time.Millisecond).Wait(ctx), ctx.Err()))
	}
}

func TestRingWaitsOnTheFutexOnlyWhileAwaited(t *testing.T) {
	r := sourceReactor(t, "io-uring")
	if !loop.Of(r).Futexes() {
		t.Skip("this kernel's ring has no futex waits")
	}
	const private = 128
	p := new(uint32)
	w, err := r.Word(p)
	require.NoError(t, err)
	var results []<-chan error
	for i := range uint32(1000) {
		results = append(results, w.Reach(1+i%2).Chan())
	}
	for value := range 2 {
		untilSlept(t, r)
		atomic.AddUint32(p, 1)
		require.Equal(t, 1, plainWake(t, p, private), "one futex wait serves all")
		for i := value; i < len(results); i += 2 {
			require.NoError(t, resultOf(t, results[i]))
		}
	}
	result := w.Reach(3).Chan()
	reachKernel(t, r)
	w.Add(1)
	require.NoError(t, resultOf(t, result))
	untilSlept(t, r)
	require.Zero(t, plainWake(t, p, private))
}

func mapWords(t testing.TB, fd int) (memory []byte, words *[16]uint32) {
	memory, err := unix.Mmap(fd, 0, 64, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	return memory, (*[16]uint32)(unsafe.Pointer(&memory[0]))
}

const wordRounds = 100

// produceInChild has no reactor. It answers each step of word 0 with data and a
// greater step of word 1.
func produceInChild(t *testing.T) {
	_, words := mapWords(t, 3)
	limit := unix.NsecToTimespec(int64(sourcePatience))
	for i := uint32(1); i <= wordRounds; i++ {
		for atomic.LoadUint32(&words[0]) != i {
			_, _, errno := unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&words[0])), 0, uintptr(i-1), uintptr(unsafe.Pointer(&limit)), 0, 0)
			require.NotEqual(t, unix.ETIMEDOUT, errno)
		}
		words[2] = i * i
		atomic.StoreUint32(&words[1], 3*i)
		plainWake(t, &words[1], 0)
	}
}

func TestSharedWordAcrossProcesses(t *testing.T) {
	if os.Getenv("GPURING_TEST_PRODUCER") != "" {
		produceInChild(t)
		return
	}
	child.Need(t)
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		ctx := sourceContext(t)
		fd, err := unix.MemfdCreate("words", unix.MFD_CLOEXEC)
		require.NoError(t, err)
		file := os.NewFile(uintptr(fd), "words")
		defer func() { require.NoError(t, file.Close()) }()
		require.NoError(t, file.Truncate(64))
		memory, words := mapWords(t, fd)
		producer := exec.CommandContext(ctx, os.Args[0], "-test.run=^TestSharedWordAcrossProcesses$")
		producer.Env = append(os.Environ(), "GPURING_TEST_PRODUCER=1", "GORACE=atexit_sleep_ms=0")
		producer.ExtraFiles = []*os.File{file}
		require.NoError(t, producer.Start())

		ask, err := r.SharedWord(&words[0])
		require.NoError(t, err)
		answer, err := r.SharedWord(&words[1])
		require.NoError(t, err)
		for i := uint32(1); i <= wordRounds; i++ {
			result := answer.Reach(3*i - 1).Chan()
			ask.Store(i)
			require.NoError(t, resultOf(t, result))
			require.Equal(t, i*i, words[2])
		}
		require.NoError(t, producer.Wait())

		reached, never := answer.Reach(1), answer.Reach(1<<20)
		result := never.Chan()
		reachKernel(t, r)
		require.NoError(t, reactor.WaitAll(ctx, ask.Close(), answer.Close(), answer.Close()))
		require.Zero(t, plainWake(t, &words[1], 0))
		require.NoError(t, unix.Munmap(memory))
		require.ErrorIs(t, resultOf(t, result), gpuring.ErrClosed)
		requireEnded(t, reached, nil)
		requireEnded(t, never, gpuring.ErrClosed)
		requireEnded(t, answer.Reach(1<<20), gpuring.ErrClosed)
		reachKernel(t, r)
	})
}

func TestSharedWordIsPolledEveryMillisecond(t *testing.T) {
	r, p := sourceReactor(t, "virtual"), new(uint32)
	w, err := r.SharedWord(p)
	require.NoError(t, err)
	result := w.Reach(1).Chan()
	require.NoError(t, r.Advance(5*time.Millisecond))
	atomic.StoreUint32(p, 1)
	require.NoError(t, r.Advance(999*time.Microsecond))
	require.Empty(t, result)
	require.NoError(t, r.Advance(time.Microsecond))
	require.NoError(t, resultOf(t, result))
}

func TestMaxWordWaits(t *testing.T) {
	r := sourceReactor(t, "virtual")
	w, ran := newWord(t, r.Word), 0
	count := func(error) { ran++ }
	for op, i := w.Reach(1), 0; i < 1<<20; i++ {
		if err := op.OnDone(count); err != nil {
			t.Fatal(err)
		}
	}
	require.ErrorIs(t, w.Reach(2).OnDone(count), gpuring.ErrLimit)
	w.Store(2)
	require.NoError(t, r.Advance(0))
	require.Equal(t, 1<<20, ran)
}

func TestWordWaitsDoNotAllocate(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		w, ended := newWord(t, r.Word), make(chan error, 1)
		var value uint32
		done := func(err error) { ended <- err }
		require.Zero(t, allocs.Warm(500, func() {
			value++
			if err := w.Reach(value).OnDone(done); err != nil {
				t.Fatal(err)
			}
			runtime.Gosched()
			w.Store(value)
			if err := <-ended; err != nil {
				t.Fatal(err)
			}
		}))
	})
}

// The kernel takes no shared futex wait on anonymous memory that is read-only.
func TestWordThatTakesNoFutexWaitIsPolled(t *testing.T) {
	onSourceBackends(t, func(t *testing.T, r *reactor.Reactor) {
		memory, err := unix.Mmap(-1, 0, 64, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		require.NoError(t, err)
		p := (*uint32)(unsafe.Pointer(&memory[0]))
		w, err := r.SharedWord(p)
		require.NoError(t, err)
		result := w.Reach(1).Chan()
		reachKernel(t, r)
		require.NoError(t, unix.Mprotect(memory, unix.PROT_READ|unix.PROT_WRITE))
		atomic.StoreUint32(p, 1)
		require.NoError(t, resultOf(t, result))
		require.NoError(t, w.Close().Wait(sourceContext(t)))
		require.NoError(t, unix.Munmap(memory))
	})
}
