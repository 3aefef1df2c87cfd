package preload_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver/native"
)

const (
	patience = time.Minute
	firstGPU = "GPU-67707572-696e-672d-7374-616e64696e00"
)

// actor is testdata/actor.py under the launcher, with a stand-in for NVML too.
type actor struct {
	t                *testing.T
	cmd              *exec.Cmd
	in               io.WriteCloser
	out              *bufio.Reader
	folder, url, pid string
}

func startActor(t *testing.T, env []string, flags ...string) *actor {
	t.Helper()
	a := &actor{t: t, folder: t.TempDir()}
	require.NoError(t, os.Symlink(compile(t, "nvml.so", "-shared -fPIC testdata/nvml.c"), a.path("libnvidia-ml.so.1")))
	own := []string{"run", "-json", a.path("json"), "-trace", a.path("trace"), "-metrics", "0"}
	a.cmd = exec.Command(gpuring(t), slices.Concat(own, flags, []string{python(t), "testdata/actor.py"})...)
	a.cmd.Env = slices.Concat(os.Environ(), []string{
		driver(t, native.CUDA) + ":" + a.folder, "GPURING_PRELOAD_LIBRARY=" + library(t), "NVML_XID=" + a.path("xid"), "STANDIN_LOCKED=" + a.path("locked"),
	}, env)
	stderr, err := os.Create(a.path("stderr"))
	require.NoError(t, err)
	a.cmd.Stderr, a.cmd.SysProcAttr = stderr, &syscall.SysProcAttr{Setpgid: true}
	a.in, err = a.cmd.StdinPipe()
	require.NoError(t, err)
	out, err := a.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, a.cmd.Start())
	kill := func() { _ = syscall.Kill(-a.cmd.Process.Pid, syscall.SIGKILL) }
	limit := time.AfterFunc(patience, kill)
	t.Cleanup(func() { limit.Stop(); kill(); _, _ = a.cmd.Wait(), stderr.Close() })
	a.out = bufio.NewReader(out)
	a.pid = a.line()
	a.url = regexp.MustCompile(`http://[^/]*`).FindString(a.stderr())
	return a
}

func (a *actor) path(name string) string { return filepath.Join(a.folder, name) }

func (a *actor) stderr() string {
	text, _ := os.ReadFile(a.path("stderr"))
	return string(text)
}

func (a *actor) line() string {
	a.t.Helper()
	line, err := a.out.ReadString('\n')
	require.NoError(a.t, err, a.stderr())
	return strings.TrimSpace(line)
}

func (a *actor) send(code string) {
	_, err := fmt.Fprintln(a.in, code)
	require.NoError(a.t, err)
}

func (a *actor) do(code string) string {
	a.t.Helper()
	a.send(code)
	return a.line()
}

func (a *actor) get(path string) (healthy bool, body string) {
	response, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(a.url + path)
	if !assert.NoError(a.t, err) {
		return false, ""
	}
	defer func() { _ = response.Body.Close() }()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode == http.StatusOK, string(text)
}

func (a *actor) healthy() bool {
	healthy, _ := a.get("/healthz")
	return healthy
}

func (a *actor) await(what string, condition func() bool) {
	a.t.Helper()
	require.Eventually(a.t, condition, patience, 5*time.Millisecond, what)
}

type incident struct {
	Pid, Tid, Status, Xid int
	Rank                  *int
	Call                  string
	GPU                   struct {
		Index int
		UUID  string
	}
	Kernels []struct {
		Name    string
		Count   int
		Kernels []string
	}
	Ranks map[string][]int
}

// end waits for the launcher, and returns its status and its JSON.
func (a *actor) end() (status int, s summary) {
	a.t.Helper()
	_ = a.in.Close()
	_ = a.cmd.Wait()
	text, err := os.ReadFile(a.path("json"))
	require.NoError(a.t, err)
	require.NoError(a.t, json.Unmarshal(text, &s), a.stderr())
	return a.cmd.ProcessState.ExitCode(), s
}

func TestAHangInAnyCallIsAStall(t *testing.T) {
	for symbol, arguments := range map[string]string{
		"cuInit": "0", "cuDevicePrimaryCtxRetain": "out, 0", "cuCtxCreate_v2": "out, 0, 0", "cuMemAlloc_v2": "out, c_size_t(8)",
		"cuModuleLoadData": "out, b''", "cuStreamCreate": "out, 0", "cuEventCreate": "out, 0", "cuStreamQuery": "None", "cuEventQuery": "out",
		"cuGraphLaunch": "out, None", "cuMemFreeHost": "out", "cuStreamSynchronize": "None",
	} {
		t.Run(symbol, func(t *testing.T) {
			t.Parallel()
			a := startActor(t, nil, "-stall-limit", "1s")
			a.send(fmt.Sprintf("start(); out = byref(c_void_p()); cu.standin_hang(b%q, 1); cu.%[1]s(%s)", symbol, arguments))
			status, s := a.end()
			require.Equal(t, 124, status)
			require.Len(t, s.Stalls, 1)
			require.Equal(t, strings.TrimSuffix(symbol, "_v2"), s.Stalls[0].Call)
		})
	}
}

func TestAStallNamesWhereAndTheSuspects(t *testing.T) {
	t.Parallel()
	a := startActor(t, []string{"NVML_BUSY=100", "SLURM_PROCID=7"}, "-stall-after", "1s")
	a.do("start(); [work() for _ in range(30)]; sync(); gate_in_graph(); work()")
	a.send("sync()")
	a.await("it is told", func() bool { return strings.Contains(a.stderr(), "× busy") })
	require.False(t, a.healthy())
	require.Regexp(t, `gpuring: stall: cuStreamSynchronize has not returned for \S+, in process `+a.pid+` "python\S*", thread `+a.pid+` "python\S*", rank 7
gpuring:   on GPU 4 \(`+firstGPU+`\), which is 100% busy
gpuring:   the last launches, newest first, are suspects and not proven.*
gpuring:     31 × busy
gpuring:     1 × graph
gpuring:         count
gpuring:         gate
$`, a.stderr())

	require.NoError(t, a.cmd.Process.Signal(syscall.SIGTERM))
	_, s := a.end()
	require.Equal(t, 1, strings.Count(a.stderr(), "stall: "))
	require.Len(t, s.Stalls, 1)
	stall := s.Stalls[0]
	require.Equal(t, []any{a.pid, 7, 4, firstGPU, []string{"count", "gate"}},
		[]any{fmt.Sprint(stall.Pid), *stall.Rank, stall.GPU.Index, stall.GPU.UUID, stall.Kernels[1].Kernels})

	var trace struct {
		TraceEvents []struct {
			Name    string
			Ts, Dur float64
			Args    struct{ Returned *bool }
		}
	}
	text, err := os.ReadFile(a.path("trace"))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &trace))
	var parent, children int
	for i, e := range trace.TraceEvents {
		if e.Args.Returned != nil {
			require.Equal(t, "cuStreamSynchronize", e.Name)
			require.Greater(t, e.Dur, 1e6)
			parent, children = i, 0
		} else if e.Name == "sleep" {
			children++
		}
		require.GreaterOrEqual(t, e.Ts, trace.TraceEvents[max(i-1, 0)].Ts)
	}
	require.Positive(t, parent)
	require.Positive(t, children, "the sleeps of the wait that never returned come after it")
}

func TestPollingIsAStallOnlyWhileItGoesOn(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil, "-stall-after", "1s")
	a.do("import time; start(); gate()")
	a.do("for _ in range(150): work(); cu.cuStreamQuery(None); time.sleep(0.01)") // it is other work each time
	require.True(t, a.healthy())
	a.send(fmt.Sprintf("while cu.cuStreamQuery(None) and not os.path.exists(%q): time.sleep(0.01)", a.path("give-up")))
	a.await("it is a stall", func() bool { return !a.healthy() })
	require.NoError(t, os.WriteFile(a.path("give-up"), nil, 0o600))
	a.await("it is given up", a.healthy)
	_, s := a.end()
	require.Len(t, s.Stalls, 1)
	require.Contains(t, a.stderr(), "cuStreamQuery has found the same work unfinished for")
}

func TestALockedProcessIsNoStall(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil, "-stall-after", "100ms")
	require.NoError(t, os.WriteFile(a.path("locked"), nil, 0o600))
	a.send("start(); cu.standin_hang(b'cuStreamSynchronize', 1); sync()")
	a.await("it waits", func() bool { _, body := a.get("/metrics"); return strings.Contains(body, "pending_calls 1") })
	require.Never(t, func() bool { return strings.Contains(a.stderr(), "stall") }, time.Second, 20*time.Millisecond)
	require.NoError(t, os.Remove(a.path("locked")))
	a.await("it is a stall once unlocked", func() bool { return !a.healthy() })
}

func TestAStallInAPIDNamespaceIsSeen(t *testing.T) {
	if exec.Command("unshare", "-pf", "true").Run() != nil {
		t.Skip("needs root")
	}
	t.Parallel()
	a := startActor(t, nil, "-stall-limit", "1s")
	a.send("os.execlp('unshare', 'unshare', '-pf', '--kill-child', sys.executable, __file__, 'start(); gate(); sync()')")
	status, _ := a.end()
	require.Equal(t, 124, status)
}

func TestRanksThatAreStuckAreToldFromThoseThatAreNot(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil, "-stall-limit", "1s")
	a.do("import threading, time; worker('start()', RANK='2', SLURM_PROCID='0')")
	a.do(fmt.Sprintf(`threading.Thread(target=worker, args=["start(); open('%s', 'w'); import time; time.sleep(HOUR)"], kwargs={'OMPI_COMM_WORLD_RANK': '1'}).start()`, a.path("up")))
	a.await("rank 1 is up", func() bool { _, err := os.Stat(a.path("up")); return err == nil })
	a.send("worker('start(); gate(); sync()', RANK='0')")
	_, s := a.end()
	require.Len(t, s.Stalls, 1)
	require.Equal(t, map[string][]int{"stuck": {0}, "not_waiting": {1}, "ended": {2}}, s.Stalls[0].Ranks)
	require.Contains(t, a.stderr(), "ranks stuck: 0; not waiting: 1; ended: 2.")
}

func TestAFatalStatusFromAnyCallFailsHealth(t *testing.T) {
	for _, c := range []struct {
		call, name string
		status     int
	}{{"sync()", "cuStreamSynchronize", 999}, {"cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(8))", "cuMemAlloc", 700}, {"cu.cuStreamQuery(None)", "cuStreamQuery", 719}} {
		a := startActor(t, nil)
		a.do("start(); work(); sync()")
		require.Equal(t, "2", a.do("cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1 << 40))"))
		require.True(t, a.healthy(), "running out of memory is no fault")
		a.do(fmt.Sprintf("cu.standin_fault(0, %d, 0); %s; sync()", c.status, c.call))
		require.False(t, a.healthy())
		a.do("cu.cuDevicePrimaryCtxReset_v2(0)")
		require.True(t, a.healthy())
		_, s := a.end()
		require.Len(t, s.Faults, 1)
		require.Equal(t, []any{c.name, c.status, "busy"}, []any{s.Faults[0].Call, s.Faults[0].Status, s.Faults[0].Kernels[0].Name})
	}
}

func TestNoDeviceIsAFaultOnlyIfTheRunHadItAndDidNotHideIt(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	findNone := func(variables string) bool {
		require.Equal(t, "0", a.do(`worker("cu.standin_fail_next(b'cuInit', 100); cu.cuInit(0)", `+variables+`)`))
		return a.healthy()
	}
	require.True(t, findNone(""))
	a.do("worker('start()', CUDA_VISIBLE_DEVICES='1')")
	for _, hidden := range []string{"", "-1", "NoDevFiles", "7"} {
		require.True(t, findNone("CUDA_VISIBLE_DEVICES='"+hidden+"'"), hidden)
	}
	for _, visible := range []string{"", "CUDA_VISIBLE_DEVICES='1'", "CUDA_VISIBLE_DEVICES='0,1'"} {
		require.False(t, findNone(visible), visible)
		a.do("worker('start()')")
		require.True(t, a.healthy())
	}
}

func TestAnXidFailsHealthOnlyIfItIsTheRuns(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	xid := func(device, number, processes int) {
		require.NoError(t, os.WriteFile(a.path("next"), fmt.Appendln(nil, device, number, processes), 0o600))
		require.NoError(t, os.Rename(a.path("next"), a.path("xid")))
		a.await("NVML has given it", func() bool { _, err := os.Stat(a.path("xid")); return err != nil })
	}
	a.do("start(); work()")
	xid(1, 79, 0) // another GPU
	xid(0, 31, 2) // beside a neighbour
	xid(0, 63, 1) // harmless
	xid(0, 43, 1)
	a.await("it is a fault", func() bool { return !a.healthy() })
	a.do("sync()")
	require.True(t, a.healthy(), "its work has ended well after all")
	_, s := a.end()
	require.Len(t, s.Faults, 1)
	require.Equal(t, []any{43, 4, "busy"}, []any{s.Faults[0].Xid, s.Faults[0].GPU.Index, s.Faults[0].Kernels[0].Name})
}

func TestOnStallRunsOnceWhileTheProcessLives(t *testing.T) {
	t.Parallel()
	const command = `kill -0 $GPURING_PID && echo "saw $GPURING_PID $GPURING_CALL $GPURING_KERNEL $GPURING_RANK"; sleep 600 & echo "left $!"`
	a := startActor(t, []string{"RANK=3", "GPURING_PID=1"}, "-stall-limit", "1s", "-on-stall", command)
	a.send("import threading; start(); gate(); threading.Thread(target=lambda: (start(), sync())).start(); sync()")
	status, _ := a.end()
	require.Equal(t, 124, status)
	require.Regexp(t, "\nsaw "+a.pid+" cu(StreamSynchronize|ModuleLoadData) gate 3\n", a.stderr())
	require.Equal(t, 1, strings.Count(a.stderr(), "saw "))
	require.NoDirExists(t, "/proc/"+regexp.MustCompile(`left (\d+)`).FindStringSubmatch(a.stderr())[1])
}

// The commands are the manual's own.
func TestTheRecipesGiveAPythonStack(t *testing.T) {
	page, err := os.ReadFile("../docs/hangs.md")
	require.NoError(t, err)
	recipes := regexp.MustCompile(`(?m)^ *(\S*) ?gpuring run .*-on-stall '(.*)'`).FindAllStringSubmatch(string(page), -1)
	require.Len(t, recipes, 2)
	for _, recipe := range recipes {
		t.Run(recipe[2], func(t *testing.T) {
			t.Parallel()
			if _, err := exec.LookPath("py-spy"); err != nil && strings.Contains(recipe[2], "py-spy") {
				t.Skip("needs py-spy")
			}
			a := startActor(t, strings.Fields(recipe[1]), "-stall-limit", "1s", "-on-stall", recipe[2])
			a.send("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); start(); gate(); sync()")
			a.end()
			require.Regexp(t, `actor.py", line \d+ in sync\n|sync \(actor.py:\d+\)`, a.stderr())
		})
	}
}

func TestABadDumpCostsOnlyItsLine(t *testing.T) {
	t.Parallel()
	folder := filepath.Join(t.TempDir(), "dumps")
	a := startActor(t, []string{"CUDA_COREDUMP_GENERATION_FLAGS=skip_abort", "CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION=0"}, "-dump", folder)
	require.NotRegexp(t, "skip_abort|CPU_COREDUMP", a.do("[item for item in os.environ.items() if 'COREDUMP' in item[0]]"))
	path := a.do("os.environ['CUDA_COREDUMP_FILE'].replace('%p', str(os.getpid()))")
	a.send(fmt.Sprintf("start(); work(); print('\\x7fELF', file=open(%q, 'w'), flush=True); os._exit(9)", path))
	status, s := a.end()
	require.Equal(t, 9, status)
	require.Len(t, s.Faults, 1)
	require.Regexp(t, `(?s)device fault: the driver wrote a dump.*1 × busy\n.*names no kernel`, a.stderr())
	for path, want := range map[string]os.FileMode{path: 0o600, filepath.Dir(path): 0o700} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Equal(t, want, info.Mode().Perm())
	}

	a = startActor(t, nil, "-dump", folder, "-stall-limit", "1s")
	a.send("start(); gate(); sync()")
	status, _ = a.end()
	require.Equal(t, 124, status)
	require.Regexp(t, `(?s)1 × gate\n.*gives no dump`, a.stderr())
	runs, err := os.ReadDir(folder)
	require.NoError(t, err)
	require.Len(t, runs, 1, "a run with no dump leaves nothing")
}

func TestSummaryJSONAndMetricsAgree(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	a.do("start(); work(0.02); sync(); start(1); work(0.02); cu.cuMemFreeHost(gates); work(); cu.cuCtxSynchronize()")
	_, metrics := a.get("/metrics")
	_, s := a.end()
	require.Equal(t, 2, s.Waits)
	require.Contains(t, metrics, "\ngpuring_run_waits_total 2\n")
	require.Contains(t, metrics, "\ngpuring_run_gpu_waits_total{gpu=\""+firstGPU+"\"} 1\n")
	var sum float64
	for _, c := range s.Calls {
		require.Contains(t, metrics, fmt.Sprintf("\ngpuring_run_call_waited_seconds_total{call=%q} %v\n", c.Call, c.Waited))
		sum += c.Waited
	}
	require.InDelta(t, s.Waited, sum, 1e-9)
	require.Regexp(t, `waited \S+ m?s: .*in 1 × `+s.Calls[0].Call, a.stderr())
}

func TestAHarmless999EndsWithPolledWorkAndHidesNoFault(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	const harmless = "cu.standin_fail_next(b'cuMemAlloc_v2', 999); cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(8))"
	a.do("start(); " + harmless + "; cu.cuStreamQuery(None)")
	require.False(t, a.healthy())
	a.do("work()")
	a.do("while cu.cuStreamQuery(None): pass")
	require.True(t, a.healthy())
	a.do(harmless)
	a.do("cu.standin_fault(0, 700, 0); sync()")
	_, body := a.get("/healthz")
	require.Contains(t, body, "CUDA error 700")
}

func TestAFatalStatusFromAQuestionAboutCaptureFailsHealth(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	a.do("start(); cu.standin_fail_next(b'cuStreamIsCapturing', 700); cu.cuStreamIsCapturing(None, byref(c_void_p()))")
	_, body := a.get("/healthz")
	require.Contains(t, body, "cuStreamIsCapturing returned CUDA error 700")
}

func TestAResetEndsAnXid(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil)
	a.do("start(); work()")
	require.NoError(t, os.WriteFile(a.path("next"), []byte("0 31 1\n"), 0o600))
	require.NoError(t, os.Rename(a.path("next"), a.path("xid")))
	a.await("it is a fault", func() bool { return !a.healthy() })
	a.do("cu.cuDevicePrimaryCtxReset_v2(0)")
	require.True(t, a.healthy())
}

func TestPollingOfWorkThatEndsIsNoStallAfterACaptureIsDropped(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil, "-stall-after", "500ms")
	a.do("start(); s = new(cu.cuStreamCreate, 1); cu.cuStreamBeginCapture_v2(s, 2); cu.cuStreamDestroy_v2(s); s = new(cu.cuStreamCreate, 1)")
	a.do("for _ in range(100): launch(b'busy', 1e7, stream=s); cu.cuStreamQuery(s); cu.cuStreamSynchronize(s)")
	_, metrics := a.get("/metrics")
	require.Contains(t, metrics, "\ngpuring_run_launches_total 100\n")
	require.Contains(t, metrics, "\ngpuring_run_stalls_total 0\n")
}

func TestEveryPollingThreadIsSeenBesideOtherGraphs(t *testing.T) {
	t.Parallel()
	a := startActor(t, nil, "-stall-after", "1s")
	a.do("import threading, time; start(); gate(); events = [new(cu.cuEventCreate, 0) for _ in range(257)]")
	a.do("slot = lambda e: (lambda x: (x ^ x >> 32) % 256)(e.value * 0x9e3779b97f4a7c15 % 2**64)")
	a.do("alike = next((e, f) for e in events for f in events if e is not f and slot(e) == slot(f))")
	a.do("poll = lambda e: (cu.cuCtxSetCurrent(new(cu.cuDevicePrimaryCtxRetain, 0)), cu.cuEventRecord(e, None), [time.sleep(0.01) for _ in iter(lambda: cu.cuEventQuery(e), 0)])")
	a.do("for e in alike: threading.Thread(target=poll, args=[e]).start()")
	a.do("start(1); s, g = new(cu.cuStreamCreate, 1), c_void_p(); cu.cuStreamBeginCapture_v2(s, 2); launch(b'busy', stream=s); cu.cuStreamEndCapture(s, byref(g))")
	a.do("ready = new(cu.cuGraphInstantiateWithFlags, g, c_uint64(0))")
	a.send("while True: cu.cuGraphLaunch(ready, s); time.sleep(0.05)")
	a.await("both are told", func() bool { return strings.Count(a.stderr(), "stall: cuEventQuery") == 2 })
}
