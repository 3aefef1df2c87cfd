package workload_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/workload"
)

const (
	us     = time.Microsecond
	header = "at_us\twaited_us\tcall\ton\tlaunches\tsince_first_launch_us\twork\n"
)

func TestEachShapeHasAMeanStepOfOneToFourMilliseconds(t *testing.T) {
	for _, shape := range workload.Shapes {
		var sum, n time.Duration
		for s := range shape.Steps(1) {
			if sum, n = sum+s.Length, n+1; n == 3000 {
				break
			}
		}
		assert.InDelta(t, 2500, (sum / n).Microseconds(), 1500, shape.Name)
	}
}

func TestATraceAsSavedByAnyToolGivesItsSteps(t *testing.T) {
	clean := header + "200\t500\tcopy\t0\t7\t100\t1\n701\t2\tstream\t0\t0\t0\t0\n710\t30\tevent\t1\t0\t0\t0\n90000\t20\tcontext\t0\t1\t5\t1\n"
	for _, text := range []string{
		clean,
		"\ufeff# recorded on an H200\r\n" + strings.ReplaceAll(strings.ToUpper(clean), "\n", " \r\n\r\n"),
		strings.ReplaceAll(strings.TrimSpace(strings.Replace(clean, "500", "500.0", 1)), "\t", "   "),
		strings.ReplaceAll(clean, "\n", "\r"),
		`"` + strings.NewReplacer("\t", "\"\t\"", "\n", "\"\n\"").Replace(strings.TrimSpace(clean)) + `"`,
		strings.ReplaceAll(clean, "\t1\n", "\tforward pass\n"),
		strings.ReplaceAll(clean, "\t0\n", "\t\n") + "\t\t\t\t\t\t\n#9\t9\tcopy\t0\t7\t1\t1\n",
		strings.NewReplacer("\t500\t", "\t500.000\t", "90000", "90000.000").Replace(clean),
	} {
		steps, err := workload.ReadTrace(strings.NewReader(text))
		require.NoError(t, err)
		require.Equal(t, []workload.Step{
			{Length: 600 * us, During: 100 * us},
			{Before: us, Kind: 1},
			{Before: 7 * us, Length: 30 * us, Kind: 1},
			{Before: 5000 * us, Length: 25 * us, During: 5 * us},
		}, steps)
	}
}

func TestAMalformedTraceIsRefusedWithItsLine(t *testing.T) {
	const good = "5\t500\tcopy\t0\t7\t100\t1\n"
	for text, want := range map[string]string{
		"":                                       "line 1: the trace ends with no wait",
		header + "0\t2\tstream\t0\t0\t0\t0\n":    "line 3: the trace ends with no wait",
		good:                                     "line 1: the header has no column at_us",
		header + good + "9\t500\tcopy\n":         "line 3: there are 3 fields",
		header + "\n5\t-1\tcopy\t0\t7\t100\t1":   `line 3: waited_us needs a number from 0 to 1e+12; found "-1"`,
		header + "NaN\t1\tcopy\t0\t7\t100\t1":    "line 2: at_us needs a number",
		header + "5\t1\tkernel\t0\t7\t100\t1":    "line 2: call needs",
		header + "5\t9e9\tcopy\t0\t7\t100\t1":    "line 2: the work lasts",
		header + good + "4\t1\tcopy\t0\t7\t1\t1": "line 3: at_us is less",
		header + good + "#REF!" + good[1:]:       `line 3: at_us needs a number from 0 to 1e+12; found "#REF!"`,
		header + good + "#N/A" + good[1:]:        "line 3: at_us needs a number",
		header + good + "6\t\tcopy\t0\t7\t1\t1":  `line 3: waited_us needs a number from 0 to 1e+12; found ""`,
		header + "\r\n\r\r\nx":                   "line 5: ",
		header + strings.Repeat("x", 1<<20):      "line 2: ",
	} {
		_, err := workload.ReadTrace(strings.NewReader(text))
		assert.ErrorIs(t, err, gpuring.ErrInvalid)
		assert.ErrorContains(t, err, want)
	}
}
