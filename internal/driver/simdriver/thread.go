package simdriver

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/sys"
)

// A long sleep ends late by tens of microseconds and a short one by a few, so
// the thread wakes this much early and sleeps again.
const lastNap = int64(150 * time.Microsecond)

// thread is the state of whatever serves the device when nobody looks.
type thread struct {
	alarm      int64 // it will look by then without being told
	waker      *sys.Waker
	gone       chan struct{}
	inFunction bool
	cpuClock   int32 // of the running thread, or 0
	cpu        time.Duration
}

// nextDue returns when the device next has something to do by itself.
func (d *Driver) nextDue() int64 {
	switch {
	case len(d.ready) > 0:
		return 0
	case len(d.watched) > 0:
		return d.watched[0].due.Load()
	}
	return sys.Never
}

// unlock releases d.mu, and sees to it that what became due will be served.
func (d *Driver) unlock() {
	due := d.nextDue()
	if due >= d.alarm {
		d.mu.Unlock()
		return
	}
	d.alarm = due
	if d.virtual != nil {
		d.mu.Unlock()
		d.virtual.At(max(due, d.now()), d.tick)
		return
	}
	waker := d.waker
	if waker == nil {
		d.startThread()
	}
	d.mu.Unlock()
	if waker != nil {
		waker.Wake()
	}
}

func (d *Driver) startThread() {
	waker, err := sys.NewWaker()
	if err != nil {
		d.stop(failure{status: launchFailed, cause: fmt.Sprintf("as its thread cannot start (%v)", err)})
		return
	}
	d.waker, d.gone = waker, make(chan struct{})
	go d.serve()
}

// tick is the virtual clock's callback.
func (d *Driver) tick() {
	d.mu.Lock()
	defer d.unlock()
	if d.alarm <= d.now() {
		d.alarm = sys.Never
	}
	d.work()
}

// serve is the device's goroutine. It never unlocks its thread, which therefore
// ends with it and takes the changed timer slack along.
func (d *Driver) serve() {
	runtime.LockOSThread()
	sys.SetTimerSlack(1)
	clock := int32(^unix.Gettid()<<3 | 6) // the kernel's name for one thread's CPU clock

	d.mu.Lock()
	d.cpuClock, d.cpu = clock, -readClock(clock)
	defer func() {
		d.cpuClock, d.cpu = 0, d.cpu+readClock(clock)
		d.waker.Close()
		d.mu.Unlock()
		close(d.gone)
	}()
	for {
		d.alarm = 0
		d.work()
		if d.failure.Load() != nil {
			return
		}
		due := d.nextDue()
		d.alarm = due
		d.mu.Unlock()
		switch left := due - sys.Now(); {
		case due == sys.Never:
			d.waker.Sleep(-1, true)
		case left > 2*lastNap:
			d.waker.Sleep(left-lastNap, true)
		case left > 0:
			d.waker.Sleep(left, true)
		}
		d.mu.Lock()
	}
}

// work does all that is due.
func (d *Driver) work() {
	for d.advance(d.now()); len(d.ready) > 0; d.advance(d.now()) {
		s := d.ready[0]
		d.ready = d.ready[:copy(d.ready, d.ready[1:])]
		d.call(s)
	}
}

// call runs the Go function at the head of s, with d.mu released meanwhile.
func (d *Driver) call(s *stream) {
	var lasts time.Duration
	returned, ref := false, s.head.ref
	d.inFunction = true
	if d.copyTime > 0 && s.head.kind == opKernel {
		runtime.LockOSThread() // so that Memory can tell the kernel from other callers
		defer runtime.UnlockOSThread()
		d.kernelOf, d.kernelOn = s, unix.Gettid()
	}
	d.mu.Unlock()
	defer func() {
		status, cause := launchFailed, "as a function on a stream called runtime.Goexit"
		if r := recover(); r != nil {
			cause = fmt.Sprintf("as a function on a stream panicked (%v)", r)
			if err, ok := r.(error); ok && errors.As(err, new(badRange)) {
				status = illegalAddress
			}
		}
		d.mu.Lock()
		d.inFunction = false
		d.holdWrites(s)
		if !returned {
			d.stop(failure{status: status, cause: cause})
		} else if d.failure.Load() == nil {
			d.schedule(s, max(sys.Add(s.start, lasts), d.now()))
		}
	}()
	if l, ok := ref.(*launch); ok {
		lasts = l.kernel.fn(l.grid, l.block, l.args[:l.numArgs])
	} else {
		ref.(func())()
	}
	returned = true
}

// CPU returns the processor time that the device's own thread has used, the Go
// functions that it ran included.
func (d *Driver) CPU() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cpuClock == 0 {
		return d.cpu
	}
	return d.cpu + readClock(d.cpuClock)
}

func readClock(id int32) time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(id, &t) // where threads have no clocks, they read as 0
	return time.Duration(t.Nano())
}
