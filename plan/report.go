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

// Report is the account of one wait that ended with its work done.
type Report struct {
	Park    Park
	Outcome Outcome
	Waited  time.Duration // from the wait's start to its return
	Slept   time.Duration // the part of that in sleeps and naps, as they turned out

	Queries   int  // of the event, Backstops included
	Backstops int  // queries that no word or bell called for, under Flag and Bell
	Parks     int  // spells of watching the word
	Blocks    int  // calls of the vendor's blocking wait
	Armed     bool // a word or a bell was in use

	Sampled bool          // the wait gave the estimator a sample
	Exact   bool          // the sample was measured, not guessed from a late wake
	Sample  time.Duration // the length that the estimator was given
}
