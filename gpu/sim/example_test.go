package sim_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

// On a virtual reactor work takes no real time, and every run is the same.
func Example_virtualTime() {
	r, err := reactor.NewVirtual(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(context.Background()) }()
	dev, _ := sim.Open(r, 0)
	s, _ := dev.NewStream()

	began := r.Now()
	_ = sim.Work(s, 5*time.Second)
	m, _ := s.Mark()
	_ = m.OnDone(func(err error) { fmt.Println("done after", r.Now().Sub(began).Round(time.Millisecond), err) })
	_ = r.Advance(4 * time.Second)
	fmt.Println(m.Poll())
	_ = r.Advance(2 * time.Second)
	// Output:
	// false <nil>
	// done after 5s <nil>
}

// A kernel is a Go function that says how long it lasts.
func ExampleNewKernel() {
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(context.Background()) }()
	dev, _ := sim.Open(r, 0)
	s, _ := dev.NewStream()
	out, _ := dev.AllocHost(4)
	defer func() { _ = out.Free() }()

	squares, _ := sim.NewKernel(dev, "squares", func(shape gpu.Shape, args []uint64) time.Duration {
		mem, err := sim.Memory(dev, args[0], shape.Block[0])
		if err != nil {
			panic(err) // faults the device
		}
		for i := range mem {
			mem[i] = byte(i * i)
		}
		return time.Millisecond
	})
	_ = s.Launch(squares, gpu.Shape{Block: [3]int{4}}, out.Addr())
	err = s.Sync(context.Background())
	fmt.Printf("%d %v\n", out.Bytes(), err)
	// Output: [0 1 4 9] <nil>
}

// Test what your code does when a kernel faults.
func ExampleFault() {
	r, err := reactor.New(reactor.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = r.Close(context.Background()) }()
	dev, _ := sim.Open(r, 0)
	s, _ := dev.NewStream()
	_ = sim.Work(s, time.Hour)
	m, _ := s.Mark()

	_ = sim.Fault(dev)
	err = m.Wait(context.Background())
	cause, _ := errors.AsType[*gpuring.DriverError](err)
	fmt.Println(errors.Is(err, gpuring.ErrDeviceLost), cause.Status)
	// Output: true 700
}
