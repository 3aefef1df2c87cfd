package method

import "github.com/gpuring/gpuring/internal/driver"

// newSpin is the vendor's stream synchronisation, which spins. That would drain
// a pipeline, so there it is a spinning event synchronisation.
func newSpin(s *rawStream) (waiter, error) {
	if s.depth > 1 {
		return eventSync{s}, s.makeEvents(driver.PlainEvent)
	}
	return streamSync{s}, nil
}

type streamSync struct{ s *rawStream }

func (streamSync) mark(int) error   { return nil }
func (w streamSync) wait(int) error { return w.s.driver.SyncStream(w.s.handle) }

// newBlocking sleeps in the driver, on a blocking-sync event.
func newBlocking(s *rawStream) (waiter, error) {
	return eventSync{s}, s.makeEvents(driver.BlockingEvent)
}
