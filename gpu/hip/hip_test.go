package hip_test

import (
	"testing"

	"github.com/gpuring/gpuring/gpu/hip"
	"github.com/gpuring/gpuring/internal/driver/native"
	"github.com/gpuring/gpuring/internal/testing/rig"
)

func TestOpen(t *testing.T) {
	rig.Opener{Open: hip.Open, OpenWith: hip.OpenWith, Count: hip.Count}.Test(t, native.HIP)
}
