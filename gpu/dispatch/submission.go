package dispatch

import (
	"errors"
	"fmt"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/errs"
)

// Submission is one batch: its dependencies, then uploads, then scratch
// initialisation, then the commands of each node, then a mark. Submit keeps none of
// its slices.
type Submission struct {
	Participants int        // how many requests the batch has
	After        []gpu.Mark // what the device waits for first, as by gpu.Stream.After
	Uploads      []Upload
	Scratch      []gpu.Buffer
	Nodes        []Node
	Mark         []gpu.MarkOption

	Policy Policy
	// FillScratch sets every byte of Scratch to ScratchByte, which is otherwise
	// left alone. A result that changes with the byte depends on stale memory.
	FillScratch bool
	ScratchByte byte
	// Timed asks for the device times that Result.Timing returns.
	Timed bool
}

// Policy says how the commands of the nodes are queued.
type Policy int

// The policies. Graphs come from Dispatcher.Capture.
const (
	Adaptive Policy = iota // replay if a matching graph exists, else eager
	Eager                  // command by command
	Replay                 // as a matching graph, or not at all
)

// Upload copies all of From, usually pinned memory, into To. From must hold one
// or more whole elements, which must land within To, each on its own boundary.
type Upload struct {
	From, To gpu.Buffer
	Offset   int // into To, in bytes
	ElemSize int // in bytes; 0 means 1
}

// Range is Count participants or commands, from number First on.
type Range struct{ First, Count int }

// String returns the range as in "[2, 5)".
func (r Range) String() string { return fmt.Sprintf("[%d, %d)", r.First, r.First+r.Count) }

// within reports whether r is a part of outer that is not empty. It cannot
// overflow if outer lies at or above 0.
func (r Range) within(outer Range) bool {
	return r.Count > 0 && r.First >= outer.First && r.Count <= outer.Count && r.First-outer.First <= outer.Count-r.Count
}

// Node is one named operation over participants.
type Node struct {
	Name         string
	Participants Range // the zero value means the whole batch
	// Provider turns the node into commands. It runs on the caller of Submit or
	// Capture before anything is queued, and must not keep e.
	Provider func(e *Encoder, n Node) error
}

func invalid(format string, args ...any) error {
	return errs.New(gpuring.ErrInvalid, format, args...)
}

// target returns the part of To that u writes.
func (u *Upload) target() (gpu.Buffer, error) {
	size := max(u.ElemSize, 1)
	const widestLoad = 16
	align := uint64(min(size&-size, widestLoad))
	switch {
	case u.ElemSize < 0:
		return u.To, invalid("an element cannot have %d bytes", u.ElemSize)
	case u.From.Len() == 0 || u.From.Len()%size != 0:
		return u.To, invalid("a length of %d bytes is not one or more elements of %d", u.From.Len(), size)
	case u.Offset%size != 0 || u.To.Addr()%align != 0:
		return u.To, invalid("offset %d from address %#x is not aligned for elements of %d bytes", u.Offset, u.To.Addr(), size)
	}
	return u.To.Slice(u.Offset, u.From.Len())
}

func overlap(a, b gpu.Buffer) bool {
	return max(a.Addr(), b.Addr()) < min(a.Addr()+uint64(a.Len()), b.Addr()+uint64(b.Len()))
}

// prepare checks all of sub but what its providers do, and encodes its uploads
// and scratch.
func (e *Encoder) prepare(sub *Submission) *RefusedError {
	for i := range sub.Uploads {
		var to gpu.Buffer
		if to, e.err = sub.Uploads[i].target(); e.err == nil {
			e.Copy(to, sub.Uploads[i].From)
		}
		if e.err != nil {
			return refuse(BadUpload, fmt.Errorf("upload %d: %w", i, e.err))
		}
	}
	for i, scratch := range sub.Scratch {
		before := len(e.commands)
		if e.Fill(scratch, sub.ScratchByte); e.err != nil {
			return refuse(BadInitialisation, fmt.Errorf("scratch %d: %w", i, e.err))
		}
		for j := range sub.Uploads {
			if overlap(scratch, e.commands[j].dst) {
				return refuse(BadInitialisation, invalid("scratch %d overlaps upload %d, which a fill would erase", i, j))
			}
		}
		if !sub.FillScratch {
			e.commands = e.commands[:before]
		}
	}
	e.preamble = len(e.commands)
	if err := e.checkContract(sub); err != nil {
		return refuse(BadContract, err)
	}
	return nil
}

func (e *Encoder) checkContract(sub *Submission) error {
	if sub.Participants <= 0 {
		return invalid("a batch cannot have %d participants", sub.Participants)
	}
	if sub.Policy < Adaptive || sub.Policy > Replay {
		return invalid("there is no policy %d", sub.Policy)
	}
	for i := range sub.Nodes {
		n := &sub.Nodes[i]
		if n.Name == "" || n.Provider == nil {
			return invalid("node %d (%q) needs both a name and a provider", i, n.Name)
		}
		if n.Participants != (Range{}) && !n.Participants.within(Range{0, sub.Participants}) {
			return invalid("node %q has participants %v, which are no part of a batch of %d", n.Name, n.Participants, sub.Participants)
		}
	}
	for i, m := range sub.After {
		if err := rehearsed(e.rehearsal.After(m)); err != nil {
			return fmt.Errorf("dependency %d: %w", i, err)
		}
	}
	if len(sub.Mark) == 0 {
		return nil
	}
	_, err := e.rehearsal.Mark(sub.Mark...)
	return rehearsed(err)
}

// encode runs the providers.
func (e *Encoder) encode(sub *Submission) *RefusedError {
	e.batch = sub.Participants
	for _, n := range sub.Nodes {
		if n.Participants == (Range{}) {
			n.Participants.Count = sub.Participants
		}
		e.current = Attribution{Node: n.Name, Whole: n.Participants, Participants: n.Participants}
		if err := n.Provider(e, n); err != nil || e.err != nil {
			return refuse(BadProvider, fmt.Errorf("node %q: %w", n.Name, errors.Join(e.err, err)))
		}
	}
	if len(e.commands) == 0 {
		return refuse(BadContract, invalid("the submission has nothing to queue"))
	}
	return nil
}
