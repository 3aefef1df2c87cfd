package wait

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/loop"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// part is a group with nothing above it.
type part struct {
	*Group
	once   sync.Once
	closed chan struct{}
}

func (p *part) Shut() <-chan struct{} {
	p.once.Do(func() {
		go func() {
			p.Close()
			p.Loop.Detach(p)
			close(p.closed)
		}()
	})
	return p.closed
}

func newGroup(t *testing.T, virtual bool, seats int) (*reactor.Reactor, *Group) {
	open := reactor.New
	if virtual {
		open = reactor.NewVirtual
	}
	r, err := open(reactor.Options{Backend: "epoll"})
	require.NoError(t, err)
	g := &Group{Name: "fake", Loop: loop.Of(r), Seats: seats, MaxMarks: 256, StuckAfter: time.Minute, Awaited: func() {}}
	require.NoError(t, g.Init())
	require.NoError(t, g.Loop.Attach(&part{Group: g, closed: make(chan struct{})}))
	t.Cleanup(func() { require.NoError(t, r.Close(context.Background())) })
	return r, g
}

// fake is a stream that is a counter, with its track.
type fake struct {
	Track
	point  Estimator
	submit sync.Mutex

	state            sync.Mutex
	queued, finished int
	positions        []int // by event, from 1
	lagging          bool  // no event is done
	calls            map[string]int
	hooks            map[string]func() error
}

func newFake(g *Group, kind Kind) *fake {
	f := &fake{calls: map[string]int{}, hooks: map[string]func() error{}}
	f.point.Band, f.point.Tally = plan.Plan{}.Bands()[0], new(PointTally)
	f.Source, f.Kind, f.Peers = (*fakeSource)(f), kind, new(Peers)
	f.Init(g)
	return f
}

func (f *fake) lent() *fake {
	f.Lender = (*fakeSource)(f)
	return f
}

func (f *fake) locked(fn func()) {
	f.state.Lock()
	defer f.state.Unlock()
	fn()
}

// work queues work, which ends with all before it when finish is called.
func (f *fake) work() (finish func()) {
	var position int
	f.locked(func() { f.queued++; position = f.queued })
	return func() { f.locked(func() { f.finished = max(f.finished, position) }) }
}

// on has fn run as each such call ends, when it has its answer. The calls are "event",
// "stream", "record", "clear" and "detach".
func (f *fake) on(call string, fn func() error) { f.locked(func() { f.hooks[call] = fn }) }

// holdUp keeps such calls from returning until resume is called.
func (f *fake) holdUp(t *testing.T, call string) (resume func()) {
	resumed := make(chan struct{})
	f.on(call, func() error { <-resumed; return nil })
	resume = sync.OnceFunc(func() { close(resumed) })
	t.Cleanup(resume)
	return resume
}

func (f *fake) count(call string) (n int) {
	f.locked(func() { n = f.calls[call] })
	return n
}

func (f *fake) call(name string, body func()) error {
	var hook func() error
	f.locked(func() { f.calls[name]++; hook = f.hooks[name]; body() })
	if hook == nil {
		return nil
	}
	return hook()
}

func (f *fake) described() Description { return Description{Estimator: &f.point} }

func (f *fake) record(d *Description) (uint64, error) {
	f.submit.Lock()
	defer f.submit.Unlock()
	now := f.group.Loop.Now()
	e, err := f.Spare(driver.PlainEvent, now)
	if err != nil {
		return 0, err
	}
	if e == 0 {
		f.locked(func() { f.positions = append(f.positions, 0); e = driver.Event(len(f.positions)) })
	}
	return f.Record(d, now, e, driver.PlainEvent, func(uint64) error {
		return f.call("record", func() { f.positions[e-1] = f.queued })
	})
}

func (f *fake) mark(t *testing.T) uint64 {
	seq, err := f.record(new(f.described()))
	require.NoError(t, err)
	return seq
}

func (f *fake) sync(ctx context.Context, how Manner) error {
	seq, err := f.Begin(f.described(), how)
	if err != nil {
		return err
	}
	return f.Wait(ctx, seq)
}

type fakeSource fake

func (s *fakeSource) Done(e driver.Event) (done bool, err error) {
	if f := (*fake)(s); e == 0 {
		err = f.call("stream", func() { done = f.finished == f.queued })
	} else {
		err = f.call("event", func() { done = !f.lagging && f.finished >= f.positions[e-1] })
	}
	return done && err == nil, err
}

func (s *fakeSource) Record(*Estimator) error {
	_, err := (*fake)(s).record(nil)
	return err
}

func (s *fakeSource) Block(driver.Event) { panic("no test has the plan block") }
func (s *fakeSource) Clear()             { _ = (*fake)(s).call("clear", func() {}) }
func (s *fakeSource) Detach()            { _ = (*fake)(s).call("detach", func() {}) }
