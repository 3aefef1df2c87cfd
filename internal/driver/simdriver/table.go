package simdriver

import "sync/atomic"

const chunkSize = 64

// table is an array that only grows and whose elements never move, so that it
// can be read without the lock that guards its growth.
type table[T any] struct {
	chunks atomic.Pointer[[]*[chunkSize]T]
	len    uint32
}

// at returns element i, which is zero if it was never added, or nil.
func (t *table[T]) at(i uintptr) *T {
	chunks := t.chunks.Load()
	if chunks == nil || i/chunkSize >= uintptr(len(*chunks)) {
		return nil
	}
	return &(*chunks)[i/chunkSize][i%chunkSize]
}

func (t *table[T]) add() (*T, uint32) {
	if t.len%chunkSize == 0 {
		var chunks []*[chunkSize]T
		if old := t.chunks.Load(); old != nil {
			chunks = *old
		}
		chunks = append(chunks, new([chunkSize]T))
		t.chunks.Store(&chunks)
	}
	t.len++
	return t.at(uintptr(t.len - 1)), t.len - 1
}

func (t *table[T]) all(yield func(*T) bool) {
	for i := range uintptr(t.len) {
		if !yield(t.at(i)) {
			return
		}
	}
}
