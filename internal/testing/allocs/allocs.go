// Package allocs counts, for tests, what a warm call allocates.
package allocs

import "runtime"

// batches is the most that Warm runs.
const batches = 20

// Warm returns the fewest allocations that a batch of n calls of f made.
//
// Go counts for the whole process, and timing decides which call first needs a
// thread, a goroutine or a larger pool, so no set number of calls warms f. Such
// costs come to an end, and leave a batch clean. A cost that recurs at least
// once in n calls shows in every batch, and is not rounded away as it is in
// testing.AllocsPerRun. Like that, Warm runs with GOMAXPROCS at 1.
func Warm(n int, f func()) int {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	fewest := batch(n, f)
	for i := 1; i < batches && fewest > 0; i++ {
		fewest = min(fewest, batch(n, f))
	}
	return fewest
}

func batch(n int, f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range n {
		f()
	}
	runtime.ReadMemStats(&after)
	return int(after.Mallocs - before.Mallocs)
}
