package method

import (
	"time"

	"github.com/gpuring/gpuring/internal/driver"
)

// pollEvery is what sleep-poll asks for. The Go runtime's timers take longer.
const pollEvery = 10 * time.Microsecond

// sleepPoll queries an event, with time.Sleep in between.
type sleepPoll struct{ eventSync }

func newSleepPoll(s *rawStream) (waiter, error) {
	return sleepPoll{eventSync{s}}, s.makeEvents(driver.PlainEvent)
}

func (w sleepPoll) wait(slot int) error {
	for {
		if done, err := w.s.driver.Query(w.s.events[slot]); done || err != nil {
			return err
		}
		time.Sleep(pollEvery)
	}
}
