package sys

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func TestLockedToThreadFollowsTheLock(t *testing.T) {
	require.False(t, LockedToThread())
	runtime.LockOSThread()
	require.True(t, LockedToThread())
	runtime.UnlockOSThread()
	require.False(t, LockedToThread())
	require.Zero(t, allocs.Warm(10, func() { LockedToThread() }))
}
