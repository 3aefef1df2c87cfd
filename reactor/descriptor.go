package reactor

import (
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/loop/poller"
)

// Descriptor is an open socket, pipe or file. Once it is closed its operations fail
// with gpuring.ErrClosed, so none can reach the next file that gets its number.
type Descriptor loop.Owner

// Own takes fd over. The caller closes it with [Descriptor.Close] and in no other
// way, also if the reactor closes first. If fd is given to Own again, the earlier
// Descriptor counts as closed.
func (r *Reactor) Own(fd int) *Descriptor { return (*Descriptor)(r.loop.Own(fd)) }

func (d *Descriptor) start(kind poller.Kind, buf []byte) *IO {
	return (*IO)((*loop.Owner)(d).StartIO(kind, buf))
}

// Readable ends once a read would not block.
func (d *Descriptor) Readable() *IO { return d.start(poller.Readable, nil) }

// Writable ends once a write would not block.
func (d *Descriptor) Writable() *IO { return d.start(poller.Writable, nil) }

// Read reads up to len(buf) bytes, as soon as there are any. At the end of the
// input its result is 0 and io.EOF itself.
func (d *Descriptor) Read(buf []byte) *IO { return d.start(poller.Read, buf) }

// Write writes all of buf, before any later Write begins. If it fails, its count
// is what was written by then. A socket raises no SIGPIPE.
//
// One that ends with only part of buf written leaves a hole. The writes queued
// behind it then fail with gpuring.ErrIO, and so do new ones until Result or Wait
// has returned one of those failures.
func (d *Descriptor) Write(buf []byte) *IO { return d.start(poller.Write, buf) }

// Accept takes a connection from a listening socket. Its result is -1 or a new
// number, non-blocking and close-on-exec, to give to [Reactor.Own].
func (d *Descriptor) Accept() *IO { return d.start(poller.Accept, nil) }

// Close ends every operation with gpuring.ErrClosed, refuses new ones, and closes
// the file once the kernel is done with them all. An operation may still end as
// usual, as with Cancel.
//
// It does not block, and may be called again. The Op ends when the file is closed and
// the buffers are free, with gpuring.ErrIO if close(2) failed. It works on a closed
// reactor too. A virtual or naive one refuses, and leaves the file open.
func (d *Descriptor) Close() Op { return Op((*loop.Owner)(d).Close()) }

// Readable is [Descriptor.Readable] on a bare number, for a descriptor that other code
// owns. That must stay open until the operation has ended, as for the four below.
func (r *Reactor) Readable(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Readable, fd, nil)) }

// Writable is [Descriptor.Writable] on a bare number.
func (r *Reactor) Writable(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Writable, fd, nil)) }

// Read is [Descriptor.Read] on a bare number.
func (r *Reactor) Read(fd int, buf []byte) *IO { return (*IO)(r.loop.StartIO(poller.Read, fd, buf)) }

// Write is [Descriptor.Write] on a bare number.
func (r *Reactor) Write(fd int, buf []byte) *IO { return (*IO)(r.loop.StartIO(poller.Write, fd, buf)) }

// Accept is [Descriptor.Accept] on a bare number.
func (r *Reactor) Accept(fd int) *IO { return (*IO)(r.loop.StartIO(poller.Accept, fd, nil)) }

// CloseDescriptor is [Descriptor.Close] on a bare number, which must not be used again.
func (r *Reactor) CloseDescriptor(fd int) Op { return Op(r.loop.CloseDescriptor(fd)) }
