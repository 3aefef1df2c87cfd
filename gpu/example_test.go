package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

// Queue work on a stream, and wait for it.
func Example() {
	ctx := context.Background()
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	dev, err := sim.Open(r, 0) // or cuda.Open, hip.Open
	if err != nil {
		log.Fatal(err)
	}
	s, err := dev.NewStream() // or dev.Adopt(handle)
	if err != nil {
		log.Fatal(err)
	}
	out, err := dev.AllocHost(4)
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(s.Fill(out, 7), s.Sync(ctx)); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d\n", out.Bytes())
	if err := errors.Join(out.Free(), r.Close(ctx)); err != nil {
		log.Fatal(err)
	}
	// Output: [7 7 7 7]
}

// exampleStream returns a stream of a simulated device, and what closes it all.
func exampleStream(o gpu.Options) (s *gpu.Stream, closeAll func()) {
	r := got(reactor.New(reactor.Options{}))
	return got(got(sim.OpenWith(r, 0, o)).NewStream()), func() { _ = r.Close(context.Background()) }
}

// Callbacks run on the loop, in the order of their marks.
func ExampleMark_OnDone() {
	s, closeAll := exampleStream(gpu.Options{})
	defer closeAll()
	done := make(chan string, 2)
	for _, name := range []string{"prefill", "decode"} {
		_ = sim.Work(s, time.Millisecond)
		m, err := s.Mark(s.Device().Point(name))
		if err == nil {
			err = m.OnDone(func(err error) { done <- fmt.Sprint(name, ": ", err) })
		}
		if err != nil {
			log.Print(err)
			return
		}
	}
	fmt.Println(<-done)
	fmt.Println(<-done)
	// Output:
	// prefill: <nil>
	// decode: <nil>
}

// A wait that gives up does not stop the work, so its memory is not yet free.
func ExampleMark_OnRelease() {
	s, closeAll := exampleStream(gpu.Options{})
	defer closeAll()
	finish, _ := sim.Hold(s)
	m, _ := s.Mark()

	ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
	defer cancel()
	if err := m.Wait(ctx); errors.Is(err, gpuring.ErrTimeout) {
		fmt.Println(err)
		released := make(chan error, 1)
		_ = m.OnRelease(func(err error) { released <- err })
		finish()
		fmt.Println("safe to reuse:", <-released == nil)
	}
	// Output:
	// gpuring: wait timed out, and the work may still run: context deadline exceeded
	// safe to reuse: true
}

func ExampleWaitAny() {
	slow, closeAll := exampleStream(gpu.Options{})
	defer closeAll()
	fast, _ := slow.Device().NewStream()
	_ = sim.Work(slow, time.Hour)
	_ = sim.Work(fast, time.Millisecond)
	a, _ := slow.Mark()
	b, _ := fast.Mark()
	fmt.Println(gpu.WaitAny(context.Background(), a, b))
	// Output: 1 <nil>
}

// The rows of a batch choose the band of the plan.
func ExampleRows() {
	parks := make(chan plan.Park, 1)
	s, closeAll := exampleStream(gpu.Options{
		Plan:     plan.MustParse("poll;rows>=32:flag+predict"),
		OnReport: func(_ string, r plan.Report) { parks <- r.Park },
	})
	defer closeAll()
	for _, rows := range []gpu.Rows{1, 64} {
		_ = sim.Work(s, time.Millisecond)
		if err := s.Sync(context.Background(), rows); err == nil {
			fmt.Println(rows, <-parks)
		}
	}
	// Output:
	// 1 poll
	// 64 flag
}

// Another library's failure ends the waits that it would leave hanging.
func ExampleDevice_AddProbe() {
	s, closeAll := exampleStream(gpu.Options{})
	defer closeAll()
	remove := s.Device().AddProbe(func() error { return errors.New("rank 3 has gone") })
	defer remove()
	_ = sim.Work(s, time.Hour)
	fmt.Println(s.Sync(context.Background()))
	// Output: gpuring: device sim:0 is lost: a health probe failed: rank 3 has gone
}
