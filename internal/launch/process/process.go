// Package process runs one program as a child that behaves, to its terminal, its
// shell and its supervisor, as if they had started it themselves.
//
// The program stays in this process's group, so the terminal and job control are
// its own. A signal that is sent to the group therefore reaches it directly, and one
// that is sent to this process alone must be passed on. The kernel does not say
// which of the two a signal was. So a second child, the witness, sits in the group
// with every signal blocked: what is pending there too went to the group.
//
// The witness also kills the program if this process dies first. The kernel does that
// sooner, but not once the program has changed its user.
//
// The package takes over the signals and the children of the whole process, and so
// can be used once in its life.
package process

import (
	"errors"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/reactor"
)

// caught is struct caught_signal.
type caught struct {
	at             int64
	number, sender int32
}

func (c *caught) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(c)), unsafe.Sizeof(*c)) }

// Child is a running program. Its methods, but for Done and Unheard, belong to the loop.
type Child struct {
	loop      *reactor.Reactor
	pid       int
	signals   int // the pipe that the handler fills
	done      chan Status
	unheard   chan struct{}
	inherited time.Duration // the CPU of children from before this process was exec'd
	ended     bool          // and reaped, so pid may be another's

	witness, witnessFD int
	witnessed          [32]caught // each standard signal, as and when it was last found to be the group's

	commands map[int]func() // what to do when each has ended

	askedToStop bool           // since the last SIGCONT
	passedStop  bool           // and it was this process that told the program
	stoppedBy   syscall.Signal // 0 while the program runs
}

// Start runs the program at path. From then on the loop passes signals on, follows
// the program's stops, and reaps every orphan among its descendants.
//
// This process gives up the descriptors that it inherited, but for standard error,
// so that a pipe or a lock ends when the program closes it. If it is killed, so is
// the program. The caller stays locked to its thread, and must never exit.
func Start(loop *reactor.Reactor, path string, args, env []string) (*Child, error) {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, errs.New(gpuring.ErrIO, "cannot make a pipe: %w", err)
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "cannot make a socket pair: %w", err)
	}
	c := &Child{loop: loop, signals: pipe[0], witnessFD: pair[0], done: make(chan Status, 1), unheard: make(chan struct{}, 1), commands: map[int]func(){}}
	c.inherited = c.CPU()
	// Without this an orphan would stop being a descendant, and could not be ended.
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
	signal.Ignore(unix.SIGPIPE) // or the runtime would die of a closed standard error, whatever the handler
	catchSignals(pipe[1])

	runtime.LockOSThread() // the kernel tells the program of this thread's death
	open := append(descriptors(), pair[:]...)
	c.pid, c.witness, err = fork(path, args, env, pair[1], slices.Max(open))
	_ = unix.Close(pair[1])
	if err != nil {
		return nil, refusal(path, err)
	}
	closeInherited(open)
	return c, loop.Post(func() { c.onSignals(nil) })
}

// descriptors lists those that are open.
func descriptors() (open []int) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil {
			open = append(open, fd)
		}
	}
	return open
}

func closeInherited(open []int) {
	for _, fd := range open {
		// All of our own are close-on-exec.
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd > 2 && err == nil && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
	if null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0); err == nil {
		_, _, _ = unix.Dup3(null, 0, 0), unix.Dup3(null, 1, 0), unix.Close(null)
	}
}

// Done gets one value, when the program has ended.
func (c *Child) Done() <-chan Status { return c.done }

// Unheard gets a value when a signal asks for an end after the program has ended.
func (c *Child) Unheard() <-chan struct{} { return c.unheard }

// onSignals handles all that has been caught, and waits for more.
func (c *Child) onSignals(err error) {
	if errors.Is(err, gpuring.ErrClosed) {
		return
	}
	for {
		var s caught
		if n, _ := unix.Read(c.signals, s.bytes()); n <= 0 {
			break
		}
		if syscall.Signal(s.number) != unix.SIGCHLD {
			c.pass(s)
		}
	}
	c.reap()
	c.followStop()
	_ = c.loop.Readable(c.signals).Op().OnDone(c.onSignals) // fails only once the loop closes
}

// pass gives the program a signal, unless it has had it.
func (c *Child) pass(s caught) {
	signal := syscall.Signal(s.number)
	had := c.wentToGroup(s)
	switch signal {
	case unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT:
		if c.ended && len(c.unheard) == 0 {
			c.unheard <- struct{}{}
		}
	case unix.SIGTSTP, unix.SIGTTIN:
		c.askedToStop, c.passedStop = true, c.passedStop || !had
	case unix.SIGCONT:
		// A stop that was passed on may have arrived after the group's SIGCONT.
		had = had && !c.passedStop
		c.askedToStop, c.passedStop = false, false
	}
	// Our own SIGPIPE is not the program's, nor is what it tells its parent.
	if sender := int(s.sender); !had && !c.ended && sender != os.Getpid() && sender != c.pid {
		_ = unix.Kill(c.pid, signal)
	}
}

// wentToGroup reports whether s was sent to a group that has the program in it.
func (c *Child) wentToGroup(s caught) bool {
	standard := int(s.number) < len(c.witnessed)
	// The witness holds one of each standard signal, however many were sent.
	if !standard || s.at > c.witnessed[s.number].at || s.sender != c.witnessed[s.number].sender {
		if !c.askWitness(s) {
			return false
		}
		if standard {
			var now unix.Timespec
			_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
			c.witnessed[s.number] = caught{now.Nano(), s.number, s.sender}
		}
	}
	group, err := unix.Getpgid(c.pid)
	return err == nil && group == unix.Getpgrp()
}

// askWitness says no for a witness that is dead or silent: twice is better than never.
// The kernel signals the newest members of a group first, so the witness is not behind.
func (c *Child) askWitness(s caught) bool {
	const patienceMs = 2000
	if unix.Send(c.witnessFD, s.bytes(), unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT) != nil {
		return false
	}
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(c.witnessFD), Events: unix.POLLIN}}, patienceMs)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if ready <= 0 {
			return false
		}
		var answer caught
		if n, _ := unix.Read(c.witnessFD, answer.bytes()); n <= 0 {
			return false
		}
		if answer.at == s.at { // else it is the late answer to an earlier question
			return answer.number != 0
		}
	}
}

// reap collects every child that has changed state.
func (c *Child) reap() {
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG|unix.WUNTRACED|unix.WCONTINUED, nil)
		switch {
		case pid <= 0:
			return
		case pid == c.witness && status.Stopped():
			_ = unix.Kill(pid, unix.SIGCONT)
		case pid == c.witness && !status.Continued():
			c.witness = 0
		case c.commands[pid] != nil && !status.Stopped() && !status.Continued():
			c.commands[pid]()
		case pid != c.pid || c.ended:
		case status.Stopped():
			c.stoppedBy = status.StopSignal()
		case status.Continued():
			c.stoppedBy = 0
		default:
			c.ended, c.stoppedBy = true, 0
			c.dismissWitness()
			c.done <- Status(status)
		}
	}
}

func (c *Child) dismissWitness() {
	if c.witness != 0 && unix.Kill(c.witness, unix.SIGKILL) == nil {
		_, _ = unix.Wait4(c.witness, nil, 0, nil)
	}
	c.witness = 0
}

// followStop stops this process too if the job was stopped, since its shell waits to
// see that. It does not follow a stop of the program alone, by a debugger or a tool:
// that would later continue the program alone.
func (c *Child) followStop() {
	if signal := c.stoppedBy; signal != 0 && (c.askedToStop || signal != unix.SIGSTOP && hasTerminal()) {
		c.stoppedBy = 0
		raise(signal)
	}
}

func hasTerminal() bool {
	fd, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	return err == nil && unix.Close(fd) == nil
}

// Status is how the program ended.
type Status unix.WaitStatus

// PassOn ends this process by the signal that ended the program, if one did.
// Otherwise it returns the status to exit with, which for a signal that cannot end
// PID 1 is the shell's 128 plus its number.
func (s Status) PassOn() int {
	status := unix.WaitStatus(s)
	if !status.Signaled() {
		return status.ExitStatus()
	}
	// A core file of ours could replace the program's.
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	raise(status.Signal())
	return 128 + int(status.Signal())
}
