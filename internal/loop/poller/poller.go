// Package poller puts io_uring and epoll behind one completion-style interface.
//
// A Poller belongs to the locked thread that opened it. Every submitted request
// gets exactly one completion, and until then the caller keeps its memory alive
// (on the heap or mapped) and its descriptor open.
package poller

// The backends' names.
const (
	IOUring = "io-uring"
	Epoll   = "epoll"
)

// Kind is what a request does.
type Kind uint8

// The kinds of request.
const (
	Readable  Kind = iota // result: 0, once a read would not block
	Writable              // result: 0, once a write would not block
	Read                  // result: bytes read at the current position; 0 at end of file
	Write                 // result: bytes written, perhaps fewer than asked; never raises SIGPIPE on a socket
	Accept                // result: a new non-blocking, close-on-exec descriptor
	FutexWait             // result: 0 when woken, or -EAGAIN if *Word != Expect; needs Futexes
)

// Request is one operation.
type Request struct {
	Kind   Kind
	FD     int
	Buf    []byte
	Word   *uint32
	Expect uint32
	Shared bool // Word may be woken by another process
}

// Completion is the end of a request.
type Completion struct {
	Token  uint64
	Result int32 // a negated errno on failure; -ECANCELED if a Cancel won
}

// MaxToken is the greatest token a caller may use; the rest are the poller's own.
const MaxToken = 1<<62 - 1

// Poller waits for requests, a wake-up eventfd and a timeout at once.
type Poller interface {
	// Submit accepts any number of requests, several on one descriptor too.
	// It never blocks, whatever the descriptor's mode, and reports failure
	// only as a completion. The token must be unique among those in flight.
	Submit(token uint64, r Request)
	// Cancel asks that a request end early. It may lose to the real result.
	Cancel(token uint64)
	// Wait sleeps until a completion, a write to the eventfd, a signal or the
	// end of timeoutNs, which is precise to microseconds; negative means no
	// timeout and 0 no sleep. It appends what completed to out, and allocates
	// nothing once warm. With handoff it sleeps through sys.Block. An error
	// means that the poller is broken for good.
	Wait(timeoutNs int64, handoff bool, out []Completion) ([]Completion, error)
	// Quiet reports, without a system call, that a Wait(0) would have nothing
	// to submit or return. Where that cannot be known it is false while any
	// request is in flight.
	Quiet() bool
	// Futexes reports whether FutexWait is served.
	Futexes() bool
	// Close releases the poller, once no request is in flight. The eventfd
	// stays the caller's.
	Close() error
}
