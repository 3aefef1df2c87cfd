package reactor_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/reactor"
)

func Example() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}

	// A goroutine can block on an Op.
	fmt.Println("waited:", r.After(200*time.Microsecond).Wait(ctx))

	// Or a callback gets its result, on the loop. Every wait ends, if only by Close.
	err = r.After(time.Hour).OnDone(func(err error) {
		fmt.Println("closed first:", errors.Is(err, gpuring.ErrClosed))
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("close:", r.Close(ctx))
	// Output:
	// waited: <nil>
	// closed first: true
	// close: <nil>
}

func ExampleWaitAny() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(ctx) }()

	fmt.Println(reactor.WaitAny(ctx, r.After(time.Hour), r.After(time.Millisecond)))
	// Output: 1 <nil>
}

func ExampleReactor_Select() {
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(context.Background()) }()
	requests, err := r.Word(new(uint32))
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	next := r.Select(r.Done(ctx), requests.Reach(1), r.Timeout(time.Hour))
	handled := make(chan struct{})
	err = next.OnDone(func(err error) {
		fmt.Println([]string{"cancelled", "a request", "timed out"}[next.Index()], err)
		close(handled)
	})
	if err != nil {
		log.Fatal(err)
	}
	requests.Add(1)
	<-handled
	// Output: a request <nil>
}

// On a virtual clock an hour of retries takes no time, and is exact.
func ExampleNewVirtual() {
	r, err := reactor.NewVirtual(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(context.Background()) }()

	began, pause := r.Now(), 5*time.Minute
	var retry *reactor.Timer
	retry, err = r.AfterFunc(pause, func(err error) {
		if err == nil {
			fmt.Println("retry at", r.Now().Sub(began))
			pause *= 2
			_ = retry.Reset(pause)
		}
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := r.Advance(time.Hour); err != nil {
		log.Fatal(err)
	}
	// Output:
	// retry at 5m0s
	// retry at 15m0s
	// retry at 35m0s
}
