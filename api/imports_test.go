// Package api holds the checks of the module as a whole, and their baselines.
package api

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/gpuring/gpuring"

// layers lists the folders from the bottom up. A package may import its own
// layer and those below it.
var layers = [][]string{
	{".", "internal/bridge", "internal/errs", "internal/sys", "internal/typed"},
	{"ring"},
	{"timerwheel"},
	{"plan", "internal/predict", "internal/workload"},
	{"reactor", "internal/loop", "internal/sys/gstate"},
	{"fill"},
	{"internal/driver"},
	{"internal/wait"},
	{"gpu"},
	{"gpu/dispatch", "gpu/readback", "gpu/registry"},
	{"gpu/cuda", "gpu/hip", "gpu/sim", "internal/devices", "internal/driver/kernels", "internal/driver/native", "internal/driver/simdriver"},
	{"bench", "capi", "cmd", "examples", "internal/launch", "metrics", "preload", "python"},
	{"api", "internal/testing"}, // so nothing that ships can import a test's tools
}

// layerOf returns the layer of the nearest listed folder, or -1.
func layerOf(folder string) int {
	for {
		if i := slices.IndexFunc(layers, func(l []string) bool { return slices.Contains(l, folder) }); i >= 0 {
			return i
		}
		parent := strings.LastIndex(folder, "/")
		if parent < 0 {
			return -1
		}
		folder = folder[:parent]
	}
}

func folderOf(path string) (folder string, ours bool) {
	if path == module {
		return ".", true
	}
	return strings.CutPrefix(path, module+"/")
}

// objection returns why the package in folder may not import path, or "".
func objection(folder, path string) string {
	under := func(roots ...string) bool {
		return slices.ContainsFunc(roots, func(root string) bool { return folder == root || strings.HasPrefix(folder, root+"/") })
	}
	imported, ours := folderOf(path)
	host, _, _ := strings.Cut(path, "/")
	switch {
	case ours && layerOf(imported) > layerOf(folder):
		return "imports point down the layers"
	case imported == "internal/sys/gstate" && !under("fill", "internal/loop"):
		return "only what runs coroutines or callbacks may read the runtime's internals"
	case path == "C" && !under("capi", "internal/driver/native", "internal/launch/nvidia", "internal/launch/process", "internal/testing/standin"):
		return "only the drivers, the C library and the launcher's fork and driver calls use cgo"
	case ours || !strings.Contains(host, ".") || strings.HasPrefix(path, "golang.org/x/sys/"):
		return ""
	case strings.HasPrefix(path, "github.com/prometheus/") && under("metrics", "examples/server", "internal/launch/report"):
		return ""
	case path == "github.com/go-analyze/charts" && under("bench/internal/chart"),
		path == "github.com/ianlancetaylor/demangle" && under("internal/launch/shared"):
		return ""
	case strings.HasPrefix(path, "github.com/stretchr/testify") && under("internal/testing/rig", "internal/testing/nouring/nouringtest"):
		return ""
	}
	return "it is no dependency of this package"
}

func TestImportsPointDown(t *testing.T) {
	out, err := exec.Command("go", "list", "-e", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"/...").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), module+"/reactor ")
	for line := range strings.Lines(string(out)) {
		paths := strings.Fields(line)
		folder, _ := folderOf(paths[0])
		assert.GreaterOrEqual(t, layerOf(folder), 0, "%s is in no layer", folder)
		for _, path := range paths[1:] {
			assert.Empty(t, objection(folder, path), "%s imports %s", folder, path)
		}
	}
}

func TestWrongImportsAreObjectedTo(t *testing.T) {
	for folder, path := range map[string]string{
		"fill":            module + "/gpu",
		"internal/wait":   module + "/gpu",
		"internal/driver": module + "/internal/wait",
		"gpu":             module + "/gpu/sim",
		"gpu/readback":    module + "/gpu/cuda",
		"gpu/dispatch":    module + "/internal/sys/gstate",
		"reactor":         "C",
		"bench":           module + "/internal/testing/standin",
		"gpu/registry":    "github.com/prometheus/client_golang/prometheus",
	} {
		assert.NotEmpty(t, objection(folder, path), "%s imports %s", folder, path)
	}
}
