// Package nouringtest lets a test skip where io_uring is refused, or run in a
// process that refuses system calls.
package nouringtest

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/nouring"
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

const childVariable = "GPURING_TEST_CHILD"

// InChild runs the calling test again in a process of its own, takes over its
// verdict, and returns false. In that process it returns true. It skips the
// test where there is no seccomp.
func InChild(t *testing.T) bool {
	t.Helper()
	if os.Getenv(childVariable) == t.Name() {
		return true
	}
	NeedSeccomp(t)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(t.Context(), self, "-test.v", "-test.timeout=2m", "-test.run="+pattern)
	// The race detector would otherwise sleep for a second at exit.
	child.Env = append(os.Environ(), childVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	out, err := child.CombinedOutput()
	switch verdict := string(out); {
	case err == nil && strings.Contains(verdict, "--- SKIP: "+t.Name()+" "):
		t.Skipf("in the child:\n%s", out)
	case err != nil || !strings.Contains(verdict, "--- PASS: "+t.Name()+" "):
		t.Fatalf("the child did not pass (%v):\n%s", err, out)
	}
	return false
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
