package model

import (
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestTheKernelAgreesWithNext(t *testing.T) {
	kind := rig.Sim
	if rig.Kinds()[0] == rig.CUDA { // the stand-ins cannot run PTX
		kind = rig.CUDA
	}
	r := rig.New(t, kind, rig.Config{})
	kernel, err := Load(r.Device)
	require.NoError(t, err)
	in, _ := r.Words(MaxRows)
	previous, _ := r.Words(MaxRows / 2)
	out, _ := r.Words(MaxRows / 2)
	for i := range MaxRows {
		binary.NativeEndian.PutUint32(previous.Bytes()[4*(MaxRows-1-i):], uint32(i)<<22)
		[]Input{Begin(uint32(i) << 22), Continue(MaxRows - 1 - i)}[i%2].Put(in.Bytes(), i)
	}

	const rows = MaxRows - 1
	s, began := r.Stream(), time.Now()
	require.NoError(t, s.Launch(kernel, gpu.Shape{Block: [3]int{rows}}, in.Addr(), previous.Addr(), out.Addr(), 1_000_000, 2_000))
	require.NoError(t, s.Sync(rig.Context(t)))
	assert.GreaterOrEqual(t, time.Since(began), 3*time.Millisecond)
	for i := range rows {
		require.Equal(t, Next(uint32(i)<<22), binary.NativeEndian.Uint32(out.Bytes()[4*i:]), "row %d", i)
	}
	assert.Zero(t, binary.NativeEndian.Uint32(out.Bytes()[4*rows:]))
}

func TestThePTXAssembles(t *testing.T) {
	assemblers, err := filepath.Glob("../../../../build/abi/*/bin/ptxas")
	require.NoError(t, err)
	if installed, err := exec.LookPath("ptxas"); err == nil {
		assemblers = append(assemblers, installed)
	}
	if len(assemblers) == 0 {
		t.Skip("there is no ptxas: `make abi` fetches one")
	}
	source := filepath.Join(t.TempDir(), "step.ptx")
	require.NoError(t, os.WriteFile(source, ptx, 0o600))
	for _, ptxas := range assemblers {
		said, err := exec.Command(ptxas, "--warning-as-error", "-arch", "sm_90", "-o", source+".cubin", source).CombinedOutput()
		assert.NoError(t, err, "%s: %s", ptxas, said)
	}
}
