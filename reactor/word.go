package reactor

import "github.com/gpuring/gpuring/internal/loop"

// Word is 32 bits of host memory that a producer counts up and others await.
// What the producer wrote before it moved the word is visible to a wait that the
// move ends. A word that nobody awaits causes no wake-ups.
type Word loop.Word

// Word returns the word at p, for producers in this process. They call Store or
// Add, or store atomically and then call [WakeWord]. It fails with
// gpuring.ErrInvalid if p is nil or not aligned.
func (r *Reactor) Word(p *uint32) (*Word, error) {
	w, err := r.loop.NewWord(p, false)
	return (*Word)(w), err
}

// SharedWord is Word for producers in any process and language, who may also
// store and then call futex(p, FUTEX_WAKE, INT_MAX). Where the ring has no futex
// waits, on epoll and before Linux 6.7, it is read every millisecond while it is
// awaited.
func (r *Reactor) SharedWord(p *uint32) (*Word, error) {
	w, err := r.loop.NewWord(p, true)
	return (*Word)(w), err
}

// Reach returns the Op that ends once the word is seen at value or past it.
// "Past" wraps around: it means ahead by less than 2^31. So the word may skip
// values, but not move by 2^31 or more between two looks. An Op that has ended
// stays so, even if the word is then set back.
//
// A wait fails with gpuring.ErrLimit past 1,048,576 on one word, or past 65,536
// awaited words and polled sources on one reactor.
func (w *Word) Reach(value uint32) Op { return Op((*loop.Word)(w).Reach(value)) }

// Store sets the word and wakes all who await it. Like Add it never blocks, and
// works after Close for as long as the memory is there.
func (w *Word) Store(value uint32) { (*loop.Word)(w).Store(value) }

// Add adds to the word, wakes all who await it, and returns the new value.
func (w *Word) Add(delta uint32) uint32 { return (*loop.Word)(w).Add(delta) }

// Close ends the word's waits with gpuring.ErrClosed. The memory may be unmapped
// once the Op that it returns has ended, with nil. It may be called again. A word
// in Go's own memory needs no Close.
func (w *Word) Close() Op { return Op((*loop.Word)(w).Close()) }

// WakeWord wakes all who await the word at p, on any reactor of any process. A
// producer calls it after an atomic store, and needs no reactor. It fails with
// gpuring.ErrInvalid if p is nil or not aligned.
func WakeWord(p *uint32) error { return loop.WakeWord(p) }
