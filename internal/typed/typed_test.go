package typed

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWord(t *testing.T) {
	for want, texts := range map[string][]string{
		"iouring": {
			"io-uring", "IO_URING", " io uring\r\n", `"io-uring"`, "“io–uring”", "io\u2011uring", "\ufeffio\u200b-\u00a0uring",
			"ｉｏ－ｕｒｉｎｇ", "ＩＯ＿ＵＲＩＮＧ", "İO-URİNG", "io\xffuring",
		},
		"steady500us": {"steady-500us", "Steady 500µs", "steady-500μs", "steady-５００us", "STEADY-500\u039cS"},
		"":            {"", " \t\n", "''"},
		"épöll":       {"ÉPÖLL"}, // other letters stay, so that an unknown name is not taken for a known one
	} {
		for _, text := range texts {
			require.Equal(t, want, Word(text), "%q", text)
		}
	}
}

func TestAWordIsItsOwnWord(t *testing.T) {
	for r := range rune(0x20000) {
		if word := Word(string(r)); Word(word) != word {
			t.Errorf("%U gives %q, which gives %q", r, word, Word(word))
		}
	}
}

func TestCleanAndPlain(t *testing.T) {
	const text = "\ufeff “Ｐark‐µs\u00a0＝\t‘−５’、\u200b”\r\n"
	require.Equal(t, " \"Park-us =\t'-5',\"\r\n", Clean(text))
	require.Equal(t, "Park-us =\t'-5',", Plain(text))
}

func TestDuration(t *testing.T) {
	for _, text := range []string{"1.5s", "1.5 S", "“１．５ seconds”", "1500000µs", "\ufeff1500\u00a0ms\r\n"} {
		d, ok := Duration(text)
		require.True(t, ok, "%q", text)
		require.Equal(t, 1500*time.Millisecond, d, "%q", text)
	}
	for _, text := range []string{"", "15", "1,5s", "1，5s", "1、5s", "-1s", "−1s", "–1s", "soon"} {
		_, ok := Duration(text)
		require.False(t, ok, "%q", text)
	}
}
