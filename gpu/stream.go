package gpu

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/plan"
)

// Stream is a queue of GPU work that runs in order.
type Stream struct {
	dev     *Device
	id      int
	handle  driver.Stream
	adopted bool
	point   *Point
	dead    chan struct{} // closed once failure is set

	// The right to submit is the one token of this channel, so that waiting for
	// it can be cancelled. The next fields are its holder's.
	submit     chan struct{}
	launch     *driver.Launch
	unmarked   bool // work was queued after the last mark
	lastWorded uint64
	retired    bool

	sideMu sync.Mutex
	side   driver.Stream // carries the bells; 0 until there is one

	// Marks after done, up to last, are pending. Both change under mu, last only
	// with the right to submit too, and neither once failure is set.
	done    atomic.Uint64
	failure atomic.Pointer[error]

	mu           sync.Mutex
	last         uint64
	marks        []pendingMark // a ring, by sequence number
	events       [2][]driver.Event
	blocking     map[driver.Event]int // events that a blocking wait is inside
	word         flagWord             // set once, with the right to submit too
	words        map[*Word]struct{}   // of NewWord, and open; Gauge.Mu is taken after mu
	cursors      [2]streamCursor
	habits       habits
	spareCallers []*blockedCaller
	bell         bellState
	lastEnd      int64  // when the last watched mark ended
	sought       uint64 // the newest mark that was ever awaited, or done
	movedAt      int64  // when a mark last ended, or sought last left done
	stalled      bool
}

// firstSeq makes every stream's sequence numbers wrap early in its life, so
// that code which cannot bear that fails in any test.
const firstSeq = math.MaxUint64 - 20

// reached reports whether a counter has got to seq, across a wrap.
func reached(counter, seq uint64) bool { return int64(counter-seq) >= 0 }

// NewStream makes a stream that does not synchronise with the default one.
// Past 4,096 streams it fails with gpuring.ErrLimit.
func (d *Device) NewStream() (*Stream, error) { return d.addStream(false, d.driver.NewStream) }

// Adopt serves a stream that was made elsewhere, from its raw handle. 0 and 1
// are the default stream. The owner must keep it alive until Close.
//
// It fails with gpuring.ErrForeignStream for the per-thread stream (2), and for
// a stream of another device, or of a context other than the primary one.
func (d *Device) Adopt(raw uintptr) (*Stream, error) {
	return d.addStream(true, func() (driver.Stream, error) { return d.driver.Adopt(raw) })
}

func (d *Device) addStream(adopted bool, open func() (driver.Stream, error)) (*Stream, error) {
	s := &Stream{
		dev: d, adopted: adopted, point: newPoint(d, "", d.options.Plan), last: firstSeq, sought: firstSeq,
		dead: make(chan struct{}), submit: make(chan struct{}, 1),
	}
	s.submit <- struct{}{}
	s.done.Store(firstSeq)
	for i := range s.cursors {
		c := &s.cursors[i]
		c.stream, c.timer.Value = s, c
	}
	err := d.call(func(drv driver.Driver) (err error) {
		if s.handle, err = open(); err != nil {
			return err
		}
		if err = d.register(s); err != nil && !adopted {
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
	if s.adopted {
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

// Handle returns the vendor's handle, for other libraries to queue work on.
func (s *Stream) Handle() uintptr { return s.dev.driver.Raw(s.handle) }

// String returns the device and the ID, as in "cuda:0 stream 3".
func (s *Stream) String() string { return fmt.Sprintf("%v stream %d", s.dev, s.id) }

func (s *Stream) ownHandle() driver.Stream {
	if s.adopted {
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

// begin takes the right to submit and a slot of the limiter, until end.
func (s *Stream) begin(ctx context.Context) (slot int, now int64, err error) {
	if err = s.err(); err != nil {
		return 0, 0, err
	}
	select {
	case <-s.submit:
	default:
		select {
		case <-s.submit:
		case <-s.dead:
			return 0, 0, s.err()
		case <-ctx.Done():
			return 0, 0, errs.Interrupted(ctx.Err())
		}
	}
	if err = s.err(); err == nil {
		now = s.dev.loop.Now()
		slot, err = s.dev.enter(ctx, now)
	}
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
	slot, _, err := s.begin(context.Background())
	if err != nil {
		return err
	}
	defer s.end(slot)
	s.unmarked = true
	return s.dev.checked(fn(s.dev.driver, s.handle))
}

// Mark returns a mark that covers the work queued so far, and nothing later.
// It fails with gpuring.ErrLimit while MaxMarks marks are unfinished, and with
// gpuring.ErrCapturing, leaving the capture whole, while s captures a graph.
func (s *Stream) Mark(options ...MarkOption) (Mark, error) {
	estimator, err := s.estimatorFor(options)
	if err != nil {
		return Mark{}, err
	}
	return s.mark(context.Background(), estimator)
}

// Sync waits for the work queued so far. It is Mark and then Mark.Wait.
func (s *Stream) Sync(ctx context.Context, options ...MarkOption) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	estimator, err := s.estimatorFor(options)
	if err != nil {
		return err
	}
	var m Mark
	if g := &s.dev.limiter; g.busy.Load() != 0 && g.oldest(callSlots|querySlots, s.dev.loop.Now()) >= waitDoubt && ctx.Done() != nil {
		m, err = s.markAside(ctx, estimator)
	} else {
		m, err = s.mark(ctx, estimator)
	}
	if err != nil {
		return err
	}
	return s.wait(ctx, m.seq)
}

// markAside marks from another goroutine, for a caller that has promised to
// return while the driver may be stuck. The limiter bounds those that stay behind.
func (s *Stream) markAside(ctx context.Context, estimator *estimator) (Mark, error) {
	var m Mark
	result := make(chan error, 1)
	go func() {
		var err error
		m, err = s.mark(ctx, estimator)
		result <- err
	}()
	select {
	case err := <-result:
		return m, err
	case <-s.dead:
		return Mark{}, s.err()
	case <-ctx.Done():
		return Mark{}, errs.Interrupted(ctx.Err())
	}
}

func (s *Stream) mark(ctx context.Context, estimator *estimator) (Mark, error) {
	return s.markAfter(ctx, estimator, nil)
}

// markAfter runs work, if there is any, once the mark is sure of its event.
func (s *Stream) markAfter(ctx context.Context, estimator *estimator, work func(driver.Driver, driver.Stream) error) (Mark, error) {
	callSlot, now, err := s.begin(ctx)
	if err != nil {
		return Mark{}, err
	}
	d, seq := s.dev, s.last+1
	defer s.end(callSlot)

	if estimator.band.Park == plan.Block {
		d.blocks.Store(true)
	}
	var word uint64
	if estimator.band.Park == plan.Flag && d.info.Words {
		if word, err = s.flagWord(); err != nil {
			return Mark{}, d.checked(err)
		}
	}
	event, err := s.takeEvent(estimator.eventKind(), now)
	if err != nil {
		return Mark{}, d.checked(err)
	}
	if work != nil {
		err = d.checked(s.runUncaptured(work))
		now = d.loop.Now()
	}
	if err == nil {
		err = d.checked(d.driver.Record(s.handle, event, word, seq))
	}
	if err == nil && word != 0 {
		s.lastWorded = seq
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		err = s.err()
		s.unmarked = err != nil
	}
	if err != nil {
		s.recycle(&pendingMark{event: event, estimator: estimator})
		return Mark{}, err
	}
	s.push(pendingMark{event: event, estimator: estimator, recordedAt: now})
	return Mark{s, seq}, nil
}

// runUncaptured needs the right to submit.
func (s *Stream) runUncaptured(work func(driver.Driver, driver.Stream) error) error {
	if err := s.dev.driver.Uncaptured(s.handle); err != nil {
		return err
	}
	s.unmarked = true
	return work(s.dev.driver, s.handle)
}

// flagWord returns the device address of the stream's word.
func (s *Stream) flagWord() (uint64, error) {
	if s.word.host == nil {
		word, err := s.dev.spareWord()
		if err != nil {
			return 0, err
		}
		s.lastWorded = s.last
		atomic.StoreUint64(word.host, s.last)
		s.mu.Lock()
		s.word = word
		s.mu.Unlock()
	}
	return s.word.addr, nil
}

// takeEvent returns an event for one more mark, if the limit allows one.
func (s *Stream) takeEvent(kind driver.EventKind, now int64) (driver.Event, error) {
	// Marks that nobody awaits are found done only here. Looking each time their
	// number doubles keeps both the queries and the events few.
	limit := uint64(s.dev.options.MaxMarks)
	if pending := s.last - s.done.Load(); pending >= limit || pending >= 8 && pending&(pending-1) == 0 {
		s.catchUp(now, nil)
		if err := s.err(); err != nil {
			return 0, err
		}
		if s.last-s.done.Load() >= limit {
			return 0, errs.New(gpuring.ErrLimit, "%v has %d unfinished marks, which is the most: wait for one first", s, limit)
		}
	}
	s.mu.Lock()
	free := s.events[kind]
	for i := len(free) - 1; i >= 0; i-- {
		if e := free[i]; kind == driver.PlainEvent || s.blocking[e] == 0 {
			free[i] = free[len(free)-1]
			s.events[kind] = free[:len(free)-1]
			s.mu.Unlock()
			return e, nil
		}
	}
	s.mu.Unlock()
	return s.dev.spareEvent(kind)
}

var errStreamClosed = errs.New(gpuring.ErrClosed, "the stream is closed")

// Close ends the stream's waits with gpuring.ErrClosed, and destroys it unless
// it was adopted. Work that is queued still runs. It may be called again.
func (s *Stream) Close() error {
	s.fail(errStreamClosed)
	d := s.dev
	select {
	case <-s.submit:
	case <-d.dead:
		return nil // the device's release sees to it
	}
	defer func() { s.submit <- struct{}{} }()
	err := d.call(func(driver.Driver) error {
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
