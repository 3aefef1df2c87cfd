package gpu

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// Stream is a queue of GPU work that runs in order.
type Stream struct {
	dev    *Device
	id     int
	handle driver.Stream
	raw    uintptr
	kind   streamKind
	point  *Point
	dead   chan struct{} // closed once failure is set

	// The right to submit is the one token of this channel, so that waiting for
	// it can be cancelled. The next fields are its holder's.
	submit     chan struct{}
	launch     *driver.Launch
	launchedAt int64 // the first work since the last mark
	lastWorded uint64
	retired    bool

	unmarked atomic.Bool // work was queued after the last mark

	// Asking whether the stream is idle needs no right to submit, but the one token of
	// this channel. So do closing the stream and beginning a capture.
	asking chan struct{}

	sideMu sync.Mutex
	side   driver.Stream // carries the bells; 0 until there is one

	// Marks after done, up to last, are pending. Both change under mu, last only
	// with the right to submit too, and neither once failure is set.
	done    atomic.Uint64
	failure atomic.Pointer[error]

	mu             sync.Mutex
	last           uint64
	marks          []pendingMark // a ring, by sequence number
	events         [2][]driver.Event
	blocked        int                  // callers inside the vendor's blocking wait
	inCalls        map[driver.Event]int // events that driver calls depend on, so that they must not be recorded again
	word           flagWord             // set once, with the right to submit too
	words          map[*Word]struct{}   // of NewWord, and open; WordWaits.Mu is taken after mu
	cursors        [2]streamCursor
	habits         habits
	spareCallers   []*blockedCaller
	spareHandovers []*handover
	forecast       forecast
	bell           bellState
	lastEnd        int64  // when the last watched mark ended
	returned       int64  // when the last wait ended
	rested         int64  // and the last that found its work pending
	sought         uint64 // the newest mark that was ever awaited, or done
	movedAt        int64  // when a mark last ended, or sought last left done
	stalled        bool
}

// firstSeq makes every stream's sequence numbers wrap early in its life, so
// that code which cannot bear that fails in any test.
const firstSeq = math.MaxUint64 - 20

// reached reports whether a counter has got to seq, across a wrap.
func reached(counter, seq uint64) bool { return int64(counter-seq) >= 0 }

// NewStream makes a stream that does not synchronise with the default one.
// Past 4,096 streams it fails with gpuring.ErrLimit.
func (d *Device) NewStream() (*Stream, error) { return d.addStream(madeStream, d.driver.NewStream) }

func (d *Device) addStream(kind streamKind, open func() (driver.Stream, error)) (*Stream, error) {
	s := &Stream{
		dev: d, kind: kind, point: d.ownPoint(kind), last: firstSeq, sought: firstSeq,
		dead: make(chan struct{}), submit: make(chan struct{}, 1), asking: make(chan struct{}, 1),
	}
	s.submit <- struct{}{}
	s.asking <- struct{}{}
	s.done.Store(firstSeq)
	for i := range s.cursors {
		c := &s.cursors[i]
		c.stream, c.timer.Value = s, c
	}
	s.bell.queueFn = s.queueBell
	err := d.callBy(s.adopted(), func(drv driver.Driver) (err error) {
		if s.handle, err = open(); err != nil {
			return err
		}
		if s.takesWork() {
			s.raw = drv.Raw(s.handle)
		}
		if err = d.register(s); err != nil && s.adopted() {
			_ = drv.Disown(s.handle, 0)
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
	s.id = d.lastStream
	d.streams[s.id] = s
	if s.adopted() {
		d.adopted.Add(1)
	} else {
		d.queued.Add(1)
	}
	return nil
}

// Device returns the stream's device.
func (s *Stream) Device() *Device { return s.dev }

// ID returns the stream's number on its device, from 1, as Health and Pending
// give it.
func (s *Stream) ID() int { return s.id }

// Handle returns the vendor's handle, for other libraries to queue work on. It is
// 0 for a stream that takes only marks.
func (s *Stream) Handle() uintptr { return s.raw }

// String returns the device and the ID, as in "cuda:0 stream 3".
func (s *Stream) String() string { return fmt.Sprintf("%v stream %d", s.dev, s.id) }

func (s *Stream) ownHandle() driver.Stream {
	if s.adopted() {
		return 0
	}
	return s.handle
}

func (s *Stream) err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// take takes one of the stream's tokens, unless the stream has failed. It gives up with
// errInterrupted if done closes first.
func (s *Stream) take(token chan struct{}, done <-chan struct{}) error {
	if err := s.err(); err != nil {
		return err
	}
	select {
	case <-token:
	default:
		select {
		case <-token:
		case <-s.dead:
			return s.err()
		case <-done:
			return errInterrupted
		}
	}
	err := s.err()
	if err != nil {
		token <- struct{}{}
	}
	return err
}

// begin takes the right to submit and a slot of the limiter, until end.
func (s *Stream) begin(done <-chan struct{}) (slot int, now int64, err error) {
	if err = s.take(s.submit, done); err != nil {
		return 0, 0, err
	}
	now = s.dev.loop.Now()
	slot, err = s.dev.enterBy(s.kind == adoptedEvent, done, now) // its record is a query
	if err != nil {
		s.submit <- struct{}{}
	}
	return slot, now, err
}

func (s *Stream) end(slot int) {
	s.dev.limiter.leave(slot)
	s.submit <- struct{}{}
}

// enqueue runs a driver call that queues work on s.
func (s *Stream) enqueue(fn func(driver.Driver, driver.Stream) error) error {
	if !s.takesWork() {
		return errTakesNoWork
	}
	slot, now, err := s.begin(nil)
	if err != nil {
		return err
	}
	defer s.end(slot)
	s.launching(now)
	defer s.unmarked.Store(true)
	return s.dev.checked(fn(s.dev.driver, s.handle))
}

var errStreamClosed = errs.New(gpuring.ErrClosed, "the stream is closed")

// Close ends the stream's waits with gpuring.ErrClosed, and destroys it unless
// it was adopted. Work that is queued still runs. Close waits for any driver call
// on the stream that an earlier timeout left behind. It may be called again.
func (s *Stream) Close() error {
	s.fail(errStreamClosed)
	d := s.dev
	if !s.takesWork() { // however this returns, the program's event is left alone
		defer func() { _ = d.driver.Disown(s.handle, 0) }()
	}
	select {
	case <-s.submit:
	case <-d.dead:
		return nil // the device's release sees to it
	}
	defer func() { s.submit <- struct{}{} }()
	select {
	case <-s.asking:
	case <-d.dead:
		return nil
	}
	defer func() { s.asking <- struct{}{} }()
	err := d.callBy(!s.takesWork(), func(driver.Driver) error {
		if !s.retired {
			s.retired = true
			d.orphan(s)
			s.dismantle()
		}
		return nil
	})
	if d.Err() != nil {
		return nil
	}
	return err
}
