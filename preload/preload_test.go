package preload_test

import (
	"debug/elf"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// scratch holds what is built once for all tests.
var scratch string

func TestMain(m *testing.M) {
	var err error
	if scratch, err = os.MkdirTemp("", "gpuring-preload-"); err != nil {
		panic(err)
	}
	status := m.Run()
	_ = os.RemoveAll(scratch)
	os.Exit(status)
}

func run(t *testing.T, env []string, command ...string) string {
	t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v\n%s", command, out)
	return string(out)
}

func needCompiler(t *testing.T) {
	t.Helper()
	if _, err := exec.LookPath("cc"); err != nil || os.Getenv("GPURING_TEST_EMULATED") != "" {
		t.Skip("needs a C compiler for this machine")
	}
}

var (
	built       sync.Map
	readSources sync.Once
)

// once runs a command that writes scratch/name, unless that was done, and returns the path.
func once(t *testing.T, name string, command func(path string) []string) string {
	t.Helper()
	needCompiler(t)
	path := filepath.Join(scratch, name)
	result, _ := built.LoadOrStore(name, sync.OnceValues(func() ([]byte, error) {
		words := command(path)
		return exec.Command(words[0], words[1:]...).CombinedOutput()
	}))
	out, err := result.(func() ([]byte, error))()
	require.NoError(t, err, "%s", out)
	return path
}

// compile runs cc once for each name. Arguments are split at spaces, and may be patterns.
func compile(t *testing.T, name, arguments string) string {
	t.Helper()
	return once(t, name, func(path string) []string {
		return []string{"sh", "-c", `cc -Wall -Wextra -Werror -o "$0" ` + arguments, path}
	})
}

const (
	librarySources = " -shared -fPIC src/*.c -lpthread"
	caseSources    = " -std=gnu11 testdata/rig.c testdata/waits.c testdata/threads.c testdata/polls.c testdata/processes.c -ldl -lpthread"
)

func library(t *testing.T) string {
	// Go's test cache knows only of the files that the test itself opens.
	readSources.Do(func() { require.NoError(t, os.CopyFS(t.TempDir(), os.DirFS("."))) })
	return once(t, "libgpuring-preload.so", func(string) []string { return []string{"make", "-C", "..", "preload", "LIB_OUT=" + scratch} })
}

func cases(t *testing.T) string { return compile(t, "cases", caseSources) }

// driver returns the variable by which a program finds a vendor's stand-in.
func driver(t *testing.T, vendor native.Vendor, without ...string) string {
	t.Helper()
	needCompiler(t)
	path, err := standin.Build(vendor, without...)
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.Symlink(path, filepath.Join(dir, [...]string{native.CUDA: "libcuda.so.1", native.HIP: "libamdhip64.so.7"}[vendor])))
	return "LD_LIBRARY_PATH=" + dir
}

// runCases runs every case but those named with_..., which need more in their environment.
func runCases(t *testing.T, program, preload, route string, env ...string) {
	env = append(env, "LD_PRELOAD="+preload, driver(t, native.CUDA))
	names := strings.Fields(run(t, nil, program))
	require.Contains(t, names, "every_wait_sleeps")
	for _, name := range names {
		if !strings.HasPrefix(name, "with_") {
			t.Run(name, func(t *testing.T) { assert.Empty(t, run(t, env, program, name, route)) })
		}
	}
}

func TestCases(t *testing.T) {
	for _, route := range []string{"dlsym", "address", "per-thread"} {
		t.Run(route, func(t *testing.T) { runCases(t, cases(t), library(t), route) })
	}
}

func TestCasesUnderSanitizers(t *testing.T) {
	for _, s := range []struct{ name, runtime string }{{"address,undefined", "libasan.so"}, {"thread", "libtsan.so"}} {
		t.Run(s.name, func(t *testing.T) {
			flags := "-g1 -fno-sanitize-recover=all -fsanitize=" + s.name
			program := compile(t, "cases-"+s.name, flags+caseSources)
			first := strings.TrimSpace(run(t, nil, "cc", "-print-file-name="+s.runtime))
			preload := first + " " + compile(t, s.name+".so", "-O1 "+flags+librarySources)
			options := []string{"ASAN_OPTIONS=detect_leaks=0", "TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0:report_thread_leaks=0"}
			runCases(t, program, preload, "address", options...)
		})
	}
}

func TestCasesInOtherSurroundings(t *testing.T) {
	ours, current := library(t), driver(t, native.CUDA)
	old := driver(t, native.CUDA, "cuFuncGetName", "cuGraphKernelNodeGetParams_v2", "cuCtxSetFlags", "cuDeviceGetUuid_v2")
	const polls, unwritten = "with_polls_only_loops_that_do_nothing_else_sleep", "with_other_memory_nothing_is_written"
	for name, c := range map[string]struct{ program, name, preload, driver, more string }{
		"observing":               {cases(t), "with_observe_waits_are_counted_and_never_sleep", ours, current, "GPURING_RUN_OBSERVE=1"},
		"polls":                   {cases(t), polls, ours, current, "GPURING_RUN_POLLS=1"},
		"polls, at fixed address": {compile(t, "cases-fixed", "-no-pie -fno-pie -Wl,-z,now"+caseSources), polls, ours, current, "GPURING_RUN_POLLS=1"},
		"a lateness objective":    {cases(t), "every_wait_sleeps", ours, current, "GPURING_RUN_LATE_US=5000"},
		"a CPU objective":         {cases(t), "every_wait_sleeps", ours, current, "GPURING_RUN_CPU=0.05"},
		"a malformed setting":     {cases(t), "every_wait_sleeps", ours, current, "GPURING_RUN_OBSERVE=1x"},
		"another token":           {cases(t), unwritten, ours, current, "GPURING_RUN_TOKEN=tok"},
		"memory that can shrink":  {cases(t), unwritten, ours, current, "UNSEALED=1"},
		"an older driver":         {cases(t), "every_wait_sleeps", ours, old, ""},
		"built with no optimiser": {cases(t), "every_wait_sleeps", compile(t, "unoptimised.so", "-O0"+librarySources), current, ""},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Empty(t, run(t, append(strings.Fields(c.more), "LD_PRELOAD="+c.preload, c.driver), c.program, c.name, "dlsym"))
		})
	}
}

const ptx = "../internal/driver/kernels/kernels.ptx"

func TestRandomProgramsAgreeWithPlain(t *testing.T) {
	program, env := compile(t, "random", "-O2 testdata/random.c -ldl -pthread"), []string{driver(t, native.CUDA)}
	plain := run(t, env, program, ptx, "400")
	require.Equal(t, 400, strings.Count(plain, "\n"))
	for _, flags := range []string{"-quiet", "-quiet -observe", "-quiet -polls"} {
		output, s := launched(t, env, flags, program, ptx, "400")
		assert.Equal(t, plain, output, flags)
		assert.Equal(t, strings.Contains(flags, "observe"), s.Slept == 0, flags)
	}
}

func TestItNeedsOnlyGlibc228AndExportsNoneOfTheDriversNames(t *testing.T) {
	file, err := elf.Open(library(t))
	require.NoError(t, err)
	defer func() { _ = file.Close() }()

	needed, err := file.ImportedLibraries()
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"libc.so.6", "libpthread.so.0"}, needed)
	symbols, err := file.DynamicSymbols()
	require.NoError(t, err)
	for _, s := range symbols {
		if s.Section != elf.SHN_UNDEF {
			assert.Contains(t, []string{"__gmon_start__", "__asan_default_options"}, s.Name)
		} else if s.Version != "" {
			minor, err := strconv.Atoi(strings.Split(s.Version, ".")[1])
			require.NoError(t, err)
			assert.LessOrEqual(t, minor, 28, "%s needs %s", s.Name, s.Version)
		}
	}
}

type summary struct {
	Waits     int
	Waited    float64 `json:"waited_s"`
	Slept     float64 `json:"slept_s"`
	Processes []struct {
		Slept float64 `json:"slept_s"`
	}
	Calls []struct {
		Call   string
		Waited float64 `json:"waited_s"`
	}
	Stalls, Faults []incident
}

func gpuring(t *testing.T) string {
	return once(t, "gpuring", func(path string) []string { return []string{"go", "build", "-o", path, "../cmd/gpuring"} })
}

var interpreter = sync.OnceValue(func() string {
	out, _ := exec.Command("python3", "-c", "import sys; print(sys.executable)").Output()
	return strings.TrimSpace(string(out))
})

func python(t *testing.T) string {
	if interpreter() == "" {
		t.Skip("needs python3")
	}
	return interpreter()
}

// launched returns a command's output under gpuring run, with the summary after it.
func launched(t *testing.T, env []string, flags string, command ...string) (output string, s summary) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "summary.json")
	env = append(env, "GPURING_PRELOAD_LIBRARY="+library(t))
	output = run(t, env, slices.Concat([]string{gpuring(t), "run", "-json", file}, strings.Fields(flags), command)...)
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &s))
	return output, s
}

func TestPythonPrograms(t *testing.T) {
	python := python(t)
	same := func(t *testing.T, mode string, env ...string) (report string, s summary) {
		plain := run(t, env, python, "testdata/program.py", mode)
		output, s := launched(t, env, "", python, "testdata/program.py", mode)
		report, found := strings.CutPrefix(output, plain)
		require.True(t, found, "without:\n%swith:\n%s", plain, output)
		return report, s
	}
	t.Run("threads and forked workers", func(t *testing.T) {
		_, s := same(t, "work", driver(t, native.CUDA))
		assert.Equal(t, 4*7, s.Waits)
		require.Len(t, s.Processes, 3)
		for _, p := range s.Processes {
			assert.Positive(t, p.Slept)
		}
	})
	t.Run("a driver that never yields", func(t *testing.T) {
		report, s := same(t, "work", driver(t, native.CUDA), "STANDIN_NEVER_YIELDS=1")
		assert.Equal(t, 4*7, s.Waits)
		assert.Zero(t, s.Slept)
		assert.Contains(t, report, "this driver did not call sched_yield")
	})
	t.Run("no GPU", func(t *testing.T) {
		_, s := same(t, "idle")
		assert.Zero(t, s.Waits)
	})
	t.Run("HIP", func(t *testing.T) {
		report, s := same(t, "hip", driver(t, native.HIP))
		assert.Zero(t, s.Waits)
		assert.Contains(t, report, "HIP")
	})
}

func TestAProgramThatUsesGpuringItself(t *testing.T) {
	needCompiler(t)
	output, s := launched(t, []string{driver(t, native.CUDA)}, "", gpuring(t), "bench", "-device", "cuda",
		"-scenario", "steady-5ms", "-method", "wait,ondone,blocking,spin", "-duration", "100ms", "-rounds", "1")
	assert.Positive(t, s.Slept, output)
}
