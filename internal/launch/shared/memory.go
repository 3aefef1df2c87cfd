package shared

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

// maxPid is the kernel's greatest pid_max.
const maxPid = 1 << 22

// Now reads the clock of every time in the memory.
func Now() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return time.Duration(now.Nano())
}

// Memory stays mapped and open until the process ends.
type Memory struct {
	// Path and Token are what the library needs to find it.
	Path, Token string
	// Created is when it was made, on the clock of Now.
	Created time.Duration

	header *header
	trace  []traceRecord
}

// New makes the memory, with room for a power of two of trace records, or for none.
func New(traceRecords int) (*Memory, error) {
	size := int(unsafe.Sizeof(header{})) + traceRecords*int(unsafe.Sizeof(traceRecord{}))
	// Not Getpid: /proc may be that of another PID namespace.
	self, err := os.Readlink("/proc/self")
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "run needs /proc to be mounted: %w", err)
	}
	var bytes []byte
	fd, err := unix.MemfdCreate("gpuring-run", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err == nil {
		err = cmp.Or(unix.Fchmod(fd, 0o600), unix.Ftruncate(fd, int64(size)))
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		bytes, err = unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "cannot make the memory to share with the program (-print-env needs none): %w", err)
	}
	m := &Memory{Path: fmt.Sprintf("/proc/%s/fd/%d", self, fd), Token: rand.Text(), Created: Now(), header: (*header)(unsafe.Pointer(&bytes[0]))}
	if traceRecords > 0 {
		m.trace = unsafe.Slice((*traceRecord)(unsafe.Pointer(&bytes[unsafe.Sizeof(header{})])), traceRecords)
	}
	m.header.magic.Store(magic)
	m.Token = m.Token[:copy(m.header.token[:len(m.header.token)-1], m.Token)]
	m.header.traceRecords = uint64(traceRecords)
	return m, nil
}

// Intact reports whether the part that only the launcher writes is as it was left.
func (m *Memory) Intact() bool {
	h := m.header
	return h.magic.Load() == magic && string(h.token[:len(m.Token)]) == m.Token && h.traceRecords == uint64(len(m.trace))
}

// Seen returns the marks that the processes have set.
func (m *Memory) Seen() Seen { return Seen(m.header.seen.Load()) }

// Unmet returns what was reached when each of the plan's objectives was last out of
// reach, or 0: a lateness, and a share of a core.
func (m *Memory) Unmet() (late time.Duration, cpu float64) {
	return time.Duration(m.header.unmetLateUs.Load()) * time.Microsecond, float64(m.header.unmetCPUPpm.Load()) / 1e6
}

// Totals are counts of a process, or of several.
type Totals struct {
	Waits, Sleeps, Holds, Launches, Faults uint64
	Waited, Slept, CPU, Held               time.Duration // the first three include holds
	ByCall                                 [4]uint64
}

// Add adds other to t.
func (t *Totals) Add(other Totals) {
	t.Waits, t.Sleeps, t.Holds = t.Waits+other.Waits, t.Sleeps+other.Sleeps, t.Holds+other.Holds
	t.Launches, t.Faults = t.Launches+other.Launches, t.Faults+other.Faults
	t.Waited, t.Slept, t.CPU, t.Held = t.Waited+other.Waited, t.Slept+other.Slept, t.CPU+other.CPU, t.Held+other.Held
	for i, n := range other.ByCall {
		t.ByCall[i] += n
	}
}

// Process is one reading of a process's record.
type Process struct {
	Pid int // 0 for all those that found no record
	Totals
	Since     time.Duration // its first hook, or 0
	Fault     uint32        // the driver's status, while its device is broken
	FaultCall Call
	Garbled   bool // it held what cannot be true, and the rest of the reading is void
	Ended     bool // this is its last reading
}

// Processes reads every record that is taken, by its index, and frees those of the
// processes that have ended. The record for the others has index -1.
func (m *Memory) Processes() iter.Seq2[int, Process] {
	return func(yield func(int, Process) bool) {
		if !yield(-1, m.read(&m.header.others)) {
			return
		}
		for i := range min(m.header.processesUsed.Load(), MaxProcesses) {
			record := &m.header.processes[i]
			pid := record.pid.Load()
			if pid == 0 {
				continue
			}
			ended := pid > maxPid || errors.Is(unix.Kill(int(pid), 0), unix.ESRCH) // first, so that the reading is final
			p := m.read(record)
			p.Pid, p.Ended, p.Garbled = int(pid), ended, p.Garbled || pid > maxPid
			if ended {
				m.free(record, pid)
			}
			if !yield(int(i), p) {
				return
			}
		}
	}
}

func (m *Memory) read(r *processRecord) (p Process) {
	// No count rises by one a nanosecond, and no time faster than all threads can wait.
	// The second allows for the time that the reading itself may take.
	age := uint64(Now() - m.Created + time.Second)
	count := func(field *atomic.Uint64) uint64 {
		n := field.Load()
		p.Garbled = p.Garbled || n > age
		return n
	}
	span := func(field *atomic.Uint64) time.Duration {
		n := field.Load()
		p.Garbled = p.Garbled || n/MaxThreads > age || time.Duration(n) < 0
		return time.Duration(n)
	}
	totals := Totals{
		Waits: count(&r.waits), Sleeps: count(&r.sleeps), Holds: count(&r.holds), Launches: count(&r.launches), Faults: count(&r.faults),
		Waited: span(&r.waited), Slept: span(&r.slept), CPU: span(&r.cpu), Held: span(&r.held),
	}
	for i := range r.byCall {
		totals.ByCall[i] = count(&r.byCall[i])
	}
	p.Totals, p.Fault, p.FaultCall = totals, r.fault.Load(), Call(r.faultCall.Load())
	if since := time.Duration(r.since.Load()); since >= m.Created && since <= Now() {
		p.Since = since
	}
	return p
}

func (m *Memory) free(r *processRecord, pid uint32) {
	for i := range min(m.header.threadsUsed.Load(), MaxThreads) {
		if t := &m.header.threads[i]; t.pid.Load() == pid {
			t.since.Store(0)
			t.pid.Store(0)
		}
	}
	words := (*[unsafe.Sizeof(*r) / 4]atomic.Uint32)(unsafe.Pointer(r))
	for i := len(words) - 1; i >= 0; i-- { // the pid last
		words[i].Store(0)
	}
}

// Pending is a call that has not returned. Two readings of one call are equal.
type Pending struct {
	Pid, Tid int
	Call     Call
	On       uint64 // the handle of the stream, event or context
	Since    time.Duration
}

// Pending reads the calls that threads say they are in.
func (m *Memory) Pending() iter.Seq[Pending] {
	return func(yield func(Pending) bool) {
		for i := range min(m.header.threadsUsed.Load(), MaxThreads) {
			t := &m.header.threads[i]
			since := t.since.Load()
			p := Pending{int(t.pid.Load()), int(t.tid.Load()), Call(t.call.Load()), t.on.Load(), time.Duration(since)}
			if p.Since > 0 && t.since.Load() == since && validID(p.Pid) && validID(p.Tid) && p.Call.Known() && !yield(p) {
				return
			}
		}
	}
}

func validID(id int) bool { return id > 0 && id <= maxPid }

// Span is one record of the trace.
type Span struct {
	Kind            Kind
	Call            Call
	Pid, Tid        int
	Start, End      time.Duration
	On, Work, Count uint64
}

// TraceReader follows the trace's ring. One goroutine may use it, beside the Memory's.
type TraceReader struct {
	Memory *Memory
	// Lost counts the records that were overwritten, never finished, or garbled.
	Lost uint64

	next, patientFrom uint64
}

// Spans yields what has been written since the last call. It stops at a record that
// is still being written, but only once, and not if this is the last call.
func (r *TraceReader) Spans(last bool) iter.Seq[Span] {
	return func(yield func(Span) bool) {
		ring, end := r.Memory.trace, r.Memory.header.traceNext.Load()
		size := uint64(len(ring))
		if end < r.next || end > uint64(Now()-r.Memory.Created) || size == 0 {
			return // garbled: nobody writes one a nanosecond
		}
		if end-r.next > size {
			r.Lost, r.next = r.Lost+end-size-r.next, end-size
		}
		patientFrom := r.patientFrom
		r.patientFrom = end
		for now := Now(); r.next < end; r.next++ {
			t := &ring[r.next%size]
			stamp := t.stamp.Load()
			if stamp <= r.next && r.next >= patientFrom && !last {
				return
			}
			s := Span{
				Kind(t.kind.Load()), Call(t.call.Load()), int(t.pid.Load()), int(t.tid.Load()),
				time.Duration(t.start.Load()), time.Duration(t.end.Load()), t.on.Load(), t.work.Load(), t.count.Load(),
			}
			if s.End > now {
				now = Now()
			}
			switch {
			case stamp != r.next+1 || t.stamp.Load() != stamp, s.Kind < KindWait || s.Kind > KindHold,
				!validID(s.Pid) || !validID(s.Tid), s.Start < r.Memory.Created || s.End < s.Start || s.End > now:
				r.Lost++
			case !yield(s):
				r.next++
				return
			}
		}
	}
}
