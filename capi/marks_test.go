//go:build cgo

package main

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu/sim"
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
		var marked, ended sync.WaitGroup
		began := time.Now()
		require.NoError(t, sim.Work(s.Stream, work))
		driver.Lock()
		marked.Add(4)
		for i := range 8 {
			ended.Go(func() {
				var m mark
				err := s.sync(0, 0, 0, false, &m)
				if i < 4 { // the others race with the driver's return
					marked.Done()
				}
				assert.True(t, err == nil || errors.Is(err, gpuring.ErrTimeout), err)
				token := tokens.Add(1)
				if assert.NoError(t, q.watch(m, token)); i%2 == 0 {
					assert.NoError(t, q.cancel(token))
				}
				assert.NoError(t, s.wait(m.sequence, -1))
				assert.GreaterOrEqual(t, time.Since(began), work)
			})
		}
		marked.Wait()
		driver.Unlock()
		ended.Wait()
		require.Eventually(t, func() bool {
			n, _ := q.drain(make([]completion, 16))
			return drained.Add(uint64(n)) == tokens.Load()
		}, time.Minute, time.Millisecond)
	}
}
