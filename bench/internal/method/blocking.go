package method

import "github.com/gpuring/gpuring/internal/driver"

// newBlocking sleeps in the driver, on a blocking-sync event.
func newBlocking(s *rawStream) (waiter, error) {
	return eventSync{s}, s.makeEvents(driver.BlockingEvent)
}
