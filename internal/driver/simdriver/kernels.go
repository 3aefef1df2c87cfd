package simdriver

import (
	"encoding/binary"
	"time"

	"github.com/gpuring/gpuring/internal/driver/kernels"
)

// A gate looks at its word after a sixteenth of its age, within these bounds.
const (
	minGateLook = int64(10 * time.Microsecond)
	maxGateLook = int64(500 * time.Microsecond)
)

// busyKernel has no step: Launch turns it into an operation of its own.
var busyKernel = &kernel{name: kernels.Busy, numArgs: 3}

var testKernels = []*kernel{
	busyKernel,
	{name: kernels.Gate, numArgs: 2, step: gate},
	{name: kernels.Fault, numArgs: 1, step: fault},
	{name: kernels.Count, numArgs: 4, step: count},
	{name: kernels.Reduce, numArgs: 4, step: reduce},
	{name: kernels.Blend, numArgs: 4, step: elementwise(func(in, _ uint32) (uint32, uint32) {
		return in*3 + 1, (in*3 + 1) ^ in
	})},
	{name: kernels.Leaky, numArgs: 4, step: elementwise(func(in, scratch uint32) (uint32, uint32) {
		return scratch, in + scratch
	})},
}

func (d *Driver) store(addr, value uint64) {
	if mem := d.touch(addr, 1, 8); mem != nil {
		word(mem).Store(value)
	}
}

func (d *Driver) finishBusy(out, seed uint64) { d.store(out, kernels.Mix(seed)) }

// gate ends when it sees the word, not when its look was due: the word may have
// been set in between, and later work must not start before that.
func gate(d *Driver, s *stream, args *arguments, now int64) (int64, bool) {
	mem, limit := d.touch(args[0], 1, 8), after(s.start, args[1])
	if mem == nil || now >= limit || word(mem).Load() != 0 {
		return min(now, limit), true
	}
	return min(now+min(max((now-s.start)/16, minGateLook), maxGateLook), limit), false
}

func fault(d *Driver, s *stream, args *arguments, _ int64) (int64, bool) {
	if s.steps > 1 {
		d.store(8, 0)
	}
	return after(s.start, args[0]), s.steps > 1
}

func count(d *Driver, s *stream, args *arguments, _ int64) (int64, bool) {
	slots, counter, n, gap := args[0], args[1], args[2], args[3]
	stored := s.steps - 1
	if stored > 0 {
		d.store(slots+8*(stored-1), kernels.Mix(stored-1))
		d.store(counter, stored)
	}
	if stored == n {
		return s.due.Load(), true
	}
	return after(s.due.Load(), gap), false
}

func reduce(d *Driver, s *stream, args *arguments, _ int64) (int64, bool) {
	in := d.touch(args[0], args[1], 4)
	if out := d.touch(args[3], 1, 4); out != nil {
		sum := binary.NativeEndian.Uint32(out)
		for i := 0; i < len(in); i += 4 {
			sum += binary.NativeEndian.Uint32(in[i:]) + uint32(args[2])
		}
		binary.NativeEndian.PutUint32(out, sum)
	}
	return s.start, true
}

// elementwise makes a kernel of (in, scratch, out, n).
func elementwise(fn func(in, scratch uint32) (newScratch, out uint32)) func(*Driver, *stream, *arguments, int64) (int64, bool) {
	return func(d *Driver, s *stream, args *arguments, _ int64) (int64, bool) {
		n := args[3]
		in, scratch, out := d.touch(args[0], n, 4), d.touch(args[1], n, 4), d.touch(args[2], n, 4)
		for i := 0; i < len(out); i += 4 { // out is empty after any fault
			old := binary.NativeEndian.Uint32(scratch[i:])
			changed, result := fn(binary.NativeEndian.Uint32(in[i:]), old)
			if changed != old {
				binary.NativeEndian.PutUint32(scratch[i:], changed)
			}
			binary.NativeEndian.PutUint32(out[i:], result)
		}
		return s.start, true
	}
}
