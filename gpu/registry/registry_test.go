package registry_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/gpu/registry"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/driver/simdriver"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/plan"
)

var core = bridge.Into((*gpu.Device)(nil))

var (
	poll  = plan.MustParse("poll")
	block = plan.MustParse("block")
)

// fleet is a registry with the entries "a" and "b".
type fleet struct {
	*registry.Registry
	t    testing.TB
	a, b *rig.Rig
}

func on(r *rig.Rig) registry.Spec { return registry.Spec{Device: r.Device} }

func newFleet(t testing.TB, kind rig.Kind, c rig.Config) *fleet {
	f := &fleet{Registry: new(registry.Registry), t: t, a: rig.New(t, kind, c)}
	second := 1
	if kind.Real() {
		second = 0 // there may be one card
	}
	f.b = f.a.Beside(second, c.Device)
	f.apply(registry.Add("a", on(f.a)), registry.Add("b", on(f.b)))
	return f
}

func each(t *testing.T, fn func(*testing.T, *fleet)) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) { fn(t, newFleet(t, kind, rig.Config{})) })
}

func (f *fleet) apply(edits ...registry.Edit) {
	f.t.Helper()
	require.NoError(f.t, f.Apply(edits...))
}

func (f *fleet) bind(name string, needs registry.Capabilities) *registry.Handle {
	f.t.Helper()
	h, err := f.Bind(registry.Placement{Name: name, Needs: needs})
	require.NoError(f.t, err)
	return h
}

func (f *fleet) entry(h *registry.Handle) *registry.Entry {
	f.t.Helper()
	e, err := h.Entry()
	require.NoError(f.t, err)
	return e
}

func (f *fleet) fails(h *registry.Handle, want gpuring.Code, text string) {
	f.t.Helper()
	e, err := h.Entry()
	require.Nil(f.t, e)
	require.ErrorContains(f.t, err, text)
	for _, code := range []gpuring.Code{gpuring.ErrNoEntry, gpuring.ErrNoCapability, gpuring.ErrDriverChanged} {
		require.Equal(f.t, code == want, errors.Is(err, code), "%v", err)
	}
}

// foreign is a driver of a kind of its own, with no graphs.
type foreign struct{ driver.Driver }

func (f foreign) Info() driver.Info {
	info := f.Driver.Info()
	info.Driver, info.Graphs = "other", false
	return info
}

func (f *fleet) foreign() registry.Spec {
	dev, err := core.NewDevice(f.a.Reactor, foreign{simdriver.New(9, nil)}, gpu.Options{})
	require.NoError(f.t, err)
	return registry.Spec{Device: dev}
}

func TestAnEntryDescribesItsDevice(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		plans := map[string]plan.Plan{"decode": poll}
		f.apply(registry.Add("Big GPU", registry.Spec{Device: f.a.Device, Plans: plans, Without: registry.Bells | registry.Words}), registry.Add("c", f.foreign()))
		clear(plans)
		e := f.entry(f.bind("Big GPU", 0))
		clear(e.Plans())
		require.Equal(t, "Big GPU", e.Name())
		require.Same(t, f.a.Device, e.Device())
		require.Equal(t, "graphs, timing", e.Capabilities().String())
		require.Equal(t, map[string]plan.Plan{"decode": poll}, e.Plans())
		require.NotSame(t, f.a.Device.Point("decode"), e.Point("decode"))
		require.Same(t, f.a.Device.Point("other"), e.Point("other"))
		require.Equal(t, "words, bells, timing", f.entry(f.bind("c", 0)).Capabilities().String())
	})
	require.Equal(t, "none | bells, 0x40", fmt.Sprint(registry.Capabilities(0), " | ", registry.Bells|64))
}

func names(s *registry.Snapshot) (all []string) {
	for _, e := range s.Entries() {
		all = append(all, e.Name())
	}
	return all
}

func TestSnapshotsNeverChangeAndEachApplyIsOneEpoch(t *testing.T) {
	require.Zero(t, new(registry.Registry).Snapshot().Epoch())
	each(t, func(t *testing.T, f *fleet) {
		before := f.Snapshot()
		f.apply()
		require.Same(t, before, f.Snapshot())
		f.apply(registry.Remove("b"), registry.Add("d", on(f.b)), registry.Add("c", on(f.b)), registry.SetPlan("a", "p", poll), registry.SetPlan("c", "p", poll))
		clear(before.Entries())
		require.Equal(t, []uint64{1, 2}, []uint64{before.Epoch(), f.Snapshot().Epoch()})
		require.Equal(t, []string{"a", "b"}, names(before))
		require.Equal(t, []string{"a", "c", "d"}, names(f.Snapshot()))
		require.Empty(t, before.Entries()[0].Plans())
		require.Len(t, f.Snapshot().Entries()[0].Plans(), 1)
	})
}

func TestEditsApplyWholeOrNotAtAll(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		before := f.Snapshot()
		wordless := registry.Spec{Device: f.a.Device, Without: registry.Words, Plans: map[string]plan.Plan{"p": plan.MustParse("poll;rows>=8:flag")}}
		for _, c := range []struct {
			edit registry.Edit
			want gpuring.Code
		}{
			{registry.Add("A", on(f.a)), gpuring.ErrInvalid},
			{registry.Add(" - ", on(f.a)), gpuring.ErrInvalid},
			{registry.Add(strings.Repeat("x", 257), on(f.a)), gpuring.ErrInvalid},
			{registry.Add("d", registry.Spec{}), gpuring.ErrInvalid},
			{registry.Replace("a", registry.Spec{}), gpuring.ErrInvalid},
			{registry.Edit{}, gpuring.ErrInvalid},
			{registry.Replace("z", on(f.a)), gpuring.ErrNoEntry},
			{registry.Remove("b"), gpuring.ErrNoEntry}, // an earlier edit has removed it
			{registry.SetPlan("z", "p", poll), gpuring.ErrNoEntry},
			{registry.Replace("a", wordless), gpuring.ErrNoCapability},
			{registry.SetPlan("c", "p", plan.MustParse("bell")), gpuring.ErrNoCapability},
			{registry.SetPlan("a", strings.Repeat("p", 257), poll), gpuring.ErrLimit},
		} {
			err := f.Apply(registry.SetPlan("a", "p", poll), registry.Remove("b"), registry.Add("c", registry.Spec{Device: f.b.Device, Without: registry.Bells}), c.edit)
			require.Equal(t, c.want, gpuring.CodeOf(err), "%v", err)
			require.ErrorContains(t, err, "edit 3")
			require.Same(t, before, f.Snapshot())
			require.Equal(t, []string{"a", "b"}, names(before))
			require.Empty(t, before.Entries()[0].Plans())
		}
	})
}

func TestReadersSeeNoHalfOfAnEdit(t *testing.T) {
	f := newFleet(t, rig.Sim, rig.Config{})
	var all sync.WaitGroup
	for _, p := range []plan.Plan{poll, block, {}} {
		all.Go(func() {
			for range 200 {
				assert.NoError(t, f.Apply(registry.SetPlan("a", "p", p), registry.SetPlan("b", "p", p)))
				entries := f.Snapshot().Entries()
				assert.Equal(t, entries[0].Plans(), entries[1].Plans())
			}
		})
	}
	all.Wait()
	require.EqualValues(t, 601, f.Snapshot().Epoch())
}

func TestPastTheMostEntriesAnAddIsRefused(t *testing.T) {
	f := newFleet(t, rig.Sim, rig.Config{})
	var edits []registry.Edit
	for i := range 1024 - 2 {
		edits = append(edits, registry.Add(fmt.Sprint(i), on(f.a)))
	}
	f.apply(edits...)
	require.ErrorIs(t, f.Apply(registry.Add("more", on(f.a))), gpuring.ErrLimit)
	f.apply(registry.Remove("a"), registry.Add("more", on(f.a)))
}

func TestEditsUseNoneOfADevicesPointNames(t *testing.T) {
	f := newFleet(t, rig.Sim, rig.Config{})
	spec := func(prefix string, plans int) registry.Spec {
		s := registry.Spec{Device: f.a.Device, Plans: map[string]plan.Plan{}}
		for i := range plans {
			s.Plans[fmt.Sprint(prefix, i)] = poll
		}
		return s
	}
	require.ErrorIs(t, f.Apply(registry.Replace("a", spec("too many", 4097))), gpuring.ErrLimit)
	require.ErrorIs(t, f.Apply(registry.Replace("a", spec("undone", 4096)), registry.Remove("z")), gpuring.ErrNoEntry)
	f.apply(registry.Replace("a", spec("replaced", 4096)))
	f.apply(registry.Replace("a", spec("kept", 4096)), registry.SetPlan("a", "kept0", block))
	require.ErrorIs(t, f.Apply(registry.SetPlan("a", "one more", poll)), gpuring.ErrLimit)
	require.NoError(t, f.a.Device.Point("decode").Err())
}

func TestNamesAreTakenAsTyped(t *testing.T) {
	f := newFleet(t, rig.Sim, rig.Config{})
	f.apply(registry.Add("gpu-0", on(f.a)))
	for _, name := range []string{"GPU-0", " gpu_0\n", `"gpu‑0"`, "\ufeffｇｐｕ０"} {
		f.apply(registry.Replace(name, on(f.b)))
		require.Equal(t, "gpu-0", f.entry(f.bind(name, 0)).Name())
	}
	_, err := f.Bind(registry.Placement{Name: " "})
	require.ErrorIs(t, err, gpuring.ErrInvalid)
}

func TestWaitsInFlightEndOnWhatTheyBeganWith(t *testing.T) {
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		reports := make(chan plan.Report, 4)
		f := newFleet(t, kind, rig.Config{Device: gpu.Options{OnReport: func(_ string, r plan.Report) { reports <- r }}})
		f.apply(registry.SetPlan("a", "step", block))
		h, s, ctx := f.bind("a", 0), f.a.Stream(), rig.Context(t)
		open := f.a.Gate(s)
		began := f.a.Mark(s, f.entry(h).Point("step"))
		ended := make(chan error, 1)
		go func() { ended <- began.Wait(ctx) }()
		rig.Eventually(t, "the wait began", func() bool { return f.a.Device.Stats().PendingWaits == 1 })

		f.apply(registry.SetPlan("a", "step", poll))
		point := f.entry(h).Point("step")
		f.apply(registry.Replace("a", on(f.b)))
		f.apply(registry.Remove("a"))
		require.Empty(t, ended)
		open()
		require.NoError(t, rig.Receive(t, ended))
		require.Equal(t, plan.Blocked, rig.Receive(t, reports).Outcome)

		require.NoError(t, s.Sync(ctx, point))
		require.NotEqual(t, plan.Blocked, rig.Receive(t, reports).Outcome)
	})
}

func TestAHandleRefreshesOncePerEpochChange(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		for _, name := range []string{"a", ""} {
			h := f.bind(name, 0)
			use := func() int {
				var callers sync.WaitGroup
				for range 8 {
					callers.Go(func() {
						for range 50 {
							_, _ = h.Entry()
						}
					})
				}
				callers.Wait()
				return h.Refreshes()
			}
			require.Equal(t, 0, use())
			require.Error(t, f.Apply(registry.Remove("z")))
			require.Equal(t, 0, use())
			f.apply(registry.Remove("a"), registry.Remove("b"))
			require.Equal(t, 1, use(), "a failure is cached too")
			f.apply(registry.Add("a", on(f.a)))
			f.apply(registry.Add("b", on(f.b)))
			require.Equal(t, 2, use())
			require.Zero(t, allocs.Warm(100, func() { _, _ = h.Entry() }))
		}
	})
}

func TestUsingAnEntryOrFailingInItChangesNoEpoch(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		before, named, roaming := f.Snapshot(), f.bind("a", 0), f.bind("", 0)
		a, s := f.entry(named), f.a.Stream()
		require.NoError(t, s.Sync(rig.Context(t), a.Point("new")))
		require.Same(t, a, f.entry(roaming))

		f.a.Device.Poison(errors.New("gone"))
		require.ErrorIs(t, s.Sync(rig.Context(t), a.Point("new")), gpuring.ErrDeviceLost)
		require.Same(t, a, f.entry(named))
		require.Equal(t, "b", f.entry(roaming).Name())
		require.NoError(t, f.b.Device.Close(rig.Context(t)))
		f.fails(roaming, gpuring.ErrNoEntry, "no healthy entry")
		require.Same(t, before, f.Snapshot())
		require.Zero(t, named.Refreshes()+roaming.Refreshes())
	})
}

func TestAnUnrelatedEditKeepsTheEntry(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		f.apply(registry.Remove("a"), registry.SetPlan("b", "kept", poll))
		named, roaming := f.bind("b", 0), f.bind("", 0)
		b := f.entry(named)
		for _, edit := range []registry.Edit{
			registry.Add("a", on(f.a)), registry.SetPlan("a", "kept", block), registry.Replace("a", on(f.b)), registry.SetPlan("b", "kept", poll),
		} {
			f.apply(edit)
			require.Same(t, b, f.entry(named))
			require.Same(t, b, f.entry(roaming))
		}
		f.apply(registry.SetPlan("b", "other", block))
		require.NotSame(t, b, f.entry(named))
		require.Same(t, f.entry(named), f.entry(roaming))
		require.Same(t, b.Point("kept"), f.entry(named).Point("kept"), "with what it has learnt")
	})
}

func TestTheThreeFailuresAreDistinct(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		f.apply(registry.Remove("b"))
		for _, name := range []string{"a", ""} {
			h := f.bind(name, registry.Timing|registry.Bells)
			f.apply(registry.Replace("a", registry.Spec{Device: f.a.Device, Without: registry.Timing}))
			f.fails(h, gpuring.ErrNoCapability, `"a" lacks timing`)
			_, err := f.Bind(registry.Placement{Name: name, Needs: registry.Timing})
			require.ErrorIs(t, err, gpuring.ErrNoCapability)

			f.apply(registry.Replace("a", f.foreign()), registry.Add("z", registry.Spec{Device: f.a.Device, Without: registry.Timing}))
			f.fails(h, gpuring.ErrDriverChanged, "bound for "+f.a.Device.Info().Driver)
			require.Equal(t, "other:9", f.entry(f.bind(name, 0)).Device().String(), "a new handle takes the new kind")

			f.apply(registry.Remove("a"), registry.Remove("z"))
			f.fails(h, gpuring.ErrNoEntry, "the registry has no")
			_, err = f.Bind(registry.Placement{Name: name})
			require.ErrorIs(t, err, gpuring.ErrNoEntry)

			f.apply(registry.Add("a", on(f.b)))
			require.Same(t, f.b.Device, f.entry(h).Device())
		}
	})
}

func TestAnyPlacementSkipsWhatCannotServe(t *testing.T) {
	each(t, func(t *testing.T, f *fleet) {
		h := f.bind("", registry.Timing)
		f.apply(
			registry.Replace("a", f.foreign()),
			registry.Replace("b", registry.Spec{Device: f.b.Device, Without: registry.Timing}),
			registry.Add("c", on(f.a)), registry.Add("d", on(f.b)),
		)
		f.a.Device.Poison(errors.New("gone"))
		require.Equal(t, "d", f.entry(h).Name())
	})
}

// server answers requests by callback, and sends those that a lost device fails
// through its handle again.
type server struct {
	handle  *registry.Handle
	workers map[*gpu.Device]*worker
	answers chan answer
	moved   atomic.Int32
}

type worker struct {
	*dispatch.Dispatcher
	busy *gpu.Kernel
	out  gpu.Buffer
	word []atomic.Uint64
}

type answer struct {
	request int
	from    string
	value   uint64
	err     error
}

func (s *server) serve(request int) {
	e, err := s.handle.Entry()
	if err != nil {
		s.answers <- answer{request: request, err: err}
		return
	}
	w := s.workers[e.Device()]
	end := func(err error) {
		if errors.Is(err, gpuring.ErrDeviceLost) {
			s.moved.Add(1)
			s.serve(request)
			return
		}
		s.answers <- answer{request, e.Name(), w.word[request].Load(), err}
	}
	r, err := w.Submit(dispatch.Submission{
		Participants: 1, Mark: []gpu.MarkOption{e.Point("step")},
		Nodes: []dispatch.Node{{Name: "mix", Provider: func(enc *dispatch.Encoder, _ dispatch.Node) error {
			enc.Launch(w.busy, gpu.Shape{}, uint64(20*time.Microsecond), w.out.Addr()+8*uint64(request), uint64(request))
			return nil
		}}},
	})
	if err == nil {
		err = r.Mark.OnDone(end)
	}
	if err != nil {
		end(err)
	}
}

func TestLoadMovesOffAPoisonedDeviceWithOneAnswerEach(t *testing.T) {
	const before, held, racing = 40, 60, 160 // those that move fit within one stream's marks
	const requests = before + held + racing
	rig.Each(t, func(t *testing.T, kind rig.Kind) {
		if kind.Real() || kind == rig.HIPStandIn {
			t.Skip("a fault would poison the whole process")
		}
		f := newFleet(t, kind, rig.Config{})
		s := &server{handle: f.bind("", 0), workers: map[*gpu.Device]*worker{}, answers: make(chan answer, 2*requests)}
		first := f.a.Stream()
		for r, stream := range map[*rig.Rig]*gpu.Stream{f.a: first, f.b: f.b.Stream()} {
			d, err := dispatch.New(stream, dispatch.Options{})
			require.NoError(t, err)
			out, word := r.Words(requests)
			s.workers[r.Device] = &worker{d, r.Kernel(kernels.Busy), out, word}
		}
		answered := map[int]bool{}
		expect := func(n int, from string) {
			for range n {
				got := rig.Receive(t, s.answers)
				require.Equal(t, answer{got.request, from, kernels.Mix(uint64(got.request)), nil}, got)
				require.False(t, answered[got.request], "request %d has a second answer", got.request)
				answered[got.request] = true
			}
		}

		for request := range before {
			s.serve(request)
		}
		expect(before, "a")
		f.a.Gate(first)
		for request := range held {
			s.serve(before + request)
		}
		var clients sync.WaitGroup
		var next atomic.Int32
		for range 4 {
			clients.Go(func() {
				for n := int(next.Add(1)); n <= racing; n = int(next.Add(1)) {
					switch {
					case n == racing/4 && kind == rig.Sim:
						assert.NoError(t, sim.Fault(f.a.Device))
					case n == racing/4:
						f.a.Control.Fault(0, 700)
					case n == racing/2:
						assert.NoError(t, f.Apply(registry.Remove("a"), registry.SetPlan("b", "step", poll)))
					}
					s.serve(requests - n)
				}
			})
		}
		clients.Wait()
		expect(held+racing, "b")
		require.NoError(t, f.a.Reactor.Close(rig.Context(t))) // runs any callback that is left
		require.Empty(t, s.answers)
		require.Len(t, answered, requests)
		require.GreaterOrEqual(t, int(s.moved.Load()), held)
	})
}

// BenchmarkHandle also times, in the same run, what a handle saves: a look-up in
// a map behind a read lock.
func BenchmarkHandle(b *testing.B) {
	for _, kind := range rig.Kinds() {
		f := newFleet(b, kind, rig.Config{})
		for placement, h := range map[string]*registry.Handle{"named": f.bind("a", registry.Graphs), "any": f.bind("", registry.Graphs)} {
			b.Run(fmt.Sprintf("%s/%s", kind, placement), func(b *testing.B) {
				want := f.entry(h)
				b.ReportAllocs()
				for b.Loop() {
					if e, err := h.Entry(); e != want || err != nil {
						b.Fatal(e, err)
					}
				}
				var mu sync.RWMutex
				locked, began := map[string]*registry.Entry{"a": want, "b": nil}, time.Now()
				for range b.N {
					mu.RLock()
					e := locked[want.Name()]
					mu.RUnlock()
					if e != want {
						b.Fatal(e)
					}
				}
				b.ReportMetric(float64(b.Elapsed())/float64(time.Since(began)), "x-locked-map")
			})
		}
	}
}
