// Package nouring makes the kernel refuse io_uring to this process, as a
// container's default seccomp profile does. It is for tests.
package nouring

import (
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

const (
	maxErrno = 4095
	maxCalls = 255 // a filter's jump has eight bits

	// Offsets into struct seccomp_data.
	offsetCall = 0
	offsetArch = 4
)

// Refuse makes the given system calls, by default io_uring's three, fail with
// errno in every thread of this process and in its children. That cannot be
// undone, so tests call it in a child process. It fails with
// gpuring.ErrUnsupported where there is no seccomp, as under qemu-user.
func Refuse(errno syscall.Errno, calls ...uintptr) error {
	if errno == 0 || errno > maxErrno || len(calls) > maxCalls {
		return errs.New(gpuring.ErrInvalid, "cannot refuse %d calls with errno %d: the limits are %d, and 1 to %d",
			len(calls), errno, maxCalls, maxErrno)
	}
	if len(calls) == 0 {
		calls = []uintptr{unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER}
	}
	arch := uint32(unix.AUDIT_ARCH_X86_64)
	if runtime.GOARCH == "arm64" {
		arch = unix.AUDIT_ARCH_AARCH64
	}
	const (
		load   = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		equals = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		answer = unix.BPF_RET | unix.BPF_K
	)
	allow := unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ALLOW}
	filter := []unix.SockFilter{{Code: load, K: offsetArch}, {Code: equals, K: arch, Jt: 1}, allow, {Code: load, K: offsetCall}}
	for i, call := range calls {
		filter = append(filter, unix.SockFilter{Code: equals, K: uint32(call), Jt: uint8(len(calls) - i)})
	}
	filter = append(filter, allow, unix.SockFilter{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(errno)})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}

	// no_new_privs is per thread, and the thread that installs the filter needs it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return errs.New(gpuring.ErrUnsupported, "setting no_new_privs: %w", err)
	}
	thread, _, failed := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&program)))
	if failed != 0 {
		return errs.New(gpuring.ErrUnsupported, "installing a seccomp filter: %w", failed)
	}
	if thread != 0 {
		return errs.New(gpuring.ErrUnsupported, "installing a seccomp filter: thread %d has one of its own", thread)
	}
	return nil
}
