package loop

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
)

// WordInterval is how often a word is read where no futex wait can serve it.
const WordInterval = time.Millisecond

// ErrWordClosed ends the waits of a word that its user has closed.
var ErrWordClosed = errs.New(gpuring.ErrClosed, "the word is closed")

// Word is 32 bits of host memory. Its waits count in 64, so that an Op stays
// ended however far the word goes on.
//
// WakeWord serves the waits of this process on the producer's own goroutine. The
// ring's futex wait is there for producers that make the system call themselves.
type Word struct {
	waits  WordWaits
	p      *uint32
	shared bool

	// Method values, made once.
	tendFn  func()
	wokenFn func(int32)

	// Under waits.Mu.
	listed   bool
	sent     bool   // tend is on its way to the loop
	token    uint64 // of the futex wait in flight, or 0
	refused  bool   // the kernel takes no futex wait on this memory
	released *Latch // made by Close

	prev, next *Word // awaited words at one address; under their shelf's lock
}

// shelves list the awaited words of all loops by address.
var shelves [16]shelf

type shelf struct {
	mu    sync.Mutex
	words map[*uint32]*Word
	_     [48]byte // a cache line each
}

func shelfOf(p *uint32) *shelf {
	return &shelves[uint64(uintptr(unsafe.Pointer(p)))*0x9e3779b97f4a7c15>>60]
}

func checkWord(p *uint32) error {
	if p == nil || uintptr(unsafe.Pointer(p))%4 != 0 {
		return errs.New(gpuring.ErrInvalid, "a word's address cannot be %p: it must be a multiple of 4, and not nil", p)
	}
	return nil
}

// NewWord returns the word at p. With shared, other processes may wake it.
func (l *Loop) NewWord(p *uint32, shared bool) (*Word, error) {
	if err := checkWord(p); err != nil {
		return nil, err
	}
	w := &Word{p: p, shared: shared}
	w.tendFn, w.wokenFn = w.tend, w.woken
	if err := w.waits.Init(l, w, uint64(atomic.LoadUint32(p))); err != nil {
		return nil, err
	}
	return w, nil
}

// widen returns the position nearest to last whose low half is value.
func widen(last uint64, value uint32) uint64 { return last + uint64(int32(value-uint32(last))) }

// Reach returns the Op that ends once the word is seen at or past value.
func (w *Word) Reach(value uint32) Op {
	g := &w.waits
	g.Mu.Lock()
	defer g.Mu.Unlock()
	return g.Reach(widen(g.Observe(), value))
}

// Store sets the word and wakes its waiters.
func (w *Word) Store(value uint32) {
	atomic.StoreUint32(w.p, value)
	wake(w.p, w.shared)
}

// Add adds to the word, wakes its waiters, and returns the sum.
func (w *Word) Add(delta uint32) uint32 {
	sum := atomic.AddUint32(w.p, delta)
	wake(w.p, w.shared)
	return sum
}

// WakeWord has the word at p read by all who await it, in any process.
func WakeWord(p *uint32) error {
	err := checkWord(p)
	if err == nil {
		wake(p, true)
	}
	return err
}

const futexWake = 1

func wake(p *uint32, shared bool) {
	var few [4]*Word
	words, s := few[:0], shelfOf(p)
	s.mu.Lock()
	for w := s.words[p]; w != nil; w = w.next {
		words = append(words, w)
	}
	s.mu.Unlock()
	for _, w := range words {
		w.waits.Mu.Lock()
		w.waits.Observe()
		w.waits.Mu.Unlock()
	}
	if shared {
		// It fails only for memory that takes no futex wait, and that is polled.
		_, _, _ = unix.Syscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(p)), futexWake, math.MaxInt32)
	}
}

// Close ends the waits. Its Op ends when the kernel has let go of the address.
func (w *Word) Close() Op {
	g := &w.waits
	g.Fail(ErrWordClosed)
	g.Mu.Lock()
	defer g.Mu.Unlock()
	if w.released == nil {
		w.released = &Latch{loop: w.loop(), ended: w.token == 0}
	}
	return Op{src: w.released}
}

func (w *Word) loop() *Loop { return w.waits.Watch.hub.loop }

// Read is for its waits.
func (w *Word) Read(last uint64) (uint64, error) { return widen(last, atomic.LoadUint32(w.p)), nil }

// Predict is for its waits.
func (w *Word) Predict(uint64) (int64, bool) { return 0, false }

// Retarget is for its waits.
func (w *Word) Retarget(bool) {
	_, awaited := w.waits.Lowest()
	if awaited == w.listed {
		return
	}
	w.list(awaited)
	switch l := w.loop(); {
	case l.Futexes() && !w.refused:
		// A closing loop refuses this, and cancels all its requests anyway.
		if !w.sent && awaited == (w.token == 0) {
			w.sent = l.Send(w.tendFn) == nil
		}
	case awaited && (w.shared || w.refused):
		w.pollAfter(l.Now())
	}
}

func (w *Word) list(awaited bool) {
	s := shelfOf(w.p)
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.listed = awaited; awaited {
		if s.words == nil {
			s.words = map[*uint32]*Word{}
		}
		if w.next = s.words[w.p]; w.next != nil {
			w.next.prev = w
		}
		s.words[w.p] = w
		return
	}
	if w.next != nil {
		w.next.prev = w.prev
	}
	switch {
	case w.prev != nil:
		w.prev.next = w.next
	case w.next != nil:
		s.words[w.p] = w.next
	default:
		delete(s.words, w.p)
	}
	w.prev, w.next = nil, nil
}

// pollAfter puts the next look on a grid, so that all words share one wake-up.
func (w *Word) pollAfter(now int64) {
	const grid = int64(WordInterval)
	w.waits.Watch.At((now/grid + 1) * grid)
}

// Look is for its waits.
func (w *Word) Look(now int64) {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	if w.waits.Observe(); w.listed {
		w.pollAfter(now)
	}
}

// tend runs on the loop when the futex wait has to be made or cancelled.
func (w *Word) tend() {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	w.arm()
	w.sent = false
}

// woken runs on the loop with the result of the futex wait.
func (w *Word) woken(result int32) {
	w.waits.Mu.Lock()
	defer w.waits.Mu.Unlock()
	w.token = 0
	switch unix.Errno(-result) {
	case 0, unix.EAGAIN, unix.EINTR, unix.ECANCELED:
	default:
		w.refused = true
	}
	w.arm()
	if w.released != nil {
		w.released.End(nil)
	}
}

// arm keeps a futex wait in flight while the word is awaited, and none otherwise.
// The kernel compares the word with what was read here, so no wake is lost.
func (w *Word) arm() {
	l := w.loop()
	seen := uint32(w.waits.Observe())
	switch {
	case !w.listed:
		l.Cancel(w.token)
	case w.refused:
		w.pollAfter(l.Now())
	case w.token == 0:
		// Only a closing loop refuses, and that ends the waits.
		w.token, _ = l.Submit(poller.Request{Kind: poller.FutexWait, Word: w.p, Expect: seen, Shared: w.shared}, w.wokenFn)
	}
}
