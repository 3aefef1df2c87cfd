package predict_test

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/predict"
	"github.com/gpuring/gpuring/internal/workload"
)

func TestTheCRuleDecidesTheSame(t *testing.T) {
	twin := build(t, "twin.c")
	for name, record := range map[string]func(*testing.T, func(text string) *host){
		"programs": recordPrograms, "hostile calls": recordHostileCalls, "stopped for days": recordStops,
	} {
		t.Run(name, func(t *testing.T) {
			var calls, answers bytes.Buffer
			record(t, func(text string) *host {
				h := newVirtualHost(t, text)
				h.calls, h.answers = &calls, &answers
				h.record('i', int64(h.band.Late), int64(math.Round(h.band.CPU*1e6)), 0)
				return h
			})
			requireSame(t, twin, &calls, &answers)
		})
	}
}

func recordPrograms(t *testing.T, newHost func(text string) *host) {
	var programs [][]workload.Step
	all := traces(t)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		programs = append(programs, all[name])
	}
	for _, s := range workload.Shapes {
		programs = append(programs, first(150, s.Steps(1)))
	}
	random := rand.New(rand.NewPCG(1, 5))
	for range 10 {
		programs = append(programs, anyHistory(random))
	}
	programs = append(programs, steady(1100, 300*us), bursts(110, 10, 3*ms), append(steady(1, 200*ms), steady(60, 100*us)...))

	for i, text := range []string{"auto", "auto:cpu=0.01", "auto:late_us=2000", "auto:late_us=150,cpu=0.002", "auto:late_us=60"} {
		for j, steps := range programs {
			h := newHost(text)
			h.tell.launches, h.conditions.MaySpin = (i+j)%2 == 0, (i+j)%7 != 6
			if (i+j)%4 == 3 {
				h.slowTimers = 70 * us
			}
			if (i+j)%5 == 4 {
				h.crowd = crowd{busy: 1 + j%3, repaid: j%2 == 0}
			}
			if (i+j)%9 == 8 {
				h.dearNaps()
			}
			if h.band.Late > 0 || h.slowTimers > 0 { // these look far more often
				h.run(lasting(20*ms, steps))
			} else {
				h.run(lasting(400*ms, steps))
			}
		}
	}
}

func recordHostileCalls(t *testing.T, newHost func(text string) *host) {
	for seed := range uint64(100) {
		newHost(hostilePlans[seed%5]).hostile(t, rand.New(rand.NewPCG(seed, 7)), false)
	}
}

func recordStops(_ *testing.T, newHost func(text string) *host) {
	h := newHost("auto")
	h.slowTimers = 72 * time.Hour
	h.run(steady(10, time.Hour))
}

// lasting returns the first steps, up to so much work.
func lasting(work time.Duration, steps []workload.Step) []workload.Step {
	for i, s := range steps {
		if work -= s.Length; work < 0 {
			return steps[:i]
		}
	}
	return steps
}

// build compiles a program of testdata with the C rule.
func build(t *testing.T, source string) string {
	if testing.Short() || runtime.GOARCH != "amd64" && os.Getenv("CC") == "" {
		t.Skip("needs a C compiler for this machine")
	}
	twin := filepath.Join(t.TempDir(), "twin")
	out, err := exec.Command(cmp.Or(os.Getenv("CC"), "cc"), "-std=c11", "-O1", "-Wall", "-Wextra", "-Werror",
		"-fsanitize=undefined", "-fno-sanitize-recover=all", "-I../../preload/src",
		"-o", twin, "testdata/"+source, "../../preload/src/rule.c").CombinedOutput()
	require.NoError(t, err, "%s", out)

	return twin
}

func requireSame(t *testing.T, twin string, calls, answers *bytes.Buffer) {
	run := exec.CommandContext(t.Context(), twin)
	run.Stdin = calls
	out, err := run.CombinedOutput()
	require.NoError(t, err, "%s", out[max(len(out)-300, 0):])
	got, want := strings.Split(string(out), "\n"), strings.Split(answers.String(), "\n")
	require.Len(t, got, len(want))
	for n := range want {
		if got[n] != want[n] {
			t.Fatalf("answer %d is %q in C and %q in Go", n, got[n], want[n])
		}
	}
}

// hostile makes calls with times that go backwards, stand still or jump by hours,
// absurd sleeps, and waits that are dropped. With anything, it also does what the
// C rule cannot.
func (h *host) hostile(t *testing.T, random *rand.Rand, anything bool) {
	span := func() int64 { return random.Int64N(1 << random.IntN([]int{12, 24, 24, 45}[random.IntN(4)])) }
	h.now += 1 << 50
	for range 100 {
		h.now += span() - span()/8
		work, means := predict.Work{Start: h.now, Returned: h.returned, Rested: h.returned}, predict.Means{}
		if random.IntN(2) == 0 {
			work.Launched = h.now - span() + span()/8
		}
		if anything {
			work.Start, work.Awaited, means.Bell = h.now-span()+span(), h.now-span()+span(), random.IntN(2) == 0
			work.Rows, work.Expect = random.IntN(2)*int(span()<<17), random.Int64N(2)*span()
			h.conditions.Streams, h.conditions.Turnover = random.IntN(40), random.Int64N(2)*int64(ms)
		}
		var w predict.Wait
		w.Begin(h.now, work, &h.band, &h.points[0], means)
		h.record('b', h.now, work.Launched, 0)
		latest := h.now
		for range 1 + random.IntN(6) {
			h.conditions.Fed, h.conditions.MaySpin = anything && random.IntN(4) == 0, random.IntN(4) > 0
			w.Wake(h.now, false)
			step := w.Pending(h.now, h.conditions)
			if step.Arm {
				w.Armed(true)
			}
			sleep := step.At - latest
			if sleep < 0 || sleep > int64(81*ms) {
				t.Fatalf("a sleep of %d ns", sleep)
			}
			h.record('p', h.now, h.flags(), 0, "sleep", sleep)
			if asked, late, cpu := 1+span(), span(), span(); random.IntN(2) == 0 {
				h.observe(asked, late, cpu)
			}
			h.now += span() - span()/8
			latest = max(latest, h.now)
		}
		if random.IntN(8) > 0 {
			r := h.done(&w, &h.points[0])
			h.returned = latest
			require.GreaterOrEqual(t, min(r.Lateness, r.CPU, r.Sample, r.Waited, r.Slept), time.Duration(0), "%+v", r)
		}
	}
}

var hostilePlans = []string{"auto", "auto:late_us=1", "auto:late_us=1000000", "auto:cpu=0.001", "auto:late_us=40,cpu=1"}

func TestHostileCallsGetSaneSleeps(t *testing.T) {
	for seed := range uint64(200) {
		newVirtualHost(t, hostilePlans[seed%5]).hostile(t, rand.New(rand.NewPCG(seed, 6)), true)
	}
}

func TestAPointThatInheritsStartsWellAndLearnsItsOwnWork(t *testing.T) {
	out, err := exec.Command(build(t, "inherit.c")).CombinedOutput()
	require.NoError(t, err, "%s", out)
	var growing, other struct{ late, cpu int }
	_, err = fmt.Sscan(string(out), &growing.late, &growing.cpu, &other.late, &other.cpu)
	require.NoError(t, err)
	t.Log(growing, other)
	require.Less(t, max(growing.late, other.late), 10)
	require.Less(t, growing.cpu, 200)
	require.Less(t, other.cpu, 100)
}
