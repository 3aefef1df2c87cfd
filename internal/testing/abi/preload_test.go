//go:build abi

package abi

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver/native"
)

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestThePreloadLibrarysFormsAreTheDrivers(t *testing.T) {
	number := func(text string) int {
		n, err := strconv.Atoi(text)
		require.NoError(t, err)
		return n
	}
	header := readText(t, fetched(t, includeDirs[native.CUDA]+"/cudaTypedefs.h"))
	exported := exportedFunctions(t, fetched(t, cuda13))
	rows := regexp.MustCompile(`X\((cu.*?)\)`).FindAllStringSubmatch(readText(t, "../../../preload/src/forms.h"), -1)
	require.Greater(t, len(rows), 40)
	for _, row := range rows {
		f := strings.Split(row[1], ", ")
		name, since, until, symbol := f[0], number(f[1]), number(f[2]), f[0]+f[3]
		assert.True(t, exported[symbol], symbol)

		var parameters []string
		next := 0
		for _, m := range regexp.MustCompile(`PFN_`+name+`_v(\d+)\)\((.*)\)`).FindAllStringSubmatch(header, -1) {
			if version := number(m[1]); version == since {
				parameters = strings.Split(m[2], ", ")
			} else if version > since && (next == 0 || version < next) {
				next = version
			}
		}
		require.NotEmpty(t, parameters, "%s has no version %d", name, since)
		assert.Equal(t, next, until, "the version that replaces %s", symbol)
		assert.LessOrEqual(t, len(parameters), 11, symbol)
		assert.NotRegexp(t, `float|double|CUmemLocation`, strings.Join(parameters, ","), "%s takes more than integers", symbol)
		if len(f) == 6 {
			continue
		}
		assert.True(t, exported[symbol+f[4]], symbol+f[4])
		stream := slices.IndexFunc(parameters, func(p string) bool { return strings.HasPrefix(p, "CUstream ") })
		assert.Equal(t, stream, number(f[7]), "the stream of %s", symbol)
		if detail := number(f[8]); detail >= 0 {
			assert.Regexp(t, `^(size_t|CUstreamCaptureMode) `, parameters[detail], symbol)
		}
	}
}

// The runtime cannot start without the driver's undocumented export tables. It asks
// for its functions before that, which is where the library must get in between.
func TestTheRealRuntimeIsGivenTheHooks(t *testing.T) {
	dir, libraries := t.TempDir(), fetched(t, "cudart/targets/x86_64-linux/lib")
	run := func(preload, command string) string {
		cmd := exec.Command("sh", "-c", command)
		cmd.Env = append(os.Environ(), "D="+dir, "L="+libraries, "LD_LIBRARY_PATH="+dir+":"+libraries, "LD_PRELOAD="+preload)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	run("", `make -C ../../.. preload LIB_OUT="$D" && gcc -DDRIVER -shared -fPIC -Wl,-Bsymbolic -o "$D/libcuda.so.1" testdata/runtime.c`)
	for _, runtime := range []string{"libcudart.so.13", "libcudart_static.a"} {
		run("", `gcc -o "$D/program" testdata/runtime.c "$L/`+runtime+`"`)
		plain, hooked := run("", `"$D/program"`), run(filepath.Join(dir, "libgpuring-preload.so"), `"$D/program"`)
		assert.Equal(t, plain, strings.ReplaceAll(hooked, "libgpuring-preload.so", "libcuda.so.1"))
		assert.Contains(t, hooked, "\ncuMemAlloc 0 libcuda.so.1\n")
		assert.NotContains(t, hooked, "\ncuCtxSynchronize 0 libcuda.so.1\n")
		for _, request := range []string{
			"cuStreamSynchronize 0", "cuStreamSynchronize 2", "cuEventSynchronize 0", "cuCtxSynchronize 0", "cuLaunchKernel 2",
			"cuGraphLaunch 0", "cuMemcpyDtoHAsync 0", "cuMemcpy 2", "cuStreamBeginCapture 0", "cuDevicePrimaryCtxReset 0",
		} {
			assert.Contains(t, hooked, "\n"+request+" libgpuring-preload.so\n", runtime)
		}
	}
}
