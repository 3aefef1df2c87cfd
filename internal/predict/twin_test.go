package predict_test

import (
	"bytes"
	"cmp"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring/internal/workload"
)

func TestTheCRuleDecidesTheSame(t *testing.T) {
	if testing.Short() || runtime.GOARCH != "amd64" && os.Getenv("CC") == "" {
		t.Skip("needs a C compiler for this machine")
	}
	twin := filepath.Join(t.TempDir(), "twin")
	out, err := exec.Command(cmp.Or(os.Getenv("CC"), "cc"), "-std=c11", "-O1", "-Wall", "-Wextra", "-Werror",
		"-fsanitize=undefined", "-fno-sanitize-recover=all", "-I../../preload/src",
		"-o", twin, "testdata/twin.c", "../../preload/src/rule.c").CombinedOutput()
	require.NoError(t, err, "%s", out)

	var programs [][]workload.Step
	for _, steps := range traces(t) {
		programs = append(programs, steps[:min(len(steps), 1500)])
	}
	for _, s := range workload.Shapes {
		programs = append(programs, first(150, s.Steps(1)))
	}
	random := rand.New(rand.NewPCG(1, 5))
	for range 10 {
		programs = append(programs, anyHistory(random))
	}
	programs = append(programs, steady(1100, 300*us))

	for i, text := range []string{"auto", "auto:cpu=0.01", "auto:late_us=2000", "auto:late_us=150,cpu=0.002", "auto:late_us=60"} {
		var calls, answers bytes.Buffer
		for j, steps := range programs {
			h := newVirtualHost(t, text)
			h.calls, h.answers = &calls, &answers
			h.tell.launches, h.conditions.Fed, h.conditions.MaySpin = (i+j)%2 == 0, (i+j)%5 == 4, (i+j)%7 != 6
			if (i+j)%4 == 3 {
				h.slowTimers = 70 * us
			}
			h.record('i', int64(h.band.Late), int64(math.Round(h.band.CPU*1e6)), 0)
			h.run(steps)
		}
		run := exec.Command(twin)
		run.Stdin = &calls
		out, err := run.CombinedOutput()
		require.NoError(t, err, "%s", out[max(len(out)-300, 0):])
		got, want := strings.Split(string(out), "\n"), strings.Split(answers.String(), "\n")
		require.Equal(t, len(want), len(got))
		for n := range want {
			if got[n] != want[n] {
				t.Fatalf("under %s, answer %d is %q in C and %q in Go", text, n, got[n], want[n])
			}
		}
	}
}
