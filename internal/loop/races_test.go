package loop

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/poller"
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
