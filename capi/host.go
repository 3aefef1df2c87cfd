//go:build cgo

package main

import (
	"log"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// start runs once, at the library's first call.
func start() {
	// The first timer makes the runtime open its poller. Now the descriptors for that
	// are known to be free, and later their lack would abort the process.
	time.AfterFunc(time.Hour, func() {}).Stop()
	log.SetOutput(standardError{}) // where slog's default logger writes
}

// prepareThread runs at a thread's first call. The runtime starts no thread from one
// that is locked, so none of ours takes on a caller's cores or priority.
func prepareThread() error {
	runtime.LockOSThread()
	return nil
}

// standardError takes the warnings. Unlike os.Stderr it cannot end the process when
// the reader has gone: it writes on one of the runtime's threads, which block SIGPIPE.
type standardError struct{}

func (standardError) Write(text []byte) (n int, err error) {
	written := make(chan struct{})
	go func() {
		defer close(written)
		n, err = unix.Write(unix.Stderr, text)
	}()
	<-written
	return max(n, 0), err
}

// padding is the largest variable that the compiler keeps on a stack.
type padding [128 << 10]byte

// touchPadding is never set. It keeps the compiler from dropping the padding.
var touchPadding bool

// withSignalRoom runs a call's body with about 500 KB of its goroutine's stack to spare.
//
// A handler without SA_ONSTACK runs on whatever stack it interrupts, and a goroutine
// has only what it needs. Stacks grow by doubling, so a frame just over 512 KB makes
// this one 1 MB, and a stack of which a quarter is in use is not shrunk. Neither is
// that of a thread which is back in C. The padding is never written, so the room costs
// address space alone, and signals stay open throughout a wait.
//
//go:noinline
func withSignalRoom(body func() error) error {
	if touchPadding {
		var a, b, c, d padding
		touch(&a, &b, &c, &d)
	}
	return contain(body)
}

//go:noinline
func touch(a, b, c, d *padding) { a[0], c[0] = b[0], d[0] }
