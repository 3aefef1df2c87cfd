package registry_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gpuring/gpuring/gpu/registry"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/plan"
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
	first, err := sim.Open(r, 0) // or cuda.Open, hip.Open
	check(err)
	second, err := sim.Open(r, 1)
	check(err)

	var devices registry.Registry
	check(devices.Apply(
		registry.Add("main", registry.Spec{Device: first}),
		registry.Add("spare", registry.Spec{Device: second}),
	))
	handle, err := devices.Bind(registry.Placement{Needs: registry.Graphs})
	check(err)

	serve := func() {
		entry, err := handle.Entry() // once per request
		check(err)
		s, err := entry.Device().NewStream()
		check(err)
		check(s.Sync(ctx, entry.Point("decode")))
		check(s.Close())
		fmt.Println(entry.Name(), entry.Plans())
	}
	serve()
	check(devices.Apply(registry.SetPlan("main", "decode", plan.MustParse("poll"))))
	serve()
	first.Poison(errors.New("too hot"))
	serve()
	// Output:
	// main map[]
	// main map[decode:poll]
	// spare map[]
}
