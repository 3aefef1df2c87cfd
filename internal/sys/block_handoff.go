//go:build go1.26 && !go1.28

package sys

import (
	"syscall"
	_ "unsafe" // for go:linkname
)

// The runtime promises to keep these two names (go.dev/issue/67401). The build
// constraint still limits their use to the releases that were checked, so that
// a later Go can cost some latency but never a link error.

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// Block is syscall.Syscall6 for a call that is expected to block: it gives the
// scheduler's processor away first. A plain system call keeps it until the
// runtime's monitor notices, which can take 10 ms.
//
// Pointers among the arguments must be to memory that does not move (heap or
// mapped, never the stack), and the caller keeps it alive.
//
//go:nosplit
//go:norace
func Block(trap, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2 uintptr, errno syscall.Errno) {
	entersyscallblock()
	r1, r2, errno = syscall.RawSyscall6(trap, a1, a2, a3, a4, a5, a6)
	exitsyscall()
	return r1, r2, errno
}
