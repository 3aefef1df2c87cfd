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
)

// CPUs returns how many cores the process can keep busy: the least of its
// affinity mask, GOMAXPROCS and its cgroup's quota. Go rounds a small quota up
// to two processors, so GOMAXPROCS alone does not say.
func CPUs() float64 {
	return min(float64(runtime.NumCPU()), float64(runtime.GOMAXPROCS(0)), cgroupQuota(os.DirFS("/")))
}

// cgroupQuota returns the tightest CPU quota on the process's cgroup and its
// ancestors, in cores, or +Inf.
func cgroupQuota(root fs.FS) float64 {
	read := func(name ...string) string {
		text, _ := fs.ReadFile(root, path.Join(name...)) // a missing file is no limit
		return strings.TrimSpace(string(text))
	}
	const cgroups = "sys/fs/cgroup"
	least := math.Inf(1)
	for line := range strings.Lines(read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		// Only cgroup v1 names controllers. Its mount may list them in another
		// order, and then has a link "cpu".
		controllers := fields[1]
		if controllers != "" && !slices.Contains(strings.Split(controllers, ","), "cpu") {
			continue
		}
		for dir := path.Clean("/" + fields[2]); ; dir = path.Dir(dir) {
			if controllers == "" {
				quota, period, _ := strings.Cut(read(cgroups, dir, "cpu.max"), " ")
				least = min(least, cores(quota, period))
			} else {
				for _, mount := range []string{controllers, "cpu"} {
					at := path.Join(cgroups, mount, dir)
					least = min(least, cores(read(at, "cpu.cfs_quota_us"), read(at, "cpu.cfs_period_us")))
				}
			}
			if dir == "/" {
				break
			}
		}
	}
	return least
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
