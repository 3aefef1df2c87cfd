package native

// #include "native.h"
import "C"

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpuring/gpuring/internal/driver"
)

// device implements driver.Driver and driver.Syncer, whose comments hold for its methods. They are
// in streams.go, events.go, legacy.go, bell.go and, for memory, kernels and graphs, work.go.
type device struct {
	*library
	c      C.gn_device // the primary context
	info   driver.Info
	closed atomic.Bool
	hip    hipState

	// Until this is set, every handle is the vendor's own in the primary context, and
	// the calls of a wait need no table. On HIP it always is.
	indirect atomic.Bool
	streams  table[driver.Stream, stream]
	events   table[driver.Event, event]

	syncsMu sync.Mutex
	syncs   map[C.gn_device]int // under way, by context

	imagesMu sync.Mutex
	images   map[driver.Module]unsafe.Pointer // C copies, kept while the module is loaded
}

// table holds what we know of a handle. Reading it takes no lock.
type table[K comparable, V any] struct{ sync.Map }

func (t *table[K, V]) find(handle K) *V {
	value, _ := t.Load(handle)
	found, _ := value.(*V)
	return found
}

func (t *table[K, V]) take(handle K) *V {
	value, _ := t.LoadAndDelete(handle)
	found, _ := value.(*V)
	return found
}

func (d *device) Info() driver.Info { return d.info }

// Close releases once only: a second release would take the engine's reference.
func (d *device) Close(leak bool) error {
	if d.closed.Swap(true) {
		return nil
	}
	if d.destroyDrained(true); leak {
		return nil
	}
	return d.check(C.gn_close(d.c))
}
