// Server streams tokens over HTTP from batched steps on a GPU, or on the
// simulated device where there is none. docs/server.md is its manual.
//
//	go run ./examples/server
//	curl -N localhost:8080/generate -d '{"prompt": "hello", "max_tokens": 8}'
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/cuda"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/reactor"
)

// farewell bounds each stage of a stop that follows the grace period.
const farewell = 3 * time.Second

const queuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS"

func main() {
	c, err := parseFlags(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	} else if err != nil {
		os.Exit(2)
	}
	// CUDA has 8 hardware queues unless it is told otherwise, and a stream that waits
	// for another holds up all that share its queue.
	if os.Getenv(queuesVariable) == "" && c.mode == modeReactor {
		_ = os.Setenv(queuesVariable, "32") // fails only for a bad name
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := run(ctx, c); err != nil {
		fmt.Fprintln(os.Stderr, "server:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, c config) error {
	listener, err := net.Listen("tcp", c.addr)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	e, err := open(c, slog.Default())
	if err != nil {
		return err
	}
	fmt.Printf("listening on http://%s in mode %s, on %v (%s)\n", listener.Addr(), c.mode, e.dev, e.dev.Info().Name)
	return e.serve(ctx, listener)
}

func open(c config, logger *slog.Logger) (*engine, error) {
	if c.mode == modeSync {
		c.backend = "naive" // no loop, so that this mode pays for no thread that it does not use
	}
	r, err := reactor.New(reactor.Options{Backend: c.backend, Logger: logger})
	if err != nil {
		return nil, err
	}
	var e *engine
	dev, err := openDevice(r, c)
	if err == nil && c.mode == modeReactor && r.Backend() == "naive" {
		err = fmt.Errorf("%w: -mode reactor needs -backend io-uring or epoll", gpuring.ErrNoLoop)
	}
	if err == nil {
		e, err = newEngine(dev, c)
	}
	if err != nil {
		return nil, errors.Join(err, bounded(farewell, r.Close))
	}
	return e, nil
}

func openDevice(r *reactor.Reactor, c config) (*gpu.Device, error) {
	options := gpu.Options{StallAfter: c.stallAfter, StuckAfter: c.stallAfter, StallLimit: c.stallLimit}
	onGPU := c.device == "cuda"
	if c.device == "auto" {
		// A GPU that is there but fails must not pass for none.
		_, err := cuda.Count()
		onGPU = !errors.Is(err, gpuring.ErrNoDriver) && !errors.Is(err, gpuring.ErrNoDevice)
	}
	if onGPU {
		return cuda.OpenWith(r, c.ordinal, options)
	}
	return sim.OpenWith(r, c.ordinal, options)
}

// serve answers requests until ctx ends, and then closes the listener and the
// reactor. It goes on after a fault, so that /healthz and /metrics can tell of
// it, and returns that fault in the end.
func (e *engine) serve(ctx context.Context, listener net.Listener) error {
	server := &http.Server{Handler: e.routes(), ReadTimeout: 10 * time.Second, WriteTimeout: e.writeTimeout, IdleTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	// Running requests get the grace period. Closing the reactor then gives those
	// that are left their error, which they need a moment to send. Pinned
	// memory is left to the end of the process, since a free can wait for the GPU.
	_ = bounded(e.grace, server.Shutdown)
	err = errors.Join(err, e.dev.Err())
	err = errors.Join(err, bounded(farewell, e.dev.Reactor().Close))
	if bounded(farewell, server.Shutdown) != nil {
		_ = server.Close()
	}
	return err
}

func bounded(d time.Duration, fn func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return fn(ctx)
}
