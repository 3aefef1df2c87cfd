package readback_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gpuring/gpuring/gpu/readback"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Options{})
	check(err)
	defer func() { check(r.Close(ctx)) }()
	dev, err := sim.Open(r, 0) // or cuda.Open, hip.Open
	check(err)
	s, err := dev.NewStream()
	check(err)

	counters, err := readback.New[uint8](dev, 3)
	check(err)
	defer func() { check(counters.Close(ctx)) }()

	finish, err := sim.Hold(s) // a long kernel,
	check(err)
	check(s.Fill(counters.Buffer(), 7)) // and what it writes
	_, err = counters.Begin(s)
	check(err)
	fmt.Println(counters.Poll())
	fmt.Println(counters.Values(nil))

	finish()
	check(counters.Wait(ctx))
	fmt.Println(counters.Values(nil))
	// Output:
	// pending <nil>
	// [0 0 0] <nil>
	// [7 7 7] <nil>
}
