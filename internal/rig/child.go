package rig

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const childEnv = "GPURING_TEST_CHILD"

// InChild runs the test again in a process of its own, and reports whether the
// caller is that process. The parent logs the child's output, and fails unless
// the test passed there. Meanwhile, if set, runs in the parent, and must return
// once ctx ends with the child.
func InChild(t *testing.T, meanwhile func(ctx context.Context, child *os.Process)) bool {
	t.Helper()
	if os.Getenv(childEnv) == t.Name() {
		return true
	}
	self, err := os.Executable()
	require.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, self, "-test.v", "-test.run", pattern)
	cmd.Env = append(os.Environ(), childEnv+"="+t.Name(), "GORACE=atexit_sleep_ms=0")
	var out bytes.Buffer
	cmd.Stdout, cmd.Stderr = &out, &out
	require.NoError(t, cmd.Start())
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

	passed := strings.Contains(out.String(), "--- PASS: "+t.Name()+" ")
	require.True(t, err == nil && passed, "the child ended with %v:\n%s", err, &out)
	for line := range strings.Lines(out.String()) {
		if strings.Contains(line, "_test.go:") {
			t.Log(strings.TrimSpace(line))
		}
	}
	return false
}
