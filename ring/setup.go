package ring

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys/slack"
)

// Feature is a set of things that a kernel may lack.
type Feature uint32

// The features, each with the release of Linux that brought it. They are found
// by asking the kernel, so backports count.
const (
	DeferTaskRun Feature = 1 << iota // 6.1: a single issuer, whose completions are all made inside Enter; used only with NoIOWait
	Futex                            // 6.7: FutexWait
	NoIOWait                         // 6.15: a sleep in the ring need not count as iowait
	coopTaskRun                      // 5.19: completions do not interrupt the running thread
)

// Options configures a Ring. The zero value is a good setting.
type Options struct {
	// Entries is the submission queue's size, rounded up to a power of two:
	// 256 if 0, and 32768 at most. The completion queue is twice as large.
	// Neither limits how many operations may be pushed or in flight.
	Entries int
	// Without names features to do without, as on an older kernel.
	Without Feature
}

// New sets up a ring for the calling thread, to which the goroutine must stay
// locked (runtime.LockOSThread) until Close. It needs Linux 5.11.
//
// It fails with gpuring.ErrInvalid for bad options. If any of io_uring's three
// system calls is refused it fails with gpuring.ErrBackend, wraps the errno,
// and gives the likely cause and its remedy.
func New(o Options) (*Ring, error) {
	if o.Entries < 0 || o.Entries > maxEntries {
		return nil, errs.New(gpuring.ErrInvalid, "ring: Entries is %d, and must be 0 to %d", o.Entries, maxEntries)
	}
	if o.Entries == 0 {
		o.Entries = 256
	}
	r := &Ring{fd: -1, slack: slack.OfThread()}
	if err := r.open(o); err != nil {
		_ = r.Close()
		return nil, errs.New(gpuring.ErrBackend, "io_uring cannot start: %w; %s", err, explain(err, inspect(os.DirFS("/"))))
	}
	return r, nil
}

var errTooOld = errors.New("the kernel lacks EXT_ARG timeouts or NODROP")

func (r *Ring) open(o Options) error {
	p, err := r.setup(o)
	if err != nil {
		return err
	}
	const required = featSingleMmap | featNoDrop | featExtArg
	if p.features&required != required {
		return errTooOld
	}
	if err := r.mapQueues(p); err != nil {
		return os.NewSyscallError("mmap", err)
	}

	var known probe
	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), registerProbe,
		uintptr(unsafe.Pointer(&known)), uintptr(len(known.ops)), 0, 0)
	if errno != 0 {
		return os.NewSyscallError("io_uring_register", errno)
	}
	if known.ops[opFutexWait].flags&probeSupported != 0 {
		r.features |= Futex
	}
	if p.features&featNoIOWait != 0 {
		r.features |= NoIOWait
	}
	r.features &^= o.Without

	// A filter may allow the setup and refuse the use.
	r.Push(0, Op{entry: sqe{opcode: opNop}})
	if errno := r.enter(-1, false); errno != 0 {
		return os.NewSyscallError("io_uring_enter", errno)
	}
	if c, ok := r.Next(); !ok || c.Result != 0 {
		return fmt.Errorf("an empty operation did not succeed (result %d)", c.Result)
	}
	return nil
}

// setup creates the ring with the best flags that the kernel accepts.
//
// Without NoIOWait a long sleep polls the ring's descriptor, and from about Linux
// 6.3 deferred work does not wake that poll. So the two are used only together.
func (r *Ring) setup(o Options) (*params, error) {
	const coop = setupSubmitAll | setupCoopTaskRun | setupTaskRunFlag
	var errno unix.Errno
	for _, try := range []struct {
		flags uint32
		gives Feature
	}{
		{coop | setupSingleIssuer | setupDeferTaskRun, coopTaskRun | DeferTaskRun | NoIOWait},
		{coop, coopTaskRun},
		{0, 0},
	} {
		if try.gives&o.Without != 0 {
			continue
		}
		p := &params{flags: try.flags}
		var fd uintptr
		fd, _, errno = unix.Syscall(unix.SYS_IO_URING_SETUP, 1<<bits.Len(uint(o.Entries-1)), uintptr(unsafe.Pointer(p)), 0)
		if errno == 0 && try.gives&NoIOWait != 0 && p.features&featNoIOWait == 0 {
			_ = unix.Close(int(fd))
			continue
		}
		if errno == 0 {
			r.fd, r.features = int(fd), try.gives
			return p, nil
		}
		if errno != unix.EINVAL {
			break
		}
	}
	return nil, os.NewSyscallError("io_uring_setup", errno)
}

func (r *Ring) mapQueues(p *params) (err error) {
	const prot, flags = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_SHARED | unix.MAP_POPULATE
	size := max(p.sq.array+4*p.sqEntries, p.cq.cqes+uint32(unsafe.Sizeof(cqe{}))*p.cqEntries)
	if r.maps[0], err = unix.Mmap(r.fd, offsetRings, int(size), prot, flags); err != nil {
		return err
	}
	if r.maps[1], err = unix.Mmap(r.fd, offsetSQEs, int(unsafe.Sizeof(sqe{}))*int(p.sqEntries), prot, flags); err != nil {
		return err
	}
	word := func(offset uint32) *uint32 { return (*uint32)(unsafe.Pointer(&r.maps[0][offset])) }
	r.sqHead, r.sqTail, r.sqFlags = word(p.sq.head), word(p.sq.tail), word(p.sq.flags)
	r.cqHead, r.cqTail = word(p.cq.head), word(p.cq.tail)
	r.cqes = unsafe.Slice((*cqe)(unsafe.Pointer(&r.maps[0][p.cq.cqes])), p.cqEntries)
	r.sqes = unsafe.Slice((*sqe)(unsafe.Pointer(&r.maps[1][0])), p.sqEntries)
	r.times = make([]unix.Timespec, p.sqEntries)
	for slot := range p.sqEntries {
		*word(p.sq.array + 4*slot) = slot
	}
	return nil
}

// Features returns what the ring uses of this kernel. Any goroutine may call it.
func (r *Ring) Features() Feature { return r.features }

// Close releases the ring, and fails only with gpuring.ErrIO. A second Close
// does nothing. The kernel cancels what is in flight some time later, so first
// cancel and collect every operation that has a buffer. Only the ring's thread
// may call it.
func (r *Ring) Close() error {
	if r.fd < 0 {
		return nil
	}
	var err error
	for _, m := range r.maps {
		if m != nil {
			err = errors.Join(err, unix.Munmap(m))
		}
	}
	err = errors.Join(err, unix.Close(r.fd))
	r.fd, r.maps, r.backlog = -1, [2][]byte{}, nil
	if err != nil {
		return errs.New(gpuring.ErrIO, "closing the ring: %w", err)
	}
	return nil
}
