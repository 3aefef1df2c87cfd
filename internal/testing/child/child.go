// Package child runs a test in a process of its own.
package child

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

const childEnv = "GPURING_TEST_CHILD"

// Need skips a test that starts its own program again, if GPURING_TEST_EMULATED
// says that an emulator runs it. The attempt could hang, so it cannot be the probe.
func Need(t testing.TB) {
	t.Helper()
	if os.Getenv("GPURING_TEST_EMULATED") != "" {
		t.Skip("an emulated test cannot start itself")
	}
}

// Is runs the test again in a process of its own, and reports whether the
// caller is that process. The parent logs the child's output, and takes over
// its verdict. Meanwhile, if set, runs in the parent, and must return
// once ctx ends with the child.
func Is(t *testing.T, meanwhile func(ctx context.Context, child *os.Process)) bool {
	t.Helper()
	if os.Getenv(childEnv) == t.Name() {
		return true
	}
	Need(t)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	// The timeout's timer also opens the runtime's poller, before the test counts
	// descriptors or refuses system calls.
	cmd := exec.CommandContext(ctx, self, "-test.v", "-test.timeout=100s", "-test.run", pattern)
	// The race detector would otherwise sleep for a second at exit.
	cmd.Env = append(os.Environ(), childEnv+"="+t.Name(), "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		if meanwhile != nil {
			meanwhile(ctx, cmd.Process)
		}
	}()
	err = cmd.Wait()
	cancel()
	<-returned

	switch verdict := out.String(); {
	case err == nil && strings.Contains(verdict, "--- SKIP: "+t.Name()+" "):
		t.Skipf("in the child:\n%s", verdict)
	case err != nil || !strings.Contains(verdict, "--- PASS: "+t.Name()+" "):
		t.Fatalf("the child did not pass (%v):\n%s", err, verdict)
	}
	for line := range strings.Lines(out.String()) {
		if strings.Contains(line, "_test.go:") {
			t.Log(strings.TrimSpace(line))
		}
	}
	return false
}
