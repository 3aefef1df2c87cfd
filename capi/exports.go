//go:build cgo

// Command capi is libgpuring, the C library. gpuring.h is its interface, and
// capi.mk builds it.
//
// entry.c holds the public functions, and each calls its namesake in this file or
// in reports.go, on the caller's own thread. Only these two know C's types.
package main

/*
#cgo CFLAGS: -O2 -std=gnu11 -Wall -Wextra -Werror -Wno-unused-parameter
#include "process.h"

extern char **environ;
*/
import "C"

import (
	"os"
	"strings"
	"time"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/errs"
)

func main() {}

// guard runs the body of a call, and turns its error or panic into a code and
// the thread's message.
func guard(body func() error) C.int {
	err := withSignalRoom(body)
	if err == nil {
		return C.GPURING_OK
	}
	text := message(err)
	return C.gr_fail(C.int(gpuring.CodeOf(err)), (*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)))
}

// on is guard for a call on what a handle names.
func on[T object](handle C.uint64_t, body func(T) error) C.int {
	return guard(func() error {
		o, err := find[T](uint64(handle))
		if err != nil {
			return err
		}
		return body(o)
	})
}

// fill stores what get returns in out, and calls get only if there is an out.
func fill[T ~uint64 | ~uintptr](out *T, get func() (uint64, error)) error {
	if out == nil {
		return errNoResult
	}
	value, err := get()
	*out = T(value)
	return err
}

var errNoResult = errs.New(gpuring.ErrInvalid, "the pointer for the result is NULL")

//export grOpen
func grOpen(o *C.gpuring_options, out *C.gpuring_device) C.int {
	return guard(func() error {
		if unknown := o.flags &^ (C.GPURING_STRICT | C.GPURING_QUIET); unknown != 0 {
			return errs.New(gpuring.ErrUnsupported, "this library is too old to know the flags %#x", uint32(unknown))
		}
		return fill(out, func() (uint64, error) {
			followEnvironment()
			return open(settings{
				driver: C.GoString(o.driver), backend: C.GoString(o.backend), plan: C.GoString(o.plan), ordinal: int(o.ordinal),
				strict: o.flags&C.GPURING_STRICT != 0, quiet: o.flags&C.GPURING_QUIET != 0,
				options: gpu.Options{
					Seats: int(o.seats), EngineStreams: int(o.engine_streams), MaxMarks: int(o.max_marks),
					StallAfter: time.Duration(o.stall_after_ns), StallLimit: time.Duration(o.stall_limit_ns),
				},
			})
		})
	})
}

// followEnvironment brings Go's copy of the variables that we read up to date. That
// copy dates from the process's start, and hosts set these in their own code.
func followEnvironment() {
	ours := func(entry string) bool {
		return strings.HasPrefix(entry, "GPURING_") || strings.HasPrefix(entry, "CUDA_") || strings.HasPrefix(entry, "GPU_")
	}
	current := map[string]string{}
	for p := C.environ; p != nil && *p != nil; p = (**C.char)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) {
		if name, value, _ := strings.Cut(C.GoString(*p), "="); ours(name) {
			current[name] = value
		}
	}
	// These also reach C's environment, where they change nothing.
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); ours(name) {
			if _, set := current[name]; !set {
				_ = os.Unsetenv(name)
			}
		}
	}
	for name, value := range current {
		if os.Getenv(name) != value {
			_ = os.Setenv(name, value)
		}
	}
}

func hookExit() { C.gr_close_at_exit() }

//export grStart
func grStart() { start() }

//export grPrepareThread
func grPrepareThread() { guard(prepareThread) }

//export grExit
func grExit() C.int { return guard(closeAtExit) }

//export grCurrentDevice
func grCurrentDevice(driver *C.char, out *C.int32_t) C.int {
	return guard(func() error {
		if out == nil {
			return errNoResult
		}
		ordinal, err := current(C.GoString(driver))
		*out = C.int32_t(ordinal)
		return err
	})
}

//export grClose
func grClose(h C.gpuring_device) C.int { return on(h, (*device).close) }

//export grPoison
func grPoison(h C.gpuring_device, cause *C.char) C.int {
	return on(h, func(d *device) error {
		d.poison(C.GoString(cause))
		return nil
	})
}

//export grHealth
func grHealth(h C.gpuring_device) C.int {
	return on(h, func(d *device) error { return d.Health().Err })
}

//export grPoint
func grPoint(h C.gpuring_device, name, plan *C.char, out *C.gpuring_point) C.int {
	return on(h, func(d *device) error {
		if name == nil {
			return errs.New(gpuring.ErrInvalid, "the point's name is NULL")
		}
		return fill(out, func() (uint64, error) { return d.point(C.GoString(name), C.GoString(plan)) })
	})
}

//export grAdopt
func grAdopt(h C.gpuring_device, raw C.uintptr_t, out *C.gpuring_stream) C.int {
	return on(h, func(d *device) error {
		return fill(out, func() (uint64, error) { return d.keep(d.Adopt(uintptr(raw))) })
	})
}

//export grAdoptEvent
func grAdoptEvent(h C.gpuring_device, raw C.uintptr_t, out *C.gpuring_stream) C.int {
	return on(h, func(d *device) error {
		return fill(out, func() (uint64, error) { return d.keep(d.AdoptEvent(uintptr(raw))) })
	})
}

//export grAdoptAll
func grAdoptAll(h C.gpuring_device, out *C.gpuring_stream) C.int {
	return on(h, func(d *device) error {
		return fill(out, func() (uint64, error) { return d.keep(d.AllStreams()) })
	})
}

//export grStreamNew
func grStreamNew(h C.gpuring_device, out *C.gpuring_stream) C.int {
	return on(h, func(d *device) error {
		return fill(out, func() (uint64, error) { return d.keep(d.NewStream()) })
	})
}

//export grStreamNative
func grStreamNative(h C.gpuring_stream, out *C.uintptr_t) C.int {
	return on(h, func(s *stream) error {
		return fill(out, func() (uint64, error) { return uint64(s.Handle()), nil })
	})
}

//export grStreamCancel
func grStreamCancel(h C.gpuring_stream) C.int { return on(h, (*stream).cancel) }

//export grStreamKeep
func grStreamKeep(h C.gpuring_stream, kept C.int, inUse *C.int) C.int {
	return on(h, func(s *stream) error {
		if core.Track(s.Stream).Keep(kept != 0) && inUse != nil {
			*inUse = 1
		}
		return nil
	})
}

//export grStreamClose
func grStreamClose(h C.gpuring_stream) C.int { return on(h, (*stream).close) }

//export grExpect
func grExpect(h C.gpuring_stream, length C.int64_t) C.int {
	return on(h, func(s *stream) error { return s.setExpected(time.Duration(length)) })
}

//export grSync
func grSync(h C.gpuring_stream, point C.gpuring_point, rows, timeout C.int64_t, out *C.gpuring_mark) C.int {
	return on(h, func(s *stream) error {
		return s.sync(uint64(point), int(rows), time.Duration(timeout), false, (*mark)(unsafe.Pointer(out)))
	})
}

//export grSyncSlice
func grSyncSlice(h C.gpuring_stream, point C.gpuring_point, rows, slice C.int64_t, out *C.gpuring_mark) C.int {
	return on(h, func(s *stream) error {
		return s.sync(uint64(point), int(rows), time.Duration(slice), true, (*mark)(unsafe.Pointer(out)))
	})
}

//export grRecord
func grRecord(h C.gpuring_stream, point C.gpuring_point, rows C.int64_t, out *C.gpuring_mark) C.int {
	return on(h, func(s *stream) error { return s.record(false, uint64(point), int(rows), (*mark)(unsafe.Pointer(out))) })
}

//export grRecordAsync
func grRecordAsync(h C.gpuring_stream, point C.gpuring_point, rows C.int64_t, out *C.gpuring_mark) C.int {
	return on(h, func(s *stream) error { return s.record(true, uint64(point), int(rows), (*mark)(unsafe.Pointer(out))) })
}

//export grWait
func grWait(m C.gpuring_mark, timeout C.int64_t) C.int {
	return on(m.stream, func(s *stream) error { return s.wait(uint64(m.sequence), time.Duration(timeout)) })
}

//export grPoll
func grPoll(m C.gpuring_mark, ended *C.int) C.int {
	return on(m.stream, func(s *stream) error {
		if ended == nil {
			return errNoResult
		}
		t, err := s.track(uint64(m.sequence))
		if err != nil {
			return err
		}
		done, err := t.Poll(uint64(m.sequence))
		if done {
			*ended = 1
		}
		return err
	})
}

//export grQueueNew
func grQueueNew(capacity C.uint32_t, out *C.gpuring_queue, fd *C.int) C.int {
	return guard(func() error {
		switch {
		case out == nil || fd == nil:
			return errNoResult
		case capacity > C.GPURING_MAX_CAPACITY:
			return errs.New(gpuring.ErrInvalid, "a queue's capacity is %d, and the most is %d", capacity, C.GPURING_MAX_CAPACITY)
		case capacity == 0:
			capacity = C.GPURING_DEFAULT_CAPACITY
		}
		q, err := newQueue(int(capacity))
		if err == nil {
			*out, *fd = C.gpuring_queue(q.handle), C.int(q.waker.FD())
		}
		return err
	})
}

//export grWatch
func grWatch(h C.gpuring_queue, m C.gpuring_mark, token C.uint64_t) C.int {
	return on(h, func(q *queue) error { return q.watch(mark{uint64(m.stream), uint64(m.sequence)}, uint64(token)) })
}

//export grCancel
func grCancel(h C.gpuring_queue, token C.uint64_t) C.int {
	return on(h, func(q *queue) error { return q.cancel(uint64(token)) })
}

//export grDrain
func grDrain(h C.gpuring_queue, out *C.gpuring_completion, room C.size_t, count *C.size_t) C.int {
	return on(h, func(q *queue) error {
		if room == 0 || out == nil {
			return errs.New(gpuring.ErrInvalid, "there is no room for a completion")
		}
		return fill(count, func() (uint64, error) {
			n, err := q.drain(unsafe.Slice((*completion)(unsafe.Pointer(out)), min(room, C.GPURING_MAX_CAPACITY)))
			return uint64(n), err
		})
	})
}

//export grQueueClose
func grQueueClose(h C.gpuring_queue) C.int { return on(h, (*queue).close) }

//export grSimWork
func grSimWork(h C.gpuring_stream, duration C.int64_t) C.int {
	return on(h, func(s *stream) error { return sim.Work(s.Stream, time.Duration(duration)) })
}

//export grSimFault
func grSimFault(h C.gpuring_device) C.int {
	return on(h, func(d *device) error { return sim.Fault(d.Device) })
}
