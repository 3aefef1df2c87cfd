package hwpark

import "golang.org/x/sys/cpu"

// eventPeriodNs is the period of Linux's timer event stream.
const eventPeriodNs = 100_000

func detect() string {
	if cpu.ARM64.HasEVTSTRM {
		return wfe
	}
	return spin
}

// park waits once, for ns at most, and reports whether it could.
func park(word *uint64, seen uint64, ns int64) bool {
	if ns < eventPeriodNs {
		return false
	}
	parkWFE(word, seen)
	return true
}

//go:noescape
func parkWFE(word *uint64, seen uint64)
