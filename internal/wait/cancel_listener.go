package wait

import (
	"time"

	"github.com/gpuring/gpuring/internal/loop"
)

// A sleeping thread cannot also select on a context. It looks at the context at
// least every cancelEvery, or has a goroutine listen during longer sleeps. Starting
// one allocates, so that is done at most every listenEvery.
const (
	cancelEvery = int64(3 * time.Millisecond)
	listenEvery = int64(100 * time.Millisecond)
)

// cancelListener lets the end of a context wake a seat's leader. It outlasts the
// wait, since callers mostly come back with the same context. So it keeps only the
// Done channel: some callers reuse their contexts.
type cancelListener struct {
	heard <-chan struct{}
	since int64
	quit  chan struct{}
}

// hears is called before a sleep longer than cancelEvery. It reports whether the
// closing of done will ring the alarm; if not, the sleep must be cut short.
func (l *cancelListener) hears(done <-chan struct{}, alarm *loop.Alarm, now int64) bool {
	if done != l.heard && (l.quit == nil || now-l.since >= listenEvery) {
		l.close()
		*l = cancelListener{done, now, make(chan struct{})}
		go listen(done, l.quit, alarm)
	}
	return done == l.heard
}

func listen(done, quit <-chan struct{}, alarm *loop.Alarm) {
	select {
	case <-done:
		alarm.RingBy(0)
	case <-quit:
	}
}

func (l *cancelListener) close() {
	if l.quit != nil {
		close(l.quit)
	}
}
