//go:build cgo

package launch

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/launch/library"
)

const patience = 30 * time.Second

// self is this test binary, which is also the launcher. puppet is testdata/puppet.c, and
// empty a library that does nothing, so that only the puppet writes the shared memory.
var self, puppet, empty string

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "run" {
		status, err := Main(os.Args[2:], os.Stdout, os.Stderr)
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = max(status, 1)
		}
		os.Exit(status)
	}
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	folder, err := os.MkdirTemp("", "launch")
	must(err)
	self, err = os.Executable()
	must(err)
	puppet, empty = filepath.Join(folder, "puppet"), filepath.Join(folder, library.Name)
	must(cc("-Wall", "-Wextra", "-Werror", "-I../../preload/src", "-o", puppet, "testdata/puppet.c"))
	must(cc("-shared", "-o", empty, "-xc", os.DevNull))
	must(os.Chmod(folder, 0o755)) // or root would copy the library to where others can read it
	must(os.Setenv(library.Env, empty))
	must(os.Setenv("GORACE", "atexit_sleep_ms=0 halt_on_error=1"))
	m.Run()
	must(os.RemoveAll(folder))
}

func cc(args ...string) error {
	if out, err := exec.Command("cc", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

func launcherFor(args ...string) *exec.Cmd {
	return exec.Command(self, append([]string{"run"}, args...)...)
}

// finish runs a command to its end.
func finish(t *testing.T, cmd *exec.Cmd) (stdout, stderr string, status int) {
	t.Helper()
	var out, errOut strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errOut
	err := cmd.Run()
	require.NotNil(t, cmd.ProcessState, "%v", err)
	return out.String(), errOut.String(), cmd.ProcessState.ExitCode()
}

// stream is output that a test reads as it comes.
type stream struct {
	t      *testing.T
	file   *os.File
	reader *bufio.Reader
}

func newStream(t *testing.T, file *os.File) *stream {
	t.Cleanup(func() { _ = file.Close() })
	require.NoError(t, file.SetReadDeadline(time.Now().Add(patience)))
	return &stream{t, file, bufio.NewReader(file)}
}

func (s *stream) line() string {
	s.t.Helper()
	line, err := s.reader.ReadString('\n')
	require.NoError(s.t, err, "after %q", line)
	return strings.TrimRight(line, "\r\n")
}

// until skips lines up to one that has text, and returns what follows the text there.
func (s *stream) until(text string) string {
	s.t.Helper()
	var skipped string
	for {
		line, err := s.reader.ReadString('\n')
		if _, rest, ok := strings.Cut(line, text); ok {
			return strings.TrimRight(rest, "\r\n")
		}
		skipped += line
		require.NoError(s.t, err, "no %q in:\n%s", text, skipped)
	}
}

func (s *stream) number(after string) int {
	s.t.Helper()
	n, err := strconv.Atoi(s.until(after))
	require.NoError(s.t, err)
	return n
}

func (s *stream) rest() string {
	s.t.Helper()
	rest, err := io.ReadAll(s.reader)
	require.NoError(s.t, err)
	return string(rest)
}

// job is a launcher with the puppet, in a process group of its own.
type job struct {
	t                 *testing.T
	cmd               *exec.Cmd
	in                *os.File
	out, errOut       *stream
	launcher, program int
	url               string
}

func startPuppet(t *testing.T, flags ...string) *job {
	return startJob(t, launcherFor(append(flags, "--", puppet)...))
}

func startJob(t *testing.T, cmd *exec.Cmd) *job {
	t.Helper()
	var ours, theirs [3]*os.File
	for i := range ours {
		var err error
		ours[i], theirs[i], err = os.Pipe()
		require.NoError(t, err)
	}
	ours[0], theirs[0] = theirs[0], ours[0]
	cmd.Stdin, cmd.Stdout, cmd.Stderr = theirs[0], theirs[1], theirs[2]
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	}
	require.NoError(t, cmd.Start())
	for _, file := range theirs {
		require.NoError(t, file.Close())
	}
	j := &job{t: t, cmd: cmd, in: ours[0], out: newStream(t, ours[1]), errOut: newStream(t, ours[2]), launcher: cmd.Process.Pid}
	t.Cleanup(func() {
		_ = j.in.Close()
		if cmd.ProcessState == nil {
			_ = syscall.Kill(-j.launcher, syscall.SIGKILL)
			_ = cmd.Wait()
		}
	})
	j.program = j.out.number("pid ")
	return j
}

// send gives the puppet a command that it does not answer with "ok".
func (j *job) send(command string) {
	j.t.Helper()
	_, err := fmt.Fprintln(j.in, command)
	require.NoError(j.t, err)
}

func (j *job) do(commands ...string) {
	j.t.Helper()
	for _, command := range commands {
		j.send(command)
		require.Equal(j.t, "ok", j.out.line(), command)
	}
}

func (j *job) wait() syscall.WaitStatus {
	j.t.Helper()
	timer := time.AfterFunc(patience, func() { _ = j.cmd.Process.Kill() })
	_ = j.cmd.Wait()
	require.True(j.t, timer.Stop(), "the launcher did not end")
	return j.cmd.ProcessState.Sys().(syscall.WaitStatus)
}

// end has the puppet exit well, and returns what was left on standard error.
func (j *job) end() string {
	j.t.Helper()
	require.NoError(j.t, j.in.Close())
	require.Zero(j.t, j.wait())
	return j.errOut.rest()
}

// get needs the flag -metrics 0.
func (j *job) get(path string) (status int, body string) {
	j.t.Helper()
	if j.url == "" {
		j.url = strings.TrimSuffix(j.errOut.until("serving "), "/metrics")
		require.Contains(j.t, j.url, "http://127.0.0.1:")
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	response, err := client.Get(j.url + path)
	require.NoError(j.t, err)
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	require.NoError(j.t, err)
	return response.StatusCode, string(text)
}

func (j *job) health() int {
	status, _ := j.get("/healthz")
	return status
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(2 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "never saw that %s", what)
	}
}

// stateOf returns a process's letter in ps, or "" if there is no such process.
func stateOf(pid int) string {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return ""
	}
	return strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))[0]
}

func awaitState(t *testing.T, pid int, want string) {
	t.Helper()
	eventually(t, fmt.Sprintf("process %d is in state %q", pid, want), func() bool { return stateOf(pid) == want })
}

func kill(t *testing.T, pid int, signal syscall.Signal) {
	t.Helper()
	require.NoError(t, syscall.Kill(pid, signal))
}

func readJSON[T any](t *testing.T, path string) (value T) {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &value), "%s", text)
	return value
}
