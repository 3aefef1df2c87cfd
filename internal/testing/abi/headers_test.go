//go:build abi

package abi

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/driver/native"
)

var includeDirs = map[native.Vendor]string{
	native.CUDA: "cuda13/targets/x86_64-linux/include",
	native.HIP:  "hip5/usr/include",
}

// fetched is the path of something that run.sh put in build/abi.
func fetched(t *testing.T, name string) string {
	t.Helper()
	path, err := filepath.Abs(filepath.Join("../../../build/abi", name))
	require.NoError(t, err)
	_, err = os.Stat(path)
	require.NoError(t, err, "run these tests with `make abi`")
	return path
}

func ourTable(t *testing.T) string {
	t.Helper()
	text, err := os.ReadFile("../../driver/native/symbols.h")
	require.NoError(t, err)
	return string(text)
}

type row struct {
	ok         bool
	kind, name string
}

// compare runs testdata/check.c on a table. If that does not compile, it returns
// the compiler's complaint.
func compare(t *testing.T, v native.Vendor, table string) (rows []row, complaint string) {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "symbols.h"), []byte(table), 0o600))
	program := filepath.Join(dir, "check")
	args := []string{"-std=gnu11", "-I", dir, "-isystem", fetched(t, includeDirs[v]), "-o", program, "testdata/check.c"}
	if v == native.HIP {
		args = append(args, "-DCHECK_HIP")
	}
	if out, err := exec.Command("gcc", args...).CombinedOutput(); err != nil {
		return nil, err.Error() + "\n" + string(out)
	}
	out, err := exec.Command(program).Output()
	require.NoError(t, err)
	for line := range strings.Lines(string(out)) {
		fields := strings.Fields(line)
		require.Len(t, fields, 3)
		rows = append(rows, row{fields[0] == "ok", fields[1], fields[2]})
	}
	return rows, ""
}

func ourRows(t *testing.T, v native.Vendor) []row {
	t.Helper()
	rows, complaint := compare(t, v, ourTable(t))
	require.Empty(t, complaint)
	return rows
}

func wrongNames(rows []row) (names []string) {
	for _, r := range rows {
		if !r.ok {
			names = append(names, r.name)
		}
	}
	return names
}

func TestEveryDeclarationMatchesTheHeader(t *testing.T) {
	for v := range includeDirs {
		t.Run(v.String(), func(t *testing.T) {
			rows := ourRows(t, v)
			assert.Empty(t, wrongNames(rows))

			declared := regexp.MustCompile(`(?m)^\s+(BOTH|`+strings.ToUpper(v.String())+`)\(`).FindAllString(ourTable(t), -1)
			require.NotEmpty(t, declared)
			assert.Len(t, rows, len(declared), "symbols.h has a table that check.c does not expand")
			t.Logf("%d declarations", len(rows))
		})
	}
}

func TestAWrongDeclarationIsCaught(t *testing.T) {
	cases := []struct {
		name     string
		vendor   native.Vendor
		from, to string
		culprit  string
	}{
		{"swapped handles", native.CUDA, "hipEventRecord, gn_status, (gn_event, gn_stream)", "hipEventRecord, gn_status, (gn_stream, gn_event)", "cuEventRecord"},
		{"missing parameter", native.HIP, "(gn_stream, gn_addr, uint64_t, unsigned)", "(gn_stream, gn_addr, uint64_t)", "hipStreamWriteValue64"},
		{"narrow parameter", native.CUDA, "(gn_stream, gn_addr, uint64_t, unsigned)", "(gn_stream, gn_addr, uint32_t, unsigned)", "cuStreamWriteValue64_v2"},
		{"wrong result", native.HIP, "hipGetErrorName, const char *", "hipGetErrorName, gn_status", "hipGetErrorName"},
		{"wrong callback", native.HIP, "void (*)(gn_stream, gn_status, void *)", "void (*)(void *)", "hipStreamAddCallback"},
		{"old version of a symbol", native.CUDA, "cuMemAlloc_v2", "cuMemAlloc", "cuMemAlloc"},
		{"newer version of a symbol", native.CUDA, "cuStreamGetCtx,", "cuStreamGetCtx_v2,", "cuStreamGetCtx_v2"},
		{"misspelt symbol", native.HIP, "hipEventQuery", "hipEventQuerry", "hipEventQuerry"},
		{"wrong constant", native.CUDA, "GN_ATTRIBUTE_WORDS, 122", "GN_ATTRIBUTE_WORDS, 93", "GN_ATTRIBUTE_WORDS"},
		{"wrong status", native.HIP, "GN_ILLEGAL_ADDRESS, 700", "GN_ILLEGAL_ADDRESS, 701", "GN_ILLEGAL_ADDRESS"},
		{"narrow handle", native.HIP, "gn_stream, uintptr_t", "gn_stream, int", "gn_stream"},
		{"handle in a float register", native.CUDA, "gn_addr, uint64_t", "gn_addr, double", "gn_addr"},
	}
	table := ourTable(t)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			require.Contains(t, table, c.from)
			rows, complaint := compare(t, c.vendor, strings.Replace(table, c.from, c.to, 1))
			if complaint != "" {
				assert.Regexp(t, c.culprit+`\W+undeclared`, complaint)
			} else {
				assert.Equal(t, []string{c.culprit}, wrongNames(rows))
			}
		})
	}
}
