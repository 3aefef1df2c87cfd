//go:build cgo

package launch

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const realTime = syscall.Signal(40) // these queue, so two never arrive as one

func TestStreamsArgumentsAndStatusAreThePrograms(t *testing.T) {
	cmd := launcherFor("-quiet", "sh", "-c", `cat; printf '[%s]' "$@"; echo oops >&2; exit 42`, "sh", "-json", "", "a b", "--", "–x", "\xff$(id)")
	cmd.Stdin = strings.NewReader("input")
	stdout, stderr, status := finish(t, cmd)
	require.Equal(t, "input[-json][][a b][--][–x][\xff$(id)]", stdout)
	require.Equal(t, "oops\n", stderr)
	require.Equal(t, 42, status)
}

func TestProgramStartsAsIfDirectly(t *testing.T) {
	for name, setup := range map[string]string{
		"plain":               `exec "$@"`,
		"ignored signals":     `trap '' HUP INT QUIT PIPE TERM USR1 TSTP TTOU URG PROF 34; exec "$@"`,
		"ignored SIGCHLD":     `exec env --ignore-signal=CHLD "$@"`,
		"blocked signals":     `exec env --block-signal=INT,TERM,CHLD,USR2 "$@"`,
		"limits, descriptors": `ulimit -Sn 100; umask 027; exec "$@" <&- 7</dev/null`,
	} {
		t.Run(name, func(t *testing.T) {
			for _, probe := range [][]string{
				{"grep", "-hE", "^(SigIgn|SigBlk|Umask|Max open)", "/proc/self/status", "/proc/self/limits"},
				{"ls", "/proc/self/fd"},
			} {
				want, _, _ := finish(t, exec.Command("bash", append([]string{"-c", setup, "bash"}, probe...)...))
				got, stderr, status := finish(t, exec.Command("bash", append([]string{"-c", setup, "bash", self, "run", "--"}, probe...)...))
				require.Zero(t, status, stderr)
				require.NotEmpty(t, want)
				require.Equal(t, want, got)
			}
		})
	}
}

func TestDeathBySignalIsPassedOn(t *testing.T) {
	for _, signal := range []syscall.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGKILL, unix.SIGSEGV, unix.SIGABRT, unix.SIGPIPE, unix.SIGQUIT, realTime} {
		cmd := launcherFor("-json", "out.json", "--", "env", "--default-signal", puppet)
		cmd.Dir = t.TempDir() // for the puppet's core file
		j := startJob(t, cmd)
		j.send(fmt.Sprint("raise ", int(signal)))
		status := j.wait()
		require.True(t, status.Signaled(), "%v", signal)
		require.Equal(t, signal, status.Signal())
		require.False(t, status.CoreDump())
		require.Equal(t, 1, strings.Count(j.errOut.rest(), "\n"), "the summary, and no trace of the runtime's")
		require.Contains(t, readJSON[map[string]any](t, filepath.Join(cmd.Dir, "out.json")), "waits")
	}
}

// requireSignal checks that the puppet gets a signal once: the next is a marker that
// follows it through the launcher.
func (j *job) requireSignal(signal syscall.Signal) {
	j.t.Helper()
	require.Equal(j.t, int(signal), j.out.number("signal "))
	j.requireNoSignal()
}

func (j *job) requireNoSignal() {
	j.t.Helper()
	// Two threads may catch the two in either order, and two of a kind may count as one.
	path := fmt.Sprintf("/proc/%d/status", j.witness())
	eventually(j.t, "the launcher has asked the witness", func() bool {
		status, _ := os.ReadFile(path)
		return strings.Contains(string(status), "ShdPnd:\t0000000000000000")
	})
	kill(j.t, j.launcher, realTime+1)
	require.Equal(j.t, int(realTime+1), j.out.number("signal "))
}

func TestEachSignalArrivesOnce(t *testing.T) {
	j := startPuppet(t)
	j.do("catch 41")
	for _, signal := range []syscall.Signal{
		unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH, unix.SIGALRM, unix.SIGABRT, unix.SIGCONT, 34, realTime,
	} {
		j.do(fmt.Sprint("catch ", int(signal)))
		for _, target := range []int{j.launcher, -j.launcher, -j.launcher, j.launcher, j.program} {
			kill(t, target, signal)
			j.requireSignal(signal)
		}
	}

	j.do("tell-parent 10")
	j.requireNoSignal()

	j.do("leave-group") // as a direct child, it would have been the group
	kill(t, -j.launcher, unix.SIGINT)
	j.requireSignal(unix.SIGINT)
	j.end()
}

func TestSignalThatWasBlockedAtTheStartIsPassedOn(t *testing.T) {
	j := startJob(t, exec.Command("env", "--block-signal", self, "run", "--", "env", "--default-signal", puppet))
	j.do("catch 41")
	for _, signal := range []syscall.Signal{unix.SIGUSR1, unix.SIGWINCH, unix.SIGTERM, realTime} {
		j.do(fmt.Sprint("catch ", int(signal)))
		kill(t, j.launcher, signal)
		j.requireSignal(signal)
	}
	j.end()
}

func TestIgnoredSignalEndsNeither(t *testing.T) {
	j := startJob(t, exec.Command("sh", "-c", `trap '' HUP TERM; exec "$@"`, "sh", self, "run", "--", puppet))
	j.do("catch 41")
	for _, signal := range []syscall.Signal{unix.SIGHUP, unix.SIGTERM} {
		kill(t, j.launcher, signal)
		kill(t, -j.launcher, signal)
		j.requireNoSignal()
	}
	j.end()
}

func childrenOf(t *testing.T, pid int) (children []int) {
	entries, err := os.ReadDir("/proc")
	require.NoError(t, err)
	for _, entry := range entries {
		status, _ := os.ReadFile("/proc/" + entry.Name() + "/status")
		if child, err := strconv.Atoi(entry.Name()); err == nil && strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", pid)) {
			children = append(children, child)
		}
	}
	return children
}

func (j *job) witness() int {
	children := childrenOf(j.t, j.launcher)
	require.Len(j.t, children, 2)
	return children[0] + children[1] - j.program
}

func TestAKilledLauncherTakesTheProgramWithIt(t *testing.T) {
	gone := func(pid int) func() bool { return func() bool { return stateOf(pid) == "" || stateOf(pid) == "Z" } }
	for _, twist := range []string{"none", "the witness is dead", "the program has changed its user"} {
		j := startPuppet(t)
		witness := j.witness()
		if twist == "the witness is dead" {
			kill(t, witness, unix.SIGKILL)
			eventually(t, twist, gone(witness))
		} else if twist != "none" && os.Geteuid() == 0 {
			j.do("become 65534")
		}
		kill(t, j.launcher, unix.SIGKILL)
		j.wait()
		eventually(t, "the program has ended, with the twist "+twist, gone(j.program))
		eventually(t, "the witness has ended", gone(witness))
	}
}

func TestVariablesThatNameTheLauncherNameTheProgram(t *testing.T) {
	const script = `export WATCHDOG_PID=$$ LISTEN_PID=$$ SYSTEMD_EXEC_PID=1 OTHER_PID=$$; exec "$@" 3</dev/null`
	const program = `echo $((WATCHDOG_PID == $$)) $((LISTEN_PID == $$)) $SYSTEMD_EXEC_PID $((OTHER_PID == PPID)); readlink /proc/$$/fd/3`
	stdout, stderr, status := finish(t, exec.Command("sh", "-c", script, "sh", self, "run", "sh", "-c", program))
	require.Zero(t, status, stderr)
	require.Equal(t, "1 1 1 1\n/dev/null\n", stdout)
}

func TestSignalsArriveWithoutTheWitness(t *testing.T) {
	t.Parallel()
	j := startPuppet(t)
	j.do("catch 15")
	witness := j.witness()
	eventually(t, "pkill would not take the witness for the launcher", func() bool {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", witness))
		return strings.TrimRight(string(line), "\x00") == "signal-witness"
	})
	for _, blow := range []syscall.Signal{unix.SIGSTOP, unix.SIGKILL} {
		kill(t, witness, blow)
		kill(t, j.launcher, unix.SIGTERM)
		require.Equal(t, 15, j.out.number("signal "))
	}
	j.end()
}

func TestOutputEndsWhenTheProgramClosesIt(t *testing.T) {
	j := startPuppet(t)
	j.send("close 1")
	require.Empty(t, j.out.rest())
	j.end()
}

func TestNobodyReadsStandardError(t *testing.T) {
	t.Parallel()
	j := startPuppet(t)
	require.NoError(t, j.errOut.file.Close())
	j.send("exit 3")
	require.Equal(t, 3, j.wait().ExitStatus())

	// A full pipe holds the summary up, but not for good.
	j = startJob(t, launcherFor("sh", "-c", "echo pid $$; exec yes >&2"))
	eventually(t, "the pipe is full", func() bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", j.program))
		return string(name) == "yes\n" && stateOf(j.program) == "S"
	})
	kill(t, j.launcher, unix.SIGTERM)
	awaitState(t, j.program, "")
	kill(t, j.launcher, unix.SIGTERM)
	require.Equal(t, unix.SIGTERM, j.wait().Signal())
}

func TestStopIsFollowedOnlyIfItWasTheJobs(t *testing.T) {
	j := startPuppet(t)
	j.do("catch 41")
	for _, target := range []int{j.launcher, -j.launcher} {
		kill(t, target, unix.SIGTSTP)
		awaitState(t, j.program, "T")
		awaitState(t, j.launcher, "T")
		kill(t, target, unix.SIGCONT)
		j.requireNoSignal()
	}
	kill(t, j.program, unix.SIGSTOP)
	awaitState(t, j.program, "T")
	kill(t, j.program, unix.SIGCONT)
	j.requireNoSignal()
	j.end()
}

// terminal starts an interactive shell on a new pseudo-terminal, with no echo.
func terminal(t *testing.T) *job {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	raw, err := master.SyscallConn()
	require.NoError(t, err)
	var number int
	require.NoError(t, raw.Control(func(fd uintptr) {
		require.NoError(t, unix.IoctlSetPointerInt(int(fd), unix.TIOCSPTLCK, 0))
		number, err = unix.IoctlGetInt(int(fd), unix.TIOCGPTN)
		require.NoError(t, err)
	}))
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	cmd := exec.Command("env", "--default-signal", "PS1=", "HISTFILE=", "bash", "--norc", "--noediting", "-ib")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(t, cmd.Start())
	require.NoError(t, slave.Close())
	t.Cleanup(func() { _, _ = cmd.Process.Signal(unix.SIGHUP), cmd.Wait() })
	j := &job{t: t, cmd: cmd, in: master, out: newStream(t, master)}
	j.send("stty -echo noflsh; echo ready$((1+1))")
	j.out.until("ready2")
	return j
}

func (j *job) press(key string) {
	_, err := j.in.WriteString(key)
	require.NoError(j.t, err)
}

func (j *job) launchFromShell(line string) {
	j.send(fmt.Sprintf(line, self+" run -- "+puppet))
	j.program = j.out.number("pid ")
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", j.program))
	require.NoError(j.t, err)
	_, parent, _ := strings.Cut(string(status), "PPid:")
	_, err = fmt.Sscan(parent, &j.launcher)
	require.NoError(j.t, err)
}

func TestTerminalAndJobControl(t *testing.T) {
	j := terminal(t)
	j.launchFromShell("%s")
	j.do("catch 2", "catch 3", "catch 41")
	for range 10 {
		j.press("\x03")
		j.requireSignal(unix.SIGINT)
	}
	j.press("\x1c")
	j.requireSignal(unix.SIGQUIT)

	j.press("\x1a")
	j.out.until("Stopped")
	require.Equal(t, "T", stateOf(j.program))
	j.send("bg") // where reading the terminal stops it again
	j.out.until("Stopped")
	j.send("fg")
	j.out.until(puppet)
	j.do("catch 2")
	j.requireNoSignal() // or a SIGCONT that the launcher has yet to pass on would undo the next stop

	j.send("raise 20") // as an editor does for its own key
	j.out.until("Stopped")
	j.send("fg; echo status $?")
	j.out.until("ok")
	j.send("exit 7")
	require.Equal(t, 7, j.out.number("status "))
}

func TestCtrlCEndsAScriptAndAPipeline(t *testing.T) {
	j := terminal(t)
	j.launchFromShell(`bash -c 'for i in 1 2; do %s; done; exit 5' | cat`)
	j.press("\x03")
	j.out.until("gpuring: no hook was reached")
	awaitState(t, j.launcher, "")
	j.send("echo status ${PIPESTATUS[0]}")
	require.Equal(t, 130, j.out.number("status "))
}

func TestSummaryDoesNotStopABackgroundJob(t *testing.T) {
	j := terminal(t)
	j.send("stty tostop; " + self + " run true & wait $!; echo status $?")
	j.out.until("gpuring: no hook was reached")
	require.Zero(t, j.out.number("status "))
}

func TestAsAContainersFirstProcess(t *testing.T) {
	for name, flags := range map[string][]string{"own /proc": {"-Urpf", "--mount-proc"}, "the host's /proc": {"-Urpf"}} {
		t.Run(name, func(t *testing.T) {
			if out, err := exec.Command("unshare", append(flags, "true")...).CombinedOutput(); err != nil {
				t.Skipf("no PID namespace here: %v: %s", err, out)
			}
			start := func(args ...string) *job {
				j := startJob(t, exec.Command("unshare", append(append(flags, self, "run"), args...)...))
				require.Less(t, j.program, 100)
				return j
			}
			// The loop ends when the orphan has been reaped.
			j := start("sh", "-c", `orphan=$(sh -c 'true & echo $!'); while kill -0 $orphan 2>/dev/null; do sleep 0.01; done; exec `+puppet)
			j.do("attach", "waits 3 3000")
			kill(t, childrenOf(t, j.launcher)[0], unix.SIGTERM)
			require.Equal(t, 128+15, j.wait().ExitStatus())
			require.Contains(t, j.errOut.rest(), "waited 3.0 ms")

			j = start("-stall-limit", "50ms", puppet)
			j.do("attach")
			j.send("enter")
			require.Equal(t, 124, j.wait().ExitStatus())
		})
	}
}
