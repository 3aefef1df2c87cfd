package ring

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"
)

// system holds the facts that tell one cause of a refusal from another.
type system struct {
	release  string
	disabled string // kernel.io_uring_disabled; empty before Linux 6.6
	seccomp  bool
	gVisor   bool
	memlock  string
}

func inspect(root fs.FS) system {
	read := func(name string) string {
		text, _ := fs.ReadFile(root, name) // what cannot be read is no evidence
		return strings.TrimSpace(string(text))
	}
	s := system{
		release:  read("proc/sys/kernel/osrelease"),
		disabled: read("proc/sys/kernel/io_uring_disabled"),
		seccomp:  strings.Contains(read("proc/thread-self/status"), "Seccomp:\t2"),
		memlock:  "unlimited",
	}
	// gVisor reports a fixed build date.
	version := read("proc/version")
	s.gVisor = strings.Contains(version, "Sun Jan 10 15:06:54 PST 2016") || strings.Contains(strings.ToLower(version), "gvisor")
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Cur != unix.RLIM_INFINITY {
		s.memlock = fmt.Sprintf("%d KiB", limit.Cur/1024)
	}
	return s
}

// explain returns the likely cause of a failed setup, and its remedy.
func explain(err error, s system) string {
	const seccomp = "a seccomp filter is active, and default container profiles (Docker, containerd, Podman) refuse io_uring: " +
		"use a profile that allows io_uring_setup, io_uring_enter and io_uring_register"
	errno, _ := errors.AsType[unix.Errno](err)
	denied := errno == unix.EPERM || errno == unix.EACCES
	switch {
	case errno == unix.EMFILE || errno == unix.ENFILE:
		return "no file descriptor is left: raise the limit (ulimit -n, fs.file-max)"
	case errno == unix.ENOMEM || errno == unix.EAGAIN:
		return "memory is short, or the locked-memory limit (" + s.memlock + ") is reached: " +
			"raise it (ulimit -l, docker run --ulimit memlock=-1)"
	case s.gVisor:
		return "this is a gVisor sandbox, which has too little of io_uring: use epoll, or another container runtime"
	case errno == unix.EPERM && (s.disabled == "1" || s.disabled == "2"):
		cause := "kernel.io_uring_disabled is 2, which turns io_uring off: run sysctl -w kernel.io_uring_disabled=0 on the host"
		if s.disabled == "1" {
			cause = "kernel.io_uring_disabled is 1, which keeps io_uring for CAP_SYS_ADMIN and the group kernel.io_uring_group: " +
				"join that group, or run sysctl -w kernel.io_uring_disabled=0 on the host"
		}
		if s.seccomp {
			cause += "; besides, " + seccomp
		}
		return cause
	case denied && s.seccomp:
		return seccomp
	case denied:
		return "a security module (SELinux, AppArmor) or a sandbox denies it: allow io_uring in its policy"
	case errno == unix.ENOSYS && s.seccomp:
		return seccomp + "; failing that, kernel " + s.release + " was built without io_uring"
	case errno == unix.ENOSYS:
		return "kernel " + s.release + " was built without io_uring, or an emulator hides it: use Linux 5.11 or later with CONFIG_IO_URING"
	case errno == unix.EINVAL && s.seccomp:
		return seccomp + "; failing that, kernel " + s.release + " is too old: use Linux 5.11 or later"
	case errno == unix.EINVAL || errors.Is(err, errTooOld):
		return "kernel " + s.release + " is too old: use Linux 5.11 or later"
	case s.seccomp:
		return seccomp
	}
	return "the cause is unknown: look in the kernel's log, or use epoll"
}
