package process

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// task is what the kernel says of a thread. A process's first has tid == pid.
type task struct {
	name            string
	state           byte // as in proc(5)
	parent, threads int
	user            time.Duration
}

func (t task) dead() bool { return t.state == 'Z' || t.state == 'X' }

func readTask(pid, tid int) (t task, ok bool) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/stat", pid, tid))
	// The name may hold anything, brackets and spaces too.
	open, shut := bytes.IndexByte(stat, '('), bytes.LastIndexByte(stat, ')')
	if open < 0 || shut < open {
		return t, false
	}
	fields := strings.Fields(string(stat[shut+1:]))
	if len(fields) < 18 {
		return t, false
	}
	parent, err := strconv.Atoi(fields[1])
	threads, _ := strconv.Atoi(fields[17])
	ticks, _ := strconv.Atoi(fields[11])
	return task{string(stat[open+1 : shut]), fields[0][0], parent, threads, time.Duration(ticks) * 10 * time.Millisecond}, err == nil
}

// ownProc reports whether /proc numbers processes as this process does. It does not
// in a PID namespace that has kept its parent's /proc, and then only the program
// itself is known to be a descendant.
var ownProc = sync.OnceValue(func() bool {
	self, _ := os.Readlink("/proc/self")
	return self == strconv.Itoa(os.Getpid())
})

func isDescendant(pid int) bool {
	const maxDepth = 4096 // reused numbers could make a cycle of readings
	for depth := 0; depth < maxDepth && ownProc(); depth++ {
		t, ok := readTask(pid, pid)
		if !ok || t.parent == os.Getpid() {
			return ok
		}
		pid = t.parent
	}
	return false
}

// Alive reports whether pid is a descendant that has not died.
func (c *Child) Alive(pid int) bool {
	if !ownProc() {
		return pid == c.pid && !c.ended
	}
	t, ok := readTask(pid, pid)
	return ok && (!t.dead() || t.threads > 1) && isDescendant(pid)
}

// Thread is what is known of one of the program's threads.
type Thread struct {
	Process, Name string
	User          time.Duration // the CPU that it has used outside the kernel
	Queued        time.Duration // for which it could run, and had no core
}

// Thread reports whether a thread is a descendant's, and neither dead nor stopped.
func (c *Child) Thread(pid, tid int) (Thread, bool) {
	if !ownProc() {
		return Thread{}, c.Alive(pid) && c.stoppedBy == 0 && unix.Tgkill(pid, tid, 0) == nil
	}
	t, ok := readTask(pid, tid)
	if !ok || t.dead() || t.state == 'T' || t.state == 't' || !isDescendant(pid) {
		return Thread{}, false
	}
	first, _ := readTask(pid, pid)
	thread := Thread{Process: first.name, Name: t.name, User: t.user}
	schedule, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/schedstat", pid, tid))
	_, _ = fmt.Sscan(string(schedule), new(int64), &thread.Queued)
	return thread, true
}

// CPU returns what the descendants that have ended used.
func (c *Child) CPU() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_CHILDREN, &usage)
	return time.Duration(usage.Utime.Nano()+usage.Stime.Nano()) - c.inherited
}

// signalAll signals the program and every other descendant of this process, and
// returns how many it found. Signal 0 only counts them.
func (c *Child) signalAll(signal syscall.Signal) (found int) {
	if !c.ended && unix.Kill(c.pid, signal) == nil {
		found++
	}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || pid == c.witness || pid == c.pid && !c.ended {
			continue
		}
		// The handle comes first, so that a reused number cannot redirect the signal.
		p, err := os.FindProcess(pid)
		if err != nil {
			continue
		}
		if isDescendant(pid) && p.Signal(signal) == nil {
			found++
		}
		_ = p.Release()
	}
	return found
}

const (
	termGrace = 5 * time.Second  // from SIGTERM to SIGKILL
	killGrace = 10 * time.Second // after that: a process that hangs in the kernel may never die
)

// End gives every descendant SIGTERM, and later SIGKILL. It calls done, on the loop,
// once they have all gone or it has given up, with how many are left.
func (c *Child) End(done func(left int)) {
	c.signalAll(unix.SIGTERM)
	c.signalAll(unix.SIGCONT)
	began := time.Now()
	var check func(error)
	check = func(err error) {
		var signal syscall.Signal
		if time.Since(began) >= termGrace {
			signal = unix.SIGKILL
		}
		if left := c.signalAll(signal); left == 0 || err != nil || time.Since(began) >= termGrace+killGrace {
			done(left)
		} else if _, err := c.loop.AfterFunc(50*time.Millisecond, check); err != nil {
			done(left)
		}
	}
	check(nil)
}
