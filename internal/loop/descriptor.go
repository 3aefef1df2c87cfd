package loop

import (
	"cmp"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop/poller"
)

// descriptor is what a hub knows of a number that has an owner or unfinished
// operations, or is being closed. Everything in this file is under hub.mu.
type descriptor struct {
	owner  *Owner
	newest *IO
	count  int
	closed *Latch // made by beginClose
}

// Owner is a descriptor as opposed to its number, which the next file may get.
type Owner struct {
	loop   *Loop
	hub    *hub // nil if the loop serves no descriptors
	fd     int
	closed *Latch // set once the number is no longer its own
}

// Own returns the owner of fd. An earlier one, of a file that was closed in some
// other way, loses the number and its unfinished operations.
func (l *Loop) Own(fd int) *Owner {
	w := &Owner{loop: l, fd: fd}
	if l.noDescriptors() != nil {
		return w
	}
	w.hub, _ = l.hub() // a closed loop's serves as well
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	d := w.hub.descriptors[fd]
	if w.closed = d.closed; w.closed == nil {
		if d.owner != nil {
			d.owner.closed = &Latch{loop: l, ended: true, result: errDescriptorClosed}
			w.hub.cancelAll(d)
		}
		d.owner = w
		w.hub.descriptors[fd] = d
	}
	return w
}

// StartIO is Loop.StartIO for as long as the number is w's.
func (w *Owner) StartIO(kind poller.Kind, buf []byte) *IO { return w.loop.startIO(kind, w.fd, buf, w) }

// Close is Loop.CloseDescriptor, once.
func (w *Owner) Close() Op {
	if w.hub == nil {
		return w.loop.Failed(w.loop.noDescriptors())
	}
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	if w.closed == nil {
		w.hub.beginClose(w.fd)
	}
	return Op{src: w.closed}
}

func (l *Loop) noDescriptors() error {
	switch {
	case l.Virtual():
		return errVirtualIO
	case l.Naive():
		return errNoLoop
	}
	return nil
}

// hole is a write that ended part way. Later writes to its file are refused until
// the program has taken the Result of one that failed, and so knows of it.
type hole struct {
	cause error
	file  fileID // the program may close the descriptor itself, and the number come back
	known atomic.Bool
}

type fileID struct{ device, inode uint64 }

// identify asks the kernel's cache, where fstat might ask a file server.
func identify(fd int) (id fileID, ok bool) {
	var x unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_INO, &x)
	return fileID{unix.Mkdev(x.Dev_major, x.Dev_minor), x.Ino}, err == nil
}

var errDescriptorClosed = errs.New(gpuring.ErrClosed, "the descriptor is closed")

// PendingIO returns how many operations on descriptors are unfinished.
func (l *Loop) PendingIO() int {
	h := l.attachedHub()
	if h == nil {
		return 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ios
}

// admit lists o and hands it to the loop, or says why not.
func (h *hub) admit(o *IO, owner *Owner) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	d, most := h.descriptors[o.fd], h.loop.config.MaxPerDescriptor
	switch {
	case h.err() != nil:
		return h.err()
	case d.closed != nil || owner != nil && owner != d.owner:
		return errDescriptorClosed
	case h.behindHole(o):
		return o.hole.cause
	case d.count >= most:
		return errs.New(gpuring.ErrLimit, "%d operations on descriptor %d are unfinished, which is Options.MaxPerDescriptor", most, o.fd)
	case h.ios >= MaxIO:
		return errMaxIO
	}
	if o.older = d.newest; o.older != nil {
		o.older.newer = o
	}
	d.newest, d.count = o, d.count+1
	h.descriptors[o.fd] = d
	h.ios++
	h.queue(errand{io: o})
	return nil
}

func (h *hub) behindHole(o *IO) bool {
	gap := h.holes[o.fd]
	if gap == nil || o.kind != poller.Write {
		return false
	}
	if file, ok := identify(o.fd); gap.known.Load() || !ok || file != gap.file {
		delete(h.holes, o.fd)
		return false
	}
	o.hole = gap
	return true
}

// leaveHole fails the writes behind o, which ends with only part of its bytes sent.
func (h *hub) leaveHole(o *IO, cause error) {
	gap := &hole{cause: errs.New(gpuring.ErrIO,
		"nothing was written to descriptor %d, because an earlier write ended after %d of its %d bytes: %w", o.fd, o.n, o.n+len(o.buf), cause)}
	gap.file, _ = identify(o.fd)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.err() != nil || o.cause.Load() == &errDescriptorClosed { // they all end with that
		return
	}
	h.holes[o.fd], o.hole = gap, gap
	for later := o.newer; later != nil; later = later.newer {
		if later.kind == poller.Write && later.cause.CompareAndSwap(nil, &gap.cause) {
			later.hole = gap
		}
	}
}

// forget undoes admit. If that was the last that a close waited for, it returns its latch.
func (h *hub) forget(o *IO) (closed *Latch) {
	h.mu.Lock()
	defer h.mu.Unlock()
	d := h.descriptors[o.fd]
	if o.older != nil {
		o.older.newer = o.newer
	}
	if o.newer != nil {
		o.newer.older = o.older
	} else {
		d.newest = o.older
	}
	o.older, o.newer = nil, nil
	h.ios--
	if d.count--; d == (descriptor{}) {
		delete(h.descriptors, o.fd)
		return nil
	}
	if h.descriptors[o.fd] = d; d.count > 0 {
		return nil
	}
	return d.closed
}

// CloseDescriptor ends the operations on fd and then closes it. It does so on a
// loop that is closing or closed too.
func (l *Loop) CloseDescriptor(fd int) Op {
	if err := l.noDescriptors(); err != nil {
		return l.Failed(err)
	}
	h, _ := l.hub() // a closed loop's serves as well
	h.mu.Lock()
	defer h.mu.Unlock()
	return Op{src: h.beginClose(fd)}
}

func (h *hub) beginClose(fd int) *Latch {
	d := h.descriptors[fd]
	if d.closed != nil {
		return d.closed
	}
	d.closed = &Latch{loop: h.loop}
	if h.descriptors[fd] = d; d.owner != nil {
		d.owner.closed = d.closed
	}
	if h.cancelAll(d); d.count == 0 {
		go h.close(fd, d.closed)
	}
	return d.closed
}

func (h *hub) cancelAll(d descriptor) {
	for o := d.newest; o != nil; o = o.older {
		if o.cause.CompareAndSwap(nil, &errDescriptorClosed) && h.err() == nil {
			h.queue(errand{o, true})
		}
	}
	h.loop.RingBy(0)
}

// close runs on a goroutine, since the last close of a socket may linger.
//
// The number is freed and forgotten in one step: a moment earlier an operation
// could begin on this file, and a moment later one on the next could be refused.
// A duplicate keeps the lingering out of that step. With no number to spare, or for
// a file on disk, of which any close may flush, the number is forgotten first.
func (h *hub) close(fd int, closed *Latch) {
	last := fd
	if !poller.OnDisk(fd) {
		if spare, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			last = spare
		}
	}
	var err error
	h.mu.Lock()
	if last != fd {
		err = unix.Close(fd)
	}
	delete(h.descriptors, fd)
	delete(h.holes, fd)
	h.mu.Unlock()
	if err = cmp.Or(err, unix.Close(last)); err != nil {
		err = errs.New(gpuring.ErrIO, "closing descriptor %d: %w", fd, err)
	}
	closed.End(err)
}
