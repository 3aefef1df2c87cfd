package native

// #include "native.h"
import "C"

import (
	"runtime"
	"sync"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/sys"
)

// legacySync is one sync of CUDA's legacy default stream. That covers the earlier work of the
// stream and of every blocking one, and orders nothing. No other call does all that:
//
//	an event on the stream       makes later work of blocking streams wait for each other
//	a query of the stream        never says done while any of them is kept fed
//	an event on a blocking one   covers the default stream's own work alone, and making
//	                             a stream for it can wait for every kernel
//
// In its first microseconds the sync notes what it covers, and whether the context has the flag
// that lets it sleep. So the context has that for so long. The stream's own sync policy would
// do too, but it cannot be unset.
type legacySync struct {
	at                        C.gn_device
	flagging, call, restoring C.gn_progress
	result                    C.gn_result
	returned, restored        chan struct{}
	again                     func() *legacySync // starts, once, the sync that takes its place
}

// heldUpAfter is longer than a call waits for the driver's lock, unless that is held across GPU work.
const heldUpAfter = int64(time.Millisecond)

func (d *device) Syncs(s driver.Stream) (here int, anywhere bool) {
	at, _ := d.locate(s)
	d.syncsMu.Lock()
	defer d.syncsMu.Unlock()
	return d.syncs[at], len(d.syncs) > 0
}

func (d *device) countSyncs(at C.gn_device, more int) {
	d.syncsMu.Lock()
	defer d.syncsMu.Unlock()
	if d.syncs == nil {
		d.syncs = map[C.gn_device]int{}
	}
	if d.syncs[at] += more; d.syncs[at] == 0 {
		delete(d.syncs, at)
	}
}

func (d *device) StartSync(s driver.Stream, e driver.Event) error {
	at, raw := d.locate(s)
	ev := d.events.find(e)
	if d.vendor != CUDA || raw != C.GN_STREAM_LEGACY || ev == nil {
		return errs.New(gpuring.ErrInvalid, "a sync needs CUDA's default stream, and an event of this device")
	}
	if err := d.Uncaptured(s); err != nil {
		return err
	}
	l, patience := d.startSync(at), heldUpAfter
	if at.primary == 0 { // its owner may destroy it next, which only a sync that has begun survives
		patience = sys.Never
	}
	select {
	case <-l.restored: // which follows the start of the sync
	case <-time.After(time.Duration(heldUpAfter)):
		if awaitCall(&l.flagging, patience) {
			awaitCall(&l.restoring, patience)
		}
	}
	d.indirect.Store(true)
	ev.note(record{sync: l})
	return nil
}

func (d *device) startSync(at C.gn_device) *legacySync {
	l := &legacySync{at: at, returned: make(chan struct{}), restored: make(chan struct{})}
	l.again = sync.OnceValue(func() *legacySync { return d.startSync(at) })
	d.countSyncs(at, 1)
	go func() {
		defer d.countSyncs(at, -1)
		l.run()
	}()
	return l
}

func (l *legacySync) run() {
	schedule := C.gn_flag_blocking(l.at, &l.flagging).value // if that fails, the sync spins
	go func() {
		defer close(l.restored)
		awaitCall(&l.call, 0)
		C.gn_restore_schedule(l.at, C.uint(schedule), &l.restoring)
	}()
	l.result = C.gn_legacy_sync(l.at, &l.call)
	close(l.returned)
	<-l.restored
}

// awaitCall reports whether another goroutine's call has returned, or gives up once that has waited for so long.
func awaitCall(p *C.gn_progress, patience int64) (returned bool) {
	for since := int64(sys.Never); ; {
		switch stage, now := C.gn_stage(p), sys.Now(); stage {
		case C.GN_RETURNED:
			return true
		case C.GN_WAITING:
			if since = min(since, now); now-since >= patience {
				return false
			}
			time.Sleep(time.Duration(min(now-since, heldUpAfter)))
		default:
			since = sys.Never
			runtime.Gosched() // it may not have begun
		}
	}
}

func (d *device) querySync(l *legacySync) (bool, error) {
	select {
	case <-l.returned:
	default:
		return false, nil
	}
	if err := d.check(C.gn_alive(l.at)); err != nil {
		return false, err
	}
	done, err := d.finished(l.result)
	if gpuring.CodeOf(err) == gpuring.ErrCapturing && C.gn_stream_uncaptured(l.at, C.GN_STREAM_LEGACY).status == C.GN_OK {
		return d.querySync(l.again()) // a capture had begun just before it
	}
	return done, err
}
