package dispatch

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/errs"
)

// coded gives the four failures their text, their code and their cause.
type coded struct{ err error }

func (c coded) Error() string { return c.err.Error() }
func (c coded) Unwrap() error { return c.err }

// Reason says which part of a submission was refused.
type Reason int

// The reasons.
const (
	BadContract       Reason = iota // the submission's shape, or a stream that cannot take it
	BadProvider                     // a provider failed, or gave a bad command
	BadInitialisation               // a scratch buffer
	BadUpload
)

// String returns "contract", "provider", "initialisation" or "upload".
func (r Reason) String() string {
	if r < BadContract || r > BadUpload {
		return fmt.Sprintf("Reason(%d)", int(r))
	}
	return [...]string{"contract", "provider", "initialisation", "upload"}[r]
}

// RefusedError says that nothing was queued. Its code is gpuring.ErrRefused.
type RefusedError struct {
	Reason Reason
	coded
}

func refuse(reason Reason, cause error) *RefusedError {
	return &RefusedError{reason, coded{errs.New(gpuring.ErrRefused, "submission refused (%v), and nothing was queued: %w", reason, cause)}}
}

// NotSubmittedError says that the driver refused the first command, and that the
// device is healthy. Its code is gpuring.ErrNotSubmitted.
type NotSubmittedError struct {
	Attempt uint64
	coded

	d     *Dispatcher
	right atomic.Pointer[Submission]
}

// Retry submits the same again, providers included, as an attempt whose RetryOf
// names this one. It fails as Submit does, and every call but the first is refused.
func (e *NotSubmittedError) Retry() (Result, error) {
	sub := e.right.Swap(nil)
	if sub == nil {
		return Result{}, refuse(BadContract, invalid("the right to retry attempt %d is used", e.Attempt))
	}
	return e.d.submit(sub, e.Attempt)
}

// IndeterminateError says that a submission failed part-way or got no mark, so
// that some of it may be running. Its code is gpuring.ErrIndeterminate.
//
// Until Settle returns nil, do not write, reuse or free the submission's memory.
// The dispatcher refuses submissions that upload, copy or fill any of it, or name
// it as scratch; it cannot see what a kernel reaches through its arguments.
type IndeterminateError struct {
	Attempt uint64
	coded

	d       *Dispatcher
	buffers []gpu.Buffer
	mark    atomic.Pointer[gpu.Mark]
}

// Settle waits until nothing of the attempt can run any more, and then gives its
// memory back by returning nil. What that memory holds is undefined.
//
// It fails with gpuring.ErrDoNotReuse if that can never be known, because the
// device is lost or the stream closed; the memory must then be leaked. After any
// other error, from Stream.Mark or Mark.Wait, call it again.
func (e *IndeterminateError) Settle(ctx context.Context) error {
	err := e.drain(ctx)
	switch gpuring.CodeOf(err) {
	case 0:
		e.d.mu.Lock()
		defer e.d.mu.Unlock()
		e.d.unsettled = slices.DeleteFunc(e.d.unsettled, func(other *IndeterminateError) bool { return other == e })
	case gpuring.ErrDeviceLost, gpuring.ErrClosed:
		return errs.New(gpuring.ErrDoNotReuse, "attempt %d may still use its memory, so do not reuse it: %w", e.Attempt, err)
	}
	return err
}

// drain keeps its first mark, so that calling again never waits for newer work.
func (e *IndeterminateError) drain(ctx context.Context) error {
	if e.mark.Load() == nil {
		m, err := e.d.stream.Mark()
		if err != nil {
			return err
		}
		e.mark.CompareAndSwap(nil, &m)
	}
	return e.mark.Load().Wait(ctx)
}

// SubmittedError says that all of a submission was queued and marked, and that
// its timing or a wait for it then failed. Its code is gpuring.ErrSubmitted.
// Do not submit it again: Mark.OnRelease tells when its memory is free.
type SubmittedError struct {
	Attempt uint64
	Mark    gpu.Mark
	coded
}

func submitted(r Result, cause error) error {
	return &SubmittedError{r.Attempt, r.Mark, coded{errs.New(gpuring.ErrSubmitted, "attempt %d failed after it was queued: %w", r.Attempt, cause)}}
}

// classify types the failure of an attempt that got no mark.
func (d *Dispatcher) classify(e *Encoder, sub *Submission, attempt uint64, cause error) error {
	if !e.reached {
		return refuse(BadContract, cause)
	}
	if e.queued == 0 && d.stream.Device().Err() == nil {
		again := *sub
		again.After, again.Uploads, again.Scratch = slices.Clone(sub.After), slices.Clone(sub.Uploads), slices.Clone(sub.Scratch)
		again.Nodes, again.Mark = slices.Clone(sub.Nodes), slices.Clone(sub.Mark)
		failure := &NotSubmittedError{Attempt: attempt, d: d}
		failure.err = errs.New(gpuring.ErrNotSubmitted, "attempt %d was not submitted, and may be retried: %w", attempt, cause)
		failure.right.Store(&again)
		return failure
	}
	failure := &IndeterminateError{Attempt: attempt, d: d, buffers: e.buffers(sub)}
	failure.err = errs.New(gpuring.ErrIndeterminate, "attempt %d may be running, so settle it before reusing its memory: %w", attempt, cause)
	if len(failure.buffers) > 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.unsettled = append(d.unsettled, failure)
	}
	return failure
}

// checkOwners refuses memory that an unsettled attempt owns.
func (d *Dispatcher) checkOwners(e *Encoder, sub *Submission) error {
	if err := d.stream.Device().Err(); err != nil {
		return err // the cause that the caller must act on, since nothing will settle
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.unsettled) == 0 {
		return nil
	}
	for _, wanted := range e.buffers(sub) {
		for _, owner := range d.unsettled {
			if slices.ContainsFunc(owner.buffers, func(b gpu.Buffer) bool { return overlap(b, wanted) }) {
				return invalid("attempt %d owns the memory at %#x until it is settled", owner.Attempt, wanted.Addr())
			}
		}
	}
	return nil
}
