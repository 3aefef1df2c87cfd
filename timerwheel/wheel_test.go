package timerwheel

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func TestMain(m *testing.M) {
	// Set before the command line is parsed, which can therefore override them.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.steps": "200", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// model is the wheel's contract, as lists.
type model struct {
	past, sorted []*Timer[int]
	reached      uint64
}

func (m *model) cancel(t *Timer[int]) bool {
	before := len(m.past) + len(m.sorted)
	is := func(o *Timer[int]) bool { return o == t }
	m.past, m.sorted = slices.DeleteFunc(m.past, is), slices.DeleteFunc(m.sorted, is)
	return len(m.past)+len(m.sorted) < before
}

func (m *model) add(t *Timer[int]) {
	if t.tick < m.reached {
		m.past = append(m.past, t)
		return
	}
	i := 0
	for i < len(m.sorted) && m.sorted[i].tick <= t.tick {
		i++
	}
	m.sorted = slices.Insert(m.sorted, i, t)
}

func (m *model) pop(now uint64) (t *Timer[int]) {
	if now < m.reached {
		past := m.past
		m.past, m.reached = nil, now
		for _, t := range past {
			m.add(t)
		}
	}
	switch {
	case len(m.past) > 0:
		t, m.past = m.past[0], m.past[1:]
	case len(m.sorted) > 0 && m.sorted[0].tick <= now:
		t, m.sorted = m.sorted[0], m.sorted[1:]
		m.reached = t.tick
	case now == math.MaxUint64:
		m.reached = 0
	default:
		m.reached = now
	}
	return t
}

func TestAgreesWithASortedList(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			w       Wheel[int]
			m       model
			timers  [48]Timer[int]
			now     = rapid.Uint64().Draw(t, "start")
			cancels = rapid.Bool().Draw(t, "cancels")
			span    = rapid.IntRange(1, 64).Draw(t, "span")
		)
		near := func(t *rapid.T) uint64 {
			step := rapid.Uint64().Draw(t, "step") >> (64 - rapid.IntRange(1, span).Draw(t, "bits"))
			if rapid.IntRange(0, 7).Draw(t, "back") == 7 {
				return now - step
			}
			return now + step
		}
		pick := func(t *rapid.T) *Timer[int] { return &timers[rapid.IntRange(0, len(timers)-1).Draw(t, "timer")] }
		pop := func(t *rapid.T, at uint64) bool {
			got := w.Pop(at)
			require.True(t, got == m.pop(at), "wrong timer at %d", at)
			if got != nil {
				require.LessOrEqual(t, got.tick, at)
				require.False(t, got.Pending())
			} else if next, ok := w.Next(); ok {
				require.Greater(t, next, at)
			}
			return got != nil
		}
		set := func(t *rapid.T) {
			if timer := pick(t); cancels || !timer.Pending() {
				m.cancel(timer)
				w.Set(timer, near(t))
				m.add(timer)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"set": set, "set again": set, "set more": set,
			"cancel": func(t *rapid.T) {
				if timer := pick(t); cancels {
					require.Equal(t, m.cancel(timer), w.Cancel(timer))
				}
			},
			"pop":     func(t *rapid.T) { pop(t, now) },
			"advance": func(t *rapid.T) { now = near(t); pop(t, now) },
			"": func(t *rapid.T) {
				all := slices.Concat(m.past, m.sorted)
				next, ok := w.Next()
				require.Equal(t, len(all), w.Len())
				require.Equal(t, len(all) > 0, ok)
				for _, timer := range all {
					require.True(t, next <= timer.tick, "Next is late")
				}
				if ok && !cancels && len(m.past) == 0 && next >= now {
					require.Equal(t, all[0].tick, next)
				}
			},
		})
		for pop(t, math.MaxUint64) {
		}
		require.Zero(t, w.Len())
	})
}

func TestFiresExactlyOnBothSidesOfEveryLevelBoundary(t *testing.T) {
	ticks := []uint64{math.MaxUint64 - 1, math.MaxUint64}
	for shift := 2; shift < 64; shift++ {
		ticks = append(ticks, 1<<shift-1, 1<<shift, 1<<shift+1)
	}
	slices.Sort(ticks)
	for from, start := range ticks {
		var w Wheel[int]
		require.Nil(t, w.Pop(start-1))
		for _, tick := range slices.Backward(ticks[from:]) {
			w.Set(new(Timer[int]), tick)
		}
		for _, tick := range ticks[from:] {
			next, _ := w.Next()
			require.Equal(t, tick, next)
			require.Nil(t, w.Pop(tick-1))
			require.Equal(t, tick, w.Pop(tick).tick)
		}
		require.Zero(t, w.Len())
	}
}

func TestPopRepairsNextAfterCancel(t *testing.T) {
	var w Wheel[int]
	var a, b Timer[int]
	w.Set(&a, 1_000_000)
	w.Set(&b, 1_000_500)
	require.True(t, w.Cancel(&a))
	require.False(t, w.Cancel(&a))
	early, _ := w.Next()
	require.Nil(t, w.Pop(min(early, b.tick-1)))
	next, _ := w.Next()
	require.Equal(t, b.tick, next)
}

func TestPastTicksComeOutInTheOrderSet(t *testing.T) {
	var w Wheel[int]
	require.Nil(t, w.Pop(100))
	ticks := []uint64{50, 0, 99, 7}
	for _, tick := range ticks {
		w.Set(new(Timer[int]), tick)
	}
	for _, tick := range ticks {
		require.Equal(t, tick, w.Pop(100).tick)
	}
}

func TestDrainedWheelIsAsNew(t *testing.T) {
	var w Wheel[int]
	w.Set(new(Timer[int]), math.MaxUint64)
	require.NotNil(t, w.Pop(math.MaxUint64))
	require.Nil(t, w.Pop(math.MaxUint64))
	require.True(t, w == Wheel[int]{slots: w.slots})
}

// churn keeps n timers pending. Each call of step fires one and sets it again.
func churn(n int) (w *Wheel[int], timers []Timer[int], step func()) {
	w, timers = new(Wheel[int]), make([]Timer[int], n)
	random := rand.NewPCG(1, 2)
	for i := range timers {
		w.Set(&timers[i], random.Uint64()%4096)
	}
	return w, timers, func() {
		now, _ := w.Next()
		if t := w.Pop(now); t != nil {
			w.Set(t, now+1+random.Uint64()%4096)
		}
	}
}

func TestNothingAllocates(t *testing.T) {
	w, timers, step := churn(100)
	require.Zero(t, allocs.Warm(1000, func() {
		step()
		w.Cancel(&timers[0])
		w.Set(&timers[0], 1<<40)
	}))
}

func BenchmarkFireAndSet(b *testing.B) {
	for _, n := range []int{1, 1024, 1_000_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			_, _, step := churn(n)
			for b.Loop() {
				step()
			}
		})
	}
}

func BenchmarkSetAndCancel(b *testing.B) {
	for _, n := range []int{1, 1024, 1_000_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			w, _, _ := churn(n)
			t := new(Timer[int])
			for tick := uint64(0); b.Loop(); tick += 977 {
				w.Set(t, tick%(1<<20))
				w.Cancel(t)
			}
		})
	}
}

func BenchmarkPopWithNothingDue(b *testing.B) {
	var w Wheel[int]
	w.Set(new(Timer[int]), math.MaxUint64)
	for now := uint64(0); b.Loop(); now++ {
		w.Pop(now)
	}
}
