// Package timerwheel is a hierarchical timer wheel over the whole uint64 range.
//
// It has no clock: the caller passes the time in, as ticks, which gpuring takes
// to be microseconds. Adding, resetting and cancelling take constant time, no
// timer comes out before its tick, and nothing allocates. No call fails.
//
// A Wheel and its timers belong to one goroutine at a time.
package timerwheel

import (
	"math"
	"math/bits"
)

// A tick is read as digits of digitBits bits. A timer lies at the level of the
// highest digit in which its tick differs from the wheel's base, in the slot
// that this digit names. So the slots, taken in index order, are in tick order,
// and equal ticks always share a slot.
const (
	digitBits = 6
	width     = 1 << digitBits
	digits    = (64 + digitBits - 1) / digitBits

	// Level 0 is a single slot, for ticks that were in the past when set.
	levels   = 1 + digits
	pastSlot = 0
	// From here on a slot covers more than one tick.
	firstWideSlot = 2 * width
)

// Timer is one entry of a Wheel. The zero value is unset. While it is pending,
// it must not be copied or given to another Wheel.
type Timer[T any] struct {
	Value T // the caller's; the wheel never reads it

	next, prev *Timer[T]
	tick       uint64
	slot       uint16
	pending    bool
}

// Pending reports whether t is set, and neither popped nor cancelled since.
func (t *Timer[T]) Pending() bool { return t.pending }

type slot[T any] struct {
	head, tail *Timer[T]
	least      uint64 // of the ticks linked since the slot was last empty
}

// Wheel holds pending timers. The zero value is ready, and a Wheel must not be
// copied once it is used.
type Wheel[T any] struct {
	// base <= reached. Ticks in pastSlot are below reached, and no others are.
	base, reached uint64

	count      int
	usedLevels uint64
	usedSlots  [levels]uint64
	slots      [levels * width]slot[T]
}

// Len returns the number of pending timers.
func (w *Wheel[T]) Len() int { return w.count }

// Set makes t due at tick, whether or not it is pending already.
//
// A tick in the past is due at once. The past is what Pop has gone by: the ticks
// before that of the last timer it took in tick order, or before the last time
// at which it found nothing due.
func (w *Wheel[T]) Set(t *Timer[T], tick uint64) {
	if t.pending {
		w.unlink(t)
	} else {
		t.pending = true
		w.count++
	}
	if w.usedLevels == 0 {
		w.base = w.reached // a near base means fewer moves between levels
	}
	t.tick = tick
	w.link(t)
}

// Cancel unsets t, and reports whether it was pending.
func (w *Wheel[T]) Cancel(t *Timer[T]) bool {
	if !t.pending {
		return false
	}
	w.remove(t)
	return true
}

// Next returns the earliest pending tick, in constant time, or false if no
// timer is pending.
//
// It is never too late. After a Cancel or a reset it may be too early, which a
// Pop at that time repairs. While timers that were set in the past remain, it
// is a past tick that may be earlier than theirs.
func (w *Wheel[T]) Next() (tick uint64, ok bool) {
	if w.usedLevels == 0 {
		return 0, false
	}
	return w.slots[w.first()].least, true
}

// Pop unsets and returns one timer whose tick is at most now, or returns nil.
// Timers set in the past come first, in the order they were set. The others
// come in tick order, and equal ticks in the order they were set.
//
// Calling Pop(math.MaxUint64) until it returns nil drains the wheel and leaves
// it as new. A now that steps back is served correctly, but may take time in
// proportion to Len.
func (w *Wheel[T]) Pop(now uint64) *Timer[T] {
	if now < w.reached {
		w.rewind(now)
	}
	for w.usedLevels != 0 {
		i := w.first()
		s := &w.slots[i]
		if s.least > now {
			break
		}
		t := s.head
		if i >= firstWideSlot && (t.next != nil || t.tick != s.least) {
			// No earlier slot is in use, so the base can jump to this one's least
			// tick, and that timer goes straight to the lowest level.
			w.base, w.reached = s.least, max(w.reached, s.least)
			w.relink(i)
			continue
		}
		w.reached = max(w.reached, t.tick)
		w.remove(t)
		return t
	}
	w.reached = now
	if now == math.MaxUint64 {
		w.base, w.reached = 0, 0
	}
	return nil
}

// first returns the earliest slot in use. There must be one.
func (w *Wheel[T]) first() int {
	level := bits.TrailingZeros64(w.usedLevels)
	return level*width + bits.TrailingZeros64(w.usedSlots[level])
}

func (w *Wheel[T]) link(t *Timer[T]) {
	i := uint(pastSlot)
	if t.tick >= w.reached {
		digit := uint(bits.Len64((t.tick^w.base)|1)-1) / digitBits
		i = (digit+1)*width + uint(t.tick>>(digit*digitBits))%width
	}
	s := &w.slots[i]
	t.slot, t.prev = uint16(i), s.tail
	if s.tail == nil {
		s.head, s.least = t, t.tick
		w.usedSlots[i/width] |= 1 << (i % width)
		w.usedLevels |= 1 << (i / width)
	} else {
		s.tail.next, s.least = t, min(s.least, t.tick)
	}
	s.tail = t
}

func (w *Wheel[T]) unlink(t *Timer[T]) {
	s := &w.slots[t.slot]
	if t.prev == nil {
		s.head = t.next
	} else {
		t.prev.next = t.next
	}
	if t.next == nil {
		s.tail = t.prev
	} else {
		t.next.prev = t.prev
	}
	t.next, t.prev = nil, nil
	if s.head == nil {
		w.vacate(uint(t.slot))
	}
}

func (w *Wheel[T]) remove(t *Timer[T]) {
	w.unlink(t)
	t.pending = false
	w.count--
}

func (w *Wheel[T]) vacate(i uint) {
	w.usedSlots[i/width] &^= 1 << (i % width)
	if w.usedSlots[i/width] == 0 {
		w.usedLevels &^= 1 << (i / width)
	}
}

// relink puts the timers of slot i where they now belong, keeping their order.
func (w *Wheel[T]) relink(i int) {
	t := w.slots[i].head
	w.slots[i] = slot[T]{}
	w.vacate(uint(i))
	for t != nil {
		next := t.next
		t.next = nil
		w.link(t)
		t = next
	}
}

// rewind takes the wheel back to now, so that no timer comes out early.
func (w *Wheel[T]) rewind(now uint64) {
	w.reached = now
	if now < w.base {
		// Only the levels below the highest digit that changes are affected. Their
		// timers all move up to one slot of that digit's level.
		top := (bits.Len64(now^w.base) - 1) / digitBits
		w.base = now
		for level := top; level > 0; level-- {
			for used := w.usedSlots[level]; used != 0; used &= used - 1 {
				w.relink(level*width + bits.TrailingZeros64(used))
			}
		}
	}
	w.relink(pastSlot)
}
