package simdriver

import (
	"fmt"
	"slices"
	"sort"
	"sync/atomic"
	"unsafe"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

const (
	capacity     = 4 << 30 // bytes of device and host memory together
	firstAddress = 1 << 40
	page         = 4096
	alignment    = 64
)

// block is one allocation. It lives on Go's heap, where the race detector sees
// it. Its address is never used again and has a gap after it, so a stale or
// overrunning access always faults.
type block struct {
	addr uint64
	mem  []byte
	host bool
}

type memory struct {
	blocks []block // by address
	spent  uint64  // of the address space
	inUse  int
}

// blockAt returns the index of the last block that starts at or before addr, or -1.
func (m *memory) blockAt(addr uint64) int {
	return sort.Search(len(m.blocks), func(i int) bool { return m.blocks[i].addr > addr }) - 1
}

// view returns the bytes of a range that lies within one block, or nil.
func (m *memory) view(addr, bytes uint64) []byte {
	i := m.blockAt(addr)
	if i < 0 {
		return nil
	}
	mem, offset := m.blocks[i].mem, addr-m.blocks[i].addr
	if offset > uint64(len(mem)) || bytes > uint64(len(mem))-offset {
		return nil
	}
	return mem[offset : offset+bytes : offset+bytes]
}

// touch is view for the device's own access to n values of the given size. A
// bad range faults the device, and nothing is touched after a fault.
func (d *Driver) touch(addr, n, size uint64) []byte {
	if n == 0 || d.failure.Load() != nil {
		return nil
	}
	mem := d.view(addr, min(n, capacity+1)*size)
	switch {
	case mem == nil:
		d.stop(failure{status: illegalAddress, cause: fmt.Sprintf("by an access to unallocated memory at or after %#x", addr)})
	case addr%size != 0:
		d.stop(failure{status: misalignedAddress, cause: fmt.Sprintf("by a misaligned access at %#x", addr)})
		return nil
	}
	return mem
}

func word(mem []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&mem[0])) }

func fill(mem []byte, value byte) {
	if len(mem) > 0 {
		mem[0] = value
	}
	for done := 1; done < len(mem); done *= 2 {
		copy(mem[done:], mem[:done])
	}
}

// Memory returns a view of device or host memory, on a lost device too. A range
// that is not within one allocation gives ErrInvalid; the device is unharmed,
// unless a kernel's function then panics.
func (d *Driver) Memory(addr uint64, bytes int) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if mem := d.view(addr, uint64(bytes)); mem != nil {
		if d.inDelayedKernel() {
			mem = d.draftOf(addr, bytes)
		}
		return mem, nil
	}
	return nil, badRange{errs.New(gpuring.ErrInvalid, "%d bytes at %#x are not within one allocation", bytes, addr)}
}

// badRange lets a function that panics with Memory's error fault as a kernel
// with a bad pointer does.
type badRange struct{ error }

func (b badRange) Unwrap() error { return b.error }

func aligned(bytes int) []byte {
	mem := make([]byte, bytes+alignment)
	skip := int(-uintptr(unsafe.Pointer(&mem[0])) % alignment)
	return mem[skip : skip+bytes : skip+bytes]
}

func (d *Driver) allocate(call string, bytes int, host bool) ([]byte, uint64, error) {
	if err := d.enter(call); err != nil {
		return nil, 0, err
	}
	if bytes <= 0 {
		return nil, 0, invalid(call, "cannot allocate %d bytes", bytes)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if free := capacity - d.inUse; bytes > free {
		return nil, 0, refuse(call, outOfMemory, "cannot allocate %d bytes, with %d free", bytes, free)
	}
	b := block{addr: firstAddress + d.spent, mem: aligned(bytes), host: host}
	d.blocks = append(d.blocks, b)
	d.spent += uint64(bytes/page+2) * page
	d.inUse += bytes
	return b.mem, b.addr, nil
}

func (d *Driver) free(call string, is func(block) bool) error {
	return d.release(call, func() error {
		d.advance(d.now()) // work that has ended is in time
		i := slices.IndexFunc(d.blocks, is)
		if i < 0 {
			return refuse(call, invalidValue, "not the start of a live allocation of this kind")
		}
		d.inUse -= len(d.blocks[i].mem)
		d.blocks = slices.Delete(d.blocks, i, i+1)
		return nil
	})
}

// AllocHost returns zeroed memory and its device address.
func (d *Driver) AllocHost(bytes int) ([]byte, uint64, error) {
	return d.allocate("AllocHost", bytes, true)
}

// FreeHost does not wait: pending work that touches mem will fault.
func (d *Driver) FreeHost(mem []byte) error {
	return d.free("FreeHost", func(b block) bool { return b.host && &b.mem[0] == unsafe.SliceData(mem) })
}

// Alloc returns device memory.
func (d *Driver) Alloc(bytes int) (uint64, error) {
	_, addr, err := d.allocate("Alloc", bytes, false)
	return addr, err
}

// Free does not wait: pending work that touches the memory will fault.
func (d *Driver) Free(addr uint64) error {
	return d.free("Free", func(b block) bool { return !b.host && b.addr == addr })
}

func checkLength(call string, bytes int) error {
	if bytes < 0 {
		return invalid(call, "a length of %d bytes", bytes)
	}
	return nil
}

// Copy queues a copy, which takes no time unless writes are delayed.
// A bad range faults the device.
func (d *Driver) Copy(s driver.Stream, dst, src uint64, bytes int) error {
	return d.submit("Copy", s, op{kind: opCopy, a: dst, b: src, c: uint64(bytes)}, checkLength("Copy", bytes))
}

// Fill queues a fill, as Copy does a copy.
func (d *Driver) Fill(s driver.Stream, dst uint64, value byte, bytes int) error {
	return d.submit("Fill", s, op{kind: opFill, a: dst, b: uint64(value), c: uint64(bytes)}, checkLength("Fill", bytes))
}

// Collected implements driver.Collected.
func (d *Driver) Collected() {}
