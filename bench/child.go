package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/bench/internal/worker"
	"github.com/gpuring/gpuring/internal/errs"
)

// workerFlag makes the command a child. It is no part of the command line.
const workerFlag = "-worker"

// child is a process that runs worker.Serve.
type child struct {
	name     string
	process  *os.Process
	requests io.Writer
	replies  *os.File
	gone     chan struct{} // closed once the process is reaped; the next two are then set
	exit     error
	stderr   head
}

// head keeps the start of what is written to it, where a crash says why.
type head struct{ text []byte }

func (h *head) Write(p []byte) (int, error) {
	h.text = append(h.text, p[:min(len(p), 4096-len(h.text))]...)
	return len(p), nil
}

// startChild starts this program again, on the given cores unless that is nil.
func startChild(name string, cores *unix.CPUSet) (*child, error) {
	c := &child{name: name, gone: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The child inherits this thread's affinity, and is killed if the thread
		// ends. So the thread stays until the child has gone, and is not reused.
		runtime.LockOSThread()
		cmd, err := c.start(cores)
		if started <- err; err == nil {
			c.exit = cmd.Wait()
			close(c.gone)
		}
	}()
	if err := <-started; err != nil {
		return nil, errs.New(gpuring.ErrIO, "the process for %s cannot start: %w", name, err)
	}
	return c, nil
}

func (c *child) start(cores *unix.CPUSet) (*exec.Cmd, error) {
	if cores != nil {
		if err := unix.SchedSetaffinity(0, cores); err != nil {
			return nil, err
		}
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	replies, theirs, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer func() { _ = theirs.Close() }()

	cmd := exec.Command(self, "bench", workerFlag)
	// Replies have a descriptor of their own, since drivers and tools print.
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = &c.stderr, &c.stderr, []*os.File{theirs}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.WaitDelay = time.Second
	if c.requests, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, replies.Close())
	}
	c.process, c.replies = cmd.Process, replies
	return cmd, nil
}

// serveParent is the child's end of start.
func serveParent() error {
	const replies = 3
	syscall.CloseOnExec(replies)
	return worker.Serve(os.Stdin, os.NewFile(replies, "replies"))
}

// ask sends a request and awaits its reply. After a failure the child is gone.
func (c *child) ask(ctx context.Context, request any, patience time.Duration) (r worker.Reply, err error) {
	_ = json.NewEncoder(c.requests).Encode(request) // a dead child shows below
	_ = c.replies.SetReadDeadline(time.Now().Add(patience))
	defer context.AfterFunc(ctx, func() { _ = c.replies.Close() })()
	if err = json.NewDecoder(c.replies).Decode(&r); err == nil && r.Code == 0 {
		return r, nil
	}
	switch c.stop(); {
	case ctx.Err() != nil:
		return r, errInterrupted
	case err == nil:
		return r, errs.New(r.Code, "%s: %s", c.name, r.Error)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return r, errs.New(gpuring.ErrTimeout, "the process for %s gave no answer in %v, and was killed%s", c.name, patience, c.lastWords())
	}
	return r, errs.New(gpuring.ErrInternal, "the process for %s died%s", c.name, c.lastWords())
}

var errInterrupted = errs.New(gpuring.ErrCancelled, "interrupted")

// stop kills the child and reaps it. One that a driver holds in the kernel is
// given up on, with the kill pending.
func (c *child) stop() {
	_ = c.process.Kill() // it may have ended already
	_ = c.replies.Close()
	select {
	case <-c.gone:
	case <-time.After(10 * time.Second):
	}
}

// lastWords returns how a stopped child ended, and what it printed.
func (c *child) lastWords() string {
	select {
	case <-c.gone:
	default:
		return ""
	}
	var words string
	if c.exit != nil {
		words = " (" + c.exit.Error() + ")"
	}
	if text := strings.TrimSpace(string(c.stderr.text)); text != "" {
		words += ":\n" + text
	}
	return words
}
