package poller

import (
	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/ring"
)

// Open starts the named backend on the calling thread, which must be locked.
// wakeFD is a non-blocking eventfd: each write to it ends the current or the
// next Wait. Nobody else may read it meanwhile.
//
// A backend that cannot start gives gpuring.ErrBackend, with the reason and the
// remedy. There is no fallback here.
func Open(name string, wakeFD int) (Poller, error) {
	switch name {
	case IOUring:
		return openURing(wakeFD, ring.Options{}, true)
	case Epoll:
		return openEpoll(wakeFD, true)
	}
	return nil, errs.New(gpuring.ErrBackend, "there is no backend %q: use %q or %q", name, IOUring, Epoll)
}
