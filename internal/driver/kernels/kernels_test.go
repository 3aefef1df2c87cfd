package kernels

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
)

func TestMixGivesSplitmix64sFirstOutputs(t *testing.T) {
	var state uint64
	for _, want := range []uint64{0xe220a8397b1dcdaf, 0x6e789e6aa1b965f4, 0x06c45d188009454f} {
		state += 0x9e3779b97f4a7c15
		assert.Equal(t, want, Mix(state))
	}
}

// signatures maps each kernel in source to its parameters' names.
func signatures(source, pattern string) map[string][]string {
	found := map[string][]string{}
	for _, m := range regexp.MustCompile(pattern+`(\w+)\(([^)]*)\)`).FindAllStringSubmatch(source, -1) {
		for param := range strings.SplitSeq(m[2], ",") {
			name := param[strings.LastIndexAny(param, " *")+1:]
			found[m[1]] = append(found[m[1]], strings.TrimPrefix(name, "p_"))
		}
	}
	return found
}

func TestBothSourcesDefineTheSameKernels(t *testing.T) {
	cuda := signatures(ptx, `\.entry `)
	assert.Equal(t, cuda, signatures(string(hipSource), `__global__ void `))
	assert.Len(t, cuda, len(Names))
	for _, name := range Names {
		assert.Contains(t, cuda, name)
	}
}

func TestAnUnknownDriverIsNamed(t *testing.T) {
	_, err := Image("metal")
	require.ErrorIs(t, err, gpuring.ErrInvalid)
	assert.ErrorContains(t, err, `"metal"`)
}

func TestTheHIPImageComesFromTheEnvironment(t *testing.T) {
	path := filepath.Join(t.TempDir(), "kernels.co")
	t.Setenv(hipImageEnv, " "+path+"\n")
	_, err := Image("hip")
	require.ErrorIs(t, err, os.ErrNotExist)
	assert.ErrorContains(t, err, hipImageEnv)

	require.NoError(t, os.WriteFile(path, nil, 0o600))
	_, err = Image("hip")
	require.ErrorIs(t, err, gpuring.ErrIO)

	require.NoError(t, os.WriteFile(path, []byte("object"), 0o600))
	image, err := Image("hip")
	require.NoError(t, err)
	assert.Equal(t, "object", string(image))
}

func TestTheHIPImageIsOtherwiseCompiled(t *testing.T) {
	dir := t.TempDir()
	t.Setenv(hipImageEnv, "")
	t.Setenv("PATH", dir)
	_, err := Image("hip")
	require.ErrorIs(t, err, gpuring.ErrUnsupported)
	assert.ErrorContains(t, err, hipImageEnv)

	hipcc := func(script string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "hipcc"), []byte("#!/bin/sh\n"+script), 0o700))
	}
	hipcc("echo no such target >&2; exit 1")
	_, err = Image("hip")
	require.ErrorIs(t, err, gpuring.ErrUnsupported)
	assert.ErrorContains(t, err, "no such target")

	hipcc(`[ "$1 $3" = "--genco -o" ] && /bin/cp "$5" "$4"`)
	image, err := Image("hip")
	require.NoError(t, err)
	assert.Equal(t, hipSource, image)
}
