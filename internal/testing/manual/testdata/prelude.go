// Package prelude has what the manual's Go fragments use and do not declare.
package prelude

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/fill"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/cuda"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/gpu/readback"
	"github.com/gpuring/gpuring/gpu/registry"
	"github.com/gpuring/gpuring/gpu/sim"
	"github.com/gpuring/gpuring/metrics"
	"github.com/gpuring/gpuring/plan"
	"github.com/gpuring/gpuring/reactor"
)

var _ = []any{
	errors.Is, fmt.Sprint, log.Print, http.Handle, time.Now, prometheus.Register, promhttp.Handler,
	gpuring.CodeOf, cuda.Open, dispatch.New, readback.Landed, registry.Add, sim.Open, metrics.Device,
}

var (
	r                                        *reactor.Reactor
	requests                                 *reactor.Word
	t                                        *fill.Task
	p                                        plan.Plan
	dev, spare                               *gpu.Device
	s, copies, compute                       *gpu.Stream
	streams                                  map[*gpu.Device]*gpu.Stream
	m                                        gpu.Mark
	kernel                                   *gpu.Kernel
	shape                                    gpu.Shape
	input, output, staged, tokens, workspace gpu.Buffer
)

// The reader's own.
var (
	ctx                      context.Context
	err                      error
	fn                       func(error)
	rawEvent                 uintptr
	fd, rows                 int
	i, seen, value           uint32
	n                        uint64
	slots, values            []uint32
	buf, batch               []byte
	queue                    [][]byte
	batches                  chan []byte
	perItem                  time.Duration
	detokenize, handle, send func([]byte)
	pool                     interface{ Put([]byte) }
	request                  interface{ Test() (bool, error) }
	comm                     interface {
		AsyncError() error
		Abort()
	}
)
