// Package soak holds the long tests of the loop and of package gpu: a seeded
// simulation on virtual time, and races in real time. Plain "go test" runs short
// ones. The flags -waits and -races set their sizes, and -seed replays one
// simulation. The targets in soak.mk run them in full.
package soak
