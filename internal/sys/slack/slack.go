// Package slack undoes the lateness that the kernel adds to the timeouts of
// ppoll and epoll: a thousandth of their length, or five for a niced thread,
// whatever the thread's timer slack.
package slack

import "golang.org/x/sys/unix"

const (
	leastNs = 1_000       // less is not worth the risk of a second sleep
	mostNs  = 100_000_000 // the kernel's cap
)

// Divisor is a timeout's length over its slack.
type Divisor int64

// OfThread returns the calling thread's divisor.
func OfThread() Divisor {
	// The system call returns 20 - nice.
	if priority, err := unix.Getpriority(unix.PRIO_PROCESS, 0); err == nil && priority < 20 {
		return 200
	}
	return 1000
}

// Trim returns the timeout to ask for so that a sleep ends after ns at the
// latest. If that is less than ns the sleep may end early, and the caller
// sleeps the rest.
func (d Divisor) Trim(ns int64) int64 {
	slack := min(ns/int64(d+1), mostNs)
	if slack < leastNs {
		return ns
	}
	return ns - slack
}
