package bridge

import (
	"errors"

	"github.com/gpuring/gpuring/internal/driver"
)

// ErrRehearsed is how a rehearsal's stream accepts a call.
var ErrRehearsed = errors.New("the call was only rehearsed")

// BatchFunc runs work as Submit does and then marks, with no other submission
// between them. It fails before work runs if the stream is capturing or has no
// room for the mark. Its types are parameters, since boxing them would allocate.
type BatchFunc[Stream, Option, Mark any] func(s Stream, options []Option, work func(driver.Driver, driver.Stream) error) (Mark, error)

// What package dispatch needs to check a whole batch before it queues any of it.
var (
	// Rehearsal returns a *gpu.Stream that checks the arguments of Launch, Copy,
	// Fill and Mark as the given one does, and then fails with ErrRehearsed.
	Rehearsal func(stream any) any

	// Batch is the BatchFunc of a *gpu.Stream, a gpu.MarkOption and a gpu.Mark.
	Batch any

	// Function and Graph return the handles of a *gpu.Kernel and a *gpu.Graph.
	Function func(kernel any) driver.Function
	Graph    func(graph any) driver.Graph

	// NewEvent makes an event that a *gpu.Device destroys when it closes, unless
	// free has done so before.
	NewEvent func(dev any, kind driver.EventKind) (e driver.Event, free func() error, err error)
)
