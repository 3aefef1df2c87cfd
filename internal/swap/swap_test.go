package swap

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/gpuring/gpuring/internal/sys/gstate"
)

func TestALockedCallerMayNotSwap(t *testing.T) {
	require.Equal(t, gstate.Known(), Allowed())
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.False(t, Allowed())
}

// The keeper may leave a cell whose last caller came in by next, or by yield.
func TestEachCallerResumesTheOneBefore(t *testing.T) {
	if !Allowed() {
		t.Skip("this release of Go has not been checked")
	}
	defer goleak.VerifyNone(t)
	for callers := 1; callers <= 4; callers++ {
		var mu sync.Mutex
		var all sync.WaitGroup
		resumed, leave := make(chan int), make(chan struct{})
		c := New(func() {
			mu.Unlock()
			resumed <- -1
			<-leave
			mu.Lock()
		})
		for i := range callers {
			all.Go(func() {
				mu.Lock()
				c.Swap()
				mu.Unlock()
				resumed <- i
			})
			require.Equal(t, i-1, <-resumed)
		}
		close(leave)
		require.Equal(t, callers-1, <-resumed)
		all.Wait()
	}
}
