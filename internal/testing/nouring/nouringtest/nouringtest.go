// Package nouringtest lets a test skip where io_uring is refused, or run in a
// process that refuses system calls.
package nouringtest

import (
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/nouring"
)

// Refusal returns why this process can have no io_uring, or nil. It asks the
// kernel itself, so that a fault in package ring cannot pass for a refusal.
func Refusal() error {
	// A kernel that serves the call gets as far as the missing argument.
	if _, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, 0, 0); errno != unix.EFAULT {
		return os.NewSyscallError("io_uring_setup", errno)
	}
	return nil
}

// NeedURing skips the test where io_uring is refused.
func NeedURing(t testing.TB) {
	t.Helper()
	if err := Refusal(); err != nil {
		t.Skip("io_uring is refused here:", err)
	}
}

// NeedSeccomp skips the test where no filter can be installed, as under qemu-user.
func NeedSeccomp(t testing.TB) {
	t.Helper()
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, 0); errno != unix.EFAULT {
		t.Skip("there is no seccomp here:", errno)
	}
}

// InChild is child.Is for a test that installs a filter.
func InChild(t *testing.T) bool {
	t.Helper()
	NeedSeccomp(t)
	return child.Is(t, nil)
}

// Refusing is InChild, and in the child nouring.Refuse.
func Refusing(t *testing.T, errno syscall.Errno, calls ...uintptr) bool {
	t.Helper()
	if !InChild(t) {
		return false
	}
	if err := nouring.Refuse(errno, calls...); err != nil {
		t.Fatal(err)
	}
	return true
}
