//go:build cgo

package launch

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

type object = map[string]any

func TestJSONHasEachProcess(t *testing.T) {
	path := filepath.Join(t.TempDir(), "out.json")
	require.NoError(t, os.WriteFile(path, []byte(strings.Repeat("longer than the new one ", 99)), 0o600))
	j := startPuppet(t, "-json", path)
	j.do("attach", "waits 10 500000 250000 250000")
	j.send("fork")
	child := j.out.number("pid ")
	j.do("attach", "waits 5 250000 125000 125000", "exit")
	require.Contains(t, j.end(), "waited 750.0 ms")
	got := readJSON[object](t, path)
	require.ElementsMatch(t, []any{
		object{"pid": float64(j.program), "waits": 10.0, "waited_s": 0.5, "slept_s": 0.25},
		object{"pid": float64(child), "waits": 5.0, "waited_s": 0.25, "slept_s": 0.125},
	}, got["processes"])
	require.Subset(t, got, object{"waits": 15.0, "waited_s": 0.75, "slept_s": 0.375, "wait_cpu_s": 0.375})
}

func TestJSONFollowsTheProgramsOutput(t *testing.T) {
	for _, name := range []string{"-", "/dev/stdout"} {
		path := filepath.Join(t.TempDir(), "log")
		_, stderr, status := finish(t, exec.Command("sh", "-c", `exec >"$0"; echo before; exec "$@"`, path, self, "run", "-quiet", "-json", name, "echo", "during"))
		require.Zero(t, status, stderr)
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Regexp(t, `^before\nduring\n\{"waits":0,"waited_s":0,"slept_s":0,"processes":\[\],"calls":\[\],"elapsed_s":[\d.]+,"cpu_s":[\d.]+,`+
			`"wait_cpu_s":0,"throttled_s":0,"queued_s":0,"gpu_busy":null,"verdict":"unclear","stalls":\[\],"faults":\[\]}\n$`, string(got))
	}
}

func (j *job) metric(name string) float64 {
	j.t.Helper()
	_, body := j.get("/metrics")
	match := regexp.MustCompile(`(?m)^gpuring_run_` + name + ` (.*)$`).FindStringSubmatch(body)
	require.NotNil(j.t, match, body)
	value, err := strconv.ParseFloat(match[1], 64)
	require.NoError(j.t, err)
	return value
}

func TestMetricNamesAreFixed(t *testing.T) {
	j := startPuppet(t, "-metrics", "0")
	j.do("attach", "waits 10 500000 250000 125000", "enter")
	_, body := j.get("/metrics")
	body = regexp.MustCompile(`(?m)^#.*\n|gpuring_run_`).ReplaceAllString(body, "")
	require.Regexp(t, `^faults_total 0
healthy 1
held_launches_total 0
launches_total 0
oldest_call_seconds \S+
pending_calls 1
processes 1
sleeps_total 0
slept_seconds_total 0.25
stalled_calls 0
stalls_total 0
wait_cpu_seconds_total 0.125
waited_seconds_total 0.5
waits_total 10
$`, body)
}

func TestFaultFailsHealthWhileItsProcessLives(t *testing.T) {
	j := startPuppet(t, "-metrics", "0")
	j.do("attach")
	require.Equal(t, http.StatusOK, j.health())
	j.do("fault 710")
	status, body := j.get("/healthz")
	require.Equal(t, http.StatusServiceUnavailable, status)
	require.Equal(t, fmt.Sprintf("device fault: cuEventSynchronize returned CUDA error 710 (device-side assert), in process %d\n", j.program), body)
	require.Zero(t, j.metric("healthy"))
	j.do("recover")
	require.Equal(t, http.StatusOK, j.health())

	j.send("fork")
	child := j.out.number("pid ")
	j.do("attach", "fault 700")
	require.Equal(t, http.StatusServiceUnavailable, j.health())
	j.do("exit")
	awaitState(t, child, "Z")
	require.Equal(t, http.StatusOK, j.health())
	require.Equal(t, 2.0, j.metric("faults_total"))
	require.Equal(t, 2, strings.Count(j.end(), "device fault: "))
}

func TestObjectiveOutOfReachIsToldOnce(t *testing.T) {
	j := startPuppet(t, "-quiet", "-metrics", "0")
	j.do("attach", "unmet 80 250000")
	require.Equal(t, http.StatusOK, j.health())
	require.Regexp(t, "^.*late_us .* 80 µs late\n.*cpu .* 0.250 of a core\n$", j.end())
}

func TestStallIsNamedOnceAndClears(t *testing.T) {
	j := startPuppet(t, "-quiet", "-metrics", "0", "-stall-after", "40ms")
	require.Equal(t, http.StatusOK, j.health())
	j.do("attach", "enter")
	require.Regexp(t, fmt.Sprintf(`^cuEventSynchronize on 0xab has not returned for \S+s, in process %d "puppet", thread %[1]d "puppet"$`, j.program), j.errOut.until("stall: "))
	require.Equal(t, http.StatusServiceUnavailable, j.health())
	require.Equal(t, 1.0, j.metric("stalled_calls"))

	kill(t, j.program, unix.SIGSTOP)
	awaitState(t, j.program, "T")
	require.Equal(t, http.StatusOK, j.health())
	kill(t, j.program, unix.SIGCONT)

	j.do("leave")
	require.Equal(t, http.StatusOK, j.health())
	require.Equal(t, 1.0, j.metric("stalls_total"))
	require.Empty(t, j.end())
}

func TestStallLimitEndsEveryDescendant(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "out.json")
	j := startPuppet(t, "-stall-limit", "50ms", "-json", path)
	j.send("fork")
	worker := j.out.number("pid ")
	j.do("attach", "waits 4", "catch 15")
	j.send("enter") // its answer may come after the signal's
	require.Equal(t, 15, j.out.number("signal "), "SIGTERM comes first")
	require.Equal(t, 124, j.wait().ExitStatus())
	require.Empty(t, stateOf(worker)+stateOf(j.program))
	require.Regexp(t, fmt.Sprintf(`stall: cuEventSynchronize .* process %d .*\n.* -stall-limit 50ms`, worker), j.errOut.rest())
	require.Equal(t, 4.0, readJSON[object](t, path)["waits"])
}

func TestOnlyARunningDescendantCanStall(t *testing.T) {
	bystander := exec.Command("sleep", "600")
	require.NoError(t, bystander.Start())
	defer func() { _, _ = bystander.Process.Kill(), bystander.Wait() }()

	j := startPuppet(t, "-stall-after", "400ms", "-stall-limit", "1h", "-metrics", "0")
	require.Equal(t, http.StatusOK, j.health())
	j.do(fmt.Sprint("attach ", bystander.Process.Pid), "enter", "fault 700")
	j.send("fork")
	dead := j.out.number("pid ")
	j.do("attach", "enter\nexit")
	require.Equal(t, "ok", j.out.line())
	awaitState(t, dead, "Z")
	j.send("fork")
	stopped := j.out.number("pid ")
	j.do("attach", "enter\nraise 19")
	awaitState(t, stopped, "T")
	require.Zero(t, j.metric("pending_calls"))
	require.Equal(t, http.StatusOK, j.health())

	kill(t, stopped, unix.SIGCONT)
	eventually(t, "it stalls once it runs", func() bool { return j.metric("stalled_calls") == 1 })
}

func TestGarbageInTheMemoryHarmsNobody(t *testing.T) {
	for seed, from := range []int{0, 48, 48, 128, 128} {
		folder := t.TempDir()
		j := startPuppet(t, "-json", folder+"/json", "-trace", folder+"/trace", "-metrics", "0", "-stall-after", "10ms", "-stall-limit", "1h")
		j.do("attach", "waits 7", "resize 0", "resize 99999999")
		require.Equal(t, 7.0, j.metric("waits_total"))
		j.do("attach", "attach", fmt.Sprint("scribble ", from, " ", seed))
		require.GreaterOrEqual(t, j.metric("waits_total"), 7.0)
		require.Contains(t, j.end(), "has written over the memory")
		require.GreaterOrEqual(t, readJSON[object](t, folder+"/json")["waited_s"], 0.0)
		require.Contains(t, readJSON[object](t, folder+"/trace"), "traceEvents")
	}
}

func TestTraceHasWaitsSleepsAndLooks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	j := startPuppet(t, "-trace", path)
	j.do("attach", "trace 3 2500", "trace-unfinished 1", "trace 4 9", "trace 1 4", "trace 2", "trace 99")
	j.end()
	var got []string
	for _, e := range readJSON[struct{ TraceEvents []object }](t, path).TraceEvents {
		require.Equal(t, []any{"X", 1.5, float64(j.program), float64(j.program)}, []any{e["ph"], e["dur"], e["pid"], e["tid"]})
		require.Positive(t, e["ts"])
		got = append(got, fmt.Sprint(e["cat"], " ", e["name"], " ", e["args"]))
	}
	require.Equal(t, []string{
		"sleep sleep map[asked_us:2.5]", "look looks map[count:9]",
		"wait cuEventSynchronize map[launches:4 on:0xab work:0x7]", "hold cuEventSynchronize map[on:0xab]",
	}, got)
}
