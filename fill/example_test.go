package fill_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// One task drives the GPU, and another does CPU work while the first waits.
func Example() {
	ctx := context.Background()
	r := must(reactor.New(reactor.Options{}))
	defer func() { _ = r.Close(ctx) }()
	stream := must(must(sim.Open(r, 0)).NewStream())
	e := must(fill.New(r, fill.Options{}))

	sum := 0
	adder := must(e.Go(func(t *fill.Task) error {
		for i := 1; i <= 1000; i++ {
			sum += i
			if err := t.Yield(); err != nil {
				return err
			}
		}
		return nil
	}))
	err := e.Run(ctx, func(t *fill.Task) error {
		for step := range 3 {
			if err := sim.Work(stream, 2*time.Millisecond); err != nil {
				return err
			}
			if err := t.Await(must(stream.Mark()).Op()); err != nil {
				return err
			}
			fmt.Println("step", step)
		}
		return t.Await(adder.Op())
	})
	fmt.Println(sum, err)
	// Output:
	// step 0
	// step 1
	// step 2
	// 500500 <nil>
}

func ExampleExecutor_GoSteps() {
	ctx := context.Background()
	r := must(reactor.New(reactor.Options{}))
	defer func() { _ = r.Close(ctx) }()
	e := must(fill.New(r, fill.Options{}))

	left := 3
	countdown := must(e.GoSteps(func(_ *fill.Task, err error) fill.Next {
		if err != nil || left == 0 {
			return fill.Done(err)
		}
		fmt.Println(left)
		left--
		return fill.Await(r.After(time.Millisecond))
	}))
	fmt.Println(countdown.Op().Wait(ctx))
	// Output:
	// 3
	// 2
	// 1
	// <nil>
}

func ExampleHandle_Cancel() {
	ctx := context.Background()
	r := must(reactor.New(reactor.Options{}))
	defer func() { _ = r.Close(ctx) }()
	e := must(fill.New(r, fill.Options{}))

	sleeper := must(e.Go(func(t *fill.Task) error {
		defer fmt.Println("cleaned up")
		return t.Await(r.After(time.Hour))
	}))
	sleeper.Cancel()
	fmt.Println(errors.Is(sleeper.Op().Wait(ctx), gpuring.ErrCancelled))
	// Output:
	// cleaned up
	// true
}

// On a virtual reactor a task takes time by calling Advance.
func ExampleTask_TimeLeft() {
	r := must(reactor.NewVirtual(reactor.Options{}))
	defer func() { _ = r.Close(context.Background()) }()
	e := must(fill.New(r, fill.Options{}))

	must(r.AfterFunc(350*time.Microsecond, func(error) { fmt.Println("timer") }))
	must(e.Go(func(t *fill.Task) error {
		const item = 100 * time.Microsecond
		for t.TimeLeft() >= item {
			fmt.Println("an item, with", t.TimeLeft(), "left")
			_ = r.Advance(item)
		}
		return nil
	}))
	_ = r.Advance(time.Millisecond)
	// Output:
	// an item, with 350µs left
	// an item, with 250µs left
	// an item, with 150µs left
	// timer
}
