// Package launch is gpuring run: it starts a program with the preload library in it,
// stays its parent, and reports on its waits from outside.
//
// One reactor passes signals on, reaps children and looks at the shared memory. What
// may block, such as a message, the trace or a scrape, has a goroutine of its own, so
// that a full pipe or a slow disk never delays a signal or the stall limit.
package launch

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/launch/dump"
	"github.com/gpuring/gpuring/internal/launch/library"
	"github.com/gpuring/gpuring/internal/launch/nvidia"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/report"
	"github.com/gpuring/gpuring/internal/launch/shared"
	"github.com/gpuring/gpuring/internal/launch/watch"
	"github.com/gpuring/gpuring/preload"
	"github.com/gpuring/gpuring/reactor"
)

const (
	statusStalled = 124 // as timeout(1)
	// reportGrace is how long the reports may still take once the launcher is told to end.
	reportGrace = 10 * time.Second
)

// Main runs the command line, and returns the status to exit with. If a signal ended
// the program, it ends this process in the same way instead. With an error, the
// status is 0 unless the error calls for a particular one.
func Main(args []string, stdout, stderr io.Writer) (status int, err error) {
	o, err := parse(args, stdout)
	if err != nil {
		return 0, err
	}
	if o.printEnv {
		path, err := library.Find(preload.Source)
		if err == nil {
			_, err = fmt.Fprintln(stdout, strings.Join(waitingEnv(o, path), "\n"))
		}
		return 0, err
	}
	l := &launcher{options: o, stderr: stderr, messages: make(chan string, 256), ended: make(chan struct{})}
	l.examined, l.triggered, l.asking, l.locked = map[int]bool{}, map[int]bool{}, map[int]bool{}, map[int]bool{}
	if err := l.start(); err != nil {
		l.jsonFile.abandon()
		l.traceFile.abandon()
		l.dumps.Tidy()
		if l.listener != nil {
			_ = l.listener.Close()
		}
		if refusal, ok := errors.AsType[*process.StartError](err); ok {
			status = refusal.Status
		}
		return status, err
	}
	return l.wait(), nil
}

type launcher struct {
	*options
	stderr              io.Writer
	obstacle            string // to preloading into the program
	jsonFile, traceFile *output
	listener            net.Listener
	dumps               dump.Folder // or ""
	gpus                nvidia.Monitor
	memory              *shared.Memory
	loop                *reactor.Reactor
	child               *process.Child

	messages chan string   // for standard error
	ended    chan struct{} // closed once the stall limit has ended the program

	// These are the loop's.
	watcher             *watch.Watcher
	ending              bool // the stall limit was passed, or the program has ended
	gathering           int  // commands that run, and dumps that are being read
	afterwards          func()
	examined, triggered map[int]bool // the processes for which -on-stall was run; which were asked for a dump
	asking, locked      map[int]bool
}

// start checks all that can be checked before the program runs, and starts it.
func (l *launcher) start() error {
	if err := process.Supported(); err != nil {
		return err
	}
	path, err := process.Find(l.command[0])
	if err != nil {
		return err
	}
	libraryPath, err := library.Find(preload.Source)
	if err != nil {
		return err
	}
	if err := l.openOutputs(path); err != nil {
		return err
	}
	records := 0
	if l.traceFile != nil {
		records = report.TraceRecords
	}
	if l.memory, err = shared.New(records); err != nil {
		return err
	}
	// Not io_uring: a few wake-ups gain nothing by it, and a seccomp filter that
	// kills for it would take down a program that runs well without the launcher.
	if l.loop, err = reactor.New(reactor.Options{Backend: "epoll", Logger: slog.New(slog.DiscardHandler)}); err != nil {
		return err
	}
	var more []string
	if l.dump != "" {
		if l.dumps, err = dump.New(l.dump); err != nil {
			return err
		}
		more = l.dumps.Env()
	}
	env := programEnv(l.options, library.ForEveryUser(libraryPath), l.memory, more...)
	var foreign bool
	if l.obstacle, foreign = process.Obstacle(path); foreign {
		env = os.Environ()
	}
	if l.obstacle != "" {
		l.print(fmt.Sprintf("%q %s: it runs unchanged", path, l.obstacle))
	}
	if l.listener != nil && strings.HasSuffix(l.metrics, ":0") {
		l.print(fmt.Sprintf("serving http://%v/metrics", l.listener.Addr()))
	}
	l.child, err = process.Start(l.loop, path, l.command, env)
	return err
}

func (l *launcher) openOutputs(program string) (err error) {
	if l.metrics != "" {
		if l.listener, err = net.Listen("tcp", l.metrics); err != nil {
			return errs.New(gpuring.ErrIO, "cannot serve -metrics: %w", err)
		}
	}
	if l.jsonFile, err = openOutput("json", l.json); err != nil {
		return err
	}
	if l.traceFile, err = openOutput("trace", l.trace); err != nil {
		return err
	}
	if l.jsonFile.is(l.trace) {
		return errs.New(gpuring.ErrInvalid, "-json and -trace both name %q: give each a file of its own", l.trace)
	}
	for _, o := range []*output{l.jsonFile, l.traceFile} {
		if o.is(program) {
			return errs.New(gpuring.ErrInvalid, "-%s names the program itself, and would write over it", o.flag)
		}
	}
	return nil
}

func (l *launcher) print(message string) {
	_, _ = io.WriteString(l.stderr, "gpuring: "+strings.ReplaceAll(message, "\n", "\ngpuring: ")+"\n")
}

// look runs on the loop.
func (l *launcher) look() {
	if overdue := l.watcher.Look(shared.Now()); len(overdue) > 0 && !l.ending {
		l.end(overdue)
	}
}

func (l *launcher) tick(err error) {
	if err != nil {
		return
	}
	l.look()
	if l.memory.Seen()&shared.SeenHook != 0 {
		l.gpus.Start(false)
	}
	_, _ = l.loop.AfterFunc(l.watcher.Next(), l.tick)
}

// onLoop runs fn there, and waits for it. The loop is never closed.
func (l *launcher) onLoop(fn func()) {
	done := make(chan struct{})
	if l.loop.Post(func() { defer close(done); fn() }) == nil {
		<-done
	}
}

func (l *launcher) state() (s watch.State) {
	l.onLoop(func() { l.look(); s = l.watcher.State() })
	return s
}

// wait follows the program to its end, and reports.
func (l *launcher) wait() int {
	l.jsonFile.begin()
	l.traceFile.begin()
	l.watcher = watch.New(l.memory, watch.Options{StallAfter: l.stallAfter, StallLimit: l.stallLimit, Host: l})
	l.gpus.OnXid = func(x nvidia.Xid) { l.onLoop(func() { l.look(); l.watcher.Xid(x) }) }
	if l.listener != nil {
		l.gpus.Start(true)
		go report.Serve(l.listener, l.state)
	}
	l.onLoop(func() { l.tick(nil) })
	over, reported := make(chan struct{}), make(chan bool, 1)
	go func() { reported <- l.report(over) }()

	var status process.Status
	select {
	case status = <-l.child.Done():
	case <-l.ended:
	}
	var stalled bool
	l.onLoop(func() {
		if stalled, l.ending = l.ending, true; !stalled {
			l.look() // which may find a dump
			l.afterGathering(func() { close(over) })
		}
	})
	giveUp := l.child.Unheard()
	if stalled {
		<-l.ended
		close(over)
		giveUp = l.ended
	}

	complete := false
	select {
	case complete = <-reported:
	case <-giveUp:
		select {
		case complete = <-reported:
		case <-time.After(reportGrace):
		}
	}
	l.dumps.Tidy()
	if stalled {
		return statusStalled
	}
	if code := status.PassOn(); code != 0 || complete {
		return code
	}
	return 1
}

// write writes the files that the flags name.
func (l *launcher) write(s watch.State) (err error) {
	if l.jsonFile != nil {
		err = l.jsonFile.failure(errors.Join(report.WriteJSON(l.jsonFile, s), l.jsonFile.Close()))
	}
	if l.traceFile == nil {
		return err
	}
	dropped, traceErr := report.WriteTrace(l.traceFile, l.memory, s.Open)
	if dropped > 0 && !l.quiet {
		l.Warn(fmt.Sprintf("the trace has the last %d events, of %d", report.TraceRecords, report.TraceRecords+dropped))
	}
	return errors.Join(err, l.traceFile.failure(errors.Join(traceErr, l.traceFile.Close())))
}

// report prints warnings until the run is over, and then all the rest. It reports
// whether the files were written.
func (l *launcher) report(over <-chan struct{}) bool {
	// The files do not wait for standard error, which may be stuck.
	final := make(chan watch.State, 1)
	var err error
	go func() {
		<-over
		s := l.state()
		err = l.write(s)
		final <- s
	}()
	for {
		select {
		case message := <-l.messages:
			l.print(message)
		case s := <-final:
			for len(l.messages) > 0 {
				l.print(<-l.messages)
			}
			if !l.quiet {
				l.print(strings.Join(report.Summary(s, report.Run{Observed: l.observe, Polls: l.polls, Obstacle: l.obstacle}), "\n"))
			}
			if err != nil {
				_, _ = fmt.Fprintln(l.stderr, err)
			}
			return err == nil
		}
	}
}
