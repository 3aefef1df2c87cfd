package soak

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

const (
	us = time.Microsecond
	ms = time.Millisecond

	// briskStall is StallAfter in the worlds that have silent losses. The others
	// keep the default, since a brisk watchdog would cover for lost wake-ups.
	briskStall = 2 * ms
)

// style is a plan, with how long it may take to notice the end of work when
// signals arrive on time, and when they do not.
type style struct {
	text         string
	late, latest time.Duration
}

// The first of these, as many as sleepers, never spin for long.
var styles = []style{
	{"auto", 100 * ms, 100 * ms},
	{"block", 100 * ms, 100 * ms},
	{"bell", 50 * ms, 50 * ms},
	{"bell:backstop_us=20000+predict:margin_us=5,min_sleep_us=1,max_sleep_us=300,window=2", 20 * ms, 20 * ms},
	{"poll", 0, 0},
	{"poll+predict:margin_us=2,min_sleep_us=1,max_sleep_us=200,window=3", 200 * us, 200 * us},
	{"flag", 0, ms},
	{"flag:park_us=7,backstop_us=90", 0, 90 * us},
	{"flag:backstop_us=300+predict:margin_us=1,min_sleep_us=1,max_sleep_us=150,window=1", 150 * us, 300 * us},
	{"flag:backstop_us=50;rows>=8:poll;rows>=32:flag:backstop_us=120+predict:margin_us=0,min_sleep_us=0,max_sleep_us=80", 80 * us, 120 * us},
}

const sleepers = 4

var (
	errRefused   = errs.New(gpuring.ErrDriver, "an injected refusal")
	errCapturing = errs.New(gpuring.ErrCapturing, "an injected capture")
	errInjected  = errors.New("an injected failure")

	alreadyCancelled = func() context.Context {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		return ctx
	}()
)

const deliberate = "a deliberate panic"

// world is one simulation: the real loop and package gpu on virtual time, and a
// user and a GPU that act at random. All its choices come from its seed.
type world struct {
	rand    *rand.Rand
	reactor *reactor.Reactor
	loop    *loop.Loop
	devices []*device
	streams []*stream

	callers   []*caller
	comebacks []comeback

	scale    time.Duration // of the work's length
	mortal   bool          // devices fault and close
	tamper   bool          // signals are delayed and dropped
	refuse   bool          // driver calls fail
	brisk    bool
	engines  bool // blocked callers mostly come straight back
	composes bool // there are marks of events and devices, and streams wait for each other
	width    int  // streams
	inside   bool
	closing  bool

	excused   int64 // the delay, so far, that slow callbacks and refused queries may cause
	reported  int   // panics
	seen      tally
	trace     uint64 // a hash of every result and its time
	violation error
}

func newWorld(seed uint64, mortal bool) *world {
	w := &world{rand: rand.New(rand.NewPCG(seed, 0)), mortal: mortal}
	w.scale = pick(w, 4*us, 4*us, 20*us, 20*us, 100*us, ms, 20*ms)
	w.tamper, w.refuse, w.brisk = w.oneIn(2), w.oneIn(4), w.scale <= ms && w.oneIn(3)
	w.width, w.engines = pick(w, 1, 2, 3, 5, 12), w.oneIn(2)
	if !mortal {
		w.scale, w.tamper, w.refuse, w.width = 20*us, true, true, 3
	}
	w.composes = !mortal || w.oneIn(2)
	w.reactor = must(reactor.NewVirtual(reactor.Options{Logger: quiet, OnWarning: w.warned}))
	w.loop = loop.Of(w.reactor)
	w.check(w.loop.Attach((*callers)(w)))
	for range 1 + w.rand.IntN(2) {
		w.devices = append(w.devices, w.openDevice())
	}
	return w
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func pick[T any](w *world, from ...T) T { return from[w.rand.IntN(len(from))] }

func (w *world) oneIn(n int) bool { return w.rand.IntN(n) == 0 }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.rand.Int64N(int64(d))) }

func (w *world) now() int64 { return w.loop.Now() }

func (w *world) warned(err error) {
	switch code := gpuring.CodeOf(err); {
	case code == gpuring.ErrPanic && strings.Contains(err.Error(), deliberate):
		w.reported++
	case code == gpuring.ErrDeviceLost:
		w.noteLosses()
	case code != gpuring.ErrStalled:
		w.violate("a warning: %v", err)
	}
}

func (w *world) noteLosses() {
	for _, d := range w.devices {
		if errors.Is(d.Err(), gpuring.ErrDeviceLost) {
			d.lostAt = min(d.lostAt, w.now())
		}
	}
}

func (w *world) check(err error) {
	if err != nil {
		w.violate("a call failed: %v", err)
	}
}

func (w *world) openDevice() *device {
	o := gpu.Options{MaxMarks: pick(w, 0, 0, 4, 16)}
	if w.brisk {
		o.StallAfter = briskStall
	}
	d := &device{Device: must(sim.OpenWith(w.reactor, 0, o)), stoppedAt: sys.Never, lostAt: sys.Never, closedAt: sys.Never}
	core.Group(d.Device).SeatCallers(pick(w, 1, 1, 2, 3, -1), w.oneIn(3))
	choice := styles
	if w.scale >= ms {
		choice = styles[:sleepers]
	}
	if w.mortal {
		choice = []style{pick(w, choice...), pick(w, choice...)}[:1+w.rand.IntN(2)]
	}
	for _, style := range choice {
		d.points = append(d.points, d.Point("p").WithPlan(must(plan.Parse(style.text))))
		d.blocks = append(d.blocks, style.text == "block")
		if w.tamper {
			style.late = style.latest
		}
		const grain = 3 * us // of the clock's timers, and a turn
		d.late, d.latest = max(d.late, int64(style.late+grain)), max(d.latest, int64(style.latest+grain))
	}
	w.check(sim.Intercept(d.Device, func(call string) error { return w.intercept(d, call) }))
	if w.tamper {
		w.check(sim.Signals(d.Device, w.fate))
	}
	return d
}

func (w *world) intercept(d *device, call string) error {
	switch {
	case d.closedAt != sys.Never:
	case call == "Query" && d.failQuery:
		return errInjected
	case !w.refuse:
	case call == "Query" && w.oneIn(3000):
		w.excused += d.late
		return errCapturing
	case slices.Contains([]string{"Record", "After", "Ring", "Work", "NewEvent", "AllocHost"}, call) && w.oneIn(50):
		w.seen[refused]++
		return errRefused
	}
	return nil
}

// fate puts signals out of order with the work and with other streams' signals.
func (w *world) fate(bool) (delay time.Duration, drop bool) {
	switch w.rand.IntN(4) {
	case 0:
		w.seen[dropped]++
		return 0, true
	case 1:
		w.seen[delayed]++
		return 1 + w.upTo(4*w.scale), false
	}
	return 0, false
}

// guard turns a panic of the code under test into a violation, which has a seed.
func (w *world) guard() {
	if cause := recover(); cause != nil {
		w.violate("panic: %v\n%s", cause, debug.Stack())
	}
}

// run goes on until so many more waits have begun.
func (w *world) run(waits int) {
	defer w.guard()
	for goal := w.seen[begun] + waits; w.seen[begun] < goal && w.violation == nil; {
		for range 1 + w.rand.IntN(6) {
			w.act()
		}
		if w.oneIn(300) {
			w.drain()
		} else {
			w.advance(w.upTo(w.scale))
		}
	}
}

func (w *world) advance(d time.Duration) {
	w.inside = true
	w.check(w.reactor.Advance(d))
	w.inside = false
	w.audit()
}

func (w *world) pending() (n int) {
	for _, s := range w.streams {
		n += len(s.waits)
	}
	return n
}

// drain leaves the loop alone, so that no poll or new mark covers for it.
func (w *world) drain() {
	for step := w.scale; w.pending() > 0 && w.violation == nil; step += step / 2 {
		w.advance(step)
	}
}

// act does one thing, from outside the loop or from a callback.
func (w *world) act() {
	s := w.someStream()
	if s == nil {
		return
	}
	switch n := w.rand.IntN(2000); {
	case n < 800 || len(s.marks) == 0:
		if m := w.submit(s); m != nil && !w.oneIn(5) {
			w.await(m)
		}
	case n < 1500:
		w.await(pick(w, s.marks...))
	case n < 1650:
		w.poll(pick(w, s.marks...))
	case n < 1988:
		w.cancel(s)
	case n < 1996:
		s.closedAt = min(s.closedAt, w.now())
		w.seen[closedStreams]++
		w.check(s.close())
	case w.mortal:
		w.harm(s.dev)
	}
}

func (w *world) someStream() *stream {
	if len(w.streams) >= w.width {
		return pick(w, w.streams...)
	}
	i := w.rand.IntN(len(w.devices))
	if w.devices[i].Err() != nil {
		w.closeDevice(w.devices[i])
		w.devices[i] = w.openDevice()
	}
	s := &stream{dev: w.devices[i], closedAt: sys.Never, locked: w.oneIn(6)}
	if err := w.open(s); err != nil {
		w.justify(s, err)
		return nil
	}
	w.streams = append(w.streams, s)
	return s
}

// accepted checks the error of a submission.
func (w *world) accepted(s *stream, err error) bool {
	switch {
	case err == nil && s.over() != sys.Never:
		w.violate("%v accepts work after its end", s.Stream)
	case errors.Is(err, gpuring.ErrLimit):
		w.seen[limited]++
	case s.event != nil && errors.Is(err, errCapturing): // a mark asks the event
	case s.event != nil && s.count == 0 && s.dev.failQuery && errors.Is(err, errInjected): // as if its handle were no event
		s.closedAt = min(s.closedAt, w.now())
		w.check(s.close())
	case err != nil && (!errors.Is(err, errRefused) || errors.Is(err, gpuring.ErrDeviceLost)):
		w.justify(s, err)
	}
	return err == nil
}

func (w *world) submit(s *stream) *mark {
	if !s.whole && s.end-w.now() < int64(8*w.scale) {
		if w.composes && len(w.streams) > 0 && w.oneIn(6) {
			w.follow(s)
		}
		length := pick(w, 0, w.scale, w.scale, w.upTo(w.scale), w.upTo(4*w.scale))
		if w.accepted(s, sim.Work(s.worker(), length)) {
			s.end = max(s.end, w.now()) + int64(length)
		}
	}
	if !w.cover(s) {
		return nil
	}
	point := w.rand.IntN(len(s.dev.points))
	made, err := s.Mark(s.dev.points[point], gpu.Rows(w.rand.IntN(64)))
	if !w.accepted(s, err) {
		return nil
	}
	s.count++
	m := &mark{Mark: made, stream: s, index: s.count, end: s.covered, blocks: s.dev.blocks[point]}
	if s.marks = append(s.marks, m); len(s.marks) > 12 {
		s.marks = slices.Delete(s.marks, 0, 1)
	}
	return m
}

func (w *world) await(m *mark) {
	x := w.begin(m)
	form := w.rand.IntN(12)
	if !m.blocks && w.oneIn(4) {
		w.block(x)
		return
	}
	if form == 0 && !m.blocks && !w.inside {
		w.finish(x, m.Wait(alreadyCancelled))
		return
	}
	m.stream.waits = append(m.stream.waits, x)
	switch {
	case form == 1:
		x.ch = m.Chan()
	case form == 2:
		w.check(m.OnRelease(func(err error) {
			if err != nil {
				if gpuring.CodeOf(err) != gpuring.ErrDoNotReuse {
					w.violate("a release hook got %v", err)
				}
				if errors.Is(err, gpuring.ErrDeviceLost) {
					err = gpuring.ErrDeviceLost
				} else {
					err = gpuring.ErrClosed
				}
			}
			w.called(x, err)
		}))
	case form >= 10:
		w.awaitSelect(x)
	case form < 6:
		w.check(m.OnDone(func(err error) { w.called(x, err) }))
	default:
		// What OnDoneContext does, less the goroutine that a context would start.
		x.waiter = &loop.Waiter{Fn: func(err error) { w.called(x, err) }}
		source, id := loop.Op(m.Op()).Source()
		w.check(source.Subscribe(id, x.waiter))
	}
}

// called is every callback.
func (w *world) called(x *wait, err error) {
	if !w.loop.OnLoop() {
		w.violate("the callback of wait %d ran off the loop", x.id)
	}
	w.finish(x, err)
	switch n := w.rand.IntN(1000); {
	case n == 0:
		w.seen[panicked]++
		panic(deliberate)
	case w.closing:
	case n < 5:
		w.noteLosses() // their warnings may be queued behind this callback
		slow := w.upTo(4 * w.scale)
		w.excused += int64(slow)
		w.check(w.reactor.Advance(slow))
	case n < 250:
		w.act()
	}
}

func (w *world) cancel(s *stream) {
	if len(s.waits) == 0 {
		return
	}
	x := pick(w, s.waits...)
	if x.caller != nil {
		x.caller.cancel(w.now())
	}
	if source, id := x.source(); x.waiter != nil && source.Unsubscribe(id, x.waiter) {
		w.finish(x, gpuring.ErrCancelled)
	}
}

func (w *world) poll(m *mark) {
	w.seen[polled]++
	excused := w.excused
	ended, err := m.Poll()
	switch {
	case ended:
		w.observe(m, err)
	case m.known || m.due() <= min(w.now(), m.stream.dev.stoppedAt) && w.excused == excused:
		w.violate("Poll misses the end of %v", m)
	}
}

func (w *world) harm(d *device) {
	switch w.rand.IntN(5) {
	case 0:
		w.closeDevice(d)
	case 1:
		d.poisoned, d.lostAt = true, min(d.lostAt, w.now())
		d.Poison(errInjected)
	case 2:
		d.failQuery = true
	default:
		if d.stoppedAt != sys.Never {
			return
		}
		d.late = d.latest // no more signals come
		if d.stoppedAt, d.silent = w.now(), w.brisk; d.silent {
			w.seen[silenced]++
			w.check(sim.LoseSilently(d.Device))
		} else {
			w.seen[faulted]++
			w.check(sim.Fault(d.Device))
		}
	}
}

func (w *world) closeDevice(d *device) {
	d.closedAt = min(d.closedAt, w.now())
	w.seen[closedDevices]++
	_ = d.Close(alreadyCancelled) // it only begins
	w.dismiss(d)
	w.check(d.Close(context.Background()))
	w.checkReleased(d)
}

func (w *world) checkReleased(d *device) {
	if errors.Is(d.Err(), gpuring.ErrDeviceLost) {
		return // it leaks on purpose
	}
	if streams, events, _, _, _ := core.Driver(d.Device).(*simdriver.Driver).Live(); streams > 0 || events != d.events {
		w.violate("a closed device has left %d streams and %d events", streams, events-d.events)
	}
}

// end closes the reactor: when idle or not, from outside or from a callback.
func (w *world) end() {
	defer w.guard()
	if w.oneIn(2) {
		w.drain()
	}
	if w.violation != nil {
		return // a lock may be held, or a list broken
	}
	shut := func() {
		w.closing = true
		for _, d := range w.devices {
			d.closedAt = min(d.closedAt, w.now())
			w.check(sim.Intercept(d.Device, nil)) // the release runs beside the last callbacks
		}
		w.check(w.reactor.Close(context.Background()))
	}
	if w.oneIn(2) || len(w.callers) > 0 {
		w.check(w.reactor.Post(shut))
		w.advance(0)
		for _, d := range w.devices {
			w.dismiss(d)
		}
	}
	shut()
	w.audit()
	for _, d := range w.devices {
		w.checkReleased(d)
	}
	if n := w.pending(); n > 0 {
		w.violate("no progress: Close has left %d waits with no result", n)
	}
	if w.reported != w.seen[panicked] {
		w.violate("%d of %d panics were reported", w.reported, w.seen[panicked])
	}
}
