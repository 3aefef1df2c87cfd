package worker

import (
	"os"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// processCPU returns the time that all threads have run, the driver's too.
func processCPU() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // every Linux has this clock
	return time.Duration(t.Nano())
}

func threads() (int, error) {
	tasks, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return 0, errs.New(gpuring.ErrIO, "threads cannot be counted: %w", err)
	}
	return len(tasks), nil
}

// foreignThreads counts the threads that the Go runtime did not start.
func foreignThreads() (int, error) {
	all, err := threads()
	// Read second, so that a thread which Go starts meanwhile is not the driver's.
	own := []metrics.Sample{{Name: "/sched/threads/total:threads"}}
	metrics.Read(own)
	return max(0, all-int(own[0].Value.Uint64())), err
}
