package typed

import (
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func flags() (f *flag.FlagSet, said *strings.Builder) {
	f, said = flag.NewFlagSet("test", flag.ContinueOnError), new(strings.Builder)
	f.SetOutput(said)
	f.Int("int", 5, "a count")
	f.Uint64("uint", 0, "a count")
	f.Float64("float", 0, "a share")
	f.Duration("time", time.Second, "a length")
	f.String("text", "", "a name")
	return f, said
}

func TestNumbersAreReadAsTyped(t *testing.T) {
	for arg, want := range map[string]any{
		"int=010": 10, "int=08": 8, "int=+0010": 10, "int=-010": -10, "int=0": 0, "int=000": 0, "int=100": 100,
		"int=0_10": 10, "int=1_000": 1000, "int=0x10": 16, "int=0o10": 8,
		"int= 010\r\n": 10, "int=“010”": 10, "int=\ufeff０１０\u00a0": 10,
		"uint=010": uint64(10), "float='00.5'": 0.5, "time=０１０ms ": 10 * time.Millisecond, "time=0.5s": time.Second / 2,
		"text= 010": " 010",
	} {
		f, _ := flags()
		require.NoError(t, ParseFlags(f, []string{"-" + arg}), "%q", arg)
		name, _, _ := strings.Cut(arg, "=")
		require.Equal(t, want, f.Lookup(name).Value.(flag.Getter).Get(), "%q", arg)
	}
}

func TestHelpAndRefusalsAreThoseOfPackageFlag(t *testing.T) {
	for _, arg := range []string{"-h", "-int=1,000", "-int=1 0", "-int=01.5", "-int=", "-uint=-01", "-time=010"} {
		plain, want := flags()
		f, said := flags()
		require.EqualError(t, ParseFlags(f, []string{arg}), plain.Parse([]string{arg}).Error())
		require.Equal(t, want.String(), said.String())
	}
}
