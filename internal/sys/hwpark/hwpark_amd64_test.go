package hwpark

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEncodings(t *testing.T) {
	require.Regexp(t, `umonitor %rdi;cmp \(%rdi\),%rsi;jne .*;rdtsc;.*;mov \$0x1,%ecx;umwait %ecx;ret`, disassemble(t, "parkUMWAIT"))
	require.Regexp(t, `xor %ecx,%ecx;xor %edx,%edx;monitorx[^;]*;cmp \(%rax\),%rsi;jne .*,%rbx;mov \$0xf0,%eax;mov \$0x2,%ecx;mwaitx[^;]*;ret`,
		disassemble(t, "parkMWAITX"))
}

func TestProbeTrustsOnlyLeavesThatExist(t *testing.T) {
	const extended = 0x80000000
	type leaves map[uint32][2]uint32
	for _, c := range []struct {
		want   string
		leaves leaves
	}{
		{umwait, leaves{0: {7}, 7: {1: 1 << 5}}},
		{mwaitx, leaves{extended: {extended + 1}, extended + 1: {1: 1 << 29}}},
		{spin, leaves{0: {6}, 7: {1: 1 << 5}, extended: {extended}, extended + 1: {1: 1 << 29}}},
		{spin, leaves{0: {7}, 7: {1: ^uint32(1 << 5)}, extended: {extended + 1}, extended + 1: {1: ^uint32(1 << 29)}}},
	} {
		require.Equal(t, c.want, choose(func(leaf uint32) (eax, ecx uint32) { return c.leaves[leaf][0], c.leaves[leaf][1] }))
	}
}

func TestProbeAgreesWithTheKernel(t *testing.T) {
	info, err := os.ReadFile("/proc/cpuinfo")
	require.NoError(t, err)
	flags, want := strings.Fields(string(info)), spin
	if slices.Contains(flags, "waitpkg") {
		want = umwait
	} else if slices.Contains(flags, "mwaitx") {
		want = mwaitx
	}
	require.Equal(t, want, Kind())
	_, ecx := cpuid(1)
	require.Equal(t, slices.Contains(flags, "sse4_2"), ecx>>20&1 != 0)
}
