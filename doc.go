// Package gpuring holds the error codes that all gpuring packages share.
//
// gpuring is an event-loop runtime for Linux: one thread waits for many GPU
// completions, timers, descriptors and flag words. Start with package reactor
// for the loop and package gpu for devices, streams and marks.
package gpuring
