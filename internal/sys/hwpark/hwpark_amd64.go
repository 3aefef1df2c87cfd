package hwpark

// maxTicks bounds one park, in which the goroutine cannot be preempted but by
// a signal. It also fits MWAITX's 32-bit timer.
const maxTicks = 100_000

func detect() string { return choose(cpuid) }

func choose(cpuid func(leaf uint32) (eax, ecx uint32)) string {
	has := func(base, leaf, bit uint32) bool {
		last, _ := cpuid(base)
		_, ecx := cpuid(leaf)
		return last >= leaf && ecx>>bit&1 != 0
	}
	switch {
	case has(0, 7, 5): // WAITPKG
		return umwait
	case has(0x80000000, 0x80000001, 29): // MONITORX
		return mwaitx
	}
	return spin
}

// park waits once, for ns at most, and reports whether it could. Both
// instructions count ticks of the time-stamp counter, which runs at 1 GHz or
// more on the processors that have them: a tick for each nanosecond ends early,
// and needs no calibration.
func park(word *uint64, seen uint64, ns int64) bool {
	ticks := uint64(min(ns, maxTicks))
	if kind == umwait {
		parkUMWAIT(word, seen, ticks)
	} else {
		parkMWAITX(word, seen, ticks)
	}
	return true
}

func cpuid(leaf uint32) (eax, ecx uint32)

//go:noescape
func parkUMWAIT(word *uint64, seen, ticks uint64)

//go:noescape
func parkMWAITX(word *uint64, seen, ticks uint64)
