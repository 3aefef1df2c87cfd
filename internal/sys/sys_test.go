package sys

import (
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/testing/allocs"
)

const patience = int64(10 * time.Second)

func TestCgroupQuota(t *testing.T) {
	none := math.Inf(1)
	v1 := func(dir, quota string) map[string]string {
		return map[string]string{dir + "/cpu.cfs_quota_us": quota, dir + "/cpu.cfs_period_us": "100000"}
	}
	for name, c := range map[string]struct {
		self  string
		files map[string]string
		want  float64
	}{
		"no cgroups":           {"", nil, none},
		"v2 container":         {"0::/", map[string]string{"cpu.max": "50000 100000"}, 0.5},
		"v2 unlimited":         {"0::/a", map[string]string{"a/cpu.max": "max 100000"}, none},
		"v2 tighter parent":    {"0::/a/b:c", map[string]string{"a/cpu.max": "30000 20000", "a/b:c/cpu.max": "400000 100000"}, 1.5},
		"v2 tighter child":     {"0::/a/b:c", map[string]string{"a/cpu.max": "30000 20000", "a/b:c/cpu.max": "10000 100000"}, 0.1},
		"v2 sibling":           {"0::/a", map[string]string{"b/cpu.max": "1000 100000"}, none},
		"v2 nonsense":          {"junk\n0::/a", map[string]string{"a/cpu.max": "5 0", "cpu.max": "NaN"}, none},
		"v1 host":              {"5:cpuset:/\n4:cpu,cpuacct:/job\n0::/", v1("cpu,cpuacct/job", "250000"), 2.5},
		"v1 container":         {"4:cpu,cpuacct:/docker/abc", v1("cpu,cpuacct", "50000"), 0.5},
		"v1 mounted otherwise": {"4:cpuacct,cpu:/docker/abc", v1("cpu", "50000"), 0.5},
		"v1 unlimited":         {"4:cpu:/", v1("cpu", "-1"), none},
		"v1 other controller":  {"4:cpu:/\n3:cpuset:/job", v1("cpu/job", "1000"), none},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.self + "\n")}}
		for file, text := range c.files {
			root["sys/fs/cgroup/"+file] = &fstest.MapFile{Data: []byte(text + "\n")}
		}
		assert.Equal(t, c.want, cgroupQuota(root), name)
	}
}

func TestCPUsHeedsGOMAXPROCS(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	require.Positive(t, CPUs())
	require.LessOrEqual(t, CPUs(), 1.0)
}

func TestClockConvertsAndSaturates(t *testing.T) {
	before, at, after := Now(), At(time.Now()), Now()
	require.True(t, 0 < before && before <= at && at <= after)
	require.Equal(t, at, At(Time(at)))
	require.EqualValues(t, Never, At(time.Now().AddDate(1000, 0, 0)))
	require.EqualValues(t, Never, At(Time(Never)))
	require.Negative(t, At(time.Time{}))
	require.EqualValues(t, Never, Add(2, math.MaxInt64-1))
	require.EqualValues(t, 3, Add(5, -2))
}

func newWaker(t *testing.T) *Waker {
	w, err := NewWaker()
	require.NoError(t, err)
	t.Cleanup(w.Close)
	return w
}

// expires reports whether a sleep runs out, given a few tries against signals.
func expires(w *Waker, ns int64, handoff bool) bool {
	for range 5 {
		if start := Now(); w.Sleep(ns, handoff) {
			return Now()-start >= ns
		}
	}
	return false
}

func TestWakesMergeAndEndOneSleep(t *testing.T) {
	w := newWaker(t)
	for _, handoff := range []bool{false, true} {
		for _, ns := range []int64{-1, 0, patience, Never} {
			w.Wake()
			w.Wake()
			require.False(t, w.Sleep(ns, handoff))
			require.True(t, w.Sleep(0, handoff))
		}
		require.True(t, expires(w, 300_000, handoff))
		go w.Wake()
		require.False(t, w.Sleep(patience, handoff))
		require.Zero(t, allocs.Warm(10, func() { w.Wake(); w.Sleep(1, handoff); w.Sleep(1, handoff) }))
		w = newWaker(t) // a signal may have come before the goroutine's Wake
	}
}

func TestSleepLeavesTimerSlackAsItWas(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if _, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0); err != nil {
		t.Skip("there is no timer slack here:", err)
	}
	old := SetTimerSlack(12345)
	newWaker(t).Sleep(1000, false)
	require.EqualValues(t, 12345, SetTimerSlack(old))
}

func TestWakeAfterCloseTouchesNoDescriptor(t *testing.T) {
	w := newWaker(t)
	var wakers sync.WaitGroup
	wakers.Go(func() {
		for range 1000 {
			w.Wake()
		}
	})
	w.Close()
	heir := newWaker(t) // takes the freed number
	w.Wake()
	w.Close()
	wakers.Wait()
	require.True(t, heir.Sleep(0, false))
}

// The collector must be able to stop the world and scan the sleeper's stack,
// and the only processor must be free to run it.
func TestBlockLetsTheRuntimeWork(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	w := newWaker(t)
	var collected atomic.Bool
	go func() {
		runtime.GC()
		runtime.Stack(make([]byte, 1<<16), true)
		collected.Store(true)
		w.Wake()
	}()
	for !collected.Load() {
		require.False(t, w.Sleep(patience, true))
	}

	w.timeout = unix.Timespec{Nsec: -1}
	_, _, errno := Block(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&w.timeout)), 0, 0, 0, 0, 0)
	require.Equal(t, unix.EINVAL, errno)
}
