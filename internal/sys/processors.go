package sys

import "runtime/metrics"

// Processors looks at the Go scheduler's processors. The zero value is ready, and
// belongs to one goroutine at a time.
type Processors struct{ samples [2]metrics.Sample }

// AllBusy reports whether each is running Go code at this moment, the caller's too.
func (p *Processors) AllBusy() bool {
	running, all := &p.samples[0], &p.samples[1]
	running.Name, all.Name = "/sched/goroutines/running:goroutines", "/sched/gomaxprocs:threads"
	metrics.Read(p.samples[:])
	return running.Value.Kind() != metrics.KindUint64 || running.Value.Uint64() >= all.Value.Uint64()
}
