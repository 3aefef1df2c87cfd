package watch

import (
	"encoding/binary"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/launch/shared"
)

// scene is a watcher on a clock of the test's, with a limit of 8 s and so a look a second.
type scene struct {
	*Watcher
	t       *testing.T
	now     time.Duration
	stopped bool
}

func newScene(t *testing.T) *scene {
	m, err := shared.New(0)
	require.NoError(t, err)
	s := &scene{t: t, now: m.Created}
	s.Watcher = New(m, Options{
		StallLimit: 8 * time.Second,
		Running:    func(int, int) (string, bool) { return "the test", !s.stopped },
		Warn:       func(message string) { t.Error(message) },
	})
	return s
}

// enter writes the first thread's record.
func (s *scene) enter(since time.Duration) {
	const threadsUsed, threads = 56, 256 + 128*shared.MaxProcesses
	file, err := os.OpenFile(s.memory.Path, os.O_WRONLY, 0)
	require.NoError(s.t, err)
	for offset, value := range map[int64]uint64{threadsUsed: 1, threads: 1<<32 | 1, threads + 8: uint64(since), threads + 24: uint64(shared.CallStream)} {
		_, err := file.WriteAt(binary.NativeEndian.AppendUint64(nil, value), offset)
		require.NoError(s.t, err)
	}
	require.NoError(s.t, file.Close())
}

// looks returns how many looks it takes to find a call overdue, or 0 if most do not.
func (s *scene) looks(most int) int {
	for i := 1; i <= most; i++ {
		if s.now += s.Interval(); s.Look(s.now) != "" {
			return i
		}
	}
	return 0
}

func TestCallIsOverdueAtTheLimit(t *testing.T) {
	s := newScene(t)
	s.enter(s.now)
	require.Equal(t, 8, s.looks(99))
}

func TestSuccessiveCallsAreNotOne(t *testing.T) {
	s := newScene(t)
	for range 5 {
		s.enter(s.now)
		require.Zero(t, s.looks(7))
	}
}

func TestStartTimeIsNotTrusted(t *testing.T) {
	for since, want := range map[time.Duration]int{1: 8, 1 << 62: 9} {
		s := newScene(t)
		s.enter(since)
		require.Equal(t, want, s.looks(99))
	}
}

func TestTimeStoppedDoesNotCount(t *testing.T) {
	s := newScene(t)
	s.enter(s.now)
	require.Zero(t, s.looks(2))
	s.stopped = true
	require.Zero(t, s.looks(99))
	s.stopped = false
	require.Zero(t, s.looks(2))
	s.now += time.Hour // the launcher was stopped too
	require.Equal(t, 5, s.looks(99))
}
