//go:build !go1.26 || go1.28

package gstate

// A release that was not checked loses what rests on the count of locks, and nothing else.
const threadAt = 0
