package hwpark

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEncodings(t *testing.T) {
	require.Regexp(t, `sevl;wfe;ldxr x2, \[x0\];cmp x2, x1;b\.ne [^;]*;wfe;clrex;ret`, disassemble(t, "parkWFE"))
}

// An emulator announces no event stream, so Wait alone would not get here.
func TestParkDeclinesWhatTheEventStreamCannotBound(t *testing.T) {
	word := new(uint64)
	require.False(t, park(word, 0, eventPeriodNs-1))
	require.True(t, park(word, 0, eventPeriodNs))
	require.True(t, park(word, 1, eventPeriodNs))
}
