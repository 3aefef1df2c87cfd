package gpu_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/child"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

var core = bridge.Into((*gpu.Device)(nil))

// Statuses that leave a context usable.
const (
	statusOutOfMemory        = 2
	statusCaptureUnsupported = 900
)

func TestIllegalAddressEndsAThousandWaits(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		for i, text := range unblockedPlans {
			t.Run(text, func(t *testing.T) {
				if child.Is(t, nil) {
					faultUnderWaits(t, newScene(t, kind, way{"seated", []string{"io-uring", "epoll"}[i%2]}, gpu.Options{}), text)
				}
			})
		}
	})
}

func faultUnderWaits(t *testing.T, c *scene, text string) {
	const waits = 1000
	point := c.point(text)
	var streams [8]*gpu.Stream
	for i := range streams {
		streams[i] = c.Stream()
		require.NoError(t, c.markAndWait(streams[i], point))
	}
	// The fault is queued first, so that no other stream's work can hold it up.
	trigger := c.Gate(streams[0])
	require.NoError(t, streams[0].Launch(c.Kernel(kernels.Fault), gpu.Shape{}, 0))
	c.Gate(streams[1:]...)

	type ending struct {
		err error
		at  time.Time
	}
	endings := make(chan ending, 2*waits)
	end := func(err error) { endings <- ending{err, time.Now()} }
	var marks [waits]gpu.Mark
	for i := range marks {
		marks[i] = c.Mark(streams[i%len(streams)], point)
	}
	for i, m := range marks {
		switch i % 3 {
		case 0:
			go func() { end(m.Wait(context.Background())) }()
		case 1:
			require.NoError(t, m.OnDone(end))
		default:
			go func() { end(<-m.Chan()) }()
		}
	}
	rig.Eventually(t, "all waits were pending", func() bool { return c.Device.Stats().PendingWaits == waits })
	time.Sleep(40 * time.Millisecond) // lets the waits get to their longer sleeps, which is the hard case
	require.Empty(t, endings)

	// This query goes round the device, so it neither poisons nor wakes it.
	trigger()
	rig.Eventually(t, "the driver reported the fault", func() bool {
		return errOf(core.Driver(c.Device).QueryStream(driver.Stream(streams[0].Handle()))) != nil
	})
	reported := time.Now()
	var last time.Time
	for range waits {
		e := rig.Receive(t, endings)
		requireCode(t, gpuring.ErrDeviceLost, e.err)
		require.Same(t, c.Device.Err(), e.err)
		if e.at.After(last) {
			last = e.at
		}
	}
	requireStatus(t, rig.IllegalAddress, c.Device.Err())
	t.Logf("%s on %s: the last of %d waits ended %v after the driver first reported the fault", text, c.Reactor.Backend(), waits, last.Sub(reported))
	if c.Kind.Real() {
		require.Less(t, last.Sub(reported), 100*time.Millisecond)
	}
	require.Empty(t, c.Device.Pending())
	require.EqualValues(t, waits, c.Device.Stats().Failed)
	require.NoError(t, c.Reactor.Close(rig.Context(t)))
	require.Empty(t, endings)
}

func TestFaultEndsEveryWaitWithTheFirstCause(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		finished := c.Mark(c.Stream())
		require.NoError(t, finished.Wait(rig.Context(t)))
		s, _ := c.gated()
		other, _ := c.gated()
		unawaited := c.Mark(other)
		results := []<-chan error{c.await(context.Background(), c.Mark(s)), c.await(rig.Context(t), c.Mark(other))}

		c.Fault()
		rig.Receive(t, c.Device.Done())
		first := c.Device.Err()
		requireCode(t, gpuring.ErrDeviceLost, first)
		requireStatus(t, rig.IllegalAddress, first)
		c.Device.Poison(errors.New("a second cause"))
		for _, result := range append(results, c.await(context.Background(), unawaited)) {
			require.Same(t, first, rig.Receive(t, result))
		}
		require.NoError(t, finished.Wait(rig.Context(t)), "a result never changes")
		require.Same(t, first, c.Device.Health().Err)
		require.True(t, c.Device.Stats().Lost)
		rig.Eventually(t, "the loss was reported", func() bool { return len(c.warned(gpuring.ErrDeviceLost)) > 0 })
		require.Equal(t, []error{first}, c.warned(gpuring.ErrDeviceLost))
	}))
}

func TestFaultEndsABlockingWait(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		c := newScene(t, kind, everyWay[0], gpu.Options{})
		s, _ := c.gated()
		result := c.await(context.Background(), c.Mark(s, c.point("block")))
		c.Fault()
		requireCode(t, gpuring.ErrDeviceLost, rig.Receive(t, result))
	})
}

// laterCalls makes things on a healthy device, and returns every call that uses them.
func laterCalls(c *scene) map[string]func() error {
	d, s := c.Device, c.Stream()
	a, b := got(d.Alloc(8)), got(d.Alloc(8))
	graph := got(s.Capture(func() error { return s.Fill(a, 1) }))
	return map[string]func() error{
		"NewStream":   func() error { return errOf(d.NewStream()) },
		"Adopt":       func() error { return errOf(d.Adopt(0)) },
		"Alloc":       func() error { return errOf(d.Alloc(8)) },
		"AllocHost":   func() error { return errOf(d.AllocHost(8)) },
		"LoadModule":  func() error { return errOf(d.LoadModule([]byte("image"))) },
		"Mark":        func() error { return errOf(s.Mark()) },
		"Sync":        func() error { return s.Sync(context.Background()) },
		"Launch":      func() error { return s.Launch(c.Kernel(kernels.Busy), gpu.Shape{}, 0, 0, 0) },
		"Copy":        func() error { return s.Copy(a, b) },
		"Fill":        func() error { return s.Fill(a, 0) },
		"LaunchGraph": func() error { return s.LaunchGraph(graph) },
		"Capture":     func() error { return errOf(s.Capture(func() error { return nil })) },
	}
}

func TestLaterCallsFailWithTheCause(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		calls, cause := laterCalls(c), errors.New("a peer has gone")
		c.Device.Poison(cause)
		for name, call := range calls {
			requireCode(t, gpuring.ErrDeviceLost, call(), name)
			require.ErrorIs(t, call(), cause, name)
		}
	})
}

func TestAnyCallThatMeetsAFaultPoisonsTheDevice(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		for _, name := range []string{"NewStream", "Alloc", "AllocHost", "LoadModule", "Mark", "Sync", "Launch", "Copy", "Fill", "LaunchGraph", "Capture"} {
			c := newScene(t, kind, everyWay[0], gpu.Options{})
			call := laterCalls(c)[name]
			c.Fault()
			requireCode(t, gpuring.ErrDeviceLost, call(), name)
			requireStatus(t, rig.IllegalAddress, c.Device.Err())
		}
	})
}

func TestOtherDevicesGoOnAfterAFault(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		if c.Kind == rig.HIPStandIn {
			t.Skip("a fault of HIP is the whole process's")
		}
		lost := c.Beside(1, gpu.Options{})
		doomed := lost.Stream()
		lost.Gate(doomed)
		s, open := c.gated()
		result := c.await(rig.Context(t), c.Mark(s))
		m := lost.Mark(doomed)
		lost.Fault()
		requireCode(t, gpuring.ErrDeviceLost, m.Wait(rig.Context(t)))
		require.Empty(t, result)
		open()
		require.NoError(t, rig.Receive(t, result))
		require.NoError(t, c.Device.Health().Err)
	}))
}

func TestRefusedCallLeavesTheDeviceHealthy(t *testing.T) {
	rig.EachInjectable(t, func(t *testing.T, kind rig.Kind) {
		c := newScene(t, kind, everyWay[0], gpu.Options{})
		s := c.Stream()
		gate, word := c.Words(1)
		require.NoError(t, s.Launch(c.Kernel(kernels.Gate), gpu.Shape{}, gate.Addr(), uint64(rig.Patience)))
		for _, call := range []rig.Call{rig.NewEvent, rig.Record} {
			c.FailNext(call, statusOutOfMemory)
			err := s.Sync(rig.Context(t))
			requireCode(t, gpuring.ErrDriver, err)
			requireStatus(t, statusOutOfMemory, err)
		}
		require.Zero(t, c.Device.Stats().PendingMarks)
		word[0].Store(1)
		require.NoError(t, errors.Join(s.Sync(rig.Context(t)), gate.Free()))
		require.NoError(t, c.Device.Close(rig.Context(t)))
		requireNothingLive(t, c.Rig)
	})
}

// After a failed query nobody can tell whether the work has ended.
func TestFailedQueryPoisonsTheDevice(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		result := c.await(rig.Context(t), c.Mark(s))
		c.FailNext(rig.Query, statusOutOfMemory)
		err := rig.Receive(t, result)
		requireCode(t, gpuring.ErrDeviceLost, err)
		requireStatus(t, statusOutOfMemory, err)
	}))
}

func TestCaptureErrorFromAWaitNeverPoisons(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s := c.Stream()
		for text, call := range map[string]rig.Call{"auto": rig.Query, "block": rig.SyncEvent} {
			c.Busy(s, time.Millisecond)
			m := c.Mark(s, c.point(text))
			c.FailNext(call, statusCaptureUnsupported)
			require.NoError(t, rig.Receive(t, c.await(rig.Context(t), m)), text)
		}
		require.NoError(t, c.Device.Err())
	}))
}

func TestWaitsEndWithoutTheirSignals(t *testing.T) {
	rig.EachInjectable(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		c.DropSignals()
		for _, text := range []string{"flag", "bell:backstop_us=2000"} {
			s, open := c.gated()
			result := c.await(rig.Context(t), c.Mark(s, c.point(text)))
			open()
			require.NoError(t, rig.Receive(t, result), text)
		}
	}))
}

func TestPoisonEndsEveryWaitWithTheCallersCause(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{}, func(t *testing.T, c *scene) {
		s, _ := c.gated()
		result, cause := c.await(context.Background(), c.Mark(s)), errors.New("a peer has gone")
		c.Device.Poison(cause)
		err := rig.Receive(t, result)
		requireCode(t, gpuring.ErrDeviceLost, err)
		require.ErrorIs(t, err, cause)
	}))
}

func TestOnlyOneOfManyCausesCounts(t *testing.T) {
	eachScene(t, gpu.Options{}, func(t *testing.T, c *scene) {
		var wg sync.WaitGroup
		for _, cause := range []error{nil, errors.New("one"), errors.New("two"), gpuring.ErrClosed} {
			wg.Go(func() { c.Device.Poison(cause) })
		}
		wg.Wait()
		require.Equal(t, []error{c.Device.Err()}, c.warned(gpuring.ErrDeviceLost))
	})
}

func TestHealthProbePoisonsTheDevice(t *testing.T) {
	rig.Each(t, inEveryWay(gpu.Options{StuckAfter: 20 * time.Millisecond}, func(t *testing.T, c *scene) {
		var failing atomic.Bool
		var calls atomic.Int32
		cause := errors.New("the collective was aborted")
		c.Device.AddProbe(nil)()
		c.Device.AddProbe(func() error { return errors.New("removed") })()
		c.Device.AddProbe(func() error { panic("a bad probe hides no other") })
		c.Device.AddProbe(func() error {
			if calls.Add(1); failing.Load() {
				return cause
			}
			return nil
		})
		s, _ := c.gated()
		result := c.await(context.Background(), c.Mark(s))
		rig.Eventually(t, "the probe ran twice", func() bool { return calls.Load() >= 2 })
		require.NoError(t, c.Device.Err())
		failing.Store(true)
		err := rig.Receive(t, result)
		requireCode(t, gpuring.ErrDeviceLost, err)
		require.ErrorIs(t, err, cause)
		require.NotEmpty(t, c.warned(gpuring.ErrPanic))
	}))
}

func TestProbesRunOnlyWhileAMarkIsAwaited(t *testing.T) {
	v := newVirtualScene(t, gpu.Options{})
	calls := 0
	v.AddProbe(func() error { calls++; return nil })
	m := v.work(got(v.NewStream()), 2050*time.Millisecond)
	v.advance(time.Second)
	require.Zero(t, calls)
	result := m.Chan()
	v.advance(time.Minute)
	require.NoError(t, <-result)
	require.Equal(t, 10, calls)
}
