//go:build go1.28

package sys

import "syscall"

// Block is a plain system call on Go releases that block_handoff.go was not
// checked against.
func Block(trap, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2 uintptr, errno syscall.Errno) {
	return syscall.Syscall6(trap, a1, a2, a3, a4, a5, a6)
}
