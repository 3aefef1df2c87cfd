package sys

import (
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
)

// CPUs returns how many cores the process can keep busy: the least of its
// affinity mask, GOMAXPROCS and its cgroup's quota. Go rounds a small quota up
// to two processors, so GOMAXPROCS alone does not say.
func CPUs() float64 {
	return min(float64(runtime.NumCPU()), float64(runtime.GOMAXPROCS(0)), cgroupQuota(os.DirFS("/")))
}

// Throttled returns the longest that a quota has held back the process's cgroup, or one of its
// ancestors, since that was made.
func Throttled() time.Duration { return throttled(os.DirFS("/")) }

func throttled(root fs.FS) (most time.Duration) {
	units := map[string]time.Duration{"throttled_usec": time.Microsecond, "throttled_time": time.Nanosecond}
	for _, dir := range cpuCgroups(root) {
		for line := range strings.Lines(read(root, dir, "cpu.stat")) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
			n, _ := strconv.ParseInt(value, 10, 64)
			most = max(most, time.Duration(n)*units[name])
		}
	}
	return most
}

// cgroupQuota returns the tightest CPU quota on the process's cgroup and its
// ancestors, in cores, or +Inf.
func cgroupQuota(root fs.FS) float64 {
	least := math.Inf(1)
	for _, dir := range cpuCgroups(root) {
		quota, period, _ := strings.Cut(read(root, dir, "cpu.max"), " ")
		least = min(least, cores(quota, period), cores(read(root, dir, "cpu.cfs_quota_us"), read(root, dir, "cpu.cfs_period_us")))
	}
	return least
}

func read(root fs.FS, name ...string) string {
	text, _ := fs.ReadFile(root, path.Join(name...)) // a missing file is no limit
	return strings.TrimSpace(string(text))
}

// cpuCgroups returns the folders in which the process's cgroup and its ancestors may limit its CPU.
func cpuCgroups(root fs.FS) (dirs []string) {
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		// Only cgroup v1 names controllers. Its mount may list them in another
		// order, and then has a link "cpu".
		mounts := []string{fields[1]}
		if slices.Contains(strings.Split(fields[1], ","), "cpu") {
			mounts = append(mounts, "cpu")
		} else if fields[1] != "" {
			continue
		}
		for dir := path.Clean("/" + fields[2]); ; dir = path.Dir(dir) {
			for _, mount := range mounts {
				dirs = append(dirs, path.Join("sys/fs/cgroup", mount, dir))
			}
			if dir == "/" {
				break
			}
		}
	}
	return dirs
}

// cores is a quota over its period, or +Inf for "max", -1 and nothing.
func cores(quota, period string) float64 {
	q, _ := strconv.ParseFloat(quota, 64)
	p, _ := strconv.ParseFloat(period, 64)
	if q > 0 && p > 0 {
		return q / p
	}
	return math.Inf(1)
}
