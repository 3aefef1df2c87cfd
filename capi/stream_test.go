//go:build cgo

package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/testing/allocs"
)

func openStream(t testing.TB) *stream {
	t.Helper()
	handle, err := open(settings{driver: " SIM ", quiet: true})
	require.NoError(t, err)
	d, err := find[*device](handle)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.close()) })
	handle, err = d.keep(d.NewStream())
	require.NoError(t, err)
	s, err := find[*stream](handle)
	require.NoError(t, err)
	return s
}

func TestSyncAllocatesNothing(t *testing.T) {
	s := openStream(t)
	point, err := s.owner.point("decode", "")
	require.NoError(t, err)
	for _, out := range []*mark{nil, new(mark)} {
		for _, timeout := range []time.Duration{-1, time.Hour} {
			require.Zero(t, allocs.Warm(200, func() {
				if failed := s.sync(point, 1000, timeout, false, out); failed != nil {
					err = failed
				}
			}))
		}
	}
	require.NoError(t, err)
}

func TestExpectedLengthGoesToTheNextMarkAlone(t *testing.T) {
	s := openStream(t)
	require.NoError(t, s.setExpected(time.Second))
	for _, want := range []time.Duration{time.Second, 0} {
		h, err := s.takeHints(0, 7)
		require.NoError(t, err)
		require.Equal(t, []gpu.MarkOption{gpu.Rows(7), gpu.Expect(want)}, h.options())
	}
}

func TestPanicBecomesACode(t *testing.T) {
	require.EqualValues(t, gpuring.ErrPanic, guard(func() error { panic("out of range") }))
}
