package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/method"
	"github.com/gpuring/gpuring/bench/internal/report"
	"github.com/gpuring/gpuring/bench/internal/worker"
)

// logVariable names the file in which the mock children log what they are asked.
const logVariable = "GPURING_BENCH_TEST_LOG"

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "bench" {
		mockWorker()
		return
	}
	os.Exit(m.Run())
}

// mockWorker acts by its method: hostfunc crashes in steady-1ms, sleep-poll
// hangs, and blocking grows threads in streams-8.
func mockWorker() {
	log, _ := os.OpenFile(os.Getenv(logVariable), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.NewFile(3, ""))
	var setup method.Setup
	_ = requests.Decode(&setup)
	_, _ = fmt.Fprintln(log, "open", setup.Method)
	fmt.Println("a driver's chatter")
	reply := worker.Reply{Device: "sim", Backend: setup.Backend, Threads: 5, Wall: time.Second}
	for turn := (worker.Turn{}); replies.Encode(reply) == nil && requests.Decode(&turn) == nil; {
		_, _ = fmt.Fprintln(log, turn.Scenario.Name, setup.Method, turn.Round, turn.Span)
		switch {
		case setup.Method == "hostfunc" && turn.Scenario.Name == "steady-1ms":
			panic("planted")
		case setup.Method == "sleep-poll":
			_, _ = io.Copy(io.Discard, os.Stdin)
		case setup.Method == "blocking" && turn.Scenario.Name == "streams-8":
			reply.Threads += 8
		}
	}
}

// mocked runs the command with mock children.
func mocked(t *testing.T, args string) (rows []string, log string, err error) {
	path := filepath.Join(t.TempDir(), "log")
	t.Setenv(logVariable, path)
	var out bytes.Buffer
	err = Main(strings.Fields("-json "+args), &out, io.Discard)
	_, waitErr := unix.Wait4(-1, nil, unix.WNOHANG, nil)
	require.ErrorIs(t, waitErr, unix.ECHILD, "a child is left")
	saved, _ := report.ReadJSON(&out)
	for _, r := range saved {
		rows = append(rows, r.Scenario+" "+r.Method+" "+r.Backend)
	}
	text, _ := os.ReadFile(path)
	return rows, string(text), err
}

func TestRoundsInterleave(t *testing.T) {
	_, log, err := mocked(t, "-scenario jitter -method spin,blocking -rounds 3 -duration 30ms")
	require.NoError(t, err)
	require.Equal(t, []string{
		"jitter spin 0 10ms", "jitter blocking 0 10ms", "jitter blocking 1 10ms", "jitter spin 1 10ms",
		"jitter spin 2 10ms", "jitter blocking 2 10ms", "",
	}, strings.Split(log, "\n")[2:])
}

func TestOnlyAChildThatGrewIsReplaced(t *testing.T) {
	_, log, err := mocked(t, "-scenario jitter,streams-8,idle -method spin,blocking")
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(log, "open spin"))
	require.Equal(t, 2, strings.Count(log, "open blocking"))
}

func TestOursAppearOnEachBackend(t *testing.T) {
	rows, _, err := mocked(t, "-scenario jitter -method wait,ondone,spin -backend epoll,naive,gpu-reactor")
	require.NoError(t, err)
	require.Equal(t, []string{"jitter wait epoll", "jitter wait naive", "jitter ondone epoll", "jitter spin none"}, rows)
}

const trace = "../internal/workload/testdata/llama-decode.tsv"

func TestATraceTakesThePlaceOfTheDefaultScenarios(t *testing.T) {
	rows, _, err := mocked(t, "-method spin -replay "+trace)
	require.NoError(t, err)
	require.Equal(t, []string{"replay-llama-decode spin none"}, rows)
	rows, _, err = mocked(t, "-method spin -scenario drift -replay "+trace)
	require.NoError(t, err)
	require.Equal(t, []string{"drift spin none", "replay-llama-decode spin none"}, rows)
}

func TestOnlyAllBringsInTheMethodsThatAreTold(t *testing.T) {
	for args, told := range map[string]bool{"": false, "-method=all": true} {
		o, err := parse(strings.Fields(args), io.Discard)
		require.NoError(t, err)
		require.True(t, slices.ContainsFunc(o.methods, func(m method.Method) bool { return m.Name == "nap-poll" }))
		require.Equal(t, told, slices.ContainsFunc(o.methods, func(m method.Method) bool { return m.Name == "oracle" }))
	}
}

func TestADeadChildLosesOnlyItsRow(t *testing.T) {
	rows, _, err := mocked(t, "-scenario steady-1ms,idle -method hostfunc,spin")
	require.ErrorContains(t, err, "steady-1ms: the process for hostfunc died (exit status 2)")
	require.ErrorContains(t, err, "panic: planted")
	require.Equal(t, []string{"steady-1ms spin none", "idle hostfunc none", "idle spin none"}, rows)
}

func TestAHungChildIsKilled(t *testing.T) {
	defer func(old time.Duration) { turnPatience = old }(turnPatience)
	turnPatience = 0
	rows, _, err := mocked(t, "-scenario idle -method sleep-poll -duration 5ms")
	require.ErrorIs(t, err, gpuring.ErrTimeout)
	require.ErrorContains(t, err, "idle: the process for sleep-poll gave no answer")
	require.Empty(t, rows)
}

func TestBadInputIsRefusedBeforeAnythingRuns(t *testing.T) {
	for args, cause := range map[string]string{
		"-scenario fast":                         `no scenario "fast"`,
		"-scenario ,":                            "-scenario names nothing",
		"-method spin,nap":                       `no method "nap"`,
		"-method spin, wait":                     `"wait" is none`,
		"-device tpu":                            `no device kind "tpu"`,
		"-backend epoll,kqueue":                  `no backend "kqueue"`,
		"-plan flag:park=1":                      "park",
		"-duration 5":                            `-duration "5"`,
		"-duration -1s":                          `-duration "-1s"`,
		"-duration 1,5s":                         `-duration "1,5s"`,
		"-duration 2ms":                          "each of 5 rounds",
		"-duration 1h -scenario steady-1us":      "use more -rounds",
		"-rounds 0":                              "-rounds 0",
		"-duration 9ms -rounds 010":              "each of 10 rounds",
		"-cores 099999":                          "-cores 99999",
		"-rounds many":                           "-rounds",
		"-cores -1":                              "-cores -1",
		"-cores 99999":                           "-cores 99999",
		"-backend naive -method ondone":          "needs a loop",
		"-method fill":                           "runs in none",
		"-scenario fill -method wait":            "runs in none",
		"-scenario fill,idle -method blocking":   "scenario fill has none",
		"-from rows -rounds 2":                   "-rounds cannot go with it",
		"-from " + t.TempDir() + "/absent":       "no such file",
		"-svg " + t.TempDir() + "/absent/x":      "-svg",
		"-replay " + t.TempDir() + "/absent":     "no such file",
		"-replay bench_test.go":                  "-replay bench_test.go: line 1: the header has no column at_us",
		"-replay " + trace + " -replay " + trace: "another trace has the name",
		"-fast":                                  "-fast",
	} {
		_, log, err := mocked(t, args)
		require.ErrorContains(t, err, cause, args)
		require.NotEqual(t, gpuring.ErrInternal, gpuring.CodeOf(err), args)
		require.Empty(t, log, args)
	}
}

func TestFlagsAsTyped(t *testing.T) {
	read := func(args ...string) string {
		o, err := parse(args, io.Discard)
		require.NoError(t, err)
		var methods []string
		for _, m := range o.methods {
			methods = append(methods, m.Name)
		}
		return fmt.Sprint(o.device, o.backends, o.plan, o.scenarios, methods, o.duration)
	}
	require.Equal(t,
		read("-device=sim", "-backend=epoll", "-plan=poll", "-scenario=steady-1.5ms,idle", "-method=ondone,sleep-poll", "-duration=2.5s"),
		read("--device", " SIM ", "-backend", "'Epoll',", "-plan", `"POLL"`, "-scenario", "Steady_1.5ms， idle, idle,",
			"-method", "On-Done; sleep_poll", "-duration", "2.5 S"))
}
