package method

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/sys"
)

// polling queries an event, with a pause in between.
type polling struct {
	eventSync
	pause func()
}

func (w polling) wait(slot int) error {
	for {
		if done, err := w.s.driver.Query(w.s.events[slot]); done || err != nil {
			return err
		}
		w.pause()
	}
}

// newSleepPoll asks for 10 µs. The Go runtime's timers take longer.
func newSleepPoll(s *rawStream) (waiter, error) {
	return polling{eventSync{s}, func() { time.Sleep(10 * time.Microsecond) }}, s.makeEvents(driver.PlainEvent)
}

func newNapPoll(s *rawStream) (waiter, error) {
	return struct {
		polling
		exactThread
	}{polling: polling{eventSync{s}, func() { s.nanosleep(int64(50 * time.Microsecond)) }}}, s.makeEvents(driver.PlainEvent)
}

// exactThread is a threadOwner whose thread has 1 ns of timer slack.
type exactThread struct{}

func (exactThread) own() (release func()) {
	runtime.LockOSThread()
	slack := sys.SetTimerSlack(1)
	return func() {
		sys.SetTimerSlack(slack)
		runtime.UnlockOSThread()
	}
}

// nanosleep may end early, after a signal. A plain system call keeps the runtime's
// monitor thread busy, which doubles a nap's CPU. Our own sleeps avoid that, so the
// rivals' do too: by a raw call, where no other stream needs the processor meanwhile.
func (s *rawStream) nanosleep(ns int64) {
	span := unix.NsecToTimespec(ns)
	if s.ownsProcessor {
		_, _, _ = unix.RawSyscall(unix.SYS_NANOSLEEP, uintptr(unsafe.Pointer(&span)), 0, 0)
	} else {
		_ = unix.Nanosleep(&span, nil)
	}
}
