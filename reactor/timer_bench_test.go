package reactor_test

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/reactor"
)

// BenchmarkTimerLateness takes turns between a 200 µs timer, whose lateness ends
// in its callback, the same awaited from a goroutine, and time.Sleep.
func BenchmarkTimerLateness(b *testing.B) {
	const length = 200 * time.Microsecond
	for _, backend := range sourceBackends {
		b.Run(backend, func(b *testing.B) {
			r, fired := sourceReactor(b, backend), make(chan time.Time, 1)
			var callback, wait, sleep []time.Duration
			for b.Loop() {
				start := time.Now()
				_, err := r.AfterFunc(length, func(error) { fired <- time.Now() })
				require.NoError(b, err)
				callback = append(callback, (<-fired).Sub(start)-length)

				start = time.Now()
				err = r.After(length).Wait(b.Context())
				wait = append(wait, time.Since(start)-length)
				require.NoError(b, err)

				start = time.Now()
				time.Sleep(length)
				sleep = append(sleep, time.Since(start)-length)
			}
			p50 := func(late []time.Duration) float64 {
				slices.Sort(late)
				return float64(late[len(late)/2]) / float64(time.Microsecond)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(p50(callback), "callback-p50-µs")
			b.ReportMetric(p50(wait), "wait-p50-µs")
			b.ReportMetric(p50(sleep), "sleep-p50-µs")
			b.ReportMetric(p50(callback)/p50(sleep), "callback/sleep")
			b.ReportMetric(p50(wait)/p50(sleep), "wait/sleep")
		})
	}
}

// BenchmarkMillionTimers adds a million timers of random lengths and cancels them
// in a random order, in turn on a reactor and with package time.
func BenchmarkMillionTimers(b *testing.B) {
	const count = 1_000_000
	random := rand.New(rand.NewPCG(1, 2))
	order, lengths := random.Perm(count), make([]time.Duration, count)
	for i := range lengths {
		lengths[i] = 10*time.Minute + time.Duration(random.Int64N(int64(time.Hour)))
	}
	timed := func(total *time.Duration, each func(i int) bool) {
		runtime.GC() // neither side pays for the other's garbage
		start := time.Now()
		for i := range count {
			if !each(i) {
				b.Fatalf("timer %d was refused, or was not pending", i)
			}
		}
		*total += time.Since(start)
	}
	r := sourceReactor(b, "")
	ours, theirs := make([]*reactor.Timer, count), make([]*time.Timer, count)
	var add, cancel, afterFunc, stop time.Duration
	for b.Loop() {
		timed(&add, func(i int) bool {
			var err error
			ours[i], err = r.AfterFunc(lengths[i], func(error) {})
			return err == nil
		})
		timed(&cancel, func(i int) bool { return ours[order[i]].Stop() })
		clear(ours)
		timed(&afterFunc, func(i int) bool {
			theirs[i] = time.AfterFunc(lengths[i], func() {})
			return true
		})
		timed(&stop, func(i int) bool { return theirs[order[i]].Stop() })
		clear(theirs)
	}
	b.ReportMetric(0, "ns/op")
	for name, total := range map[string]time.Duration{"add": add, "cancel": cancel, "AfterFunc": afterFunc, "Stop": stop} {
		b.ReportMetric(float64(total)/float64(b.N*count), name+"-ns")
	}
	b.ReportMetric(float64(add)/float64(afterFunc), "add/AfterFunc")
	b.ReportMetric(float64(cancel)/float64(stop), "cancel/Stop")
}
