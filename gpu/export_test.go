package gpu

import (
	"bytes"
	"math/bits"
	"runtime/debug"
)

// Seated returns how many callers of Wait hold a seat, over all devices.
func Seated() int { return int(occupiedSeats.Load()) }

// Looped reports whether the loop serves a wait on m's stream. It takes over a
// Wait that begins while a query seems stuck, as one does on a crowded host.
func Looped(m Mark) bool {
	m.stream.mu.Lock()
	defer m.stream.mu.Unlock()
	return m.stream.cursors[byLoop].waits > 0
}

// LookedAt reports whether a wait on m's stream has had its first look. A mark that
// somebody else finds done before that has no report.
func LookedAt(m Mark) bool {
	m.stream.mu.Lock()
	defer m.stream.mu.Unlock()
	return m.stream.cursors[byLoop].begun || m.stream.cursors[bySeat].begun
}

// QuerySlots is how many queries can be inside a device's driver.
var QuerySlots = bits.OnesCount64(querySlots)

// LimiterClosed reports whether d's release has begun.
func LimiterClosed(d *Device) bool { return d.limiter.busy.Load()&limiterClosed != 0 }

// Lock holds up whoever reads or changes s.
func Lock(s *Stream) (unlock func()) {
	s.mu.Lock()
	return s.mu.Unlock
}

// Judge is the watchdog's verdict on whether s is stalled.
func Judge(s *Stream) bool { return s.dev.watchdog.judge(s) }

// InBlockedCaller reports whether the caller is inside a blocked caller's step.
func InBlockedCaller() bool { return bytes.Contains(debug.Stack(), []byte("(*blockedCaller).step")) }

// SeemsStuck reports whether waits now keep out of d's driver.
func SeemsStuck(d *Device) bool { return d.seemsStuck(d.loop.Now(), waitDoubt) }

// QuerySeemsStuck is SeemsStuck for the query of a wait, and not of the watchdog.
func QuerySeemsStuck(d *Device) bool { return d.limiter.oldest(querySlots, d.loop.Now()) >= waitDoubt }
