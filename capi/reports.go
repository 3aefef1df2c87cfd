//go:build cgo

package main

// #include "gpuring.h"
import "C"

import (
	"math"
	"unicode/utf8"
	"unsafe"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/reactor"
)

// setText copies as many whole characters as fit into a zeroed array.
func setText(to []C.char, text string) {
	n := min(len(text), len(to)-1)
	for n > 0 && n < len(text) && !utf8.RuneStart(text[n]) {
		n--
	}
	for i := range n {
		to[i] = C.char(text[i])
	}
}

//export grInfo
func grInfo(h C.gpuring_device, out *C.gpuring_info) C.int {
	return on(h, func(d *device) error {
		info := d.Info()
		out.ordinal, out.hardware_queues, out.max_marks = C.int32_t(info.Ordinal), C.int32_t(info.Queues), C.int32_t(d.maxMarks)
		setText(out.driver[:], info.Driver)
		setText(out.driver_version[:], info.Version)
		setText(out.backend[:], d.Reactor().Backend())
		setText(out.name[:], info.Name)
		setText(out.id[:], info.ID)
		if why := d.Reactor().Fallback(); why != nil {
			setText(out.fallback[:], why.Error())
		}
		return nil
	})
}

func setHistogram(to *C.gpuring_histogram, h *reactor.Histogram) {
	*(*[C.GPURING_BUCKETS]uint64)(unsafe.Pointer(&to.counts)) = h.Counts // compiles only while the lengths agree
	to.sum_ns = C.uint64_t(h.Sum)
}

//export grStats
func grStats(h C.gpuring_device, out *C.gpuring_stats) C.int {
	return on(h, func(d *device) error {
		s, r := d.Stats(), d.Reactor().Stats()
		if s.Lost {
			out.lost = 1
		}
		out.streams = C.uint64_t(s.Streams)
		out.pending_marks = C.uint64_t(s.PendingMarks)
		out.pending_waits = C.uint64_t(s.PendingWaits)
		out.oldest_wait_ns = C.uint64_t(s.OldestWait)
		out.served_by_callers = C.uint64_t(s.ServedByCallers)
		out.served_by_loop = C.uint64_t(s.ServedByLoop)
		out.cancelled = C.uint64_t(s.Cancelled)
		out.failed = C.uint64_t(s.Failed)
		out.stalls = C.uint64_t(s.Stalls)
		out.wakeups = C.uint64_t(s.Wakeups + r.Wakeups)
		out.caller_asleep_ns = C.uint64_t(s.Asleep)
		out.loop_asleep_ns = C.uint64_t(r.Asleep)
		out.loop_spinning_ns = C.uint64_t(r.Spinning)
		setHistogram(&out.wait_time, &s.WaitTime)
		setHistogram(&out.loop_lag, &r.Lag)
		return nil
	})
}

// grPointStats fills an array whose elements have the caller's size.
//
//export grPointStats
func grPointStats(h C.gpuring_device, out unsafe.Pointer, size, room C.size_t, count *C.size_t) C.int {
	return on(h, func(d *device) error {
		return fill(count, func() (uint64, error) {
			points := d.PointStats()
			for i := range min(C.size_t(len(points)), room) {
				known := pointStats(&points[i])
				known.size = C.uint32_t(min(size, C.sizeof_gpuring_point_stats))
				copy(unsafe.Slice((*byte)(unsafe.Add(out, i*size)), size), unsafe.Slice((*byte)(unsafe.Pointer(&known)), known.size))
			}
			return uint64(len(points)), nil
		})
	})
}

func pointStats(p *gpu.PointStats) (out C.gpuring_point_stats) {
	setText(out.name[:], p.Name)
	out.waits, out.cpu_ns = C.uint64_t(p.Waits), C.uint64_t(p.CPU)
	out.surprises, out.late_wakeups = C.uint64_t(p.Surprises), C.uint64_t(p.LateWakeups)
	out.busy_loops, out.bells = C.uint64_t(p.BusyLoops), C.uint64_t(p.Bells)
	out.lateness_sum_ns = C.uint64_t(p.Lateness.Sum)
	*(*[C.GPURING_LATENESS_BUCKETS]uint64)(unsafe.Pointer(&out.lateness_counts)) = p.Lateness.Counts
	out.lateness_bounds_ns[C.GPURING_LATENESS_BUCKETS-1] = math.MaxUint64
	for i, bound := range gpu.LatenessBounds() {
		out.lateness_bounds_ns[i] = C.uint64_t(bound)
	}
	return out
}
