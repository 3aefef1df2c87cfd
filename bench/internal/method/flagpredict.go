package method

import (
	"sync/atomic"
	"unsafe"

	"github.com/gpuring/gpuring/bench/internal/load"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/sys/hwpark"
	"github.com/gpuring/gpuring/plan"
)

// flagPredict runs gpu-async-reactor's plan with its defaults, inline on a
// locked thread with no timer slack: one sleep to the predicted end less a
// margin, then a spin on a word that the stream writes.
type flagPredict struct {
	exactThread
	s        *rawStream
	band     plan.Band
	estimate predict.Estimate
	word     *uint64
	addr     uint64
	last     uint64
	values   [load.MaxDepth]uint64
}

func newFlagPredict(s *rawStream) (waiter, error) {
	w := &flagPredict{s: s}
	_, w.band = plan.MustParse("flag+predict").Band(0)
	if s.Info().Words { // without them the plan queries the event
		mem, addr, err := s.driver.AllocHost(64)
		if err != nil {
			return nil, err
		}
		s.later(func() error { return s.driver.FreeHost(mem) })
		// The last store may follow the event that ended the last wait.
		s.later(func() error { return s.driver.SyncStream(s.handle) })
		w.word, w.addr = (*uint64)(unsafe.Pointer(&mem[0])), addr
	}
	return w, s.makeEvents(driver.PlainEvent)
}

func (w *flagPredict) mark(slot int) error {
	w.last++
	w.values[slot] = w.last
	return w.s.driver.Record(w.s.handle, w.s.events[slot], w.addr, w.last)
}

func (w *flagPredict) arrived(slot int) bool {
	return w.word != nil && atomic.LoadUint64(w.word) >= w.values[slot]
}

func (w *flagPredict) wait(slot int) error {
	var wait predict.Wait
	now := sys.Now()
	wait.Begin(now, predict.Work{Start: now}, &w.band, &w.estimate, predict.Means{Word: w.word != nil})
	for ; ; now = sys.Now() {
		if wait.Wake(now, w.arrived(slot)) {
			if done, err := w.s.driver.Query(w.s.events[slot]); done || err != nil {
				wait.Done(sys.Now(), &w.estimate)
				return err
			}
		}
		step := wait.Pending(now, predict.Conditions{MaySpin: true})
		if step.Watch {
			for !w.arrived(slot) && sys.Now() < step.At {
				hwpark.Pause()
			}
		} else if left := step.At - sys.Now(); left > 0 {
			w.s.nanosleep(left) // after a signal the next step sleeps the rest
		}
	}
}
