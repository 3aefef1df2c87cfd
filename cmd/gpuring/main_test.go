package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
)

// The test binary is also the command, for the children of bench and doctor.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && (os.Args[1] == "bench" || os.Args[1] == "version" || os.Args[1] == trialCommand) {
		main()
	}
	_ = os.Setenv("GORACE", "atexit_sleep_ms=0")
	os.Exit(m.Run())
}

func command(args ...string) (stdout, stderr string, status int) {
	var out, errOut strings.Builder
	status = run(args, &out, &errOut)
	return out.String(), errOut.String(), status
}

func succeed(t *testing.T, args ...string) string {
	t.Helper()
	stdout, stderr, status := command(args...)
	require.Zero(t, status, stderr)
	return stdout
}

type object = map[string]any

func objects(t *testing.T, lines string) (all []object) {
	t.Helper()
	for line := range strings.Lines(lines) {
		var o object
		require.NoError(t, json.Unmarshal([]byte(line), &o))
		all = append(all, o)
	}
	return all
}

func requireFields(t *testing.T, o any, names string) {
	t.Helper()
	require.ElementsMatch(t, strings.Fields(names), slices.Collect(maps.Keys(o.(object))))
}

// withoutGPUs hides any real driver.
func withoutGPUs(t *testing.T) {
	t.Setenv("GPURING_CUDA_LIBRARY", filepath.Join(t.TempDir(), "absent.so"))
	t.Setenv("GPURING_HIP_LIBRARY", filepath.Join(t.TempDir(), "absent.so"))
}

// use makes kind the device that the command finds, and returns its driver's name.
func use(t *testing.T, kind rig.Kind) string {
	if kind.Real() {
		return string(kind)
	}
	withoutGPUs(t)
	if kind == rig.Sim {
		return "sim"
	}
	library, err := standin.Build(kind.Vendor())
	require.NoError(t, err)
	t.Setenv("GPURING_"+strings.ToUpper(kind.Vendor().String())+"_LIBRARY", library)
	t.Setenv("GPURING_HIP_KERNELS", library)
	return kind.Vendor().String()
}

func TestVersionIsThePackages(t *testing.T) {
	source, err := os.ReadFile("../../python/gpuring/__init__.py")
	require.NoError(t, err)
	require.Contains(t, string(source), fmt.Sprintf("\n__version__ = %q\n", version))
	require.Equal(t, "gpuring "+version+"\n", succeed(t, "--version"))
}

func TestDoctorTriesRun(t *testing.T) {
	withoutGPUs(t)
	report := func() object { return objects(t, succeed(t, "doctor", "-json"))[0]["run"].(object) }
	requireFields(t, report(), "available library")
	require.Regexp(t, `\nrun +works, with /.*libgpuring-preload.so\n +but it serves only CUDA`, succeed(t, "doctor"))

	for source, want := range map[string]string{
		"":                           "another version of gpuring",
		"extern int x; int *p = &x;": "does not load.*undefined symbol: x",
	} {
		library := filepath.Join(t.TempDir(), "other.so")
		cc := exec.Command("cc", "-shared", "-fPIC", "-o", library, "-xc", "-")
		cc.Stdin = strings.NewReader(source)
		require.NoError(t, cc.Run())
		t.Setenv("GPURING_PRELOAD_LIBRARY", library)
		require.Equal(t, false, report()["available"])
		require.Regexp(t, "run +cannot work: .*"+want, succeed(t, "doctor"))
	}
}

func TestDoctorTriesWhetherTheDriverYields(t *testing.T) {
	use(t, rig.CUDAStandIn)
	named := filepath.Join(t.TempDir(), "libcuda.so.1")
	require.NoError(t, os.Symlink(os.Getenv("GPURING_CUDA_LIBRARY"), named))
	sleeps := func() any { return objects(t, succeed(t, "doctor", "-json"))[0]["run"].(object)["sleeps"] }
	require.Contains(t, succeed(t, "doctor"), "its calls reached no hook")

	t.Setenv("GPURING_CUDA_LIBRARY", named)
	require.Equal(t, true, sleeps())
	t.Setenv("STANDIN_NEVER_YIELDS", "1")
	require.Equal(t, false, sleeps())
	require.Contains(t, succeed(t, "doctor"), "this driver did not yield")
}

func TestRunExitsAsAShellWould(t *testing.T) {
	_, stderr, status := command("run", "--", "./absent")
	require.Contains(t, stderr, "is not found")
	require.Equal(t, 127, status)
}

func TestFlagsAreFixed(t *testing.T) {
	for name, want := range map[string]string{
		"doctor": "backend json strict",
		"bench":  "adopt backend cores device duration from json method plan replay rounds scenario svg",
	} {
		var flags []string
		for _, match := range regexp.MustCompile(`(?m)^  -(\w+)`).FindAllStringSubmatch(succeed(t, name, "-h"), -1) {
			flags = append(flags, match[1])
		}
		require.Equal(t, strings.Fields(want), flags)
	}
	require.Contains(t, succeed(t, "--help"), "gpuring doctor")
	require.Contains(t, succeed(t, "plan", "-h"), "gpuring plan TEXT")
}

func TestBadCommandLines(t *testing.T) {
	for args, cause := range map[string]string{
		"": "Usage", "docter": `"docter"`, "doctor -backend kqueue": `"kqueue"`, "doctor now": `"now"`, "doctor -v": "-v",
		"run": "needs a program", "run -plan poll true": "auto", "plan": "empty", "plan flag:park_us=0": "park_us", "bench -method nap": `"nap"`,
	} {
		stdout, stderr, status := command(strings.Fields(args)...)
		require.Equal(t, 2, status, args)
		require.Contains(t, stderr, cause, args)
		require.Empty(t, stdout, args)
	}
}

func TestPlan(t *testing.T) {
	const full = "flag:park_us=50,backstop_us=1000;rows>=32:poll\n"
	require.Equal(t, full, succeed(t, "plan", "flag:park_us=50;rows>=32:poll"))
	require.Equal(t, full, succeed(t, "Plan", "--", "Flag:", "park-us", "=", "50;", "rows>=32:poll"))
}

func TestDoctor(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		name := use(t, kind)
		c := objects(t, succeed(t, "doctor", "-json", "-backend", "EPOLL", "-strict"))[0]
		requireFields(t, c, "backend warnings kernel ring cores cpu_quota hardware_park drivers run")
		require.Equal(t, "epoll", c["backend"])
		require.Equal(t, []any{}, c["warnings"])
		require.Equal(t, nouringtest.Refusal() == nil, c["ring"].(object)["available"])
		require.Len(t, c["drivers"], 3)
		for _, d := range c["drivers"].([]any) {
			if d := d.(object); d["name"] == name || d["name"] == "sim" {
				requireFields(t, d, "name devices")
				requireFields(t, d["devices"].([]any)[0], "ordinal name id version queues max_marks features missing")
			} else if !kind.Real() {
				requireFields(t, d, "name devices code error remedy")
				require.Equal(t, "no_driver", d["code"])
				require.Regexp(t, "absent.so|needs cgo", d["error"])
			}
		}
		require.Contains(t, succeed(t, "doctor"), "\n"+name+":0 ")
	})
}

func TestDoctorWarnsOfADeviceThatDoesNotOpen(t *testing.T) {
	if !slices.Contains(rig.Kinds(), rig.CUDAStandIn) {
		t.Skip("needs the stand-in")
	}
	use(t, rig.CUDAStandIn)
	control, err := standin.Control(os.Getenv("GPURING_CUDA_LIBRARY"))
	require.NoError(t, err)
	control.FailNext("cuDevicePrimaryCtxRetain", 2)
	text := succeed(t, "doctor", "-backend", "epoll")
	require.Regexp(t, `warning +cuda:0 does not open: .*cuDevicePrimaryCtxRetain.*nvidia-smi`, text)
	require.Regexp(t, `cuda:1 .*hardware queues`, text)
}

func TestWithIOURingRefused(t *testing.T) {
	if !nouringtest.Refusing(t, unix.EPERM, unix.SYS_IO_URING_SETUP) {
		return
	}
	withoutGPUs(t)
	c := objects(t, succeed(t, "doctor", "-json"))[0]
	require.Equal(t, "epoll", c["backend"])
	require.Equal(t, []any{c["fallback"]}, c["warnings"])
	require.Regexp(t, "io-uring was asked for, and epoll runs instead.*use a profile", c["fallback"])
	requireFields(t, c["ring"], "available error features missing")
	require.Contains(t, succeed(t, "doctor"), "seccomp")

	stdout, stderr, status := command("doctor", "-json", "-strict")
	require.Equal(t, 1, status)
	require.Contains(t, stderr, "seccomp")
	c = objects(t, stdout)[0]
	require.Equal(t, "", c["backend"])
	require.Contains(t, c["error"], "strict")

	stdout, stderr, status = command(strings.Fields("bench -json -backend io-uring,epoll -method wait -scenario jitter -duration 5ms -rounds 1")...)
	require.Zero(t, status, stderr)
	require.Contains(t, stderr, "epoll runs instead")
	rows := objects(t, stdout)
	require.Len(t, rows, 1)
	require.Equal(t, "epoll", rows[0]["backend"])
}

func TestBenchFieldsAreFixed(t *testing.T) {
	const always = "scenario method device backend steps_per_s cpu_cores late_p50_us late_p99_us threads own_threads card cores rounds streams"
	// On a loaded host a row may have no wait that was pending, or one too late for the statistics.
	unsure := []string{"loop_share", "stats_cpu_cores", "stats_late_p99_us"}
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		name := use(t, kind)
		rows := objects(t, succeed(t, strings.Fields("bench -json -adopt -scenario pipeline,streams-2,fill,idle -duration 20ms -rounds 2")...))
		var got []string
		seen := map[string]bool{}
		for _, r := range rows {
			got = append(got, r["method"].(string))
			fields := always
			if r["scenario"] != "idle" {
				fields += " ideal_share vs_spin"
				require.Positive(t, r["steps_per_s"], r)
				require.LessOrEqual(t, r["ideal_share"], 1.0, r)
			}
			if r["backend"] != "none" {
				fields += " wakeups_per_s plan adopted"
			}
			for _, field := range unsure {
				if r["backend"] != "none" && r["scenario"] != "idle" && r[field] != nil {
					fields, seen[field] = fields+" "+field, true
				}
			}
			if r["scenario"] == "fill" {
				fields += " fill_share"
			}
			if name == "sim" {
				fields += " sim_cpu_cores note"
			}
			requireFields(t, r, fields)
			require.Equal(t, name, r["device"])
			require.Positive(t, r["own_threads"], r)
			require.GreaterOrEqual(t, r["threads"], r["own_threads"], r)
		}
		require.Len(t, seen, len(unsure))
		const untold = "wait ondone spin blocking hostfunc sleep-poll nap-poll flag-predict "
		require.Equal(t, strings.Fields(untold+untold+"fill fill-blind spin "+untold), got)
	})
}

func TestBenchSavedAndDrawn(t *testing.T) {
	saved, chart, again := filepath.Join(t.TempDir(), "rows"), filepath.Join(t.TempDir(), "a.svg"), filepath.Join(t.TempDir(), "b.svg")
	lines := succeed(t, append(strings.Fields("bench -json -device sim -cores 1 -plan bell -method ondone -scenario long-200ms,shift,busy -duration 5ms -rounds 1 -svg"), chart)...)
	rows := objects(t, lines)
	require.Len(t, rows, 3)
	require.Equal(t, 1.0, rows[0]["cores"])
	require.Equal(t, 1.0, rows[1]["loop_share"])
	require.Equal(t, "bell:backstop_us=50000", rows[0]["plan"])

	require.NoError(t, os.WriteFile(saved, []byte(lines), 0o600))
	require.Equal(t, lines, succeed(t, "bench", "-from", saved, "-json"))
	require.Contains(t, succeed(t, "bench", "-from", saved, "-svg", again), "no claim about GPUs")
	first, err := os.ReadFile(chart)
	require.NoError(t, err)
	second, err := os.ReadFile(again)
	require.NoError(t, err)
	require.Contains(t, string(first), ">shift, plan bell")
	require.Equal(t, first, second)
}

func TestBenchNamesAMissingDriver(t *testing.T) {
	withoutGPUs(t)
	stdout, stderr, status := command("bench", "-device", "cuda")
	require.Equal(t, 1, status)
	require.Empty(t, stdout)
	require.Equal(t, 1, strings.Count(stderr, "the cuda driver"), stderr)
}

// parentOf returns the parent of a process that is running, and otherwise 0.
func parentOf(pid int) (parent int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > 1 && fields[0] != "Z" {
		parent, _ = strconv.Atoi(fields[1])
	}
	return parent
}

func TestASignalLeavesNoChildren(t *testing.T) {
	for signal, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGKILL: -1} {
		self, err := os.Executable()
		require.NoError(t, err)
		cmd := exec.CommandContext(t.Context(), self, strings.Fields("bench -json -device sim -method wait,blocking -scenario long-1ms,long-1m -rounds 1")...)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		require.True(t, bufio.NewScanner(stdout).Scan(), "the first scenario gave no row")

		var children []int
		require.Eventually(t, func() bool {
			children = nil
			entries, _ := os.ReadDir("/proc")
			for _, entry := range entries {
				if pid, _ := strconv.Atoi(entry.Name()); parentOf(pid) == cmd.Process.Pid {
					children = append(children, pid)
				}
			}
			return len(children) == 2
		}, rig.Patience, 10*time.Millisecond)

		require.NoError(t, cmd.Process.Signal(signal))
		require.Error(t, cmd.Wait())
		require.Equal(t, status, cmd.ProcessState.ExitCode())
		require.Eventually(t, func() bool {
			return !slices.ContainsFunc(children, func(pid int) bool { return parentOf(pid) != 0 })
		}, rig.Patience, 10*time.Millisecond)
	}
}
