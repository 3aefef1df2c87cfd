package launch

import (
	"fmt"
	"strconv"
	"time"

	"github.com/gpuring/gpuring/internal/launch/dump"
	"github.com/gpuring/gpuring/internal/launch/watch"
)

const (
	onStallLimit = 30 * time.Second // for one run of -on-stall
	dumpLimit    = 30 * time.Second // for the driver to write a dump
)

// Report tells the user of a stall or a fault, and starts to gather what else they asked for. Like
// all in this file it runs on the loop, and keeps the launcher from ending by l.gathering.
func (l *launcher) Report(i *watch.Incident) {
	l.Warn(i.String())
	switch {
	case i.IsStall() && l.onStall != "" && !l.examined[i.Pid]:
		l.examined[i.Pid] = true
		l.runOnStall(i)
	case !i.IsStall() && l.dumps.Has(i.Pid):
		l.readDump(i)
	}
}

// runOnStall gives the command the program's names only as variables.
func (l *launcher) runOnStall(i *watch.Incident) {
	var rank, kernel string
	if i.Rank != nil {
		rank = strconv.Itoa(*i.Rank)
	}
	if len(i.Kernels) > 0 {
		kernel = i.Kernels[0].Name
	}
	env := withVariables([]string{
		fmt.Sprint("GPURING_PID=", i.Pid), fmt.Sprint("GPURING_TID=", i.Tid), "GPURING_RANK=" + rank, "GPURING_CALL=" + i.Call, "GPURING_KERNEL=" + kernel,
	})
	l.gathering++
	finished := func(inTime bool) {
		if !inTime {
			l.Warn(fmt.Sprintf("the -on-stall command for process %d was killed after %v", i.Pid, onStallLimit))
		}
		l.gathered()
	}
	if err := l.child.Run(l.onStall, env, onStallLimit, finished); err != nil {
		l.Warn(fmt.Sprint("cannot run the -on-stall command: ", err))
		l.gathered()
	}
}

// readDump waits for the driver to finish a process's dump, and names the kernel.
func (l *launcher) readDump(i *watch.Incident) {
	l.gathering++
	go func(pid int) {
		var grids []dump.Grid
		var err error
		for deadline, alive := time.Now().Add(dumpLimit), true; alive && grids == nil && time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
			l.onLoop(func() { alive = l.child.Alive(pid) })
			grids, err = l.dumps.Read(pid)
		}
		l.onLoop(func() {
			if l.dumps.Has(pid) {
				i.Dump, i.Running = l.dumps.Path(pid), grids
			}
			if err != nil {
				l.Warn(fmt.Sprintf("the dump of process %d names no kernel: %v", pid, err))
			}
			for _, g := range grids {
				shape := fmt.Sprintf("grid %v, block %v", g.Grid, g.Block)
				if g.Grid[0] == 0 {
					shape = "which had just ended"
				}
				l.Warn(fmt.Sprintf("the kernel is %s, %s, by the dump %s", watch.Shorten(g.Name), shape, i.Dump))
			}
			l.gathered()
		})
	}(i.Pid)
}

func (l *launcher) gathered() {
	if l.gathering--; l.gathering == 0 && l.afterwards != nil {
		next := l.afterwards
		l.afterwards = nil
		next()
	}
}

// afterGathering calls next once no command runs and no dump is being read.
func (l *launcher) afterGathering(next func()) {
	l.afterwards = next
	l.gathering++
	l.gathered()
}

// end ends the program at -stall-limit: once the commands have seen it alive, and the dumps are written.
func (l *launcher) end(overdue []*watch.Incident) {
	l.ending = true
	l.Warn(fmt.Sprintf("%s in process %d is past -stall-limit %v, so the program is ended", overdue[0].Call, overdue[0].Pid, l.stallLimit))
	l.afterGathering(func() {
		for _, i := range overdue {
			if l.dumps == "" || l.triggered[i.Pid] {
				continue
			}
			if err := l.dumps.Trigger(i.Pid); err != nil {
				l.Warn(fmt.Sprintf("process %d gives no dump: %v", i.Pid, err))
			} else {
				l.triggered[i.Pid] = true
				l.readDump(i)
			}
		}
		l.afterGathering(func() {
			l.child.End(func(left int) {
				if left > 0 {
					l.Warn(fmt.Sprintf("%d of its processes did not die of SIGKILL, and may be stuck in the GPU's kernel driver", left))
				}
				close(l.ended)
			})
		})
	})
}
