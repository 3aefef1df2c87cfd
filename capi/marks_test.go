//go:build cgo

package main

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/sys"
)

// Callers race with a driver that holds records up and lets them go. Every mark
// must end once, and never before its work.
func TestMarksSurviveRecordsThatAreHeldUp(t *testing.T) {
	const work = 2 * time.Millisecond
	s := openStream(t)
	var driver sync.RWMutex
	require.NoError(t, sim.Intercept(s.owner.Device, func(call string) error {
		if call == "Record" {
			driver.RLock()
			defer driver.RUnlock()
		}
		return nil
	}))
	q, err := newQueue(16)
	require.NoError(t, err)
	defer func() { require.NoError(t, q.close()) }()

	var tokens, drained atomic.Uint64
	for range 30 {
		var marked, watched, ended sync.WaitGroup
		var due atomic.Int64
		due.Store(sys.Never)
		open, err := sim.Hold(s.Stream)
		require.NoError(t, err)
		require.NoError(t, sim.Work(s.Stream, work))
		driver.Lock()
		marked.Add(4)
		watched.Add(8)
		for i := range 8 {
			ended.Go(func() {
				var m mark
				err := s.sync(0, 0, 0, false, &m)
				if i < 4 { // the others race with the driver's return
					marked.Done()
				}
				assert.ErrorIs(t, err, gpuring.ErrTimeout)
				token := tokens.Add(1)
				if assert.NoError(t, q.watch(m, token)); i%2 == 0 {
					assert.NoError(t, q.cancel(token))
				}
				watched.Done()
				assert.NoError(t, s.wait(m.sequence, -1))
				assert.GreaterOrEqual(t, sys.Now(), due.Load())
			})
		}
		marked.Wait()
		driver.Unlock()
		watched.Wait()
		due.Store(sys.Add(sys.Now(), work))
		open()
		ended.Wait()
		require.Eventually(t, func() bool {
			n, _ := q.drain(make([]completion, 16))
			return drained.Add(uint64(n)) == tokens.Load()
		}, time.Minute, time.Millisecond)
	}
}
