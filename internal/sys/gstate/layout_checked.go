//go:build go1.26 && !go1.27

package gstate

// threadAt is the offset of the pointer from a goroutine to its thread.
const threadAt = 48
