package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// patience bounds a server's start and stop, and a fault run.
const patience = 15 * time.Second

// The only address that is ever dialled is one that a child printed in this form.
var greeting = regexp.MustCompile(`^listening on (http://127\.0\.0\.1:\d+) in mode \w+, on (.+)\n`)

// child is a running server.
type child struct {
	mode, url, device string
	cmd               *exec.Cmd
	log               bytes.Buffer // to be read only after cmd.Wait
}

// start runs a server on those CPUs, and returns once it listens.
func start(ctx context.Context, o options, mode string, cpus []int, flags ...string) (*child, error) {
	// The last of a repeated flag wins, so the user's cannot move the address.
	args := slices.Concat(o.serverFlags, flags, []string{"-mode", mode, "-addr", "127.0.0.1:0"})
	c := &child{mode: mode, cmd: exec.CommandContext(ctx, o.server, args...)}
	c.cmd.Stderr = &c.log
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout, err := c.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := onCPUs(cpus, c.cmd.Start); err != nil {
		return nil, fmt.Errorf("the server cannot be started (build it, or name it with -server): %w", err)
	}
	defer c.killAfter(patience).Stop()
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	m := greeting.FindStringSubmatch(line)
	if m == nil {
		_ = c.cmd.Process.Kill()
		_ = c.cmd.Wait()
		return nil, fmt.Errorf("the server did not come up on loopback (%v): %s%s", c.cmd.ProcessState, line, &c.log)
	}
	c.url, c.device = m[1], m[2]
	return c, nil
}

func (c *child) killAfter(d time.Duration) *time.Timer {
	return time.AfterFunc(d, func() { _ = c.cmd.Process.Kill() })
}

// stop sends SIGTERM, and fails unless the server then exits with that status.
func (c *child) stop(status int) error {
	_ = c.cmd.Process.Signal(syscall.SIGTERM)
	defer c.killAfter(patience).Stop()
	_ = c.cmd.Wait()
	if c.cmd.ProcessState.ExitCode() != status {
		return fmt.Errorf("after SIGTERM the server of mode %s gave %q, not exit status %d: %s", c.mode, c.cmd.ProcessState, status, &c.log)
	}
	return nil
}

// usage returns the CPU time and the number of all the server's threads, the
// driver's included.
func (c *child) usage() (cpu time.Duration, threads int, err error) {
	pid := c.cmd.Process.Pid
	var t unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|2), &t); err != nil { // the clock of clock_getcpuclockid
		return 0, 0, fmt.Errorf("the server's CPU clock cannot be read: %w", err)
	}
	tasks, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	return time.Duration(t.Nano()), len(tasks), err
}

func allowedCPUs() (cpus []int, err error) {
	var set unix.CPUSet
	err = unix.SchedGetaffinity(0, &set)
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, err
}

func pin(thread int, cpus []int) error {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	return unix.SchedSetaffinity(thread, &set)
}

// onCPUs runs fn on a thread that has only those CPUs. A process that fn starts
// inherits them, so its runtime and driver size themselves to match.
func onCPUs(cpus []int, fn func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before, err := allowedCPUs()
	if err == nil {
		err = pin(0, cpus)
	}
	if err != nil {
		return err
	}
	defer func() { _ = pin(0, before) }()
	return fn()
}

// pinSelf moves this whole process to those CPUs.
func pinSelf(cpus []int) error {
	runtime.GOMAXPROCS(len(cpus))
	// A thread made during a pass may have copied the old set.
	pinned := map[int]bool{}
	for known := -1; known != len(pinned); {
		known = len(pinned)
		tasks, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, task := range tasks {
			thread, _ := strconv.Atoi(task.Name())
			if err := pin(thread, cpus); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("the clients cannot be pinned: %w", err)
			}
			pinned[thread] = true
		}
	}
	return nil
}
