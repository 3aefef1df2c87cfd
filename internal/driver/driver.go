// Package driver is the contract between package gpu and a vendor's driver.
//
// Every method may be called from any goroutine, on any thread, concurrently.
// A call leaves its thread's current context, current device and capture mode
// as it found them, and never disturbs another thread's graph capture. Record,
// Query, Launch, Copy, Fill and LaunchGraph allocate nothing when they succeed.
//
// Errors carry a code, and a *gpuring.DriverError where a vendor call failed:
//
//	ErrDeviceLost     the status is fatal to the context
//	ErrCapturing      refused because of a graph capture, which is unharmed
//	ErrForeignStream  a handle cannot be served, or its context is destroyed
//	ErrUnsupported    the driver lacks the call
//	ErrDriver         anything else; the device is still usable
package driver

import (
	"errors"
	"time"
)

// ErrReset is the cause of an ErrDeviceLost when the program has reset the
// device. Unlike after a fault, opening it again gives a device that works.
var ErrReset = errors.New("the device was reset, which destroyed its streams, events and memory: close it and open it again")

// Handles are the vendor's own values, but for the streams that are adopted.
type (
	Stream   uintptr
	Event    uintptr
	Module   uintptr
	Function uintptr
	Graph    uintptr // instantiated, ready to launch
)

// Info describes an open device.
type Info struct {
	Driver  string // "cuda", "hip" or "sim"
	Ordinal int
	Name    string
	ID      string // the same for one physical device in every process: a UUID or bus address
	Version string // of the driver
	Queues  int    // hardware queues that the process's streams share

	// MaxMarks is the most marks that may be pending on one stream. It stays
	// well below the depth at which the driver blocks an enqueue.
	MaxMarks int

	Words, Bells, Graphs, Timing bool
}

// EventKind selects how an event is created.
type EventKind int

// The kinds of event.
const (
	PlainEvent    EventKind = iota // no timing; the fastest to query
	BlockingEvent                  // SyncEvent sleeps on it
	TimingEvent                    // for Elapsed
)

// CaptureMode has the vendors' numbering.
type CaptureMode int

// The capture modes. All but CaptureRelaxed must end on the thread they began on.
const (
	CaptureGlobal CaptureMode = iota
	CaptureThreadLocal
	CaptureRelaxed
)

// Launch is one kernel launch. Each argument is passed by pointer to its
// 8 little-endian bytes, so narrower parameters take the low bytes.
type Launch struct {
	Function    Function
	Grid, Block [3]uint32
	SharedBytes uint32
	NumArgs     int
	Args        [MaxArgs]uint64
}

// MaxArgs is the most arguments that a kernel can be given.
const MaxArgs = 32

// Bell writes an eventfd from a host callback, without entering Go.
type Bell interface {
	// Take reports whether the bell rang since the last Take. Rings between two
	// Takes merge into one write. It makes no driver call, and is safe during
	// and after Close.
	Take() bool
	// Close makes no driver call. Once it returns the eventfd is never written
	// again, and callbacks that are still queued stay harmless. It may race with
	// Ring, which then fails or queues a harmless callback.
	Close()
}

// Collected is a Driver whose host memory is the garbage collector's, and so
// stays valid after FreeHost and Close.
type Collected interface{ Collected() }

// Syncer is a Driver that can wait for CUDA's legacy default stream and order no streams.
type Syncer interface {
	// StartSync has another thread sleep in the vendor's sync of s. Until its next record e stands
	// for that call, in Query and SyncEvent alone. The context's flags differ during StartSync. Where
	// a record would block, it returns all the same for the primary context, and the call begins later.
	StartSync(s Stream, e Event) error
	// Syncs counts the threads that StartSync has left at work in the context of s, and reports whether
	// any context has one. It makes no call. Only a Close that leaks may precede their end.
	Syncs(s Stream) (here int, anywhere bool)
}

// Driver is one open device.
type Driver interface {
	Info() Info

	// NewStream makes a stream that does not synchronise with the default one.
	// It may wait for every running kernel, and hold up other threads' launches meanwhile.
	NewStream() (Stream, error)
	// Adopt returns the handle to use for a raw one, as the caller's thread means
	// it. 0 and 1 are the default stream, and 2 is the thread's own, of the current
	// context if that is on this device, and else of the primary one.
	Adopt(raw uintptr) (Stream, error)
	// AdoptEvent returns the handle by which Query and After know a program's event.
	AdoptEvent(raw uintptr) (Event, error)
	// AdoptContext returns a stream that takes only records, for all the work of the
	// context that Adopt would find for 0. QueryStream may call it busy when it is not.
	AdoptContext() (Stream, error)
	// Detach lets the owner of an adopted stream destroy it, though what has been
	// recorded on it is still queried. It makes no call if nothing needs one.
	Detach(s Stream) error
	// Disown ends an adoption, with no call on s. A query of what was recorded on s
	// and not detached may then give ErrClosed. Ending it again does nothing.
	Disown(s Stream)
	// Raw returns the vendor's handle of s, with no call to the vendor.
	Raw(s Stream) uintptr
	// Check is made on the caller's own thread before an adopted stream is marked,
	// and never blocks. It gives ErrForeignStream if the raw handle now means
	// another stream there.
	Check(s Stream) error
	// DestroyStream returns at once, even with work pending.
	DestroyStream(s Stream) error
	// Uncaptured gives ErrCapturing if s is capturing, far sooner than QueryStream.
	Uncaptured(s Stream) error
	// QueryStream reports whether all work on s is done. A capturing stream
	// gives ErrCapturing.
	QueryStream(s Stream) (idle bool, err error)
	// SyncStream is the vendor's own stream synchronisation.
	SyncStream(s Stream) error

	NewEvent(kind EventKind) (Event, error)
	DestroyEvent(e Event) error
	// Record records e on s. If word is not 0, the stream then stores value in
	// the 64-bit word at that device address; the word is only a hint, so a
	// refusal of that store is no error unless it is fatal. A capturing stream
	// gives ErrCapturing, with nothing queued.
	Record(s Stream, e Event, word, value uint64) error
	// Query reports whether e is done. It may race with a Record of e. On HIP it
	// gives ErrCapturing while another library captures e's stream.
	Query(e Event) (done bool, err error)
	// SyncEvent blocks until e is done.
	SyncEvent(e Event) error
	// After makes the later work of s wait, on the device, for e's last record. A
	// capturing stream gives ErrCapturing, with nothing queued.
	After(s Stream, e Event) error
	// Elapsed is the device time between two finished timing events.
	Elapsed(from, to Event) (time.Duration, error)

	// NewBell makes no driver call. The caller keeps eventFD open until Close.
	NewBell(eventFD int) (Bell, error)
	// Ring queues a host callback on s that rings b. If after is not 0, s first
	// waits for that event.
	Ring(s Stream, after Event, b Bell) error

	// AllocHost returns zeroed, pinned, coherent memory, aligned to 64 bytes,
	// and its device address.
	AllocHost(bytes int) (mem []byte, addr uint64, err error)
	FreeHost(mem []byte) error
	Alloc(bytes int) (addr uint64, err error)
	Free(addr uint64) error
	// Copy queues a copy between device addresses, those of AllocHost included.
	Copy(s Stream, dst, src uint64, bytes int) error
	Fill(s Stream, dst uint64, value byte, bytes int) error

	LoadModule(image []byte) (Module, error)
	UnloadModule(m Module) error
	// Function also forces a lazily loaded kernel to load, where the driver can.
	Function(m Module, name string) (Function, error)
	// Launch does not keep l.
	Launch(s Stream, l *Launch) error

	BeginCapture(s Stream, mode CaptureMode) error
	EndCapture(s Stream) (Graph, error)
	LaunchGraph(s Stream, g Graph) error
	DestroyGraph(g Graph) error

	// Close releases the context, unless leak is set because the device may
	// still touch memory that lives in it. No call may follow.
	Close(leak bool) error
}
