package nouring_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/nouring"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
)

func errnoOf(call uintptr) unix.Errno {
	_, _, errno := unix.Syscall6(call, ^uintptr(0), 0, 0, 0, 0, 0)
	return errno
}

func TestFilterCoversTheThreeCallsInEveryThread(t *testing.T) {
	if !nouringtest.InChild(t) {
		return
	}
	calls, results := make(chan uintptr), make(chan unix.Errno)
	go func() {
		runtime.LockOSThread()
		for call := range calls {
			results <- errnoOf(call)
		}
	}()
	inOlderThread := func(call uintptr) unix.Errno { calls <- call; return <-results }
	require.NotEqual(t, unix.EXDEV, inOlderThread(unix.SYS_IO_URING_SETUP))

	require.NoError(t, nouring.Refuse(unix.EXDEV))
	for _, call := range []uintptr{unix.SYS_IO_URING_SETUP, unix.SYS_IO_URING_ENTER, unix.SYS_IO_URING_REGISTER} {
		require.Equal(t, unix.EXDEV, errnoOf(call))
		require.Equal(t, unix.EXDEV, inOlderThread(call))
	}
	require.Equal(t, unix.EBADF, errnoOf(unix.SYS_FSYNC))
	require.ErrorIs(t, nouringtest.Refusal(), unix.EXDEV)
}

func TestNoSeccompIsUnsupported(t *testing.T) {
	if nouringtest.Refusing(t, unix.ENOSYS, unix.SYS_SECCOMP) {
		require.ErrorIs(t, nouring.Refuse(unix.EPERM), gpuring.ErrUnsupported)
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	require.ErrorIs(t, nouring.Refuse(0), gpuring.ErrInvalid)
	require.ErrorIs(t, nouring.Refuse(4096), gpuring.ErrInvalid)
	require.ErrorIs(t, nouring.Refuse(unix.EPERM, make([]uintptr, 256)...), gpuring.ErrInvalid)
}
