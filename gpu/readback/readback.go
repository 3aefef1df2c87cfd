// Package readback brings counters and small results from a device to the host
// without a stall.
//
// Kernels write a Readback's Buffer. Begin queues a copy behind them, Poll or
// Wait tells when it has landed, and Values gives the last numbers that did.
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

	mu      sync.Mutex // never held across a driver call, so that Poll cannot block
	flight  *flight    // nil unless a copy is in flight
	mark    gpu.Mark
	values  []T
	failure error
	dropped uint64
	closed  bool
}

// stage is pinned memory, and the last copy that was queued into it.
type stage struct {
	gpu.Buffer
	stream *gpu.Stream // nil if there was none
	mark   gpu.Mark    // zero if none could be recorded
}

// flight is one copy. Its fields are under Readback.mu.
type flight struct {
	queued chan struct{} // closed once Begin has set mark, or err
	from   gpu.Buffer
	mark   gpu.Mark
	err    error

	// Made by the first Wait, so that giving the copy up ends the waits.
	wanted context.Context //nolint:containedctx // only a signal
	giveUp context.CancelFunc
}

var (
	errClosed    = errs.New(gpuring.ErrClosed, "the readback is closed")
	errAbandoned = errs.New(gpuring.ErrAbandoned, "the readback was abandoned")
	errStream    = errs.New(gpuring.ErrInvalid, "the stream is nil, or belongs to another device than the readback")
)

// New allocates n numbers on dev, and pinned staging for them. What the device
// holds is undefined until it is cleared or written. New fails with
// gpuring.ErrInvalid for a nil device or an impossible n, or as Device.Alloc does.
func New[T Number](dev *gpu.Device, n int) (*Readback[T], error) {
	size := int(unsafe.Sizeof(T(0)))
	if dev == nil {
		return nil, errs.New(gpuring.ErrInvalid, "the device is nil")
	}
	if n <= 0 || n > math.MaxInt/size {
		return nil, errs.New(gpuring.ErrInvalid, "a readback cannot have %d numbers", n)
	}
	buffer, err := dev.Alloc(n * size)
	if err != nil {
		return nil, err
	}
	r := &Readback[T]{dev: dev, buffer: buffer, turn: make(chan struct{}, 1)}
	r.endTurn()
	for range 2 { // with a spare, moving on from a stalled stream allocates nothing
		if _, err := r.addStage(); err != nil {
			return nil, errors.Join(err, r.free())
		}
	}
	r.values = make([]T, n)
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
// returns false.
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
	if r.flight != nil {
		r.dropped++
		r.mu.Unlock()
		return false, nil
	}
	f := &flight{queued: make(chan struct{})}
	r.flight = f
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
	f.from, f.mark, r.mark = to.Buffer, to.mark, to.mark
	return true, nil
}

func (r *Readback[T]) endTurn() { r.turn <- struct{}{} }

// queue needs turn.
func (r *Readback[T]) queue(f *flight, s *gpu.Stream, options []gpu.MarkOption) (*stage, error) {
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

// stageFor returns staging that no earlier copy can write after one that is
// queued on s now. So it adds at most one for each stream that was given up on.
func (r *Readback[T]) stageFor(s *gpu.Stream) (*stage, error) {
	for _, t := range r.stages {
		if t.stream == nil || t.stream == s {
			return t, nil
		}
	}
	for _, t := range r.stages {
		if done, err := t.mark.Poll(); done && err == nil {
			return t, nil
		}
	}
	return r.addStage()
}

func (r *Readback[T]) addStage() (*stage, error) {
	staging, err := r.dev.AllocHost(r.buffer.Len())
	if err != nil {
		return nil, err
	}
	t := &stage{Buffer: staging}
	r.stages = append(r.stages, t)
	return t, nil
}

// end gives f its result, unless it has one, and returns the one that counts.
func (r *Readback[T]) end(f *flight, err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flight == f {
		r.flight, r.failure, f.err = nil, err, err
		if err == nil {
			copy(r.values, unsafe.Slice((*T)(unsafe.Pointer(&f.from.Bytes()[0])), len(r.values)))
		}
	}
	return f.err
}

// look ends the copy in flight if its mark has ended.
func (r *Readback[T]) look() {
	var mark gpu.Mark
	r.mu.Lock()
	f := r.flight
	if f != nil {
		mark = f.mark
	}
	r.mu.Unlock()
	if mark != (gpu.Mark{}) {
		if done, err := mark.Poll(); done {
			_ = r.end(f, err) // kept as the failure
		}
	}
}

// Poll says what became of the latest copy, and with Failed also why. After a
// failure it says Failed until another copy lands, also while that is in flight.
// It never blocks, and costs at most one event query.
func (r *Readback[T]) Poll() (State, error) {
	r.look()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.failure != nil:
		return Failed, r.failure
	case r.flight != nil:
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
	f, failure := r.flight, r.failure
	if f != nil && f.wanted == nil {
		f.wanted, f.giveUp = context.WithCancel(context.Background())
	}
	r.mu.Unlock()
	if f == nil {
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
	if r.flight != f {
		return f.err
	}
	return err
}

// wait returns the result of f's mark, or else why the wait ended first.
func (f *flight) wait(ctx context.Context) (ended bool, err error) {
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
	return append(dst, r.values...), r.failure
}

// Dropped returns how many calls of Begin found a copy in flight.
func (r *Readback[T]) Dropped() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.dropped
}

// Abandon gives up the copy that has not been seen to end, if there is one. It
// fails with gpuring.ErrAbandoned, its numbers never reach Values, and the next
// Begin is accepted at once.
func (r *Readback[T]) Abandon() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flight != nil {
		r.fail(errAbandoned)
	}
}

// fail needs mu.
func (r *Readback[T]) fail(err error) {
	if f := r.flight; f != nil {
		if f.err = err; f.giveUp != nil {
			f.giveUp()
		}
	}
	r.flight, r.failure = nil, err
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
	r.fail(errClosed)
	r.mu.Unlock()

	if err := r.lockIdle(ctx); err != nil {
		return errs.New(gpuring.ErrDoNotReuse, "a copy may still run, so the readback's memory is kept: %w", err)
	}
	defer r.endTurn()
	return r.free()
}

func (r *Readback[T]) free() error {
	err := r.buffer.Free()
	for _, t := range r.stages {
		err = errors.Join(err, t.Free())
	}
	return err
}

// lockIdle takes turn once the memory can be freed, or fails without it.
func (r *Readback[T]) lockIdle(ctx context.Context) (err error) {
	if err := receive(ctx, r.turn); err != nil {
		return err
	}
	for _, t := range r.stages {
		switch {
		case t.mark != gpu.Mark{}:
			err = t.mark.Wait(ctx)
		case t.stream != nil:
			err = t.stream.Sync(ctx)
		}
		if err != nil && r.dev.Err() == nil { // a failed device leaks what it may still use
			r.endTurn()
			return err
		}
		t.stream, t.mark = nil, gpu.Mark{}
	}
	return nil
}
