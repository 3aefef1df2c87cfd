package hwpark

import (
	"debug/elf"
	"debug/gosym"
	"fmt"
	"math"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/sys"
	"github.com/gpuring/gpuring/internal/testing/allocs"
)

// eachKind runs a test with this processor's park, and with the fallback.
func eachKind(t *testing.T, test func(*testing.T)) {
	defer func(found string) { kind = found }(kind)
	for kind = range map[string]bool{Kind(): true, spin: true} {
		t.Run(kind, test)
	}
}

func TestWaitEndsAtAStore(t *testing.T) {
	eachKind(t, func(t *testing.T) {
		word := new(uint64)
		for seen := uint64(0); seen < 5<<32; seen += 1 << 32 { // only the upper half changes
			go atomic.AddUint64(word, 1<<32)
			Wait(word, seen, math.MaxInt64)
			require.NotEqual(t, seen, atomic.LoadUint64(word))
		}
	})
}

func TestWaitEndsAtItsLimit(t *testing.T) {
	eachKind(t, func(t *testing.T) {
		word := new(uint64)
		for _, ns := range []int64{math.MinInt64, 0, 1, 20_000, 500_000} {
			start := sys.Now()
			Wait(word, 0, ns)
			require.GreaterOrEqual(t, sys.Now()-start, ns)
		}
		require.Zero(t, allocs.Warm(5, func() { Wait(word, 0, 200_000) }))
	})
}

// disassemble returns a function of this package as GNU objdump reads it, with
// a semicolon after each instruction. Go's own tool does not know all of them.
func disassemble(t *testing.T, function string) string {
	tool := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-linux-gnu-objdump"
	if _, err := exec.LookPath(tool); err != nil {
		t.Skip(err)
	}
	self, err := os.Executable()
	require.NoError(t, err)
	file, err := elf.Open(self)
	require.NoError(t, err)
	defer func() { require.NoError(t, file.Close()) }()

	// A test's binary has no symbols, only the runtime's table.
	section := file.Section(".gopclntab")
	if section == nil {
		t.Skip("the binary has no table of functions")
	}
	lines, err := section.Data()
	require.NoError(t, err)
	table, err := gosym.NewTable(nil, gosym.NewLineTable(lines, file.Section(".text").Addr))
	require.NoError(t, err)
	const path = "github.com/gpuring/gpuring/internal/sys/hwpark."
	found, anchor := table.LookupFunc(path+function), table.LookupFunc(path+"disassemble")
	require.NotNil(t, found)
	// An external linker puts C code at the start of the section.
	pc, _, _, _ := runtime.Caller(0)
	shift := uint64(runtime.FuncForPC(pc).Entry()) - anchor.Entry
	if file.Type != elf.ET_EXEC {
		t.Skip("the binary is position-independent")
	}

	out, err := exec.Command(tool, "-d", "--no-show-raw-insn",
		fmt.Sprint("--start-address=", found.Entry+shift), fmt.Sprint("--stop-address=", found.End+shift), self).Output()
	require.NoError(t, err)
	var text strings.Builder
	for _, line := range regexp.MustCompile(`(?m)^ *[0-9a-f]+:\t(.*)$`).FindAllStringSubmatch(string(out), -1) {
		text.WriteString(strings.Join(strings.Fields(line[1]), " ") + ";")
	}
	return text.String()
}
