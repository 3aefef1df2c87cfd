package allocs_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpuring/gpuring/internal/testing/allocs"
)

var sink *[64]byte

func TestOnlyCostsThatRecurAreCounted(t *testing.T) {
	for name, c := range map[string]struct {
		cost func(call int) int
		want int
	}{
		"none":                  {func(int) int { return 0 }, 0},
		"once, after a while":   {func(call int) int { return map[int]int{5: 100}[call] }, 0},
		"now and then at first": {func(call int) int { return map[int]int{0: 9, 25: 30, 59: 1}[call] }, 0},
		"in each call":          {func(int) int { return 2 }, 40},
		"in one call of twenty": {func(call int) int { return map[int]int{19: 1}[call%20] }, 1},
	} {
		call := 0
		assert.Equal(t, c.want, allocs.Warm(20, func() {
			for range c.cost(call) {
				sink = new([64]byte)
			}
			call++
		}), name)
	}
}
