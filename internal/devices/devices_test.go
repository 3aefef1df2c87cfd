package devices_test

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/gpu"
	"github.com/gpuring/gpuring/internal/devices"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/rig"
	"github.com/gpuring/gpuring/internal/testing/standin"
	"github.com/gpuring/gpuring/reactor"
)

var libraryEnv = map[rig.Kind]string{rig.CUDAStandIn: "GPURING_CUDA_LIBRARY", rig.HIPStandIn: "GPURING_HIP_LIBRARY"}

func withoutLibraries(t *testing.T) {
	for _, name := range libraryEnv {
		t.Setenv(name, filepath.Join(t.TempDir(), "absent.so"))
	}
}

func install(t *testing.T, kind rig.Kind) *standin.Controller {
	if !slices.Contains(rig.Kinds(), kind) {
		t.Skip("needs the stand-ins")
	}
	library, err := standin.Build(kind.Vendor())
	require.NoError(t, err)
	t.Setenv(libraryEnv[kind], library)
	control, err := standin.Control(library)
	require.NoError(t, err)
	return control
}

func TestNamesAreReadAsTyped(t *testing.T) {
	withoutLibraries(t)
	for name, want := range map[string]string{
		"cuda": "cuda", " CUDA\r\n": "cuda", `"hip"`: "hip", "\ufeffSim": "sim", "ｃｕｄａ": "cuda", "": "sim", " Auto ": "sim",
	} {
		got, err := devices.Resolve(name)
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)
	}
	for _, name := range []string{"rocm", "cuda:0", "cuda,hip"} {
		_, err := devices.Open(nil, name, 0, gpu.Options{})
		require.ErrorIs(t, err, gpuring.ErrInvalid)
		require.ErrorContains(t, err, name)
	}
}

func TestAutoOpensTheFirstDriverThatHasADevice(t *testing.T) {
	withoutLibraries(t)
	r := rig.New(t, rig.Sim, rig.Config{}).Reactor
	opens := func(want string) {
		dev, err := devices.Open(r, "auto", 1, gpu.Options{})
		require.NoError(t, err)
		require.Equal(t, want, dev.String())
	}
	opens("sim:1")
	_, err := devices.Open(r, "cuda", 0, gpu.Options{})
	require.ErrorIs(t, err, gpuring.ErrNoDriver, "a name has no fallback")
	install(t, rig.HIPStandIn)
	opens("hip:1")
	cuda := install(t, rig.CUDAStandIn)
	const noDevice = 100
	cuda.FailNext("cuInit", noDevice)
	opens("hip:1")
	opens("cuda:1")
}

func TestAutoPrefersTheVendorThatTheProgramHasLoaded(t *testing.T) {
	for _, loaded := range []native.Vendor{native.CUDA, native.HIP} {
		for kind, name := range libraryEnv {
			install(t, kind)
			if kind.Vendor() != loaded {
				library, err := standin.Build(kind.Vendor())
				require.NoError(t, err)
				t.Setenv(name, library)
			}
		}
		name, err := devices.Resolve("auto")
		require.NoError(t, err)
		require.Equal(t, loaded.String(), name)
	}
}

func TestRefusedOpenHoldsNoContext(t *testing.T) {
	control := install(t, rig.CUDAStandIn)
	virtual, err := reactor.NewVirtual(reactor.Options{})
	require.NoError(t, err)
	r := rig.New(t, rig.Sim, rig.Config{}).Reactor
	refused := func(want gpuring.Code, r *reactor.Reactor, o gpu.Options) {
		dev, err := devices.Open(r, "cuda", 0, o)
		require.Nil(t, dev)
		require.ErrorIs(t, err, want)
		require.Zero(t, control.Live())
	}
	refused(gpuring.ErrInvalid, virtual, gpu.Options{})
	refused(gpuring.ErrInvalid, nil, gpu.Options{})
	refused(gpuring.ErrInvalid, r, gpu.Options{MaxMarks: 257})
	require.NoError(t, r.Close(rig.Context(t)))
	refused(gpuring.ErrClosed, r, gpu.Options{})
}
