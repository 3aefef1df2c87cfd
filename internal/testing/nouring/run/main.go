// Run executes a command with io_uring refused, as in a container with a
// default seccomp profile:
//
//	go run ./internal/testing/nouring/run [-errno EPERM|ENOSYS] CMD ARGS...
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/gpuring/gpuring/internal/testing/nouring"
)

func main() {
	name := flag.String("errno", "EPERM", "how io_uring's system calls fail: EPERM or ENOSYS")
	flag.Parse()
	fmt.Fprintln(os.Stderr, "run:", run(*name, flag.Args()))
	os.Exit(2)
}

// run returns only if it fails.
func run(name string, command []string) error {
	errno, ok := map[string]syscall.Errno{"EPERM": syscall.EPERM, "ENOSYS": syscall.ENOSYS}[strings.ToUpper(strings.TrimSpace(name))]
	if !ok {
		return fmt.Errorf("-errno is %q, and must be EPERM or ENOSYS", name)
	}
	if len(command) == 0 {
		return errors.New("no command; usage: run [-errno EPERM|ENOSYS] CMD [ARG]")
	}
	path, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	if err := nouring.Refuse(errno); err != nil {
		return err
	}
	return fmt.Errorf("executing %s: %w", path, syscall.Exec(path, command, os.Environ()))
}
