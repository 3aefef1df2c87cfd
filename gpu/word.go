package gpu

import (
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/wait"
	"github.com/gpuring/gpuring/reactor"
)

// Word is 64 bits of pinned memory that a kernel counts up while it runs. The
// kernel writes its data, makes a system-wide fence, and then stores to Addr; a
// wait that the store ends sees that data. A GPU's store wakes nobody, so the loop
// reads an awaited word on the plan's schedule, and any other not at all.
type Word struct {
	word   wait.Word
	buffer Buffer
}

var errPerThreadWord = errs.New(gpuring.ErrUnsupported,
	"no other thread can ask a per-thread stream about faults, so a wait on its word might never end: use a created stream")

// NewWord returns a word, at 0, for the kernels of s. The options choose its plan
// as they do a mark's; with no Point it learns its own pace. It fails as AllocHost
// does, with gpuring.ErrNoLoop, and on a per-thread stream with gpuring.ErrUnsupported.
func (s *Stream) NewWord(options ...MarkOption) (*Word, error) {
	described, err := s.describe(options)
	switch {
	case err != nil:
		return nil, err
	case s.err() != nil:
		return nil, s.err()
	case !s.takesWork():
		return nil, errTakesNoWork
	case s.track.Kind == wait.PerThread:
		return nil, errPerThreadWord
	}
	w := new(Word)
	if err := w.word.Init(&s.track, described.Estimator); err != nil {
		return nil, err
	}
	if w.buffer, err = s.dev.AllocHost(64); err != nil { // a cache line of its own
		return nil, err
	}
	w.word.Open((*uint64)(unsafe.Pointer(&w.buffer.host[0])))
	return w, nil
}

// Addr returns the device address, to pass to a kernel.
func (w *Word) Addr() uint64 { return w.buffer.addr }

// Load returns the word's value, or once its waits have failed for good, the last
// value seen.
func (w *Word) Load() uint64 { return w.word.Load() }

// Store sets the word from the host, as before a new launch. It fails with the
// error that has ended the word's waits for good.
func (w *Word) Store(value uint64) error { return w.word.Store(value) }

// Reach returns the Op that ends once the word is seen at value or past it, with
// wrap-around, so the word may skip values. An Op that has ended stays so.
//
// If the device is poisoned, or it, the stream or the word is closed, the Op ends
// with that error at once. It ends with gpuring.ErrStalled if the stream has
// no work and the word stands still for Options.StallAfter; later Ops are served
// as usual. Its limits are those of reactor.Word.Reach.
func (w *Word) Reach(value uint64) reactor.Op { return reactor.Op(w.word.Reach(value)) }

// Close ends the word's waits with gpuring.ErrClosed, and frees it as Buffer.Free
// does: the GPU must be done with it. It may be called again.
func (w *Word) Close() error {
	w.word.Close()
	return w.buffer.Free()
}
