package gpu

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/wait"
)

// Stream is a queue of GPU work that runs in order.
type Stream struct {
	dev    *Device
	handle driver.Stream
	event  driver.Event // of AdoptEvent, which has no handle
	raw    uintptr
	kind   streamKind
	point  *Point
	track  wait.Track

	// The right to submit is the one token of this channel, so that waiting for
	// it ends with the stream. The next fields are its holder's.
	submit  chan struct{}
	launch  *driver.Launch
	word    flagWord
	worded  uint64 // the last value that it is to get
	retired bool

	// Of the calls that have queued work, so many are known to be done or have an event after them.
	launches, covered atomic.Uint64
	launchedAt        atomic.Int64 // the first of the others

	// Asking whether the stream is idle needs no right to submit, but the one token of
	// this channel. So do closing the stream and beginning a capture.
	asking   chan struct{}
	answered bool // its holder's: the program's event has been queried

	borrowed atomic.Int32 // calls under way in borrow

	sided  atomic.Bool // side is counted among the device's streams
	sideMu sync.Mutex
	side   driver.Stream // carries the bells; 0 until there is one
}

// NewStream makes a stream that does not synchronise with the default one.
// On CUDA that can wait for every running kernel. Past 4,096 streams it fails with gpuring.ErrLimit.
func (d *Device) NewStream() (*Stream, error) {
	return d.addStream(madeStream, func(s *Stream) (err error) {
		if err = d.reserveSides(); err == nil {
			s.handle, err = d.driver.NewStream()
		}
		return err
	})
}

func (d *Device) addStream(kind streamKind, open func(*Stream) error) (*Stream, error) {
	s := &Stream{dev: d, kind: kind, point: d.ownPoint(kind), submit: make(chan struct{}, 1), asking: make(chan struct{}, 1)}
	s.submit <- struct{}{}
	s.asking <- struct{}{}
	err := d.callBy(s.adopted(), func(drv driver.Driver) (err error) {
		if err = open(s); err != nil {
			return err
		}
		if s.takesWork() {
			s.raw = drv.Raw(s.handle)
		}
		s.initTrack()
		if err = d.register(s); err != nil && s.adopted() {
			drv.Disown(s.handle)
		} else if err != nil {
			_ = drv.DestroyStream(s.handle)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (d *Device) register(s *Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.Err(); err != nil {
		return err
	}
	if len(d.streams) >= maxStreams {
		return errs.New(gpuring.ErrLimit, "device %v has %d streams, which is the most", d, maxStreams)
	}
	d.lastStream++
	s.track.ID, s.track.Peers = d.lastStream, new(wait.Peers)
	if d.streams[s.ID()] = s; !s.adopted() {
		d.queued.Add(1)
		return nil
	}
	d.adopted.Add(1)
	for _, other := range d.streams {
		if other != s && other.raw == s.raw && other.track.Kind == s.track.Kind {
			s.track.Peers = other.track.Peers
			break
		}
	}
	return nil
}

// Device returns the stream's device.
func (s *Stream) Device() *Device { return s.dev }

// ID returns the stream's number on its device, from 1, as Health and Pending
// give it.
func (s *Stream) ID() int { return s.track.ID }

// Handle returns the vendor's handle, for other libraries to queue work on. It is
// 0 for a stream that takes only marks.
func (s *Stream) Handle() uintptr { return s.raw }

// String returns the device and the ID, as in "cuda:0 stream 3".
func (s *Stream) String() string { return fmt.Sprintf("%v stream %d", s.dev, s.ID()) }

func (s *Stream) err() error { return s.track.Err() }

// take takes one of the stream's tokens, unless the stream has failed.
func (s *Stream) take(token chan struct{}) error {
	if err := s.err(); err != nil {
		return err
	}
	select {
	case <-token:
	default:
		select {
		case <-token:
		case <-s.track.Failed():
			return s.err()
		}
	}
	err := s.err()
	if err != nil {
		token <- struct{}{}
	}
	return err
}

// begin takes the right to submit and a slot of the limiter, until end.
func (s *Stream) begin() (slot int, now int64, err error) {
	if err = s.take(s.submit); err != nil {
		return 0, 0, err
	}
	now = s.dev.loop.Now()
	if slot, err = s.dev.enter(false, s.track.Failed(), now); err != nil {
		s.submit <- struct{}{}
	}
	return slot, now, err
}

func (s *Stream) end(slot int) {
	s.dev.waits.Limiter.Leave(slot)
	s.submit <- struct{}{}
}

// enqueue runs a driver call that queues work on s.
func (s *Stream) enqueue(fn func(driver.Driver, driver.Stream) error) error {
	if !s.takesWork() {
		return errTakesNoWork
	}
	slot, now, err := s.begin()
	if err != nil {
		return err
	}
	defer s.end(slot)
	return s.run(fn, now)
}

// run is enqueue between begin and end.
func (s *Stream) run(fn func(driver.Driver, driver.Stream) error, now int64) error {
	if !s.unmarked() {
		s.launchedAt.Store(now)
	}
	defer s.launches.Add(1)
	return s.dev.checked(fn(s.dev.driver, s.handle))
}

// unmarked reports whether work that was queued through s may outlast all its events.
func (s *Stream) unmarked() bool { return s.covered.Load() != s.launches.Load() }

func (s *Stream) cover(launches uint64) {
	for old := s.covered.Load(); old < launches && !s.covered.CompareAndSwap(old, launches); {
		old = s.covered.Load()
	}
}

var errStreamClosed = errs.New(gpuring.ErrClosed, "the stream is closed")

// Close ends the stream's waits with gpuring.ErrClosed, and destroys it unless
// it was adopted. Work that is queued still runs. Close waits for any driver call
// that is under way on a stream that can be destroyed. It may be called again.
func (s *Stream) Close() error {
	s.track.Fail(errStreamClosed)
	if (s.kind == wholeDevice || s.handle == legacyHandle) && (s.track.Helped() || len(s.asking) == 0) {
		go func() { _ = s.close() }() // the call, or the query of a look, may last as long as the work
		return nil
	}
	return s.close()
}

func (s *Stream) close() error {
	d, dead := s.dev, s.dev.dead // once that is closed, the device's release sees to the stream
	if s.kind == adoptedEvent {  // however this returns, the program's event is left alone
		dead = nil
	}
	for _, token := range []chan struct{}{s.submit, s.asking} {
		select {
		case <-token:
			defer func() { token <- struct{}{} }()
		case <-dead:
			return nil
		}
	}
	err := d.callBy(s.adopted() && !s.unmarked(), func(driver.Driver) error {
		if !s.retired {
			d.reclaim()
			s.retire(true)
		}
		return nil
	})
	if d.Err() != nil {
		return nil
	}
	return err
}
