package loop

import (
	"context"
	"errors"
	"log/slog"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/loop/poller"
)

type brokenPoller struct{ poller.Poller }

func (brokenPoller) Wait(_ int64, _ bool, out []poller.Completion) ([]poller.Completion, error) {
	return out, errors.New("broken")
}

func TestOnWarningMayCloseALoopWhosePollerFailed(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var l *Loop
	closed := make(chan error, 1)
	l, err := New(Config{Backend: "epoll", Logger: slog.New(slog.DiscardHandler), MaxPosts: 1, OnWarning: func(error) { closed <- l.Close(ctx) }})
	require.NoError(t, err)
	require.NoError(t, l.Post(func() { l.poller = brokenPoller{l.poller} }))
	require.NoError(t, <-closed)
	require.NoError(t, l.Close(ctx))
}

// The thread that ran an Advance goes back to the scheduler, which may give it to
// a goroutine that it preempted in the middle of OnLoop.
func TestNobodyIsTakenForTheThreadThatAdvanced(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	l := NewVirtual(Config{Logger: slog.New(slog.DiscardHandler), MaxPosts: 1, SlowCallback: time.Hour})
	for range 25 {
		var stop atomic.Bool
		inside, began, outside := false, make(chan struct{}), make(chan bool)
		require.NoError(t, l.Post(func() {
			go func() {
				close(began)
				mistaken := false
				for !stop.Load() && !mistaken {
					mistaken = l.OnLoop()
				}
				outside <- mistaken
			}()
			<-began // with one processor, this returns by preempting the other
			stop.Store(true)
			inside = l.OnLoop()
		}))
		require.NoError(t, l.Advance(0))
		require.False(t, <-outside)
		require.True(t, inside)
	}
}
