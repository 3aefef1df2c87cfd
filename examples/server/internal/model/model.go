// Package model stands in for a language model. Each token is a hash of the one
// before it, so a client can check all that it is sent.
package model

import (
	_ "embed"
	"encoding/binary"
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

// Input says which token a row's step follows.
type Input struct {
	token uint32
	row   uint32 // counted from 1; if not 0, that row of the step before has the token
}

// InputSize is the bytes of an Input on the device.
const InputSize = 8

// Begin returns the input of a row that follows token.
func Begin(token uint32) Input { return Input{token: token} }

// Continue returns the input of a row that follows that row of the step before.
func Continue(row int) Input { return Input{row: uint32(row) + 1} }

// Put writes in as the input of a row.
func (in Input) Put(inputs []byte, row int) {
	binary.NativeEndian.PutUint32(inputs[InputSize*row:], in.token)
	binary.NativeEndian.PutUint32(inputs[InputSize*row+4:], in.row)
}

// Load returns the kernel step(in, previous, out, baseNs, rowNs), for a CUDA or
// simulated device. Launched as one block with a thread a row, it sets out[i] to
// Next of the token that in[i] names, and lasts baseNs + rows*rowNs. previous is
// the out of the step before.
func Load(dev *gpu.Device) (*gpu.Kernel, error) {
	if dev.Info().Driver == "sim" {
		memory := func(address uint64, size int) []byte {
			b, err := sim.Memory(dev, address, size)
			if err != nil {
				panic(err) // faults the device, as an illegal address does
			}
			return b
		}
		return sim.NewKernel(dev, "step", func(shape gpu.Shape, args []uint64) time.Duration {
			rows := max(shape.Block[0], 1)
			in, out := memory(args[0], InputSize*rows), memory(args[2], 4*rows)
			for i := range rows {
				token := in[InputSize*i:]
				if row := binary.NativeEndian.Uint32(token[4:]); row != 0 {
					token = memory(args[1]+4*uint64(row-1), 4)
				}
				binary.NativeEndian.PutUint32(out[4*i:], Next(binary.NativeEndian.Uint32(token)))
			}
			return time.Duration(args[3] + uint64(rows)*args[4])
		})
	}
	module, err := dev.LoadModule(ptx)
	if err != nil {
		return nil, err
	}
	return module.Kernel("step")
}
