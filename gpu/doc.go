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

// The states of a wait. One thread looks at the streams of a pollSet. That is the
// loop, or the leader among the blocked callers of a seat.
//
//	state      who looks for it   becomes    when                              done by
//	(begins)                      leading    Wait, and its seat has no leader  the caller
//	                              following  Wait, and its seat has one        the caller
//	                              on loop    any other wait, or Wait with no   the caller
//	                                         seat, or while a query hangs
//	leading    the caller         following  it lends the seat (loan.go)       the caller
//	following  its seat's leader  leading    the leader leaves                 that leader
//	                                         a lent seat is not taken in time  the seat's timer
//	on loop    the loop
//	any                           ended      the mark is seen done             whoever sees it
//	                                         the stream or its device fails    whoever fails it
//	                                         its context ends                  the caller
//
// A wait ends once, under Stream.mu. No user's code runs in any state but ended:
// a blocked caller reads its context before it begins, and calls OnReport after it
// has left its seat. Callbacks run on the loop, between its rounds of looks.
//
// Locks, in the order in which they may be taken:
//
//	Stream.submit  orders a stream's submissions; held across driver calls
//	Stream.asking  keeps a question about a stream apart from its close and capture
//	Stream.mu      a stream's marks, waits and cursors
//	pollSet.mu, estimator.mu, Device.mu and the loop's lock, of which one at a time
//
// Only the first two and Stream.sideMu are held across a driver call, and neither
// a wait that has begun nor Device.Close needs them.
