package loop

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/loop/poller"
)

// abandoned keeps, for good, the memory of requests that a broken poller will
// never complete, since the kernel may still write to it.
var abandoned struct {
	sync.Mutex
	requests []poller.Request
}

// abandonRequests fails the requests in flight.
func (l *Loop) abandonRequests() {
	l.draining = true
	abandoned.Lock()
	defer abandoned.Unlock()
	completed := map[uint64]bool{}
	for _, c := range l.completions {
		completed[c.Token] = true
	}
	for token, r := range l.requests {
		if !completed[token] {
			abandoned.requests = append(abandoned.requests, r.Request)
			l.completions = append(l.completions, poller.Completion{Token: token, Result: -int32(unix.EIO)})
		}
	}
}
