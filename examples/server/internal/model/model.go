// Package model stands in for a language model. Each token is a hash of the one
// before it, so a client can check all that it is sent.
package model

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"time"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
)

//go:embed step.ptx
var ptx []byte

// Limits of one request and one step.
const (
	MaxTokens = 4096
	MaxRows   = 1024 // the threads of a block
)

// Start returns the token that stands for a prompt.
func Start(prompt string) uint32 {
	h := fnv.New32a()
	h.Write([]byte(prompt))
	return h.Sum32()
}

// Next returns the token that follows token.
func Next(token uint32) uint32 {
	token += 0x9e3779b9
	token = (token ^ token>>16) * 0x85ebca6b
	token = (token ^ token>>13) * 0xc2b2ae35
	return token ^ token>>16
}

// Load returns the kernel step(in, out, baseNs, rowNs), for a CUDA or simulated
// device. Launched as one block with a thread a row, it sets out[i] to
// Next(in[i]), and lasts baseNs + rows*rowNs.
func Load(dev *gpu.Device) (*gpu.Kernel, error) {
	if dev.Info().Driver == "sim" {
		return sim.NewKernel(dev, "step", func(shape gpu.Shape, args []uint64) time.Duration {
			rows := max(shape.Block[0], 1)
			in, badIn := sim.Memory(dev, args[0], 4*rows)
			out, badOut := sim.Memory(dev, args[1], 4*rows)
			if err := errors.Join(badIn, badOut); err != nil {
				panic(err) // faults the device, as an illegal address does
			}
			for i := 0; i < len(in); i += 4 {
				binary.NativeEndian.PutUint32(out[i:], Next(binary.NativeEndian.Uint32(in[i:])))
			}
			return time.Duration(args[2] + uint64(rows)*args[3])
		})
	}
	module, err := dev.LoadModule(ptx)
	if err != nil {
		return nil, err
	}
	return module.Kernel("step")
}
