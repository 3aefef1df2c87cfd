package dispatch_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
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
	decode, err := sim.NewKernel(dev, "decode", func(gpu.Shape, []uint64) time.Duration { return time.Millisecond })
	check(err)
	staged, err := dev.AllocHost(4 * 8)
	check(err)
	tokens, err := dev.Alloc(4 * 8)
	check(err)

	d, err := dispatch.New(s, dispatch.Options{})
	check(err)
	batch := dispatch.Submission{
		Participants: 8,
		Uploads:      []dispatch.Upload{{From: staged, To: tokens, ElemSize: 4}},
		Nodes: []dispatch.Node{{Name: "decode", Provider: func(e *dispatch.Encoder, n dispatch.Node) error {
			e.Launch(decode, gpu.Shape{Grid: [3]int{n.Participants.Count}}, tokens.Addr())
			return nil
		}}},
		Timed: true,
	}
	_, err = d.Capture(batch) // optional: from now on this batch is replayed
	check(err)

	result, err := d.Submit(batch)
	if again, ok := errors.AsType[*dispatch.NotSubmittedError](err); ok {
		result, err = again.Retry()
	}
	if unknown, ok := errors.AsType[*dispatch.IndeterminateError](err); ok {
		check(unknown.Settle(ctx)) // only now may the buffers be used again
	}
	check(err)

	timing, err := result.Timing(ctx)
	check(err)
	fmt.Println("replayed:", result.Replayed)
	for _, span := range timing.Spans {
		if first := timing.Commands[span.Commands.First]; !span.Unavailable {
			fmt.Println(first.Node, first.Participants, span.Time >= time.Millisecond)
		}
	}
	// Output:
	// replayed: true
	// decode [0, 8) true
}
