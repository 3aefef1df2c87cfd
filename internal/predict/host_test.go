package predict_test

import (
	"fmt"
	"io"
	"iter"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/workload"
	"github.com/gpuring/gpuring/plan"
)

// host runs a program's steps on virtual time, with the costs that were measured
// in a virtual machine with an H200.
type host struct {
	band       plan.Band
	conditions predict.Conditions
	points     []predict.Estimate
	tell       telling
	naps       bool          // it is the rival, a query and a 50 µs sleep
	slowTimers time.Duration // added to each sleep
	jitter     time.Duration // the mean of a random time that is added too
	crowd      crowd
	random     *rand.Rand
	unmet      []predict.Unmet

	// Every call is written down for the C rule, with the answer that Go gave.
	calls, answers io.Writer

	now, returned, rested, cold int64
	sleeps                      uint64
}

// telling is what a program says of its work.
type telling struct {
	launches, points, rows bool
	length                 func(workload.Step) time.Duration
}

const (
	queryCost = 600 * time.Nanosecond
	napCost   = 5 * us
	deepCost  = 18 * us
	deepAbove = 200 * us
)

func newVirtualHost(t testing.TB, text string) *host {
	return &host{
		band: parsed(t, text).Bands()[0], points: make([]predict.Estimate, workload.MaxKinds),
		conditions: predict.Conditions{Lateness: new(predict.Lateness), Streams: 1, MaySpin: true},
		random:     rand.New(rand.NewPCG(1, 1)), now: int64(time.Second),
	}
}

// outcome compares a run with one that saw every end at once, for no CPU time.
type outcome struct {
	speed, cores float64
	late         []time.Duration
	reports      []plan.Report
}

func (o outcome) p99() time.Duration { return slices.Sorted(slices.Values(o.late))[len(o.late)*99/100] }

func (o outcome) String() string {
	return fmt.Sprintf("%.4f of the speed on %.3f cores, p99 %v late", o.speed, o.cores, o.p99())
}

func (h *host) run(steps []workload.Step) (o outcome) {
	began := h.now
	var lost, cpu time.Duration
	for _, s := range steps {
		// Host work is slower for a while after a deep sleep.
		before := s.Before + 5*us
		slower := min(before, time.Duration(max(h.cold, 0))) / 7
		if h.cold == int64(ms) {
			slower += 12 * us
		}
		h.now, h.cold = h.now+int64(before+slower), h.cold-int64(before)
		h.crowd.use(before)
		lost, cpu = lost+slower, cpu+slower
		if s.Length > 0 {
			r, late, spent := h.wait(s)
			o.late, o.reports = append(o.late, late), append(o.reports, r)
			lost, cpu = lost+late, cpu+spent
		}
	}
	took := float64(h.now - began)
	o.speed, o.cores = 1-float64(lost)/took, float64(cpu)/took
	return o
}

func (h *host) wait(s workload.Step) (r plan.Report, late, cpu time.Duration) {
	launched := h.now
	end := launched + int64(s.Length+6*us) + int64(h.random.NormFloat64()*float64(us+s.Length/3000))
	h.now += int64(s.During)
	work, e := predict.Work{Start: h.now, Returned: h.returned, Rested: h.rested}, &h.points[0]
	if h.tell.launches {
		work.Launched = launched
	}
	if h.tell.points {
		e = &h.points[s.Kind]
	}
	if h.tell.rows {
		work.Rows = s.Rows
	}
	if h.tell.length != nil {
		work.Expect = int64(h.tell.length(s))
	}
	if end = max(end, h.now); h.now == end && h.calls != nil { // the C rule is not told of such waits
		return r, 0, 0
	}

	var w predict.Wait
	w.Begin(h.now, work, &h.band, e, predict.Means{})
	h.record('b', h.now, work.Launched, 0)
	for w.Wake(h.now, false); h.now < end; w.Wake(h.now, false) {
		sleep := w.Pending(h.now, h.conditions).At - h.now
		if h.calls != nil {
			h.record('p', h.now, h.flags(), 0, "sleep", sleep)
		}
		if h.naps {
			sleep = int64(50 * us)
		}
		if sleep > 0 {
			cpu += h.sleep(sleep)
		}
		h.crowd.use(queryCost)
		h.now, cpu = h.now+int64(queryCost), cpu+queryCost
	}
	r = h.done(&w, e)
	if h.returned = h.now; r.Outcome != plan.Immediate {
		h.rested = h.now
	}
	return r, time.Duration(h.now - end), cpu
}

func (h *host) sleep(ns int64) (cpu time.Duration) {
	late, cpu := 3500+1200*h.random.ExpFloat64(), napCost
	if ns > int64(deepAbove) && h.crowd.busy == 0 {
		late, cpu = float64(18000+min(ns, int64(5*ms))/110)*math.Exp(0.4*h.random.NormFloat64()), deepCost
		h.cold = int64(ms)
	}
	late += float64(h.jitter) * h.random.ExpFloat64()
	if h.random.IntN(300) == 0 {
		late += 10000 * h.random.ExpFloat64()
	}
	overshoot := int64(late) + int64(h.slowTimers+h.crowd.wake(time.Duration(ns)))
	h.crowd.use(cpu)
	h.now += ns + overshoot
	h.observe(ns, overshoot, int64(cpu))
	return cpu
}

func (h *host) observe(asked, late, cpu int64) {
	h.conditions.Lateness.Observe(asked, late)
	if predict.WantsCPU(h.sleeps) {
		h.conditions.Lateness.ObserveCPU(cpu)
	}
	h.sleeps++
	if h.calls != nil {
		h.record('s', asked, asked+late, cpu)
	}
}

func (h *host) done(w *predict.Wait, e *predict.Estimate) plan.Report {
	r, _ := w.Done(h.now, e)
	unmet, isUnmet := e.Review(&h.band)
	if isUnmet {
		h.unmet = append(h.unmet, unmet)
	}
	h.record('d', h.now, 0, 0, "done", int64(r.Lateness), int64(r.CPU), int(r.Cause), int64(unmet.Late), int64(math.Round(unmet.CPU*1e6)))
	return r
}

func (h *host) flags() int64 {
	if h.conditions.MaySpin {
		return 0
	}
	return 1 // RULE_NO_SPIN
}

func (h *host) record(call rune, a, b, c int64, answer ...any) {
	if h.calls == nil {
		return
	}
	_, _ = fmt.Fprintf(h.calls, "%c %d %d %d\n", call, a, b, c)
	if len(answer) > 0 {
		_, _ = fmt.Fprintln(h.answers, answer...)
	}
}

func first(n int, steps iter.Seq[workload.Step]) (some []workload.Step) {
	for s := range steps {
		if some = append(some, s); len(some) == n {
			break
		}
	}
	return some
}

func steady(n int, length time.Duration) []workload.Step {
	return slices.Repeat([]workload.Step{{Length: length}}, n)
}

func shape(t testing.TB, name string, n int) []workload.Step {
	i := slices.IndexFunc(workload.Shapes, func(s workload.Shape) bool { return s.Name == name })
	require.GreaterOrEqual(t, i, 0)
	return first(n, workload.Shapes[i].Steps(1))
}

func traces(t testing.TB) map[string][]workload.Step {
	files, err := filepath.Glob("../workload/testdata/*.tsv")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	all := map[string][]workload.Step{}
	for _, file := range files {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		all[filepath.Base(file)], err = workload.ReadTrace(strings.NewReader(string(text)))
		require.NoError(t, err)
	}
	return all
}

// anyHistory returns runs of steps of every sort, from microseconds to a tenth of a second.
func anyHistory(random *rand.Rand) (steps []workload.Step) {
	length := func() time.Duration { return us + time.Duration(random.Int64N(int64(us)<<random.IntN(18))) }
	for range 1 + random.IntN(5) {
		base, noise, growth, during := length(), length(), length()/64, length()
		kind := random.IntN(6)
		for i := range time.Duration(1 + random.IntN(40)) {
			s := workload.Step{Length: base}
			switch kind {
			case 0:
				s.Length = length()
			case 1:
				s.Length += time.Duration(random.Int64N(int64(noise)))
			case 2:
				s.Length += i * growth
			case 3:
				s.Length += i % 3 * noise
			case 4:
				s.Before, s.During = length(), time.Duration(random.Int64N(int64(during)))
			}
			steps = append(steps, s)
		}
	}
	return steps
}
