package bench

import (
	"bytes"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The file was written by a release, and must never be changed.
func TestSavedRowsOfVersion1OpenWhole(t *testing.T) {
	const path = "testdata/rows-v1.jsonl"
	saved, err := os.ReadFile(path)
	require.NoError(t, err)
	var out bytes.Buffer
	require.NoError(t, Main([]string{"-from", path, "-json"}, &out, io.Discard))
	want, got := slices.Collect(strings.Lines(string(saved))), slices.Collect(strings.Lines(out.String()))
	require.Len(t, got, len(want))
	for i := range want {
		require.JSONEq(t, want[i], got[i])
	}
}
