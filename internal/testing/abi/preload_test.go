//go:build abi

package abi

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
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

// prototypes returns the parameters of every version of every function, by its name with no suffix.
func prototypes(t *testing.T) map[string][][]string {
	all := map[string][][]string{}
	header := readText(t, fetched(t, includeDirs[native.CUDA]+"/cudaTypedefs.h"))
	for _, m := range regexp.MustCompile(`\*PFN_(cu[A-Za-z0-9]+)_v\d+\w*\) ?\((.*)\)`).FindAllStringSubmatch(header, -1) {
		all[m[1]] = append(all[m[1]], strings.Split(m[2], ","))
	}
	require.Greater(t, len(all), 400)
	return all
}

func TestEveryFunctionFitsTheHooksOneType(t *testing.T) {
	for name, versions := range prototypes(t) {
		for _, parameters := range versions {
			words, floats := 0, 0
			for _, p := range parameters {
				switch p = strings.TrimSpace(p); {
				case strings.Contains(p, "*"):
					words++
				case strings.HasPrefix(p, "float "), strings.HasPrefix(p, "double "):
					floats++
				case strings.HasPrefix(p, "CUipc"): // 64 bytes, on the stack, past the six registers
					words = max(words, 6) + 8
				default:
					words++
				}
			}
			assert.True(t, words <= 16 && floats <= 4, "%s%v", name, parameters)
		}
	}
}

func TestThePreloadsTableIsTheDrivers(t *testing.T) {
	all, exported := prototypes(t), exportedFunctions(t, fetched(t, cuda13))
	rows := regexp.MustCompile(`\{"(cu\w+)(\*?)", (\w+), (\w+), (\w+)\}`).FindAllStringSubmatch(readText(t, "../../../preload/src/table.h"), -1)
	require.Greater(t, len(rows), 60)
	for _, row := range rows {
		symbol, isPrefix, kind := row[1], row[2] != "", row[3]
		at, err := strconv.Atoi(row[4])
		matched := false
		for name := range exported {
			if name != symbol && (!isPrefix || !strings.HasPrefix(name, symbol)) {
				continue
			}
			if matched = true; err != nil {
				continue
			}
			want := `^ ?CU(stream|event|context) `
			switch kind {
			case "FLAGS":
				want = `^ ?(unsigned int \*?flags|CUdevice\w* dev)`
			case "STATUS": // the one that is on the stack
				want = `^ ?size_t \*numDependencies_out`
			}
			base, _, _ := strings.Cut(name, "_")
			fits := false
			for _, parameters := range all[base] {
				fits = fits || at < len(parameters) && regexp.MustCompile(want).MatchString(parameters[at])
			}
			assert.True(t, fits, "argument %d of %s: %v", at, name, all[base])
		}
		assert.True(t, matched, symbol)
	}
	ownCalls := regexp.MustCompile(`X\((cu\w+),`).FindAllStringSubmatch(readText(t, "../../../preload/src/driver.h"), -1)
	require.NotEmpty(t, ownCalls)
	for _, m := range ownCalls {
		assert.True(t, exported[m[1]], m[1])
	}
}

// NVIDIA's own driver loads with no GPU, and answers lookups.
func TestRealDriversGiveTheHooksByEveryWay(t *testing.T) {
	dir := t.TempDir()
	run := func(env []string, command ...string) string {
		cmd := exec.Command(command[0], command[1:]...)
		cmd.Env = append(os.Environ(), env...)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return string(out)
	}
	run(nil, "make", "-C", "../../..", "preload", "LIB_OUT="+dir)
	run(nil, "gcc", "-Wall", "-Wextra", "-Werror", "-o", dir+"/lookups", "testdata/lookups.c", "-ldl")
	for _, release := range []string{"driver575", "driver590"} {
		drivers, _ := filepath.Glob(fetched(t, release) + "/cuda-compat/libcuda.so.5*")
		require.Len(t, drivers, 1)
		command := []string{dir + "/lookups", drivers[0], "cuStreamSynchronize", "cuCtxSynchronize", "cuLaunchKernelEx", "cuMemcpyDtoHAsync", "cuCtxCreate"}
		assert.NotContains(t, run(nil, command...), "libgpuring")
		hooked := run([]string{"LD_PRELOAD=" + dir + "/libgpuring-preload.so", "GPURING_DEBUG=1"}, command...)
		assert.Contains(t, hooked, "it imports sched_yield")
		assert.Equal(t, 5*3, strings.Count(hooked, "/libgpuring-preload.so\n"), hooked)
	}
}
