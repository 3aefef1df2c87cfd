// Package asleep lets a test wait until the kernel has put a thread to sleep.
package asleep

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"
)

// Await returns once a thread of this process is seen asleep several times in a
// row, which a passing wait for a lock is not. Any goroutine may call it.
func Await(t testing.TB, thread int) {
	t.Helper()
	for seen, began := 0, time.Now(); seen < 5; time.Sleep(time.Millisecond) {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/stat", thread))
		if err != nil || time.Since(began) > 30*time.Second {
			t.Errorf("thread %d is not seen asleep: %q, %v", thread, stat, err)
			return
		}
		if seen++; !bytes.Contains(stat, []byte(") S ")) {
			seen = 0
		}
	}
}
