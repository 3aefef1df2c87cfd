//go:build cgo

package native

import (
	"os"
	"strconv"
	"strings"
)

const (
	cudaQueues    = 8
	cudaMaxQueues = 32
	hipQueues     = 4

	// CUDA blocks an enqueue at about a thousand pending operations, and a mark
	// with its word and its kernel is three.
	fullMaxMarks = 256
)

// queues is the number of hardware queues that the vendor's own setting gives.
func (v Vendor) queues() int {
	if v == HIP {
		return envCount("GPU_MAX_HW_QUEUES", hipQueues)
	}
	return min(envCount("CUDA_DEVICE_MAX_CONNECTIONS", cudaQueues), cudaMaxQueues)
}

// envCount leaves quotes in: the variable is the vendor's, and what the driver
// cannot read it does not apply.
func envCount(name string, fallback int) int {
	if n, err := strconv.Atoi(strings.TrimSpace(os.Getenv(name))); err == nil && n > 0 {
		return n
	}
	return fallback
}

// maxMarks follows shorter launch queues, and ignores longer ones.
func (v Vendor) maxMarks() int {
	if v != CUDA {
		return fullMaxMarks
	}
	text := strings.TrimRight(unquote(os.Getenv("CUDA_SCALE_LAUNCH_QUEUES")), "xX")
	if scale, err := strconv.ParseFloat(text, 64); err == nil && scale > 0 && scale < 1 {
		return int(fullMaxMarks * max(scale, 0.25))
	}
	return fullMaxMarks
}
