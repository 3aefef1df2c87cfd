package main

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
)

// The child replaces itself with the same test, which then meets the filter.
func TestCommandRunsWithIOUringRefused(t *testing.T) {
	const replaced = "GPURING_TEST_REPLACED"
	if !nouringtest.InChild(t) {
		return
	}
	if os.Getenv(replaced) == "" {
		t.Setenv(replaced, "1")
		t.Fatal(run(" enosys ", os.Args))
	}
	require.ErrorIs(t, nouringtest.Refusal(), unix.ENOSYS)
}

func TestBadUsageNamesTheCause(t *testing.T) {
	require.ErrorContains(t, run("EIO", []string{"true"}), `"EIO"`)
	require.ErrorContains(t, run("EPERM", nil), "no command")
	require.ErrorIs(t, run("EPERM", []string{"no-such-command"}), exec.ErrNotFound)
}
