package slack

import (
	"math"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestTrimmedSleepAndItsSlackEndOnTime(t *testing.T) {
	for _, d := range []Divisor{200, 1000} {
		for _, ns := range []int64{math.MinInt64, -1, 0, 1, 200_000} {
			require.Equal(t, ns, d.Trim(ns))
		}
		for _, ns := range []int64{1_001_000, 5e6, 1e9, 1e12, math.MaxInt64} {
			trimmed := d.Trim(ns)
			late := trimmed - ns + min(trimmed/int64(d), 100_000_000)
			require.InDelta(t, 0, late, 1, "%d ns over %d", ns, d)
		}
	}
}

func TestNicedThreadHasMoreSlack(t *testing.T) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // the thread ends with the goroutine
		if unix.Setpriority(unix.PRIO_PROCESS, 0, 0) == nil {
			assert.EqualValues(t, 1000, OfThread())
		}
		assert.NoError(t, unix.Setpriority(unix.PRIO_PROCESS, 0, 19))
		assert.EqualValues(t, 200, OfThread())
	}()
	<-done
}
