// Package kernels holds the small kernels that the tests and the benchmark run.
// They behave the same on CUDA, on HIP and on the simulated device.
//
// Every parameter is a u64, and every kernel ends in bounded time. A kernel is
// launched with one thread unless its comment says otherwise.
package kernels

import (
	_ "embed"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// The kernels' names.
const (
	// Busy(ns, out, seed) runs for ns by the device's wall clock. Last, if out is
	// not 0, it stores the u64 Mix(seed) there.
	Busy = "busy"
	// Gate(word, max_ns) runs until the u64 at word is not 0, or max_ns has passed.
	Gate = "gate"
	// Fault(ns) runs for ns, then stores to an illegal address.
	Fault = "fault"
	// Count(slots, word, n, gap_ns), for each i below n, waits gap_ns, stores the
	// u64 Mix(i) in slots[i], fences, and stores i+1 in the u64 at word.
	Count = "count"
	// Reduce(in, n, add, out) adds the sum of the u32s in[i]+add to the u32 at
	// out. It takes any grid and block.
	Reduce = "reduce"
	// Blend(in, scratch, out, n) sets the u32s scratch[i] = in[i]*3+1 and out[i] =
	// scratch[i]^in[i], whatever scratch held. It takes any grid and block.
	Blend = "blend"
	// Leaky(in, scratch, out, n) sets the u32s out[i] = in[i]+scratch[i], and so
	// depends on what scratch held. It takes any grid and block.
	Leaky = "leaky"
)

// Names lists every kernel.
var Names = []string{Busy, Gate, Fault, Count, Reduce, Blend, Leaky}

//go:embed kernels.ptx
var ptx string

// Mix is the splitmix64 finaliser, which Busy and Count compute on the device.
// Mix(0) is 0.
func Mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Image returns the module to load on the driver named "cuda", "hip" or "sim".
// Any other name gives ErrInvalid. The HIP image is the file that
// GPURING_HIP_KERNELS names (ErrIO if it cannot be read), or else is compiled
// with hipcc (ErrUnsupported if that is missing or fails).
func Image(driverName string) ([]byte, error) {
	switch driverName {
	case "cuda":
		return []byte(ptx), nil
	case "hip":
		return hipImage()
	case "sim":
		return []byte("gpuring-test-kernels"), nil
	}
	return nil, errs.New(gpuring.ErrInvalid, "no test kernels for driver %q: want cuda, hip or sim", driverName)
}
