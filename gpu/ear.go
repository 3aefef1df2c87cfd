package gpu

import "time"

// A sleeping thread cannot also select on a context. It looks at the context at
// least every cancelEvery, or has a goroutine listen during longer sleeps. Starting
// one allocates, so that is done at most every listenEvery.
const (
	cancelEvery = int64(3 * time.Millisecond)
	listenEvery = int64(100 * time.Millisecond)
)

// ear lets the end of one context wake the holder of a desk's seat, whose it is.
// It outlasts the wait, since callers mostly come back with the same context. So it
// keeps only the Done channel: some callers reuse their contexts.
type ear struct {
	heard <-chan struct{}
	since int64
	quit  chan struct{}
}

// hears is called before a sleep longer than cancelEvery. It reports whether the
// closing of done will poke k; if not, the sleep must be cut short.
func (e *ear) hears(done <-chan struct{}, k *watch, now int64) bool {
	if done != e.heard && (e.quit == nil || now-e.since >= listenEvery) {
		e.close()
		*e = ear{done, now, make(chan struct{})}
		go listen(done, e.quit, k)
	}
	return done == e.heard
}

func listen(done, quit <-chan struct{}, k *watch) {
	select {
	case <-done:
		k.poke()
	case <-quit:
	}
}

func (e *ear) close() {
	if e.quit != nil {
		close(e.quit)
	}
}
