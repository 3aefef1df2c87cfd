package process

// #cgo CFLAGS: -Wall -Wextra -Werror -Wno-unused-parameter
// #include <stdlib.h>
// #include "process.h"
import "C"

import (
	"os"
	"strings"
	"syscall"
	"unsafe"
)

// Supported returns nil: this build can start a program.
func Supported() error { return nil }

var _ [unsafe.Sizeof(caught{})]byte = [C.sizeof_struct_caught_signal]byte{}

func catchSignals(fd int) { C.process_catch_signals(C.int(fd)) }

func raise(s syscall.Signal) { C.process_raise(C.int(s)) }

func fork(path string, args, env []string, witnessFD, lastFD int) (program, witness int, err error) {
	var owned []unsafe.Pointer
	defer func() {
		for _, p := range owned {
			C.free(p)
		}
	}()
	text := func(s string) *C.char {
		p := C.CString(s + strings.Repeat("\x00", 10)) // room for a longer pid
		owned = append(owned, unsafe.Pointer(p))
		return p
	}
	list := func(items []string) **C.char {
		p := (**C.char)(C.calloc(C.size_t(len(items)+1), C.size_t(unsafe.Sizeof(uintptr(0)))))
		owned = append(owned, unsafe.Pointer(p))
		for i, item := range items {
			unsafe.Slice(p, len(items))[i] = text(item)
		}
		return p
	}
	request := C.struct_process_request{path: text(path), argv: list(args), envp: list(env), witness_fd: C.int(witnessFD), last_fd: C.int(lastFD)}
	for _, arg := range os.Args {
		request.arguments_size += C.size_t(len(arg) + 1)
	}
	var p, w C.int
	if errno := C.process_start(&request, &p, &w); errno != 0 {
		return 0, 0, syscall.Errno(errno)
	}
	return int(p), int(w), nil
}
