package host

import (
	"io/fs"
	"math"
	"os"
	"path"
	"runtime"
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
	least := math.Inf(1)
	for line := range strings.Lines(read("proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		for dir := path.Clean("/" + fields[2]); ; dir = path.Dir(dir) {
			at := path.Join("sys/fs/cgroup", fields[1], dir)
			quota, period, _ := strings.Cut(read(at, "cpu.max"), " ")
			if fields[1] != "" { // cgroup v1 names its controllers
				quota, period = read(at, "cpu.cfs_quota_us"), read(at, "cpu.cfs_period_us")
			}
			q, _ := strconv.ParseFloat(quota, 64)
			p, _ := strconv.ParseFloat(period, 64)
			if q > 0 && p > 0 {
				least = min(least, q/p)
			}
			if dir == "/" {
				break
			}
		}
	}
	return least
}
