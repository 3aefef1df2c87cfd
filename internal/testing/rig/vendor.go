package rig

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/reactor"
)

func libraryEnv(v native.Vendor) string { return "GPURING_" + strings.ToUpper(v.String()) + "_LIBRARY" }

// Opener is the API that packages cuda and hip share.
type Opener struct {
	Open     func(*reactor.Reactor, int) (*gpu.Device, error)
	OpenWith func(*reactor.Reactor, int, gpu.Options) (*gpu.Device, error)
	Count    func() (int, error)
}

// Test tests a vendor's package without its library, and over its stand-in.
func (o Opener) Test(t *testing.T, v native.Vendor) {
	r, env := New(t, Sim, Config{}).Reactor, libraryEnv(v)

	t.Run("no library", func(t *testing.T) {
		cause := filepath.Join(t.TempDir(), "absent.so")
		t.Setenv(env, cause)
		if !cgo {
			cause = "CGO_ENABLED=1"
		}
		dev, openErr := o.Open(r, 0)
		require.Nil(t, dev)
		_, countErr := o.Count()
		for _, err := range []error{openErr, countErr} {
			require.ErrorIs(t, err, gpuring.ErrNoDriver)
			require.ErrorContains(t, err, cause)
		}
	})

	t.Run("stand-in", func(t *testing.T) {
		if !cgo {
			t.Skip("needs cgo")
		}
		library, err := standin.Build(v)
		require.NoError(t, err)
		t.Setenv(env, library)
		count, err := o.Count()
		require.NoError(t, err)
		require.Equal(t, 2, count)
		for _, ordinal := range []int{-1, count} {
			_, err = o.Open(r, ordinal)
			require.ErrorIs(t, err, gpuring.ErrNoDevice)
		}
		_, err = o.OpenWith(r, 0, gpu.Options{StallAfter: -1})
		require.ErrorIs(t, err, gpuring.ErrInvalid)

		dev, err := o.Open(r, 1)
		require.NoError(t, err)
		require.Equal(t, v.String()+":1", dev.String())
		s, err := dev.NewStream()
		require.NoError(t, err)
		require.NoError(t, s.Sync(Context(t)))
	})
}
