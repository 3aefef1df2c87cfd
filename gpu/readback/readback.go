// Package readback brings counters and small results from a device to the host
// without a stall.
//
// Kernels write a Readback's Buffer. Begin queues a copy behind them, Poll or
// Wait tells when it has landed, and Values gives the last numbers that did. With
// [NewDeep] several copies may be in flight, and ValuesOf gives each one's numbers.
// Any goroutine may call anything here, and only Wait and Close wait for the GPU.
package readback

import (
	"context"
	"errors"
	"math"
	"sync"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
)

var core = bridge.Into((*gpu.Device)(nil))

// Number is a type that has one layout on the host and the device.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~float32 | ~float64
}

// State is what became of the latest copy. Failed lasts until another one lands.
type State int

// The states. Before any Begin it is Landed.
const (
	Landed State = iota
	Pending
	Failed
)

// String returns "landed", "pending" or "failed".
func (s State) String() string {
	switch s {
	case Landed:
		return "landed"
	case Pending:
		return "pending"
	}
	return "failed"
}

// Readback is an array of numbers on a device, and its last copy on the host.
type Readback[T Number] struct {
	dev    *gpu.Device
	buffer gpu.Buffer

	// Whoever queues a copy or frees memory holds the token of turn, and owns the next fields.
	turn      chan struct{}
	stages    []*stage
	rehearsal *gpu.Stream // finds a Buffer that its user has freed

	mu      sync.Mutex   // never held across a driver call, so that Poll cannot block
	recent  []*flight[T] // the last copies, each at its number modulo the depth; nil at first
	begun   uint64       // the number of the latest copy
	mark    gpu.Mark
	landed  *flight[T] // the latest that has, or one that stands for the zeros
	spare   [][]T
	failure error
	settled uint64 // the number of the copy that failure tells of
	dropped uint64
	closed  bool
}

// flight is one copy. Its fields are under Readback.mu.
type flight[T Number] struct {
	number uint64
	queued chan struct{} // closed once Begin has set mark, or err
	from   *stage
	mark   gpu.Mark
	ended  bool
	err    error
	values []T // once it has landed

	// Made by the first Wait, so that giving the copy up ends the waits.
	wanted context.Context //nolint:containedctx // only a signal
	giveUp context.CancelFunc
}

func (f *flight[T]) flying() bool { return f != nil && !f.ended }

// maxDepth bounds the pinned memory of one readback, and the queries of one Poll.
const maxDepth = 64

var (
	errNoCopy    = errs.New(gpuring.ErrInvalid, "the mark is of none of the readback's last copies: it keeps as many as its depth")
	errInFlight  = errs.New(gpuring.ErrInvalid, "the copy has not ended: await its mark first")
	errClosed    = errs.New(gpuring.ErrClosed, "the readback is closed")
	errAbandoned = errs.New(gpuring.ErrAbandoned, "the readback was abandoned")
	errStream    = errs.New(gpuring.ErrInvalid, "the stream is nil, or belongs to another device than the readback")
)

// New allocates n numbers on dev, and pinned staging for them. What the device
// holds is undefined until it is cleared or written. New fails with
// gpuring.ErrInvalid for a nil device or an impossible n, or as Device.Alloc does.
func New[T Number](dev *gpu.Device, n int) (*Readback[T], error) { return NewDeep[T](dev, n, 1) }

// NewDeep is New for a readback that may have up to depth copies in flight, from 1
// to 64, each with staging of its own. They all read the one Buffer.
func NewDeep[T Number](dev *gpu.Device, n, depth int) (*Readback[T], error) {
	size := int(unsafe.Sizeof(T(0)))
	if dev == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the device is nil")
	}
	if n <= 0 || n > math.MaxInt/size {
		return nil, errs.New(gpuring.ErrInvalid, "a readback cannot have %d numbers", n)
	}
	if depth < 1 || depth > maxDepth {
		return nil, errs.New(gpuring.ErrInvalid, "a readback's depth is %d, and must be from 1 to %d", depth, maxDepth)
	}
	buffer, err := dev.Alloc(n * size)
	if err != nil {
		return nil, err
	}
	r := &Readback[T]{dev: dev, buffer: buffer, turn: make(chan struct{}, 1), recent: make([]*flight[T], depth)}
	r.endTurn()
	for range depth + 1 { // with a spare, moving on from a stalled stream allocates nothing
		if _, err := r.addStage(); err != nil {
			return nil, errors.Join(err, r.free())
		}
	}
	r.landed = &flight[T]{ended: true, values: make([]T, n)}
	return r, nil
}

// Buffer returns the device memory, for kernels to write. Close frees it.
func (r *Readback[T]) Buffer() gpu.Buffer { return r.buffer }

// Clear queues the zeroing of Buffer on s, and leaves Values as they are. It
// fails with gpuring.ErrClosed after Close, or as Stream.Fill does.
func (r *Readback[T]) Clear(s *gpu.Stream) error {
	if s == nil {
		return errStream
	}
	r.mu.Lock()
	closed := r.closed
	r.mu.Unlock()
	if closed {
		return errClosed
	}
	return s.Fill(r.buffer, 0)
}

// Begin queues a copy of Buffer behind the work on s, and marks it with options.
// While a copy is in flight it queues nothing, counts the sample in Dropped and
// returns false. After NewDeep it does so only while the copy that was begun depth
// copies earlier is in flight.
//
// A nil or foreign stream gives gpuring.ErrInvalid, and changes nothing. Begin
// otherwise fails as Stream.Copy and Stream.Mark do, and the state is then Failed.
func (r *Readback[T]) Begin(s *gpu.Stream, options ...gpu.MarkOption) (begun bool, err error) {
	if s == nil || s.Device() != r.dev {
		return false, errStream
	}
	r.look()
	r.mu.Lock()
	if r.closed {
		r.mu.Unlock()
		return false, errClosed
	}
	place := r.place(r.begun + 1)
	if (*place).flying() {
		r.dropped++
		r.mu.Unlock()
		return false, nil
	}
	r.begun++
	f, old := &flight[T]{number: r.begun, queued: make(chan struct{})}, *place
	*place = f
	r.recycle(old)
	r.mu.Unlock()
	defer close(f.queued)

	<-r.turn
	defer r.endTurn()
	to, err := r.queue(f, s, options)
	if err != nil {
		return false, r.end(f, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	f.from, f.mark, r.mark = to, to.mark, to.mark
	return true, nil
}

// place returns where the copy of that number is kept. It needs mu.
func (r *Readback[T]) place(number uint64) **flight[T] {
	return &r.recent[number%uint64(len(r.recent))]
}

// recycle takes back the values of f, if nothing can ask for them. It needs mu.
func (r *Readback[T]) recycle(f *flight[T]) {
	if f != nil && f.values != nil && f != r.landed && f != *r.place(f.number) {
		r.spare, f.values = append(r.spare, f.values), nil
	}
}

func (r *Readback[T]) endTurn() { r.turn <- struct{}{} }

// queue needs turn.
func (r *Readback[T]) queue(f *flight[T], s *gpu.Stream, options []gpu.MarkOption) (*stage, error) {
	r.mu.Lock()
	err := f.err
	r.mu.Unlock()
	if err != nil { // given up already, so the staging may be a later copy's, or freed
		return nil, err
	}
	to, err := r.stageFor(s)
	if err != nil {
		return nil, err
	}
	if r.rehearsal == nil {
		r.rehearsal = core.Rehearsal(s)
	}
	if err := r.rehearsal.Copy(to.Buffer, r.buffer); !errors.Is(err, bridge.ErrRehearsed) {
		return nil, err
	}
	// A batch is never captured, which would write the staging at every run of a graph.
	mark, err := core.Batch(s, options, func(drv driver.Driver, h driver.Stream) error {
		err := drv.Copy(h, to.Addr(), r.buffer.Addr(), to.Len())
		if err == nil {
			to.stream, to.mark = s, gpu.Mark{}
		}
		return err
	})
	if err == nil {
		to.mark = mark
	}
	return to, err
}

// end gives f its result, unless it has one, and returns the one that counts.
func (r *Readback[T]) end(f *flight[T], err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f.ended {
		return f.err
	}
	// Copies on several streams may end in any order, and the latest begun counts.
	if f.ended, f.err = true, err; f.number > r.settled {
		r.failure, r.settled = err, f.number
	}
	if err != nil {
		return err
	}
	n := len(r.landed.values)
	if old := r.landed; f.number > old.number {
		r.landed = f
		r.recycle(old)
	}
	if last := len(r.spare) - 1; last >= 0 {
		f.values, r.spare = r.spare[last], r.spare[:last]
	}
	f.values = append(f.values[:0], unsafe.Slice((*T)(unsafe.Pointer(&f.from.Bytes()[0])), n)...)
	return nil
}

// look ends the copies in flight whose marks have ended.
func (r *Readback[T]) look() {
	for i := range r.recent {
		var mark gpu.Mark
		r.mu.Lock()
		f := r.recent[i]
		if f.flying() {
			mark = f.mark
		}
		r.mu.Unlock()
		if mark != (gpu.Mark{}) {
			if done, err := mark.Poll(); done {
				_ = r.end(f, err) // kept as the failure
			}
		}
	}
}

// Poll says what became of the latest copy, and with Failed also why. After a
// failure it says Failed until another copy lands, also while that is in flight.
// It never blocks, and costs at most one event query for each copy in flight.
func (r *Readback[T]) Poll() (State, error) {
	r.look()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.failure != nil:
		return Failed, r.failure
	case (*r.place(r.begun)).flying():
		return Pending, nil
	}
	return Landed, nil
}

// Wait blocks until the latest copy has ended or is given up by Abandon or
// Close, and returns nil if it landed. It also fails as Mark.Wait does; a copy
// that is then still in flight stays so, to be awaited again or abandoned.
func (r *Readback[T]) Wait(ctx context.Context) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	r.mu.Lock()
	f, failure := *r.place(r.begun), r.failure
	flying := f.flying()
	if flying && f.wanted == nil {
		f.wanted, f.giveUp = context.WithCancel(context.Background())
	}
	r.mu.Unlock()
	if !flying {
		return failure
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(f.wanted, cancel)() //nolint:contextcheck // it ends ctx

	ended, err := f.wait(ctx)
	if ended {
		return r.end(f, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if f.ended {
		return f.err
	}
	return err
}

// wait returns the result of f's mark, or else why the wait ended first.
func (f *flight[T]) wait(ctx context.Context) (ended bool, err error) {
	if err := receive(ctx, f.queued); err != nil {
		return false, err
	}
	if err = f.mark.Wait(ctx); err == nil { // with no mark, Begin has ended f
		return true, nil
	}
	if ended, result := f.mark.Poll(); ended {
		return true, result
	}
	return false, err
}

// receive fails only if it would have had to wait past the end of ctx.
func receive(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return nil
	default:
	}
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return errs.Interrupted(ctx.Err())
	}
}

// Mark returns the mark of the latest copy that was begun, to await it with a
// callback or in a task. It is the zero Mark before the first.
func (r *Readback[T]) Mark() gpu.Mark {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.mark
}

// Values polls, and appends to dst the numbers of the last copy that landed: all
// from that one copy, and zeros before the first. After a failure it returns
// them with that error, until another copy lands.
func (r *Readback[T]) Values(dst []T) ([]T, error) {
	r.look()
	r.mu.Lock()
	defer r.mu.Unlock()
	return append(dst, r.landed.values...), r.failure
}

// ValuesOf appends to dst the numbers of the copy whose mark is m, as Mark gave it
// after Begin. They are kept until as many later copies have begun as the depth.
//
// It appends nothing if it fails: with the copy's own failure, or with
// gpuring.ErrInvalid if the copy is in flight, or is no longer kept.
func (r *Readback[T]) ValuesOf(m gpu.Mark, dst []T) ([]T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.recent {
		if f == nil || f.mark != m || m == (gpu.Mark{}) {
			continue
		}
		if f.flying() {
			r.mu.Unlock()
			done, err := m.Poll()
			if done {
				_ = r.end(f, err) // kept in f
			}
			r.mu.Lock()
		}
		switch {
		case f.flying():
			return dst, errInFlight
		case f.err != nil || f.values != nil:
			return append(dst, f.values...), f.err
		}
	}
	return dst, errNoCopy
}

// Dropped returns how many calls of Begin found a copy in flight.
func (r *Readback[T]) Dropped() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.dropped
}

// Abandon gives up each copy that has not been seen to end. Such a one
// fails with gpuring.ErrAbandoned, its numbers never reach Values, and the next
// Begin is accepted at once.
func (r *Readback[T]) Abandon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.giveUp(errAbandoned)
}

// giveUp ends the copies in flight. It needs mu.
func (r *Readback[T]) giveUp(err error) {
	for _, f := range r.recent {
		if !f.flying() {
			continue
		}
		if f.ended, f.err = true, err; f.giveUp != nil {
			f.giveUp()
		}
		if f.number > r.settled {
			r.failure, r.settled = err, f.number
		}
	}
}

// Close makes the state Failed with gpuring.ErrClosed, waits for the copies
// that were queued, and frees the memory. Other work on Buffer, that of Clear
// included, must be done.
//
// If the wait fails, as Mark.Wait does, nothing is freed and the error is
// gpuring.ErrDoNotReuse around that cause. Close may be called again.
func (r *Readback[T]) Close(ctx context.Context) error {
	if ctx == nil {
		return loop.ErrNilContext
	}
	r.mu.Lock()
	r.closed = true
	r.giveUp(errClosed)
	r.failure = errClosed
	r.mu.Unlock()

	if err := r.lockIdle(ctx); err != nil {
		return errs.New(gpuring.ErrDoNotReuse, "a copy may still run, so the readback's memory is kept: %w", err)
	}
	defer r.endTurn()
	return r.free()
}
