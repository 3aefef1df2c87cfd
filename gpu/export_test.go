package gpu

import (
	"bytes"
	"math/bits"
	"reflect"
	"runtime/debug"
	"sync"

	"github.com/gpuring/gpuring/internal/wait"
)

// inner reaches a field that package wait has no need to export.
func inner(of any, name string) reflect.Value { return reflect.ValueOf(of).Elem().FieldByName(name) }

// Seated returns how many seats have callers, over all devices.
var Seated = wait.Seated

// Looped reports whether the loop serves a wait on m's stream. It takes over a
// Wait that begins while a query seems stuck, as one does on a crowded host.
func Looped(m Mark) bool {
	defer Lock(m.stream)()
	return inner(&m.stream.track, "cursors").Index(0).FieldByName("waits").Int() > 0
}

// LookedAt reports whether a wait on m's stream has had its first look. A mark that
// somebody else finds done before that has no report.
func LookedAt(m Mark) bool {
	defer Lock(m.stream)()
	cursors := inner(&m.stream.track, "cursors")
	return cursors.Index(0).FieldByName("begun").Bool() || cursors.Index(1).FieldByName("begun").Bool()
}

// HasSideStream reports whether the driver has made s a stream for its bells.
func HasSideStream(s *Stream) bool {
	s.sideMu.Lock()
	defer s.sideMu.Unlock()
	return s.side != 0
}

// QuerySlots is how many queries can be inside a device's driver.
var QuerySlots = bits.OnesCount64(wait.QuerySlots)

// LimiterClosed reports whether d's release has begun.
func LimiterClosed(d *Device) bool {
	open := false
	_ = d.untimed(func() error { open = true; return nil })
	return !open
}

// Lock holds up whoever reads or changes s.
func Lock(s *Stream) (unlock func()) {
	mu := (*sync.Mutex)(inner(&s.track, "mu").Addr().UnsafePointer())
	mu.Lock()
	return mu.Unlock
}

// Judge is the watchdog's verdict on whether s is stalled.
func Judge(s *Stream) bool { return s.dev.watchdog.judge(s) }

// InBlockedCaller reports whether the caller is inside a blocked caller's step.
func InBlockedCaller() bool { return bytes.Contains(debug.Stack(), []byte("(*blockedCaller).step")) }

// QuerySeemsStuck reports whether waits now keep out of d's driver.
func QuerySeemsStuck(d *Device) bool {
	return d.waits.Limiter.Oldest(wait.QuerySlots, d.loop.Now()) >= wait.WaitDoubt
}

// UsePoint makes p the point of the marks of s that name none.
func UsePoint(s *Stream, p *Point) { s.point = p }
