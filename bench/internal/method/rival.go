package method

import (
	"runtime"
	"time"

	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/workload"
)

// waiter is a rival's way of waiting on one stream.
type waiter interface {
	// mark follows a launch.
	mark(slot int) error
	wait(slot int) error
}

// threadOwner is a waiter that needs its goroutine's thread set up.
type threadOwner interface{ own() (release func()) }

// toldWaiter is a waiter that is given each length.
type toldWaiter interface {
	launched(slot int, length time.Duration)
}

// rawStream is a stream of the driver, and a rival's waiter on it.
type rawStream struct {
	*Device
	waiter
	told   toldWaiter // the waiter, or nil
	handle driver.Stream
	depth  int
	launch driver.Launch
	events [load.MaxDepth]driver.Event

	ownsProcessor bool // Go has one for each stream, and one to spare
}

func (d *Device) prepareRival(s load.Scenario) (Runner, error) {
	streams := make([]*rawStream, s.Streams)
	for i := range streams {
		one := [3]uint32{1, 1, 1}
		stream := &rawStream{Device: d, depth: s.Depth, launch: driver.Launch{Function: d.busy, Grid: one, Block: one, NumArgs: 3}}
		stream.ownsProcessor = s.Streams < runtime.GOMAXPROCS(0)
		var err error
		if stream.handle, err = d.newStream(); err != nil {
			return nil, err
		}
		if stream.waiter, err = d.method.rival(stream); err != nil {
			return nil, err
		}
		stream.told, _ = stream.waiter.(toldWaiter)
		streams[i] = stream
	}
	return d.eachLane(func(i int, lane *load.Lane) error {
		if owner, ok := streams[i].waiter.(threadOwner); ok {
			defer owner.own()()
		}
		return drive(streams[i], lane)
	}), nil
}

func (s *rawStream) submit(lane *load.Lane, step *workload.Step, slot int) error {
	s.launch.Args[0] = uint64(step.Length)
	if err := s.driver.Launch(s.handle, &s.launch); err != nil {
		return err
	}
	if s.told != nil {
		s.told.launched(slot, step.Length)
	}
	lane.Launched()
	return s.mark(slot)
}

// makeEvents makes an event for each slot.
func (s *rawStream) makeEvents(kind driver.EventKind) error {
	for slot := range s.depth {
		event, err := s.driver.NewEvent(kind)
		if err != nil {
			return err
		}
		s.events[slot] = event
		s.later(func() error { return s.driver.DestroyEvent(event) })
	}
	return nil
}

// eventSync waits with the vendor's event synchronisation, which spins or
// sleeps as the event's kind says.
type eventSync struct{ s *rawStream }

func (e eventSync) mark(slot int) error { return e.s.driver.Record(e.s.handle, e.s.events[slot], 0, 0) }
func (e eventSync) wait(slot int) error { return e.s.driver.SyncEvent(e.s.events[slot]) }
