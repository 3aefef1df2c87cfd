// Package shared is the launcher's side of the memory that the preload library
// reports into. preload/src/layout.h defines the layout and the protocol.
//
// The program can write anything there. So nothing that is read is used as an index,
// a length or a process ID unchecked, and nothing waits for it to change.
package shared

//go:generate sh -c "./generate.sh > layout.go"

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strconv"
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

	header *Header
	trace  []Span
}

// New makes the memory, with room for a power of two of trace records, or for none.
func New(traceRecords int) (*Memory, error) {
	size := int(unsafe.Sizeof(Header{})) + traceRecords*int(unsafe.Sizeof(Span{}))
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
	m := &Memory{Path: fmt.Sprintf("/proc/%s/fd/%d", self, fd), Token: rand.Text(), Created: Now(), header: (*Header)(unsafe.Pointer(&bytes[0]))}
	if traceRecords > 0 {
		m.trace = unsafe.Slice((*Span)(unsafe.Pointer(&bytes[unsafe.Sizeof(Header{})])), traceRecords)
	}
	m.header.Magic = magic
	if self == strconv.Itoa(os.Getpid()) {
		m.header.ByProc = 1
	}
	m.Token = m.Token[:copy(m.header.Token[:len(m.header.Token)-1], m.Token)]
	m.header.TraceRecords = uint64(traceRecords)
	return m, nil
}

// Intact reports whether the part that only the launcher writes is as it was left.
func (m *Memory) Intact() bool {
	h := m.header
	return atomic.LoadUint64(&h.Magic) == magic && string(h.Token[:len(m.Token)]) == m.Token && h.TraceRecords == uint64(len(m.trace))
}

// Seen returns the marks that the processes have set.
func (m *Memory) Seen() uint32 { return atomic.LoadUint32(&m.header.Seen) }

// DeviceFound returns when a process last found a device, on the clock of Now, or 0.
func (m *Memory) DeviceFound() time.Duration {
	return time.Duration(atomic.LoadUint64(&m.header.DeviceNs))
}

// Unmet returns what was reached when each of the plan's objectives was last out of
// reach, or 0: a lateness, and a share of a core.
func (m *Memory) Unmet() (late time.Duration, cpu float64) {
	return time.Duration(atomic.LoadUint32(&m.header.UnmetLateUs)) * time.Microsecond, float64(atomic.LoadUint32(&m.header.UnmetCpuPpm)) / 1e6
}

// words returns a record as its 64-bit words, of which each is a whole number.
func words[T any](record *T) []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(record)), unsafe.Sizeof(*record)/8)
}

// load copies a record, from its end: what a writer stores last comes after what it vouches for.
func load[T any](record *T) (reading T) {
	from, to := words(record), words(&reading)
	for i := len(from) - 1; i >= 0; i-- {
		to[i] = atomic.LoadUint64(&from[i])
	}
	return reading
}

// Add adds other to t.
func (t *Totals) Add(other Totals) {
	for i, n := range words(&other) {
		words(t)[i] += n
	}
}

// Follows reports whether t can be a later reading of what read as before, at this age of the run.
func (t *Totals) Follows(before Totals, age time.Duration) bool {
	for i, n := range words(t) {
		// No count rises faster than all threads can wait. The second allows for the time that reading takes.
		if n < words(&before)[i] || n/MaxThreads > uint64(age+time.Second) || int64(n) < 0 {
			return false
		}
	}
	return true
}

// Reading is what one process has reported.
type Reading struct {
	Process
	Threads []Thread // with a Call of 0 if that changed meanwhile
	Ended   bool     // this is its last reading
}

// Processes reads every record that is taken, by its index, and frees those of the
// processes that have ended. The record for the others has index -1, and pid 0.
func (m *Memory) Processes() map[int]*Reading {
	h := m.header
	others := &Reading{Process: Process{Totals: load(&h.Others.Totals)}}
	all, byPid := map[int]*Reading{-1: others}, map[uint32]*Reading{}
	for i := range min(atomic.LoadUint32(&h.ProcessesUsed), MaxProcesses) {
		if pid := atomic.LoadUint32(&h.Processes[i].Pid); pid != 0 {
			r := &Reading{Ended: pid > maxPid || errors.Is(unix.Kill(int(pid), 0), unix.ESRCH)} // first, so that the reading is final
			r.Process = load(&h.Processes[i])
			r.Pid, all[int(i)], byPid[pid] = pid, r, r
		}
	}
	for i := range min(atomic.LoadUint32(&h.ThreadsUsed), MaxThreads) {
		record := &h.Threads[i]
		call, t := atomic.LoadUint64(&record.Call), load(record)
		if call != atomic.LoadUint64(&record.Call) {
			t.Call = 0
		}
		if r := byPid[t.Pid]; r != nil && t.Tid > 0 && t.Tid <= maxPid {
			if r.Threads = append(r.Threads, t); r.Ended {
				free(record)
			}
		}
	}
	for i, r := range all {
		if r.Ended {
			free(&h.Processes[i])
		}
	}
	return all
}

// free zeroes a record, its pid last.
func free[T any](record *T) {
	all := words(record)
	for i := len(all) - 1; i >= 0; i-- {
		atomic.StoreUint64(&all[i], 0)
	}
}
