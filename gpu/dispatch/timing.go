package dispatch

import (
	"fmt"
	"slices"
	"time"
)

// Phase is what a command does for its node.
type Phase int

// The phases.
const (
	Compute        Phase = iota // for all of the node's participants
	Initialisation              // for any part of them
)

// Attribution says on whose behalf a command ran. Uploads and scratch fills
// belong to no node, and have the zero value.
type Attribution struct {
	Node         string
	Whole        Range // the node's participants
	Participants Range // the command's
	Phase        Phase
}

func (a Attribution) attributed() bool { return a != Attribution{} }

func (a Attribution) check(batch int) error {
	switch {
	case a.Node == "":
		return invalid("participants %v belong to no node", a.Participants)
	case a.Phase != Compute && a.Phase != Initialisation:
		return invalid("there is no phase %d", a.Phase)
	case !a.Whole.within(Range{0, batch}):
		return invalid("the node's participants %v are no part of a batch of %d", a.Whole, batch)
	case !a.Participants.within(a.Whole):
		return invalid("participants %v are no part of the node's %v", a.Participants, a.Whole)
	case a.Participants != a.Whole && a.Phase != Initialisation:
		return invalid("participants %v are only a part of the node's %v, which initialisation alone may be", a.Participants, a.Whole)
	}
	return nil
}

// Span is a range of commands with their device time, or marked unavailable.
type Span struct {
	Commands    Range // in Timing.Commands
	Time        time.Duration
	Unavailable bool
}

// Timing is the device times of one submission. An eager one has a span for
// each command of its nodes, and a replay has one for the whole graph. Uploads and
// scratch fills share an unavailable span.
//
// A span runs from the end of the work before it, or from its queueing if the
// stream was idle, so it includes the time that the device waited for the launch.
type Timing struct {
	Participants int
	Commands     []Attribution // in the order that they were queued
	Spans        []Span        // in that order too
	Captured     []Attribution // of a replay: the program as it was captured
}

// Validate fails with gpuring.ErrInvalid unless t keeps these rules, which every
// Timing from Result.Timing does. It serves those that were stored, sent or merged.
//
//   - Ranges lie within the batch, and only initialisation covers part of a node.
//   - A replay's attributed commands are those that were captured.
//   - Spans are in order and apart, and every attributed command has one.
//   - A measured span covers only attributed commands. An unavailable one may
//     also sit in a gap between them.
func (t Timing) Validate() error {
	var attributed []Attribution
	for i, a := range t.Commands {
		if !a.attributed() {
			continue
		}
		if err := a.check(t.Participants); err != nil {
			return fmt.Errorf("command %d of node %q: %w", i, a.Node, err)
		}
		attributed = append(attributed, a)
	}
	if len(t.Captured) > 0 && !slices.Equal(attributed, t.Captured) {
		return invalid("the replay does not match the program that was captured")
	}

	next := 0
	skipTo := func(end int) error {
		if i := slices.IndexFunc(t.Commands[next:end], Attribution.attributed); i >= 0 {
			return invalid("command %d of node %q has no span", next+i, t.Commands[next+i].Node)
		}
		return nil
	}
	for i, span := range t.Spans {
		if !span.Commands.within(Range{next, len(t.Commands) - next}) {
			return invalid("span %d has commands %v, which are no part of the %v that remain", i, span.Commands, Range{next, len(t.Commands) - next})
		}
		if err := skipTo(span.Commands.First); err != nil {
			return err
		}
		next = span.Commands.First + span.Commands.Count
		if span.Time < 0 || span.Unavailable && span.Time != 0 {
			return invalid("span %d cannot have a time of %v", i, span.Time)
		}
		if !span.Unavailable && slices.Contains(t.Commands[span.Commands.First:next], Attribution{}) {
			return invalid("span %d is measured, and covers a command of no node", i)
		}
	}
	return skipTo(len(t.Commands))
}
