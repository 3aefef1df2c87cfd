// Command fill does three kinds of work on one thread: it drives three GPU
// streams, counts primes in slices, and echoes over a loopback socket.
//
// It uses a CUDA or HIP device if there is one, and else the simulated device.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/cuda"
	"github.com/gpuring/gpuring/gpu/hip"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

const (
	streams   = 3
	steps     = 50
	messages  = 100
	primesTo  = 1_000_000
	timeLimit = time.Minute
)

func main() {
	if len(os.Args) > 1 {
		fmt.Fprintln(os.Stderr, "fill takes no arguments")
		os.Exit(2)
	}
	if err := run(os.Stdout, reactor.Options{}); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// demo is shared by the tasks, which run one at a time and so need no lock.
type demo struct {
	r       *reactor.Reactor
	dev     *gpu.Device
	out     io.Writer
	threads map[int]bool
}

func run(out io.Writer, o reactor.Options) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeLimit)
	defer cancel()
	r, err := reactor.New(o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close(ctx)) }()
	listener, client, err := loopback(r)
	if err != nil {
		return err
	}
	defer listener.Close()
	defer client.Close()
	dev, err := open(r)
	if err != nil {
		return err
	}
	e, err := fill.New(r, fill.Options{})
	if err != nil {
		return err
	}
	d := &demo{r: r, dev: dev, out: out, threads: map[int]bool{}}
	d.say("device %v, backend %s", dev, r.Backend())

	tasks := []func(*fill.Task) error{
		d.countPrimes,
		func(t *fill.Task) error { return d.serve(t, listener) },
		func(t *fill.Task) error { return d.call(t, client) },
	}
	for n := 1; n <= streams; n++ {
		// Allocating can take milliseconds, so it is done off the loop.
		task, err := d.newDriver(n)
		if err != nil {
			return err
		}
		tasks = append(tasks, task)
	}
	var ends []reactor.Op
	for _, task := range tasks {
		h, err := e.Go(task)
		if err != nil {
			return err
		}
		ends = append(ends, h.Op())
	}
	if err := reactor.WaitAll(ctx, ends...); err != nil {
		return err
	}
	s := e.Stats()
	d.say("%d tasks on %d thread: %d slices, %d held back", s.Started, len(d.threads), s.Slices, s.Held)
	d.say("filled %v, spinning %v, idle %v", s.Filled.Round(time.Microsecond), s.Spinning.Round(time.Microsecond), s.Idle.Round(time.Microsecond))
	return nil
}

func open(r *reactor.Reactor) (*gpu.Device, error) {
	for _, open := range []func(*reactor.Reactor, int) (*gpu.Device, error){cuda.Open, hip.Open} {
		if dev, err := open(r, 0); !errors.Is(err, gpuring.ErrNoDriver) && !errors.Is(err, gpuring.ErrNoDevice) {
			return dev, err
		}
	}
	return sim.Open(r, 0)
}

func (d *demo) say(format string, args ...any) { _, _ = fmt.Fprintf(d.out, format+"\n", args...) }

func (d *demo) report(format string, args ...any) {
	d.threads[unix.Gettid()] = true
	d.say(format, args...)
}

// newDriver returns a task that has the GPU fill a buffer and copy it back, step
// after step. The larger n is, the longer a step takes.
func (d *demo) newDriver(n int) (func(*fill.Task) error, error) {
	simulated, size := d.dev.Info().Driver == "sim", n<<24
	if simulated {
		size = 4096
	}
	stream, err1 := d.dev.NewStream()
	device, err2 := d.dev.Alloc(size)
	host, err3 := d.dev.AllocHost(size)
	return func(t *fill.Task) error {
		for step := byte(1); step <= steps; step++ {
			if simulated {
				if err := sim.Work(stream, time.Duration(n)*time.Millisecond); err != nil {
					return err
				}
			}
			if err := errors.Join(stream.Fill(device, step), stream.Copy(host, device)); err != nil {
				return err
			}
			mark, err := stream.Mark()
			if err != nil {
				return err
			}
			if err := t.Await(mark.Op()); err != nil {
				return err
			}
			if last := host.Bytes()[size-1]; last != step {
				return fmt.Errorf("stream %d read %d at step %d", n, last, step)
			}
		}
		d.report("stream %d: %d steps read back", n, steps)
		return nil
	}, errors.Join(err1, err2, err3)
}

// countPrimes is the filler. It need not know of the other tasks: the executor
// learns how long its slices take, and keeps them out of their way.
func (d *demo) countPrimes(t *fill.Task) error {
	count := 0
	for n := 2; n <= primesTo; n++ {
		if isPrime(n) {
			count++
		}
		if n%500 == 0 {
			if err := t.Yield(); err != nil {
				return err
			}
		}
	}
	d.report("cpu: %d primes up to %d", count, primesTo)
	return nil
}

func isPrime(n int) bool {
	for f := 2; f*f <= n; f++ {
		if n%f == 0 {
			return false
		}
	}
	return true
}
