package reactor_test

import (
	"bytes"
	"log/slog"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/nouring"
	"github.com/gpuring/gpuring/internal/testing/nouring/nouringtest"
	"github.com/gpuring/gpuring/reactor"
)

func TestBackendNamesAsPeopleTypeThem(t *testing.T) {
	for backend, names := range map[string][]string{
		"io-uring": {"", "auto", "io-uring", "io_uring", "IO_URING", " iouring\n", "io\u2011uring", `"io-uring"`, "uring"},
		"epoll":    {"epoll", "Epoll\r\n", "'epoll'", "\ufeffepoll", "ｅｐｏｌｌ", "gpu-reactor"},
		"naive":    {"naive", "NAIVE ", "“naive”"},
	} {
		t.Run(backend, func(t *testing.T) {
			if backend == "io-uring" {
				nouringtest.NeedURing(t)
			}
			for _, name := range names {
				s := newSubject(t, reactor.Options{Backend: name, Strict: true})
				require.Equal(t, backend, s.Backend(), "%q", name)
				require.NoError(t, s.Fallback())
			}
		})
	}
}

func TestBadOptionsAreRefusedByName(t *testing.T) {
	forbidLeaks(t)
	for name, o := range map[string]reactor.Options{
		`"kqueue"`:              {Backend: "kqueue"},
		`"virtual"`:             {Backend: "virtual"},
		"MaxTimers (-1)":        {MaxTimers: -1},
		"MaxPerDescriptor (-1)": {MaxPerDescriptor: -1},
		"MaxPosts (-1)":         {MaxPosts: -1},
		"SlowCallback (-1s)":    {SlowCallback: -time.Second},
	} {
		_, err := reactor.New(o)
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, name)
	}
	_, err := reactor.NewVirtual(reactor.Options{MaxPosts: -1})
	require.ErrorIs(t, err, gpuring.ErrInvalid)
}

func TestNaiveHasNoLoop(t *testing.T) {
	threadless := runtime.NumGoroutine()
	s := newSubject(t, reactor.Options{Backend: "naive"})
	require.LessOrEqual(t, runtime.NumGoroutine(), threadless)
	op := s.After(time.Hour)
	never := func(error) { t.Error("a refused callback ran") }
	_, set := s.AfterFunc(0, never)
	_, waitAny := reactor.WaitAny(s.ctx(), op)
	for _, err := range []error{
		set, waitAny, s.Post(func() { never(nil) }),
		op.Wait(s.ctx()), op.OnDone(never), op.OnDoneContext(s.ctx(), never), <-op.Chan(),
	} {
		s.wantCode(gpuring.ErrNoLoop, err)
	}
	s.close()
	s.wantCode(gpuring.ErrClosed, s.Post(func() {}))
	require.Zero(t, s.Stats().Turns)
}

func TestTheFallbackIsDeclared(t *testing.T) {
	for _, errno := range []syscall.Errno{unix.EPERM, unix.ENOSYS} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			if !nouringtest.Refusing(t, errno) {
				return
			}
			var log bytes.Buffer
			s := newSubject(t, reactor.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
			require.Equal(t, "epoll", s.Backend())
			warning := s.Fallback()
			s.wantCode(gpuring.ErrFallback, warning)
			require.ErrorIs(t, warning, errno)
			require.ErrorContains(t, warning, "io-uring was asked for, and epoll runs")
			require.Equal(t, warning, <-s.warnings)
			require.Equal(t, warning.Error(), s.Stats().Fallback)
			require.Contains(t, log.String(), "code=fallback")
			require.NoError(t, s.After(time.Millisecond).Wait(s.ctx()))

			_, err := reactor.New(reactor.Options{Strict: true})
			s.wantCode(gpuring.ErrBackend, err)
			require.ErrorIs(t, err, errno)
			require.ErrorContains(t, err, "strict")

			require.NoError(t, newSubject(t, reactor.Options{Backend: "epoll", Strict: true}).Fallback())
		})
	}
}

func TestTheChainEndsInAnErrorAndNotInNaive(t *testing.T) {
	forbidLeaks(t) // before the filter, since it starts the runtime's own epoll
	if !nouringtest.Refusing(t, unix.EPERM, unix.SYS_IO_URING_SETUP, unix.SYS_EPOLL_CREATE1) {
		return
	}
	_, err := reactor.New(reactor.Options{})
	require.Equal(t, gpuring.ErrBackend, gpuring.CodeOf(err))
	require.ErrorContains(t, err, "io_uring")
	require.ErrorContains(t, err, "epoll")
}

func TestAReactorWhoseRingBreaksClosesItself(t *testing.T) {
	nouringtest.NeedURing(t)
	if !nouringtest.InChild(t) {
		return
	}
	s := newSubject(t, reactor.Options{Strict: true})
	blocked, callbacks := s.pendEveryForm()
	require.NoError(t, s.onLoop(func() error { return nouring.Refuse(unix.EPERM) }))
	// Before Linux 6.15 an idle loop does not enter the ring until it is woken.
	s.until(func() bool { return s.Post(func() {}) != nil })
	for _, c := range append(blocked, callbacks, callbacks, callbacks, s.warnings) {
		err := s.next(c)
		s.wantCode(gpuring.ErrClosed, err)
		require.ErrorIs(t, err, unix.EPERM)
	}
}
