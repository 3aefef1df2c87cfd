//go:build go1.26 && !go1.28

package gstate

// threadAt is the offset of the pointer from a goroutine to its thread.
const threadAt = 48
