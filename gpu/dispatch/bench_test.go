package dispatch_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/gpu/dispatch"
	"github.com/gpuring/gpuring/internal/bridge"
	"github.com/gpuring/gpuring/internal/driver"
	"github.com/gpuring/gpuring/internal/driver/kernels"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

var core = bridge.Into((*gpu.Device)(nil))

// BenchmarkOverhead times an upload, a scratch fill, some launches and an event
// record: made straight on the driver, made through gpu.Stream, and dispatched.
// The three take turns on one stream, which is drained off the clock, and each
// figure is a median.
func BenchmarkOverhead(b *testing.B) {
	for _, kind := range rig.Kinds() {
		for _, launches := range []int{1, 4, 16} {
			b.Run(fmt.Sprintf("%s/launches=%d", kind, launches), func(b *testing.B) { overhead(b, kind, launches) })
		}
	}
}

func overhead(b *testing.B, kind rig.Kind, launches int) {
	x := newBench(b, kind, rig.Config{}, dispatch.Options{})
	staged, in, scratch := x.slice(x.staged, 0, 64), x.slice(x.in, 0, 64), x.slice(x.scratch, 0, 64)
	sub := x.busy(make([]time.Duration, launches)...)
	sub.Uploads = []dispatch.Upload{{From: staged, To: in, ElemSize: 4}}
	sub.Scratch, sub.FillScratch = []gpu.Buffer{scratch}, true

	busy, drv, handle := x.Kernel(kernels.Busy), core.Driver(x.Device), driver.Stream(x.s.Handle())
	event, _, err := core.NewEvent(x.Device, driver.PlainEvent)
	require.NoError(b, err)
	launch := &driver.Launch{Function: core.Function(busy), Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{1, 1, 1}, NumArgs: 3}

	ways := [...]func() error{
		func() error {
			err := cmp.Or(drv.Copy(handle, in.Addr(), staged.Addr(), in.Len()), drv.Fill(handle, scratch.Addr(), 0, scratch.Len()))
			for i := 0; i < launches && err == nil; i++ {
				err = drv.Launch(handle, launch)
			}
			return cmp.Or(err, drv.Record(handle, event, 0, 0))
		},
		func() error {
			err := cmp.Or(x.s.Copy(in, staged), x.s.Fill(scratch, 0))
			for i := 0; i < launches && err == nil; i++ {
				err = x.s.Launch(busy, gpu.Shape{}, 0, 0, 0)
			}
			_, marked := x.s.Mark()
			return cmp.Or(err, marked)
		},
		func() error {
			_, err := x.Submit(sub)
			return err
		},
	}
	var samples [len(ways)][]time.Duration
	for round := 0; b.Loop(); round++ {
		for turn := range ways {
			way := (round + turn) % len(ways)
			began := time.Now()
			err := ways[way]()
			samples[way] = append(samples[way], time.Since(began))
			if err = cmp.Or(err, drv.SyncStream(handle), x.s.Sync(b.Context())); err != nil {
				b.Fatal(err)
			}
		}
	}
	median := func(way int) float64 {
		slices.Sort(samples[way])
		return float64(samples[way][len(samples[way])/2])
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(0), "driver-ns")
	b.ReportMetric(median(2)-median(0), "added-ns")
	b.ReportMetric(median(2)/median(0), "x-driver")
	b.ReportMetric(median(2)/median(1), "x-stream")
}
