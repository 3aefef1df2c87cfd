package cuda_test

import (
	"testing"

	"github.com/gpuring/gpuring/gpu/cuda"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestOpen(t *testing.T) {
	rig.Opener{Open: cuda.Open, OpenWith: cuda.OpenWith, Count: cuda.Count}.Test(t, native.CUDA)
}
