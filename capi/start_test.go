//go:build cgo

package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
)

// The real table is tried by the cases of testdata/host.c.
func TestTheRuntimeStartsOnlyWithAKnownSignalTable(t *testing.T) {
	dir := t.TempDir()
	const exports = "#include <stddef.h>\ntypedef struct { const char *p; ptrdiff_t n; } _GoString_;\nvoid grStart(void);\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "_cgo_export.h"), []byte(exports), 0o600))
	start := func(table string) string {
		host := filepath.Join(dir, "host")
		run(t, time.Minute, nil, cmp.Or(os.Getenv("CC"), "cc"), "-Wall", "-Wextra", "-Werror", "-I.", "-I"+dir, "-D"+table,
			"start.c", "testdata/start.c", "-pthread", "-o", host)
		return run(t, time.Minute, nil, host)
	}
	require.Equal(t, "started with flags 0\ncode 0\ncode 0\n", start("KNOWN"))
	for _, table := range []string{"NAME_FIRST", "WIDER", "OTHER_FLAGS", `TABLE="runtime.renamed"`} {
		said := start(table)
		require.NotContains(t, said, "started", table)
		require.Equal(t, 2, strings.Count(said, fmt.Sprintf("Go 1.26 or 1.27\ncode %d\n", gpuring.ErrUnsupported)), said)
	}
}
