package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/reactor"
)

func TestRun(t *testing.T) {
	for _, backend := range []string{"io-uring", "epoll"} {
		t.Run(backend, func(t *testing.T) {
			var out strings.Builder
			require.NoError(t, run(&out, reactor.Options{Backend: backend}))
			for _, line := range []string{
				"stream 1: 50 steps", "stream 2: 50 steps", "stream 3: 50 steps",
				"cpu: 78498 primes", "server: 1000 bytes", "client: 100 messages", "6 tasks on 1 thread",
			} {
				assert.Contains(t, out.String(), line)
			}
		})
	}
}
