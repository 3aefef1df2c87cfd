//go:build abi

package abi

import (
	"debug/elf"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/native"
)

const (
	cuda12 = "cuda12/targets/x86_64-linux/lib/stubs/libcuda.so"
	cuda13 = "cuda13/targets/x86_64-linux/lib/stubs/libcuda.so"
	hip5   = "hip5/usr/lib/x86_64-linux-gnu/libamdhip64.so.5"
	hip6   = "hip6/lib/libamdhip64.so.6"
)

func exportedFunctions(t *testing.T, path string) map[string]bool {
	t.Helper()
	file, err := elf.Open(path)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	symbols, err := file.DynamicSymbols()
	require.NoError(t, err)
	names := map[string]bool{}
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF && elf.ST_TYPE(s.Info) == elf.STT_FUNC && elf.ST_BIND(s.Info) != elf.STB_LOCAL {
			names[s.Name] = true
		}
	}
	return names
}

func TestTheLibrariesExportEverySymbol(t *testing.T) {
	cases := []struct {
		name, path string
		vendor     native.Vendor
		lacks      []string // newer than the library, and done without
	}{
		{"CUDA 12.0", cuda12, native.CUDA, []string{"cuCtxSetFlags", "cuCtxRecordEvent", "cuFuncLoad"}},
		{"CUDA 13.2", cuda13, native.CUDA, nil},
		{"HIP 5.2", hip5, native.HIP, []string{"hipLaunchHostFunc"}},
		{"HIP 6.3", hip6, native.HIP, nil},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			exported := exportedFunctions(t, fetched(t, c.path))
			var lacks []string
			for _, r := range ourRows(t, c.vendor) {
				if (r.kind == "needed" || r.kind == "optional") && !exported[r.name] {
					assert.Equal(t, "optional", r.kind, r.name)
					lacks = append(lacks, r.name)
				}
			}
			assert.Equal(t, c.lacks, lacks)
		})
	}
}

func TestTheRealHIPLibraryReportsNoDevice(t *testing.T) {
	if _, err := os.Stat("/dev/kfd"); err == nil {
		t.Skip("this machine has an AMD GPU driver")
	}
	_, err := native.Open(native.HIP, fetched(t, hip6), 0)
	require.ErrorIs(t, err, gpuring.ErrNoDevice)
	cause, ok := errors.AsType[*gpuring.DriverError](err)
	require.True(t, ok, err)
	assert.Contains(t, []string{"hipErrorNoDevice", "hipErrorInvalidDevice"}, cause.Name)
	t.Log(err)

	n, err := native.Count(native.HIP, fetched(t, hip6))
	require.ErrorIs(t, err, gpuring.ErrNoDevice)
	assert.Zero(t, n)
}

func TestTheToolkitsStubIsNoDriver(t *testing.T) {
	for _, stub := range []string{cuda12, cuda13} {
		_, err := native.Open(native.CUDA, fetched(t, stub), 0)
		require.ErrorIs(t, err, gpuring.ErrNoDriver)
		cause, ok := errors.AsType[*gpuring.DriverError](err)
		require.True(t, ok, err)
		assert.Equal(t, gpuring.DriverError{Call: "cuInit", Status: 34, Name: "CUDA_ERROR_STUB_LIBRARY"}, *cause)
	}
}

func TestTheOtherVendorsLibraryIsRefused(t *testing.T) {
	_, err := native.Open(native.HIP, fetched(t, cuda13), 0)
	require.ErrorIs(t, err, gpuring.ErrNoDriver)
	assert.ErrorContains(t, err, "has no hipInit")
}

func TestThePTXAssembles(t *testing.T) {
	image, err := kernels.Image("cuda")
	require.NoError(t, err)
	source := filepath.Join(t.TempDir(), "kernels.ptx")
	require.NoError(t, os.WriteFile(source, image, 0o600))

	for _, c := range []struct{ toolkit, arch string }{
		{"cuda12", "sm_52"}, {"cuda12", "sm_80"}, {"cuda13", "sm_90"}, {"cuda13", "sm_120"},
	} {
		t.Run(c.toolkit+"/"+c.arch, func(t *testing.T) {
			cubin := filepath.Join(t.TempDir(), "kernels.cubin")
			ptxas := fetched(t, c.toolkit+"/bin/ptxas")
			out, err := exec.Command(ptxas, "--warning-as-error", "-v", "-arch", c.arch, "-o", cubin, source).CombinedOutput()
			require.NoError(t, err, "%s", out)
			for _, name := range kernels.Names {
				assert.Contains(t, string(out), "entry function '"+name+"'")
			}
		})
	}
}
