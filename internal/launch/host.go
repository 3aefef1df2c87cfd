package launch

import (
	"time"

	"github.com/gpuring/gpuring/internal/launch/nvidia"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/sys"
)

// The launcher is its watcher's Host, with Report in incidents.go. All of this runs on the loop.

func (l *launcher) Thread(pid, tid int) (process.Thread, bool) { return l.child.Thread(pid, tid) }
func (l *launcher) Alive(pid int) bool                         { return l.child.Alive(pid) }
func (l *launcher) CPU() time.Duration                         { return l.child.CPU() }
func (l *launcher) Throttled() time.Duration                   { return sys.Throttled() }
func (l *launcher) GPU(uuid string) (nvidia.Usage, bool)       { return l.gpus.Usage(uuid) }
func (l *launcher) Dump(pid int) (written, asked bool)         { return l.dumps.Has(pid), l.triggered[pid] }

// Warn never blocks: while nobody reads standard error, warnings past a few hundred are dropped.
func (l *launcher) Warn(message string) {
	select {
	case l.messages <- message:
	default:
	}
}

// lockPatience is how long the driver may take to say whether a process is locked, its start in this process
// included. One that hangs says no, and is not asked again until it has answered.
const lockPatience = 15 * time.Second

// Locked knows an answer only during the look that follows it.
func (l *launcher) Locked(pid int) (locked, known bool) {
	if locked, known = l.locked[pid]; known || l.asking[pid] {
		return locked, known
	}
	l.asking[pid] = true
	go func() {
		answer := make(chan bool, 1)
		go func() { answer <- nvidia.Locked(pid) }()
		select {
		case locked := <-answer:
			l.onLoop(func() { l.locked[pid] = locked; l.look() })
		case <-time.After(lockPatience):
			l.onLoop(func() { l.locked[pid] = false; l.look() })
			<-answer
		}
		l.onLoop(func() { delete(l.locked, pid); delete(l.asking, pid) })
	}()
	return false, false
}
