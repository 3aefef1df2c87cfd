package simdriver

import (
	"encoding/binary"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file holds writes back until their work ends, so that whoever reads without
// waiting for that work gets the old bytes. It runs under Driver.mu.

// torn is what a copy delivers for a byte whose source changed while it ran.
const torn = 0xa5

type delays struct {
	copyTime time.Duration // 0 unless writes are held back
	kernelOf *stream       // whose kernel's function runs now, if its writes are
	kernelOn int           // the thread of that function, or 0
}

// draft is a kernel's private copy of the parts of a block that it has asked for, or
// that other work has written since it started.
type draft struct {
	addr        uint64
	mem, before []byte
	read, asked []bool
	from, to    int // no byte outside was asked for
}

// heldWrite is the changed bytes of one aligned word.
type heldWrite struct {
	addr    uint64
	data    [8]byte
	changed [8]bool
	whole   bool // the kernel had all of the word, so it is stored as one
}

// DelayWrites makes the writes of registered kernels appear when they end, and
// copies and fills last for copyTime. 0 turns that off.
func (d *Driver) DelayWrites(copyTime time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.copyTime = copyTime
}

func (d *Driver) inDelayedKernel() bool { return d.kernelOn != 0 && d.kernelOn == unix.Gettid() }

// readInto adds a valid range to the drafts of the kernel at the head of s. It reads
// no other byte, since the host may be using it.
func (d *Driver) readInto(s *stream, addr uint64, bytes int) (f *draft, from int) {
	b := d.blocks[d.blockAt(addr)]
	i := slices.IndexFunc(s.drafts, func(f draft) bool { return f.addr == b.addr })
	if i < 0 {
		i = len(s.drafts)
		n := len(b.mem)
		s.drafts = append(s.drafts, draft{
			addr: b.addr, mem: aligned(n), before: make([]byte, n), read: make([]bool, n), asked: make([]bool, n), from: n,
		})
	}
	f, from = &s.drafts[i], int(addr-b.addr)
	for at := from; at < from+bytes; at++ {
		if !f.read[at] {
			f.mem[at], f.before[at], f.read[at] = b.mem[at], b.mem[at], true
		}
	}
	return f, from
}

// draftOf is view for the kernel whose function runs, and for a range that is valid.
func (d *Driver) draftOf(addr uint64, bytes int) []byte {
	f, from := d.readInto(d.kernelOf, addr, bytes)
	to := from + bytes
	for at := from; at < to; at++ {
		f.asked[at] = true
	}
	f.from, f.to = min(f.from, from), max(f.to, to)
	return f.mem[from:to:to]
}

// overwrite is touch for a write. Kernels that have started keep the old bytes, so
// that a function which is run late does not get what its kernel never waited for.
func (d *Driver) overwrite(addr, n, size uint64) []byte {
	mem := d.touch(addr, n, size)
	if mem == nil || d.copyTime == 0 {
		return mem
	}
	if d.kernelOf != nil {
		d.readInto(d.kernelOf, addr, len(mem))
	}
	for _, s := range d.ready {
		if s.head.kind == opKernel {
			d.readInto(s, addr, len(mem))
		}
	}
	return mem
}

// holdWrites keeps what the kernel's function has changed, for the kernel's end.
func (d *Driver) holdWrites(s *stream) {
	for _, f := range s.drafts {
		for at := f.from &^ 7; at < f.to; at += 8 {
			end := min(at+8, len(f.mem))
			w := heldWrite{addr: f.addr + uint64(at), whole: end-at == 8 && !slices.Contains(f.asked[at:end], false)}
			for i := at; i < end; i++ {
				w.data[i-at], w.changed[i-at] = f.mem[i], f.mem[i] != f.before[i]
			}
			if w.changed != [8]bool{} {
				s.held = append(s.held, w)
			}
		}
	}
	d.kernelOf, d.kernelOn, s.drafts = nil, 0, nil
}

func (d *Driver) releaseWrites(s *stream) {
	for _, w := range s.held {
		if !w.whole {
			for i, changed := range w.changed {
				if changed {
					copy(d.overwrite(w.addr+uint64(i), 1, 1), w.data[i:])
				}
			}
		} else if mem := d.overwrite(w.addr, 1, 8); mem != nil {
			var merged [8]byte
			binary.NativeEndian.PutUint64(merged[:], word(mem).Load())
			for i, changed := range w.changed {
				if changed {
					merged[i] = w.data[i]
				}
			}
			word(mem).Store(binary.NativeEndian.Uint64(merged[:]))
		}
	}
	s.held = nil
}

// beginDelayed starts a copy or a fill that takes time. A copy reads its source now.
func (d *Driver) beginDelayed(s *stream, o *op, at int64) {
	if o.kind == opCopy {
		s.read = slices.Clone(d.touch(o.b, o.c, 1))
	}
	if d.failure.Load() == nil {
		d.schedule(s, after(at, uint64(d.copyTime)))
	}
}

func (d *Driver) finishCopy(s *stream, o *op) {
	source := d.touch(o.b, o.c, 1)
	if s.read != nil {
		for i, now := range source {
			if s.read[i] != now {
				s.read[i] = torn
			}
		}
		source, s.read = s.read[:len(source)], nil
	}
	copy(d.overwrite(o.a, o.c, 1), source)
}
