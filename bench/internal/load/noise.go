package load

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Noise keeps half the cores busy and the collector running, until stop.
func Noise() (stop func()) {
	type node struct {
		next *node
		data [15]uint64
	}
	var over atomic.Bool
	var workers sync.WaitGroup
	for range max(1, runtime.GOMAXPROCS(0)/2) {
		workers.Go(func() {
			// Each worker keeps 4 MiB of linked nodes for the collector to mark,
			// and replaces them at the pace of some arithmetic.
			live := make([]*node, 1<<14)
			x := uint64(1)
			for i := 0; !over.Load(); i++ {
				n := &node{next: new(node)}
				for j := range 1000 {
					x = x*6364136223846793005 + 1
					n.data[j%len(n.data)] ^= x
				}
				live[i%len(live)] = n
			}
		})
	}
	return func() {
		over.Store(true)
		workers.Wait()
	}
}
