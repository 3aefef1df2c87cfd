package reactor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/testing/asleep"
	"github.com/gpuring/gpuring/reactor"
)

func TestAnIdleLoopWakesForEachKindOfWork(t *testing.T) {
	overThreads(t, reactor.Options{}, func(t *testing.T, s *subject) {
		dev, err := sim.Open(s.Reactor, 0)
		require.NoError(t, err)
		stream, err := dev.NewStream()
		require.NoError(t, err)
		word, err := s.Word(new(uint32))
		require.NoError(t, err)
		event, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		require.NoError(t, err)
		defer func() { require.NoError(t, unix.Close(event)) }()
		reached, readable := word.Reach(1).Chan(), s.Readable(event).Op().Chan()
		var thread int
		require.NoError(t, s.onLoop(func() error { thread = unix.Gettid(); return nil }))

		for _, rouse := range []func() error{
			func() error { return s.onLoop(func() error { return nil }) },
			func() error { return s.After(time.Millisecond).Wait(s.ctx()) },
			func() error {
				require.NoError(t, sim.Work(stream, 2*time.Millisecond))
				m, err := stream.Mark()
				require.NoError(t, err)
				return s.next(m.Chan())
			},
			func() error { word.Store(1); return s.next(reached) },
			func() error {
				_, err := unix.Write(event, []byte{1, 7: 0})
				require.NoError(t, err)
				return s.next(readable)
			},
			func() error { return s.Close(s.ctx()) },
		} {
			asleep.Await(t, thread)
			require.NoError(t, rouse())
		}
	})
}
