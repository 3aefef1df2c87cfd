package poller

import (
	"math"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	acceptFlags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC

	// What a blocking file takes without waiting once it polls as writable.
	pipeRoom     = 4096
	terminalRoom = 256
)

// attempt tries q without blocking and without changing its descriptor's flags,
// which other code shares. The result is -EAGAIN if the descriptor is not ready.
// With mayBlock nothing was done, since the kernel has no such way to try: call
// plain off the loop, with the first result bytes of the buffer.
func attempt(q *request) (result int32, mayBlock bool) {
	switch q.Kind {
	case Readable, Writable:
		return readiness(q), false
	case Accept:
		if listening, _ := unix.GetsockoptInt(q.FD, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listening == 0 {
			return plain(&q.Request), false // for its error
		}
		return whenReady(q, 0)
	}

	size := min(len(q.Buf), math.MaxInt32)
	if q.empty() {
		return access(q), false
	}
	message, vector := uintptr(unix.SYS_RECVFROM), uintptr(unix.SYS_PREADV2)
	if q.Kind == Write {
		message, vector = unix.SYS_SENDTO, unix.SYS_PWRITEV2
	}
	if !q.notSocket {
		result = outcome(unix.Syscall6(message, uintptr(q.FD), uintptr(unsafe.Pointer(unsafe.SliceData(q.Buf))), uintptr(size),
			unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0))
		if result != failure(unix.ENOTSOCK) {
			return result, false
		}
		q.notSocket = true
		return attempt(q)
	}

	kind := fileType(q.FD)
	if onDisk(kind) {
		return int32(size), true // always "ready", however slow the disk
	}
	iov := unix.Iovec{Base: unsafe.SliceData(q.Buf), Len: uint64(size)}
	result = outcome(unix.Syscall6(vector, uintptr(q.FD), uintptr(unsafe.Pointer(&iov)), 1, ^uintptr(0), 0, unix.RWF_NOWAIT))
	switch unix.Errno(-result) {
	case unix.EOPNOTSUPP, unix.ENOSYS, unix.EPERM:
	default:
		return result, false
	}
	if q.Kind == Write && kind == unix.S_IFCHR {
		return whenReady(q, min(size, terminalRoom))
	}
	if q.Kind == Write {
		size = min(size, pipeRoom)
	}
	return whenReady(q, size)
}

// whenReady serves a call that has no flag against waiting. Readiness makes a
// wait unlikely, but another process may get there first.
func whenReady(q *request, size int) (result int32, mayBlock bool) {
	if flags, ok := openFor(q); !ok || flags&unix.O_NONBLOCK != 0 {
		return plain(&q.Request), false
	}
	if result = readiness(q); result != 0 {
		return result, false
	}
	return int32(size), true
}

// openFor returns the flags of q's descriptor, and whether it is open in q's direction.
func openFor(q *request) (flags int, ok bool) {
	flags, err := unix.FcntlInt(uintptr(q.FD), unix.F_GETFL, 0)
	wrongWay := unix.O_WRONLY
	if q.Kind == Write {
		wrongWay = unix.O_RDONLY
	}
	return flags, err == nil && flags&unix.O_ACCMODE != wrongWay
}

// empty reports whether q is known to move nothing. The kernel is not asked to
// do that: for some files it would wait until they are ready, and recv would
// drop a datagram. An empty write to a socket may be a datagram, and is sent.
func (q *request) empty() bool {
	return len(q.Buf) == 0 && (q.Kind == Read || q.Kind == Write && q.notSocket)
}

// access is the result of an empty request.
func access(q *request) int32 {
	if _, ok := openFor(q); !ok {
		return failure(unix.EBADF)
	}
	return 0
}

func readiness(q *request) int32 {
	poll := unix.PollFd{Fd: int32(q.FD), Events: int16(q.lane().events)}
	var now unix.Timespec
	n := outcome(unix.Syscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0))
	switch {
	case n == 0:
		return failure(unix.EAGAIN)
	case poll.Revents&unix.POLLNVAL != 0:
		return failure(unix.EBADF)
	}
	return min(n, 0)
}

// plain makes the ordinary system call for a Read, Write or Accept.
func plain(r *Request) int32 {
	trap := uintptr(unix.SYS_READ)
	switch r.Kind {
	case Accept:
		return outcome(unix.Syscall6(unix.SYS_ACCEPT4, uintptr(r.FD), 0, 0, acceptFlags, 0, 0))
	case Write:
		trap = unix.SYS_WRITE
	}
	return outcome(unix.Syscall(trap, uintptr(r.FD), uintptr(unsafe.Pointer(unsafe.SliceData(r.Buf))), uintptr(len(r.Buf))))
}

// outcome folds a system call's results into a completion's. The kernel moves
// less than 2 GiB in one call.
func outcome(n, _ uintptr, errno unix.Errno) int32 {
	if errno != 0 {
		return failure(errno)
	}
	return int32(n)
}

func onDisk(kind uint32) bool { return kind == unix.S_IFREG || kind == unix.S_IFBLK }

// OnDisk reports whether fd is a regular file or a block device.
func OnDisk(fd int) bool { return onDisk(fileType(fd)) }

// fileType returns fd's S_IFMT bits, or 0 if it has none or is bad. It takes
// them from the kernel's cache, where fstat might ask a file server.
func fileType(fd int) uint32 {
	var empty byte
	var x unix.Statx_t
	_, _, errno := unix.Syscall6(unix.SYS_STATX, uintptr(fd), uintptr(unsafe.Pointer(&empty)),
		unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, uintptr(unsafe.Pointer(&x)), 0)
	if errno == 0 {
		return uint32(x.Mode) & unix.S_IFMT
	}
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return stat.Mode & unix.S_IFMT
}
