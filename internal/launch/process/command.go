package process

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Run has the shell run a command beside the program, with its output on standard error. It calls
// done, on the loop, when that has ended or its time is up. What is left of it is then killed.
func (c *Child) Run(command string, env []string, limit time.Duration, done func(inTime bool)) error {
	pid, err := syscall.ForkExec("/bin/sh", []string{"sh", "-c", command}, &syscall.ProcAttr{
		Env: env, Files: []uintptr{os.Stdin.Fd(), os.Stderr.Fd(), os.Stderr.Fd()}, Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return err
	}
	over := false
	end := func(inTime bool) {
		if !over {
			over = true
			delete(c.commands, pid)
			_ = unix.Kill(-pid, unix.SIGKILL)
			done(inTime)
		}
	}
	c.commands[pid] = func() { end(true) }
	_, _ = c.loop.AfterFunc(limit, func(error) { end(false) }) // fails only once the loop closes
	return nil
}
