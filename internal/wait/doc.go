// Package wait decides who looks at pending GPU work, and who sleeps meanwhile. It
// makes no driver call: a [Track] has the marks of one stream, and asks its [Source]
// whether they are done. A [Group] is what the tracks of one device share.
//
// One thread looks at the tracks of a pollSet. That is the loop, or the leader among
// the blocked callers of a seat. The states of a wait:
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
//	                                         the track fails                   whoever fails it
//	                                         its mark cannot be made           whoever tried
//	                                         its context ends                  the caller
//
// A wait ends once, under Track.mu. No user's code runs in any state but ended:
// a blocked caller reads its context before it begins, and calls OnReport after it
// has left its seat. Callbacks run on the loop, between its rounds of looks.
//
// Track.mu is taken first, and then one at a time of pollSet.mu, Estimator.mu, Group.mu
// and the loop's lock. None is held across a call of the Source.
package wait
