package watch

import (
	"errors"
	"os"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/launch/nvidia"
	"github.com/gpuring/gpuring/internal/launch/process"
	"github.com/gpuring/gpuring/internal/launch/shared"
)

const uuid = "GPU-30313233-3435-3637-3839-616263646566"

// scene is a watcher of this process on a clock of the test's, with a limit of 8 s and so a look a second.
type scene struct {
	*Watcher
	t               *testing.T
	header          *shared.Header
	thread          *shared.Thread
	record          *shared.Process
	stopped, locked bool
	user            time.Duration
	reports         []*Incident
}

func (s *scene) Thread(int, int) (process.Thread, bool) {
	return process.Thread{User: s.user}, !s.stopped
}
func (*scene) Alive(int) bool                    { return true }
func (*scene) CPU() time.Duration                { return 0 }
func (*scene) Throttled() time.Duration          { return 0 }
func (*scene) GPU(string) (nvidia.Usage, bool)   { return nvidia.Usage{}, false }
func (s *scene) Locked(int) (locked, known bool) { return s.locked, true }
func (*scene) Dump(int) (written, asked bool)    { return false, false }
func (s *scene) Warn(message string)             { s.t.Error(message) }
func (s *scene) Report(i *Incident)              { s.reports = append(s.reports, i) }

func newScene(t *testing.T) *scene {
	m, err := shared.New(0)
	require.NoError(t, err)
	file, err := os.OpenFile(m.Path, os.O_RDWR, 0)
	require.NoError(t, err)
	mapped, err := unix.Mmap(int(file.Fd()), 0, int(unsafe.Sizeof(shared.Header{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, errors.Join(err, file.Close()))
	h, pid := (*shared.Header)(unsafe.Pointer(&mapped[0])), uint32(os.Getpid())
	s := &scene{t: t, header: h, thread: &h.Threads[0], record: &h.Processes[0]}
	h.ThreadsUsed, h.ProcessesUsed = 1, 1
	s.thread.Pid, s.thread.Tid, s.record.Pid, s.record.Gpus[0] = pid, pid, pid, 1
	h.Names[1].Kind, h.Names[1].Length = shared.NameGPU, uint32(copy(h.Text[:], "0123456789abcdef"))
	s.Watcher = New(m, Options{StallLimit: 8 * time.Second, Host: s})
	return s
}

func (s *scene) enter(since time.Duration) {
	s.thread.Call, s.thread.SinceNs = s.thread.Call+1<<20, uint64(since)
}

// looks returns how many looks it takes to find a call overdue, or 0 if most do not. each runs before each.
func (s *scene) looks(most int, each ...func()) int {
	for i := 1; i <= most; i++ {
		for _, step := range each {
			step()
		}
		if s.Look(s.now+s.Interval()) != nil {
			return i
		}
	}
	return 0
}

func TestCallIsOverdueAtTheLimit(t *testing.T) {
	s := newScene(t)
	s.enter(s.now)
	require.Equal(t, 8, s.looks(99))
	require.Len(t, s.reports, 1)
}

func TestSuccessiveCallsAreNotOne(t *testing.T) {
	s := newScene(t)
	require.Zero(t, s.looks(99, func() { s.enter(0) }))
}

func TestStartTimeIsNotTrusted(t *testing.T) {
	for _, since := range []time.Duration{0, 1, 1 << 62} {
		s := newScene(t)
		s.enter(since)
		require.Equal(t, 9, s.looks(99))
	}
}

func TestTimeStoppedDoesNotCount(t *testing.T) {
	s := newScene(t)
	s.enter(s.now)
	require.Zero(t, s.looks(2))
	s.stopped = true
	require.Zero(t, s.looks(99))
	s.stopped = false
	require.Zero(t, s.looks(2))
	s.Look(s.now + time.Hour) // the launcher was stopped too
	require.Equal(t, 4, s.looks(99))
}

func TestTimeLockedDoesNotCount(t *testing.T) {
	s := newScene(t)
	s.enter(s.now)
	s.locked = true
	require.Zero(t, s.looks(96))
	s.locked = false
	require.Equal(t, 8, s.looks(99))
}

func TestCompilingIsNoStallUntilTheDriverWaits(t *testing.T) {
	s := newScene(t)
	s.thread.Call = shared.CallMayCompile
	work := func() { s.user += time.Second }
	require.Zero(t, s.looks(99, work))
	s.thread.Yielded = s.thread.Call
	require.Equal(t, 8, s.looks(99, work))
}

func TestPollingAgesOnlyUpToItsLastQuery(t *testing.T) {
	s := newScene(t)
	ask := func() { s.thread.PollSeenNs = uint64(s.now + s.Interval()) }
	s.thread.PollSinceNs = uint64(s.now)
	require.Zero(t, s.looks(7, ask))
	require.Zero(t, s.looks(99), "it was given up")
	require.Equal(t, 1, s.looks(99, ask))
}

func TestSlowPollingStaysAStallBetweenItsQueries(t *testing.T) {
	s := newScene(t)
	s.thread.PollSinceNs = uint64(s.now)
	for i := range 30 {
		if i%3 == 0 {
			s.thread.PollSeenNs = uint64(s.now)
		}
		require.Equal(t, i >= 9, s.looks(1) == 1, i)
	}
}

func TestADeadGPUStaysDeadUntilWorkEndsOnIt(t *testing.T) {
	s := newScene(t)
	s.record.Fault = shared.Fault{Status: 719, Broken: 1, Gpu: 1, When: uint64(s.now)}
	s.looks(1)
	s.Xid(nvidia.Xid{UUID: uuid, Number: 79})
	s.record.Fault.Broken, s.header.DeviceNs = 0, uint64(s.now+1)
	s.looks(9)
	require.Len(t, s.State().Faulted, 1)
	require.Len(t, s.reports, 1)
	s.header.Names[1].Finished = uint64(s.now)
	s.looks(1)
	require.Empty(t, s.State().Faulted)
}

func TestWhoseAnXidIs(t *testing.T) {
	for name, c := range map[string]struct {
		nvidia.Xid
		settled   bool
		meanwhile func(*scene)
		status    int // of the one report, or -1 for none
	}{
		"its own":                      {Xid: nvidia.Xid{UUID: uuid, Number: 31, Processes: 1}},
		"beside a neighbour":           {Xid: nvidia.Xid{UUID: uuid, Number: 31, Processes: 2}, status: -1},
		"with no work":                 {Xid: nvidia.Xid{UUID: uuid, Number: 31}, settled: true, status: -1},
		"of the whole GPU":             {Xid: nvidia.Xid{UUID: uuid, Number: 79, Processes: 2}, settled: true},
		"of another GPU":               {Xid: nvidia.Xid{UUID: "GPU-other", Number: 79}, status: -1},
		"of a process that was killed": {Xid: nvidia.Xid{UUID: uuid, Number: 45}, status: -1},
		"its work ends well":           {Xid: nvidia.Xid{UUID: uuid, Number: 31}, meanwhile: func(s *scene) { s.record.Finished = uint64(s.now) }, status: -1},
		"a call then tells": {Xid: nvidia.Xid{UUID: uuid, Number: 31}, status: 700, meanwhile: func(s *scene) {
			s.record.Fault = shared.Fault{Status: 700, Broken: 1, When: uint64(s.now)}
		}},
	} {
		s := newScene(t)
		if s.record.Totals.Launches = 5; c.settled {
			s.record.Settled = 5
		}
		s.looks(1)
		s.Xid(c.Xid)
		s.Xid(c.Xid)
		if c.meanwhile != nil {
			c.meanwhile(s)
		}
		s.looks(9)
		if c.status < 0 {
			require.Empty(t, s.reports, name)
			require.Empty(t, s.State().Faulted, name)
			continue
		}
		require.Len(t, s.reports, 1, name)
		require.Len(t, s.State().Faulted, 1, name)
		require.Equal(t, []int{c.status, c.Number}, []int{s.reports[0].Status, s.reports[0].Xid}, name)
	}
}
