package plan

import "time"

// Outcome is how a wait found its work done.
type Outcome int

// The outcomes.
const (
	Immediate Outcome = iota // at the first query
	Parked                   // while it was looking for the end
	Late                     // on waking from a sleep that should have ended sooner
	Blocked                  // in the vendor's blocking call
)

// String returns the outcome's name in lower case.
func (o Outcome) String() string {
	if o < Immediate || o > Blocked {
		return "unknown"
	}
	return [...]string{"immediate", "parked", "late", "blocked"}[o]
}

// Cause is why a wait may have been late: by more than its plan's late_us, or
// else 50 µs.
type Cause int

// The causes.
const (
	OnTime     Cause = iota
	Surprise         // the work ended during a sleep, as that was planned
	LateWakeup       // the sleep overran, or the thread was kept off its core
	BusyLoop         // the thread was running callbacks or tasks, or serving other waits
	SlowBell         // the wait was left to a bell, and had not looked for some time
)

// String returns the cause's name in lower case, with _ between words.
func (c Cause) String() string {
	if c < OnTime || c > SlowBell {
		return "unknown"
	}
	return [...]string{"on_time", "surprise", "late_wakeup", "busy_loop", "bell"}[c]
}

// Report is the account of one wait that ended with its work done.
type Report struct {
	Park    Park
	Outcome Outcome
	Waited  time.Duration // from the wait's start to its return
	Slept   time.Duration // the part of that in sleeps and naps, as they turned out

	// Lateness is the time from the last look that found the work pending to the
	// one that found it done, so the work ended at most that long before. It is 0
	// under Block, which does not look.
	Lateness time.Duration
	Cause    Cause
	CPU      time.Duration // spent on spinning and waking, by this host's measured costs

	Queries   int  // of the event, Backstops included
	Backstops int  // queries that no word or bell called for, under Flag and Bell
	Parks     int  // spells of watching the word
	Blocks    int  // calls of the vendor's blocking wait
	Armed     bool // a word or a bell was in use, or the bell was still being queued

	Sampled bool          // the wait gave the estimator a sample
	Exact   bool          // the sample was measured, not guessed from a late wake
	Sample  time.Duration // the length that the estimator was given
}
