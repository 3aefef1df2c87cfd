package fill

import (
	"math"
	"math/bits"
	"time"

	"github.com/gpuring/gpuring/internal/sys"
)

// queue is tasks in the order of their arrival. A task is in at most one.
type queue struct{ head, tail *Task }

func (q *queue) push(t *Task) {
	if q.head == nil {
		q.head = t
	} else {
		q.tail.behind = t
	}
	q.tail = t
}

func (q *queue) pop() *Task {
	t := q.head
	if q.head, t.behind = t.behind, nil; q.head == nil {
		q.tail = nil
	}
	return t
}

// lengths learns how long a task's slices take as filler.
type lengths struct {
	recent   [4]int32 // nanoseconds
	expected int32
	turn     uint8
	seeded   bool
}

// learn expects the second longest of the last four. One slice that the system
// interrupted is so ignored, while long and short ones in turn count as long.
func (l *lengths) learn(ns int64) {
	r := &l.recent
	r[l.turn%4] = int32(min(ns, math.MaxInt32))
	if l.turn++; !l.seeded {
		r[l.turn], l.seeded = r[0], true
	}
	l.expected = max(min(max(r[0], r[1]), max(r[2], r[3])), min(r[0], r[1]), min(r[2], r[3]))
}

const (
	// A slice under 2^briefBits ns, about 4 µs, is never held back: asking for the
	// horizon would cost a good part of what it could save.
	briefBits = 12
	classes   = 32 - briefBits

	leastPatience = int64(time.Millisecond)
	mostPatience  = int64(50 * time.Millisecond)
)

// patience is how long a slice may be held back. It grows with the slice, so
// that one which never fits takes a bounded share of the thread.
func patience(length int64) int64 { return min(leastPatience+8*length, mostPatience) }

// fillers is the tasks that have yielded, in one queue for each doubling of the
// slices' length. Finding one that fits so takes the same time however many do not.
type fillers struct {
	byClass  [classes]queue
	occupied uint32 // a bit for each class
	tickets  uint64
}

func (f *fillers) push(t *Task) {
	class := bits.Len32(uint32(t.lengths.expected) >> briefBits)
	f.tickets++
	t.ticket, t.heldAt = f.tickets, 0
	f.byClass[class].push(t)
	f.occupied |= 1 << class
}

// allBrief reports whether no task could be held back.
func (f *fillers) allBrief() bool { return f.occupied <= 1 }

// pop takes out the task that has waited longest, of those that fit before the
// horizon or have been held back long enough. If there is none, it returns when
// the first has been.
func (f *fillers) pop(now, horizon int64, tally *tally) (first *Task, overdueAt int64) {
	overdueAt = sys.Never
	from, forced := 0, false
	for left := f.occupied; left != 0; left &= left - 1 {
		class := bits.TrailingZeros32(left)
		t := f.byClass[class].head
		length := int64(t.lengths.expected)
		tooLong := class > 0 && length > horizon-now
		if tooLong {
			if t.heldAt == 0 {
				t.heldAt = now
				tally.held.Add(1)
			}
			if at := t.heldAt + patience(length); at > now {
				overdueAt = min(overdueAt, at)
				continue
			}
		}
		if first == nil || t.ticket < first.ticket {
			first, from, forced = t, class, tooLong
		}
	}
	if first == nil {
		return nil, overdueAt
	}
	if f.byClass[from].pop(); f.byClass[from].head == nil {
		f.occupied &^= 1 << from
	}
	if forced {
		tally.forced.Add(1)
	}
	return first, overdueAt
}
