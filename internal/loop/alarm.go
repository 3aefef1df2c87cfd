package loop

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/sys"
)

// Lateness is what the process has learnt of this host's timers.
var Lateness predict.Lateness

// Alarm is the way one thread sleeps and others wake it. However many ring it,
// one sleep costs at most one write to the eventfd.
type Alarm struct {
	Waker *sys.Waker
	until atomic.Int64 // the end of the current sleep; 0 while awake or once rung

	// The sleeper's.
	yieldedAt       int64
	workedAt, cycle int64 // when Worked was last called, and how long before that
	worked          bool  // since the last sleep
	alone           bool  // the scheduler has one processor
	Crowded         bool  // sleepers are so many that they could hold every processor

	// Twice the time slept. While asleep it is odd, and less the time of falling asleep.
	slept atomic.Int64

	Wakeups atomic.Uint64
	Asleep  atomic.Int64
}

// RingBy makes sure that the sleeper is awake at that time. The caller has
// already put its work where the sleeper's next function sees it.
func (a *Alarm) RingBy(at int64) {
	for {
		until := a.until.Load()
		if at >= until {
			return
		}
		if a.until.CompareAndSwap(until, 0) {
			a.Waker.Wake()
			return
		}
	}
}

// The runtime's monitor takes the processor from a goroutine that has not been
// through the scheduler for 10 ms, asleep in a system call or not, and then
// polls at 20 µs for a while. That costs several times the CPU of our sleeps.
// Giving the processor away at every sleep wakes the monitor too. So a sleeper
// keeps it, and yields in good time, where that delays nothing: in a long
// sleep, or in the first one after a launch.
const (
	timeSlice  = int64(9 * time.Millisecond)
	yieldHides = int64(300 * time.Microsecond)
)

// Turnover is the mean time between the wake-ups of other threads that a sleeper
// causes: in each time slice, the monitor's, and a spare thread's as it yields,
// which spins for as long again.
const Turnover = timeSlice / 3

// Yield lets other goroutines run on this thread.
func (a *Alarm) Yield(now int64) {
	runtime.Gosched()
	a.yieldedAt = now
}

// Worked notes that the sleeper has just done a user's work, and so is likely to
// be as far from the next completion as it gets.
func (a *Alarm) Worked(now int64) {
	if !a.worked {
		a.worked, a.workedAt, a.cycle = true, now, now-a.workedAt
	}
}

// yieldDue reports whether to yield before a sleep of that length.
func (a *Alarm) yieldDue(now, length int64) bool {
	held, worked := now-a.yieldedAt, a.worked
	a.worked = false
	return held >= timeSlice ||
		length >= yieldHides && held+2*length >= timeSlice ||
		worked && length >= yieldHides/4 && held+a.cycle >= timeSlice
}

// Slept returns how long the thread has slept by now, the current sleep included.
func (a *Alarm) Slept(now int64) int64 {
	slept := a.slept.Load()
	return slept>>1 + slept&1*now
}

// Set has RingBy write the eventfd for any time before until. It reports whether the
// sleeper may sleep: next, which is read afterwards, must be no earlier.
func (a *Alarm) Set(until int64, next func() int64) bool {
	a.until.Store(until)
	return next() >= until
}

// Sleep calls sleep so that it ends by until, unless next, which is read once
// RingBy would ring, is earlier. A negative length means no end.
func (a *Alarm) Sleep(now, until int64, next func() int64, sleep func(ns int64, handoff bool)) {
	handoff := until-now >= timeSlice || a.Crowded
	if !handoff && a.yieldDue(now, until-now) {
		if a.alone = runtime.GOMAXPROCS(0) == 1; a.alone {
			a.yieldedAt = now
		} else {
			a.Yield(now)
			now = sys.Now()
		}
	}
	until = now + predict.Nap(until-now)
	if ns := until - now; ns > 0 && a.Set(until, next) {
		a.slept.Add(1 - 2*now)
		if until == sys.Never {
			ns = -1
		}
		var cpu int64
		if predict.WantsCPU(a.Wakeups.Load()) && !handoff && !a.alone { // else it may wake on another thread
			cpu = sys.ThreadCPU()
		}
		sleep(ns, handoff || a.alone)
		woke := sys.Now()
		if woke >= until {
			if Lateness.Observe(ns, woke-until); cpu > 0 {
				Lateness.ObserveCPU(sys.ThreadCPU() - cpu)
			}
		}
		a.Wakeups.Add(1)
		a.Asleep.Add(woke - now)
		a.slept.Add(2*woke - 1)
	}
	a.until.Store(0)
}
