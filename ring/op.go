package ring

import (
	"math"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Op describes an operation for Ring.Push. The zero Op does nothing and
// completes with 0. Any goroutine may build one; building cannot fail, since a
// bad argument shows as the completion's negated errno.
//
// The caller keeps an Op's buffer or word reachable, and its descriptor open,
// until its last completion.
type Op struct {
	entry  sqe
	memory unsafe.Pointer // storing it forces the memory off the stack, which moves
	after  time.Duration
}

// descriptor keeps a number that does not fit from naming some other file.
func descriptor(fd int) int32 {
	if fd < 0 || fd > math.MaxInt32 {
		return -1
	}
	return int32(fd)
}

func transfer(opcode uint8, fd int, buf []byte, off uint64, flags uint32) Op {
	return Op{
		entry:  sqe{opcode: opcode, fd: descriptor(fd), off: off, len: uint32(min(len(buf), math.MaxInt32)), opFlags: flags},
		memory: unsafe.Pointer(unsafe.SliceData(buf)),
	}
}

// Read reads into buf at the file's current position; an eventfd needs 8 bytes.
// The result is the count of bytes.
func Read(fd int, buf []byte) Op { return transfer(opRead, fd, buf, currentPosition, 0) }

// Write writes buf at the file's current position. The result is the count of
// bytes, which may be short.
func Write(fd int, buf []byte) Op { return transfer(opWrite, fd, buf, currentPosition, 0) }

// Send is Write for a socket, with the MSG_ flags of send(2).
func Send(fd int, buf []byte, flags int) Op { return transfer(opSend, fd, buf, 0, uint32(flags)) }

// Accept takes a connection, with the SOCK_ flags of accept4(2). The result is
// the new descriptor.
func Accept(fd, flags int) Op {
	return Op{entry: sqe{opcode: opAccept, fd: descriptor(fd), opFlags: uint32(flags)}}
}

// Poll waits for one of the POLL events of poll(2). The result is those that
// hold. POLLERR, POLLHUP and also POLLRDHUP end it, asked for or not.
func Poll(fd int, events uint32) Op {
	return Op{entry: sqe{opcode: opPoll, fd: descriptor(fd), opFlags: events}}
}

// PollMultishot is a Poll that completes each time the file signals, until a
// completion whose More is false. Before Linux 5.13 the result is -EINVAL.
func PollMultishot(fd int, events uint32) Op {
	op := Poll(fd, events)
	op.entry.len = pollMultishot
	return op
}

// Timeout completes with -ETIME once d has passed since the Enter that submits it.
func Timeout(d time.Duration) Op {
	return Op{entry: sqe{opcode: opTimeout, len: 1}, after: max(d, 0)}
}

// FutexWait completes with 0 at a futex wake on word, or with -EAGAIN at once
// if *word != expect. A plain store wakes nothing. Waiter and waker must agree
// on shared, which a wake from another process needs. It needs the feature Futex.
func FutexWait(word *uint32, expect uint32, shared bool) Op {
	flags := int32(futexU32 | futexPrivate)
	if shared {
		flags = futexU32
	}
	return Op{entry: sqe{opcode: opFutexWait, fd: flags, off: uint64(expect), addr3: futexMatchAny}, memory: unsafe.Pointer(word)}
}

// Cancel asks that the operation pushed with token end with -ECANCELED. Its own
// result is 0 or 1 if it found the target, and -EALREADY if that is running.
// After -ENOENT the target has ended, or was between two tries: if it has not
// completed, cancel it again.
func Cancel(token uint64) Op { return Op{entry: sqe{opcode: opCancel, addr: token}} }

// Async returns op marked to run on a kernel worker thread. That is slower, but
// keeps Enter from blocking on a file that cannot try without waiting, such as
// a terminal.
func (op Op) Async() Op {
	op.entry.flags |= sqeAsync
	return op
}

// place writes op into a slot of the submission queue.
func (r *Ring) place(op *Op) {
	slot := r.tail & uint32(len(r.sqes)-1)
	if op.entry.opcode == opTimeout {
		// The kernel copies the time when it consumes the slot.
		r.times[slot] = timespec(op.after)
		op.memory = unsafe.Pointer(&r.times[slot])
	}
	if op.memory != nil {
		op.entry.addr = uint64(uintptr(op.memory))
	}
	r.sqes[slot] = op.entry
	r.tail++
}

func timespec(d time.Duration) unix.Timespec {
	return unix.Timespec{Sec: int64(d / time.Second), Nsec: int64(d % time.Second)}
}
