package kernels

import (
	"bytes"
	"context"
	_ "embed"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
)

const (
	hipImageEnv    = "GPURING_HIP_KERNELS"
	compileTimeout = 3 * time.Minute
)

// AMD has no portable form like PTX, so the source is built for the card at hand.
//
//go:embed kernels.hip
var hipSource []byte

func hipImage() ([]byte, error) {
	path := strings.TrimSpace(os.Getenv(hipImageEnv))
	if path == "" {
		return compileHIP()
	}
	return readImage(path, hipImageEnv)
}

func readImage(path, origin string) ([]byte, error) {
	image, err := os.ReadFile(path)
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "HIP kernels from %s: %w", origin, err)
	}
	if len(image) == 0 {
		return nil, errs.New(gpuring.ErrIO, "HIP kernels from %s: %s is empty", origin, path)
	}
	return image, nil
}

func compileHIP() ([]byte, error) {
	hipcc, err := exec.LookPath("hipcc")
	if err != nil {
		return nil, errs.New(gpuring.ErrUnsupported,
			"the HIP test kernels need hipcc on PATH, or %s set to a code object built from kernels.hip: %w", hipImageEnv, err)
	}
	dir, err := os.MkdirTemp("", "gpuring-kernels-")
	if err != nil {
		return nil, errs.New(gpuring.ErrIO, "compiling the HIP kernels: %w", err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	source, object := filepath.Join(dir, "kernels.hip"), filepath.Join(dir, "kernels.co")
	if err := os.WriteFile(source, hipSource, 0o600); err != nil {
		return nil, errs.New(gpuring.ErrIO, "compiling the HIP kernels: %w", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), compileTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, hipcc, "--genco", "-O2", "-o", object, source)
	cmd.WaitDelay = time.Second // hipcc's children may outlive it and hold the pipe
	if out, err := cmd.CombinedOutput(); err != nil {
		return nil, errs.New(gpuring.ErrUnsupported, "%s --genco: %w: %s", hipcc, err, bytes.TrimSpace(out))
	}
	return readImage(object, "hipcc")
}
