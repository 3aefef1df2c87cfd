package gpu

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// probeEvery is how often health probes run while anything is awaited.
const probeEvery = 100 * time.Millisecond

// While Health is being asked, a device that nobody waits for is checked this often,
// for twice as long as the last two calls were apart, up to mostChecking.
const (
	checkEvery   = 500 * time.Millisecond
	mostChecking = int64(time.Minute)
)

// watchdog looks for stalls, and runs the health probes. It ticks only while a
// mark that was awaited is unfinished or Health is being asked, and on the runtime's
// timers, so that it still works when the loop is stuck.
type watchdog struct {
	dev     *Device
	period  time.Duration
	armed   atomic.Bool
	real    *time.Timer
	virtual atomic.Int64 // when a virtual loop, which has no real timer, is to run the tick

	askedAt, checkUntil atomic.Int64 // by Health; checkUntil is 0 once no check is owed

	inProbes    atomic.Bool   // at most one tick is
	stream      driver.Stream // inside Group.Alone
	event       driver.Event
	warnedStuck atomic.Bool

	mu     sync.Mutex
	probes []*func() error
	slow   bool // the timer was last set for longer than probeEvery
}

func (g *watchdog) init(d *Device) {
	o := d.options
	g.dev = d
	g.period = min(max(min(o.StallAfter, o.StuckAfter, cmp.Or(o.StallLimit, time.Hour))/4, time.Millisecond), checkEvery)
	if g.virtual.Store(sys.Never); !d.loop.Virtual() {
		g.real = time.AfterFunc(time.Hour, g.tick)
		g.real.Stop()
	}
}

func (g *watchdog) arm() {
	if !g.armed.Load() && !g.armed.Swap(true) {
		g.set()
	}
}

// asked notes a call of Health.
func (g *watchdog) asked(now int64) {
	until := now
	if last := g.askedAt.Swap(now); last != 0 && now-last < mostChecking {
		until += min(2*(now-last), mostChecking)
	}
	g.checkUntil.Store(max(until, g.checkUntil.Load()))
	g.arm()
}

func (g *watchdog) set() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.setLocked()
}

func (g *watchdog) setLocked() {
	period := g.period
	if len(g.probes) > 0 {
		period = min(period, probeEvery)
	}
	if g.slow = period > probeEvery; g.real != nil {
		g.real.Reset(period)
	} else {
		g.virtual.Store(sys.Add(g.dev.loop.Now(), period))
	}
}

func (g *watchdog) stop() {
	if g.real != nil {
		g.real.Stop()
	}
	g.virtual.Store(sys.Never)
}

// AddProbe adds a check for a failure that only another library knows of, such
// as a collective's. It is called about every 100 ms while a mark is awaited,
// never on the loop of a real reactor. An error poisons the device, as its
// cause. The function that AddProbe returns removes it; a call that has begun
// may still be running then.
func (d *Device) AddProbe(probe func() error) (remove func()) {
	g := &d.watchdog
	if probe == nil {
		return func() {}
	}
	g.mu.Lock()
	g.probes = append(slices.Clip(g.probes), &probe)
	if g.slow && g.armed.Load() { // setting it each time would put the tick off for ever
		g.setLocked()
	}
	g.mu.Unlock()
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.probes = slices.DeleteFunc(slices.Clone(g.probes), func(p *func() error) bool { return p == &probe })
	}
}

func (g *watchdog) tick() {
	d := g.dev
	g.armed.Store(false)
	streams := slices.DeleteFunc(d.allStreams(), func(s *Stream) bool { return !s.track.Status().Sought })
	until := g.checkUntil.Load()
	if until != 0 && (d.loop.Now() < until || !g.checkUntil.CompareAndSwap(until, 0)) && d.Err() == nil {
		g.arm()
	}
	if d.Err() != nil {
		return
	}
	if len(streams) == 0 { // otherwise their queries find any fault
		if until != 0 {
			d.waits.Alone(func(int64) {
				_, err := g.queryEvent()
				_ = d.checked(err)
			})
		}
		return
	}
	g.arm() // before anything that may not return

	if err := d.waits.Stuck(d.loop.Now()); g.warnedStuck.Swap(err != nil) != (err != nil) && err != nil {
		d.loop.Warn(err)
	}
	d.waits.Alone(func(now int64) {
		// A cursor sees neither progress short of its own mark, nor any once its
		// waits are cancelled.
		for _, s := range streams {
			if status := s.track.Status(); !status.Watched || status.Still >= g.period {
				s.track.CatchUp(now)
			}
		}
	})
	stalled := false
	for _, s := range streams {
		stalled = g.judge(s) || stalled
	}
	if stalled {
		d.waits.Alone(func(int64) { _ = d.checked(g.probeDevice()) })
	}
	g.runProbes()
}

// judge reports whether s is stalled, and poisons the device past the limit.
func (g *watchdog) judge(s *Stream) bool {
	d := g.dev
	status := s.track.Judge(d.options.StallAfter)
	stall, stalled := Stall{s.ID(), status.OldestWait}, status.Still >= d.options.StallAfter
	if stalled && !status.Stalled {
		d.stalls.Add(1)
		d.loop.Warn(d.stallError(stall))
	}
	if limit := d.options.StallLimit; limit > 0 && status.Still >= limit {
		d.Poison(d.stallError(stall))
	}
	return stalled
}

// queryEvent finds any fault that the driver knows of, whoever met it.
func (g *watchdog) queryEvent() (done bool, err error) {
	if g.event == 0 {
		if g.event, err = g.dev.driver.NewEvent(driver.PlainEvent); err != nil {
			return false, err
		}
	}
	return g.dev.driver.Query(g.event)
}

// probeDevice makes an empty submission on a private stream, if it can have one, since
// some drivers report a lost device only then.
func (g *watchdog) probeDevice() error {
	d := g.dev
	// One at a time, lest probes fill the queue of a device that runs nothing.
	done, err := g.queryEvent()
	if !done {
		return err
	}
	if g.stream == 0 {
		if g.stream, err = d.takeSide(false); err != nil {
			return err
		}
		d.queued.Add(1)
	}
	return d.driver.Record(g.stream, g.event, 0, 0)
}

func (g *watchdog) runProbes() {
	if g.inProbes.Swap(true) {
		return
	}
	defer g.inProbes.Store(false)
	g.mu.Lock()
	probes := g.probes
	g.mu.Unlock()
	for _, probe := range probes {
		g.dev.loop.Guard(func() {
			if err := (*probe)(); err != nil {
				g.dev.Poison(errs.New(gpuring.ErrDeviceLost, "a health probe failed: %w", err))
			}
		})
	}
}

// release is called once the limiter is closed.
func (g *watchdog) release() {
	if g.event != 0 {
		_ = g.dev.driver.DestroyEvent(g.event)
	}
	if g.stream != 0 {
		_ = g.dev.driver.DestroyStream(g.stream)
	}
}
