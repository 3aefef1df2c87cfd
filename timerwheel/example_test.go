package timerwheel_test

import (
	"fmt"

	"github.com/gpuring/gpuring/timerwheel"
)

func Example() {
	var wheel timerwheel.Wheel[string]
	wheel.Set(&timerwheel.Timer[string]{Value: "backstop"}, 50_000)
	wheel.Set(&timerwheel.Timer[string]{Value: "nap"}, 850)

	for now, ok := wheel.Next(); ok; now, ok = wheel.Next() {
		// A real loop sleeps until now.
		for t := wheel.Pop(now); t != nil; t = wheel.Pop(now) {
			fmt.Println(now, t.Value)
		}
	}
	// Output:
	// 850 nap
	// 50000 backstop
}
