package ring

import (
	"fmt"
	"os"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
)

// Each feature is compared with what the kernel does when it is used.
func TestFeaturesAreWhatTheKernelServes(t *testing.T) {
	r := open(t, Options{})
	found := r.Features()
	word := new(uint32)
	r.Push(1, FutexWait(word, 1, false))
	require.Equal(t, found&Futex != 0, collect(t, r, 1)[1] == failed(unix.EAGAIN))
	runtime.KeepAlive(word)

	_, _, errno := unix.Syscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), 0, 0, enterNoIOWait, 0, 0)
	require.Equal(t, found&NoIOWait != 0, errno == 0)

	other := make(chan unix.Errno)
	go func() { other <- r.enter(0, false) }()
	require.Equal(t, found&DeferTaskRun != 0, <-other == unix.EEXIST)

	for _, lacks := range kernels {
		want := found &^ lacks
		if want&NoIOWait == 0 {
			want &^= DeferTaskRun
		}
		require.Equal(t, want, open(t, Options{Without: lacks}).Features())
	}
}

func TestEntries(t *testing.T) {
	for _, entries := range []int{-1, maxEntries + 1} {
		_, err := New(Options{Entries: entries})
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, fmt.Sprint("Entries is ", entries))
	}
	for entries, want := range map[int]int{0: 256, 1: 1, 5: 8, 8: 8, maxEntries: maxEntries} {
		r := open(t, Options{Entries: entries})
		require.Equal(t, []int{want, 2 * want}, []int{len(r.sqes), len(r.cqes)})
	}
}

func TestRefusalGivesReasonAndRemedy(t *testing.T) {
	const profile = "use a profile that allows io_uring_setup"
	calls := map[string]uintptr{
		"io_uring_setup": unix.SYS_IO_URING_SETUP, "io_uring_register": unix.SYS_IO_URING_REGISTER, "io_uring_enter": unix.SYS_IO_URING_ENTER,
	}
	for name, call := range calls {
		for errno, remedy := range map[unix.Errno]string{
			unix.EPERM: profile, unix.EACCES: profile, unix.ENOSYS: profile, unix.EINVAL: profile, unix.EOPNOTSUPP: profile,
			unix.ENOMEM: "ulimit -l", unix.EMFILE: "ulimit -n",
		} {
			t.Run(name+"-"+unix.ErrnoName(errno), func(t *testing.T) {
				if call != unix.SYS_IO_URING_SETUP {
					nouringtest.NeedURing(t)
				}
				if !nouringtest.Refusing(t, errno, call) {
					return
				}
				runtime.LockOSThread()
				before, _ := os.ReadDir("/proc/self/fd")
				_, err := New(Options{})
				require.ErrorIs(t, err, gpuring.ErrBackend)
				require.ErrorIs(t, err, errno)
				require.ErrorContains(t, err, name+": "+errno.Error())
				require.ErrorContains(t, err, remedy)
				after, _ := os.ReadDir("/proc/self/fd")
				require.Len(t, after, len(before))
			})
		}
	}
}

func TestCausesAreToldApart(t *testing.T) {
	const disabled, status = "proc/sys/kernel/io_uring_disabled", "proc/thread-self/status"
	for _, c := range []struct {
		err        error
		file, text string
		want       string
	}{
		{unix.EPERM, disabled, "2\n", "is 2, which turns io_uring off: run sysctl"},
		{unix.EPERM, disabled, "1\n", "join that group"},
		{unix.EPERM, disabled, "0\n", "SELinux"},
		{unix.EPERM, status, "Seccomp:\t0\nSeccomp_filters:\t2\n", "SELinux"},
		{unix.EPERM, status, "Name:\tx\nSeccomp:\t2\n", "seccomp filter"},
		{unix.ENOSYS, "proc/version", "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n", "gVisor"},
		{unix.ENOSYS, disabled, "", "kernel 5.4.0 was built without"},
		{unix.EINVAL, disabled, "", "kernel 5.4.0 is too old"},
		{errTooOld, status, "Seccomp:\t2\n", "kernel 5.4.0 is too old"},
		{unix.EIO, disabled, "0", "use epoll"},
	} {
		root := fstest.MapFS{"proc/sys/kernel/osrelease": {Data: []byte("5.4.0\n")}, c.file: {Data: []byte(c.text)}}
		assert.Contains(t, explain(fmt.Errorf("setup: %w", c.err), inspect(root)), c.want)
	}
}
