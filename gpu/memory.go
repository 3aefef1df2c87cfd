package gpu

import (
	"math"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
)

// Buffer is a range of memory that a device can address. It is a small value,
// and its copies and slices share one allocation.
type Buffer struct {
	owner *resource
	addr  uint64
	size  int
	host  []byte
}

func checkSize(bytes int) error {
	if bytes <= 0 {
		return errs.New(gpuring.ErrInvalid, "a buffer cannot have %d bytes", bytes)
	}
	return nil
}

// Alloc allocates device memory, whose content is undefined.
func (d *Device) Alloc(bytes int) (Buffer, error) {
	return d.alloc(bytes, false, func(drv driver.Driver, b *Buffer) (func(driver.Driver) error, error) {
		addr, err := drv.Alloc(bytes)
		b.addr = addr
		return func(drv driver.Driver) error { return drv.Free(addr) }, err
	})
}

// AllocHost allocates zeroed, pinned host memory, aligned to 64 bytes, that
// kernels and copies can address too.
func (d *Device) AllocHost(bytes int) (Buffer, error) {
	_, collected := d.driver.(driver.Collected) // then Close need not wait for its Free
	return d.alloc(bytes, !collected, func(drv driver.Driver, b *Buffer) (func(driver.Driver) error, error) {
		mem, addr, err := drv.AllocHost(bytes)
		b.host, b.addr = mem, addr
		return func(drv driver.Driver) error { return drv.FreeHost(mem) }, err
	})
}

func (d *Device) alloc(bytes int, host bool, create func(driver.Driver, *Buffer) (func(driver.Driver) error, error)) (Buffer, error) {
	b, err := Buffer{size: bytes}, checkSize(bytes)
	if err == nil {
		b.owner, err = d.own(host, func(drv driver.Driver) (func(driver.Driver) error, error) { return create(drv, &b) })
	}
	if err != nil {
		return Buffer{}, err
	}
	return b, nil
}

// Wrap returns a Buffer for device memory that somebody else allocated, and
// goes on owning. The range is not checked against the driver.
func (d *Device) Wrap(addr uint64, bytes int) (Buffer, error) {
	if err := checkSize(bytes); err != nil {
		return Buffer{}, err
	}
	if addr == 0 || addr > math.MaxUint64-uint64(bytes) {
		return Buffer{}, errs.New(gpuring.ErrInvalid, "%d bytes at %#x are no range of memory", bytes, addr)
	}
	return Buffer{owner: &resource{dev: d}, addr: addr, size: bytes}, nil
}

// Addr returns the device address, to pass to a kernel.
func (b Buffer) Addr() uint64 { return b.addr }

// Len returns the size in bytes.
func (b Buffer) Len() int { return b.size }

// Bytes returns the memory of a buffer from AllocHost, valid until Free, and
// nil for any other.
func (b Buffer) Bytes() []byte { return b.host }

// Slice returns the part of b that has that many bytes from offset on. It
// fails with gpuring.ErrInvalid if that is not within b.
func (b Buffer) Slice(offset, bytes int) (Buffer, error) {
	if offset < 0 || bytes < 0 || offset > b.size || bytes > b.size-offset {
		return Buffer{}, errs.New(gpuring.ErrInvalid, "%d bytes at offset %d are not within a buffer of %d", bytes, offset, b.size)
	}
	if b.host != nil {
		b.host = b.host[offset : offset+bytes : offset+bytes]
	}
	b.addr, b.size = b.addr+uint64(offset), bytes
	return b, nil
}

// Free frees the whole allocation that b is part of. The GPU must be done with
// it: see Mark.OnRelease. The driver may wait for the device meanwhile. Where a
// poisoned or closed device may still use the memory, it is leaked instead.
// Free may be called again, and does nothing to wrapped memory.
func (b Buffer) Free() error {
	if b.owner == nil || b.owner.free == nil {
		return nil
	}
	return b.owner.close()
}

// usable checks that r can be used on d.
func (r *resource) usable(d *Device, what string) error {
	switch {
	case r == nil:
		return errs.New(gpuring.ErrInvalid, "the %s is nil or the zero value", what)
	case r.dev != d:
		return errs.New(gpuring.ErrInvalid, "the %s belongs to another device than %v", what, d)
	case r.freed.Load():
		return errs.New(gpuring.ErrInvalid, "the %s was freed", what)
	}
	return nil
}

// Copy queues a copy between two buffers of the same length, which must not
// overlap. Either may be host or device memory. If both are host memory, CUDA waits
// inside the call for the stream's work.
func (s *Stream) Copy(dst, src Buffer) error {
	if err := dst.owner.usable(s.dev, "destination buffer"); err != nil {
		return err
	}
	if err := src.owner.usable(s.dev, "source buffer"); err != nil {
		return err
	}
	switch {
	case dst.size != src.size:
		return errs.New(gpuring.ErrInvalid, "the destination has %d bytes and the source %d: slice the longer", dst.size, src.size)
	case dst.size == 0:
		return s.err()
	case dst.addr < src.addr+uint64(src.size) && src.addr < dst.addr+uint64(dst.size):
		return errs.New(gpuring.ErrInvalid, "the destination and the source overlap")
	}
	return s.enqueue(func(drv driver.Driver, h driver.Stream) error { return drv.Copy(h, dst.addr, src.addr, dst.size) })
}

// Fill queues the setting of every byte of dst to value.
func (s *Stream) Fill(dst Buffer, value byte) error {
	if err := dst.owner.usable(s.dev, "buffer"); err != nil {
		return err
	}
	if dst.size == 0 {
		return s.err()
	}
	return s.enqueue(func(drv driver.Driver, h driver.Stream) error { return drv.Fill(h, dst.addr, value, dst.size) })
}
