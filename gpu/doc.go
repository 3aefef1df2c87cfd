// Package gpu waits for GPU work, whoever the vendor. Open a [Device] with
// package cuda, hip or sim, queue work on a [Stream], and await a [Mark].
//
// Any goroutine may call anything here, on any thread, and finds its thread's
// context, capture mode and timer slack unchanged. Arguments need not outlive
// the call, except that memory must stay allocated while queued work uses it.
//
// Every call that reaches the driver can fail in these ways, which the calls'
// own comments do not repeat:
//
//	gpuring.ErrClosed      the stream, its device or their reactor is closed
//	gpuring.ErrDeviceLost  the device is poisoned; the error wraps the first cause
//	gpuring.ErrStuck       too many earlier calls have not returned
//	gpuring.ErrDriver      the driver refused this call; see gpuring.DriverError
//	gpuring.ErrInvalid     an argument is nil, out of range, freed or another device's
package gpu

// Locks, in the order in which they may be taken:
//
//	Stream.submit  orders a stream's submissions; held across driver calls
//	Stream.mu      a stream's marks, waiters and lanes
//	watch.mu, site.mu, Device.mu and the loop's lock, of which one at a time
//
// Only Stream.submit and Stream.sideMu are held across a driver call, and no
// wait and no Device.Close needs either.
