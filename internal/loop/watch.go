package loop

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/timerwheel"
)

// MaxWatched is the most words and polled sources that one loop has waits on.
const MaxWatched = 1 << 16

var errWatched = errs.New(gpuring.ErrLimit, "%d words and polled sources are awaited on this reactor, which is the most", MaxWatched)

// Watched is the owner of a Watch. Its methods are called under no lock.
type Watched interface {
	// Look runs on the loop at the time given to At. One that has been taken for
	// this turn may still run after Release.
	Look(now int64)
	// Fail is called on a held watch when the loop closes.
	Fail(err error)
}

// Watch is a source's place in the loop's schedule. Unlike a Timer, it runs
// before the callbacks of a turn, and is no part of the user's timers.
type Watch struct {
	hub       *hub
	owner     Watched
	unlimited bool // it is not counted against MaxWatched

	// Under hub.mu.
	look   timerwheel.Timer[*Watch]
	expect timerwheel.Timer[struct{}]
	member int // its place in hub.held, from 1; 0 if it has none
}

// hub is the Part that serves a loop's words, descriptors, polled sources and selects.
// A loop that has never had one does not pay for it.
type hub struct {
	loop    *Loop
	next    atomic.Int64
	failure atomic.Pointer[error]

	mu      sync.Mutex
	held    []*Watch
	looks   timerwheel.Wheel[*Watch]
	expects timerwheel.Wheel[struct{}]
	errands []errand
	limited int // of held, those that count against MaxWatched

	// Also under mu.
	ios         int // accepted and not ended
	descriptors map[int]descriptor
	holes       map[int]*hole

	// The loop's. Work that is taken lives here, so that a Goexit loses none.
	due     []*Watch
	nextDue int
	taken   []errand
	writes  map[int]*IO // the last write of each descriptor that has any
	relays  []*relay    // spare
}

// attaching keeps two goroutines from giving one loop two hubs.
var attaching sync.Mutex

func (l *Loop) attachedHub() *hub {
	for _, p := range l.Parts() {
		if h, ok := p.(*hub); ok {
			return h
		}
	}
	return nil
}

// hub returns l's hub, or why l accepts no work.
func (l *Loop) hub() (*hub, error) {
	if l.Naive() {
		return nil, l.Refusal()
	}
	h := l.attachedHub()
	if h == nil {
		attaching.Lock()
		defer attaching.Unlock()
		if h = l.attachedHub(); h == nil {
			h = &hub{loop: l, writes: map[int]*IO{}, descriptors: map[int]descriptor{}, holes: map[int]*hole{}}
			h.next.Store(sys.Never)
			return h, l.Attach(h)
		}
	}
	return h, h.err()
}

func (h *hub) err() error {
	if err := h.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (h *hub) Next() int64 { return h.next.Load() }

// renew needs mu.
func (h *hub) renew() {
	if len(h.errands) > 0 || len(h.due) > 0 {
		h.next.Store(0)
	} else {
		h.next.Store(NextOf(&h.looks))
	}
}

func (h *hub) Look(now int64, _ bool) {
	if h.next.Load() > now {
		return
	}
	h.mu.Lock()
	h.taken, h.errands = h.errands, h.taken[:0]
	for len(h.due) < timersPerTurn {
		entry := h.looks.Pop(TickPassed(now))
		if entry == nil {
			break
		}
		h.due = append(h.due, entry.Value)
	}
	h.renew()
	h.mu.Unlock()

	for _, e := range h.taken {
		e.run()
	}
	clear(h.taken)
	if len(h.due) == 0 {
		return
	}
	for h.nextDue < len(h.due) {
		h.nextDue++
		h.due[h.nextDue-1].owner.Look(now)
	}
	h.mu.Lock()
	clear(h.due)
	h.due, h.nextDue = h.due[:0], 0
	h.renew()
	h.mu.Unlock()
}

func (h *hub) Expected(now int64) int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.expects.Pop(TickPassed(now)) != nil { //nolint:revive // what is overdue holds nothing back
	}
	return NextOf(&h.expects)
}

// Shut leaves the operations that have reached the loop to it: their buffers
// are the kernel's until the loop has drained its requests.
func (h *hub) Shut() <-chan struct{} {
	cause := h.loop.Refusal()
	h.mu.Lock()
	h.failure.Store(&cause)
	held, errands := slices.Clone(h.held), h.errands
	h.errands = nil
	h.mu.Unlock()
	for _, k := range held {
		k.owner.Fail(cause)
	}
	for _, e := range errands {
		if !e.cancel {
			e.io.finish(cause)
		}
	}
	return nil
}

// Init binds k to l. It fails if l is closed or naive.
func (k *Watch) Init(l *Loop, owner Watched) (err error) {
	k.owner, k.look.Value = owner, k
	k.hub, err = l.hub()
	return err
}

// Hold counts k among the awaited, whose Fail is called when the loop closes.
func (k *Watch) Hold() error {
	h := k.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.err(); err != nil || k.member != 0 {
		return err
	}
	if !k.unlimited {
		if h.limited >= MaxWatched {
			return errWatched
		}
		h.limited++
	}
	h.held = append(h.held, k)
	k.member = len(h.held)
	return nil
}

// Release undoes Hold, At and Expect.
func (k *Watch) Release() {
	h := k.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if n := len(h.held) - 1; k.member != 0 {
		last := h.held[n]
		h.held[k.member-1], last.member = last, k.member
		h.held[n], h.held, k.member = nil, h.held[:n], 0
		if !k.unlimited {
			h.limited--
		}
	}
	h.expects.Cancel(&k.expect)
	if h.looks.Cancel(&k.look) {
		h.renew()
	}
}

// At has the owner's Look called at that time, in place of any other.
func (k *Watch) At(at int64) {
	h := k.hub
	h.mu.Lock()
	h.looks.Set(&k.look, Tick(at))
	h.renew()
	h.mu.Unlock()
	h.loop.RingBy(at)
}

// Expect tells fillers when the wait should end.
func (k *Watch) Expect(at int64) {
	h := k.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	h.expects.Set(&k.expect, TickPassed(max(at, 0)))
}

// Alone reports, inside Look, that no other watch has a look coming.
func (k *Watch) Alone() bool {
	h := k.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.looks.Len() == 0 && len(h.due) == 1
}
