// Package shared is the launcher's side of the memory that the preload library
// reports into. preload/src/shared.h defines the layout and the protocol.
//
// The program can write anything there. So nothing that is read is used as an index,
// a length or a process ID unchecked, and nothing waits for it to change.
package shared

import "sync/atomic"

const (
	magic = 0x316e75725f757067

	// MaxProcesses and MaxThreads are how many can have a record at once.
	MaxProcesses = 1024
	MaxThreads   = 4096
)

// Seen is what any process has met.
type Seen uint32

// The bits of Seen.
const (
	SeenLoaded   Seen = 1 << iota // the library was loaded
	SeenDriver                    // CUDA's driver was loaded
	SeenHook                      // a call reached a hook
	SeenHIP                       // HIP was loaded
	SeenFull                      // a process or a thread found no free record
	SeenBlocking                  // the program had made a wait a blocking one
)

// Call is a driver call, with its variants.
type Call uint32

// The calls that wait, which Totals.ByCall counts in this order.
const (
	CallStream Call = 1 + iota
	CallEvent
	CallContext
	CallCopy
)

var callNames = [...]string{
	"", "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize", "cuMemcpy", "cuLaunchKernel", "cuGraphLaunch",
	"a call that queues work", "cuMemFree",
}

// Known reports whether the library has such a call.
func (c Call) Known() bool { return c > 0 && c < Call(len(callNames)) }

func (c Call) String() string {
	if !c.Known() {
		return "an unknown call"
	}
	return callNames[c]
}

// Kind is what a record of the trace stands for.
type Kind uint32

// The kinds.
const (
	KindWait Kind = 1 + iota
	KindSleep
	KindLooks
	KindHold
)

type processRecord struct {
	pid, fault atomic.Uint32
	since      atomic.Uint64

	waits, waited, slept, cpu, sleeps, holds, held, launches atomic.Uint64

	faults    atomic.Uint64
	faultCall atomic.Uint32
	_         uint32
	byCall    [4]atomic.Uint64
}

type threadRecord struct {
	pid, tid  atomic.Uint32
	since, on atomic.Uint64
	call      atomic.Uint32
	_         [9]uint32
}

type traceRecord struct {
	stamp, start, end, on, work, count atomic.Uint64
	pid, tid, kind, call               atomic.Uint32
}

type header struct {
	magic        atomic.Uint64
	token        [32]byte
	traceRecords uint64

	seen, processesUsed, threadsUsed atomic.Uint32
	_                                uint32

	traceNext                atomic.Uint64
	unmetLateUs, unmetCPUPpm atomic.Uint32
	_                        [6]uint64

	others    processRecord
	processes [MaxProcesses]processRecord
	threads   [MaxThreads]threadRecord
}
