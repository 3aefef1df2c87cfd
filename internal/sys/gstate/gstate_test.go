package gstate

import (
	"go/version"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGoroutine(t *testing.T) {
	own := Goroutine()
	var wg sync.WaitGroup
	wg.Go(func() { assert.NotContains(t, []uintptr{0, own}, Goroutine()) })
	wg.Wait()
	assert.Equal(t, own, Goroutine())
}

func TestTheSupportedReleasesAreKnown(t *testing.T) {
	if release := version.Lang(runtime.Version()); release != "go1.26" && release != "go1.27" {
		t.Skip(release, "has not been checked")
	}
	assert.True(t, Known())
}

func TestPin(t *testing.T) {
	if threadAt == 0 {
		t.Skip("this release of Go has not been checked")
	}
	var wg sync.WaitGroup
	wg.Go(func() {
		for _, disturb := range []func(){func() {}, runtime.LockOSThread, runtime.UnlockOSThread} {
			disturb()
			assert.False(t, Pinned())
			Pin()
			assert.True(t, Pinned())
		}
	})
	wg.Wait()
}
