// Package gpu waits for GPU work, whoever the vendor. Open a [Device] with
// package cuda, hip or sim. Make a [Stream] on it, or adopt your engine's, and
// queue work. Then await a [Mark], which stands for the work queued so far, or
// call [Stream.Sync].
//
// A wait sleeps for most of the time that earlier waits of its [Point] took, and
// looks at the driver more often as the end nears. A blocking wait runs on a
// caller's thread. Callbacks run on "the loop", the thread of the device's reactor.
// Package plan has the settings, and explains flag words and bells.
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

// Who looks and who sleeps is in package wait, to which a Stream is a Source.
//
// Locks, in the order in which they may be taken:
//
//	Stream.submit  orders a stream's submissions
//	Stream.asking  keeps a question about a stream apart from its close and capture
//	those of package wait, or Device.mu
//
// Only the first two and Stream.sideMu are held across a driver call, and neither
// a wait that has begun nor Device.Close waits for them.
