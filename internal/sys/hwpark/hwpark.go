// Package hwpark waits for a store to a word in memory without a system call,
// and in a low-power state where the processor has one. The thread keeps its
// core meanwhile, and is charged for the time.
//
// The encodings are checked by disassembly and the arm64 path runs under
// emulation; UMWAIT, MWAITX and WFE have not run on hardware.
package hwpark

import (
	"sync/atomic"

	"github.com/gpuring/gpuring/internal/sys"
)

const (
	spin   = "spin"
	umwait = "umwait"
	mwaitx = "mwaitx"
	wfe    = "wfe"
)

var kind = detect()

// Kind says how Wait waits on this processor: "umwait", "mwaitx", "wfe" or "spin".
func Kind() string { return kind }

// Wait returns when *word may differ from seen, or after about maxNs at the
// latest. It may return early. The word must be aligned, in ordinary cacheable
// memory. Any goroutine may call it, and it does not allocate.
//
// WFE has no timeout: it is bounded by the kernel's event stream, which ticks
// about every 100 µs. So on arm64 Wait spins through the last 100 µs of maxNs,
// and through all of a shorter one.
func Wait(word *uint64, seen uint64, maxNs int64) {
	start := sys.Now()
	for left := maxNs; left > 0 && atomic.LoadUint64(word) == seen; left = maxNs - (sys.Now() - start) {
		if kind == spin || !park(word, seen, left) {
			// A few hints to each reading of the clock, which costs more.
			for i := 0; i < 4 && atomic.LoadUint64(word) == seen; i++ {
				Pause()
			}
		}
	}
}

// Pause is one spin-loop hint: PAUSE on amd64, and on arm64 ISB, since most
// cores treat YIELD as no instruction at all.
func Pause()
