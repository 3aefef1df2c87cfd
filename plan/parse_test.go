package plan_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/testing/allocs"
	"github.com/gpuring/gpuring/plan"
)

func TestMain(m *testing.M) {
	// Set before the command line is parsed, which can therefore override them.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

const (
	us      = time.Microsecond
	predict = "+predict:margin_us=150,min_sleep_us=20,max_sleep_us=50000,window=8"
	clean   = "flag:park_us=2000,backstop_us=7" + predict + ";rows>=32:poll"
)

// accepted maps text to its printed form.
var accepted = map[string]string{
	"auto":         "auto",
	"block":        "block",
	"flag":         "flag:park_us=100,backstop_us=1000",
	"bell+predict": "bell:backstop_us=50000" + predict,
	"rows>=0:poll": "poll",

	"auto:late_us=50":                   "auto:late_us=50",
	"Auto: CPU = 5 %, late-us = 50 µs":  "auto:late_us=50,cpu=0.05",
	"auto:cpu=0,001;rows>=8:auto:cpu=1": "auto:cpu=0.001;rows>=8:auto:cpu=1",
	"auto:cpu=.040,late_us=1_000":       "auto:late_us=1000,cpu=0.04",
	"auto：cpu＝０．０３３３３３３":                "auto:cpu=0.033333",

	"flag:backstop_us=1000000,park_us=10000": "flag:park_us=10000,backstop_us=1000000",

	// The corners of what gpu-async-reactor accepts.
	"poll;rows>=+01:block;rows>=4294967295:poll":                "poll;rows>=1:block;rows>=4294967295:poll",
	"poll+predict:window=+16,max_sleep_us=0,min_sleep_us=0":     "poll+predict:margin_us=150,min_sleep_us=0,max_sleep_us=0,window=16",
	"poll+predict:margin_us=010,max_sleep_us=18446744073709551": "poll+predict:margin_us=10,min_sleep_us=20,max_sleep_us=9223372036854775,window=8",

	clean: clean,
	" FLAG : Park-US = 2_000 , backstopUs = 7 + Predict ; Rows >= 32 : Poll ;\r\n":     clean,
	"\ufeff“flag:park_us=2000,\u00a0backstop_us=7+predict;rows≥32:poll”,\n":            clean,
	`"'flag:park_us=2000,backstop_us=7,+predict;;rows>=32:poll;'"`:                     clean,
	"ｆｌａｇ：park＿us＝２０００，backstop–us＝7＋predict；rows＞＝32：poll":                            clean,
	"flag:\n\tpark_us=2000µs # it's long\n\tbackstop_us=7 us\n+predict\nrows>=32:poll": clean,
	"flag:park_us=2000.0,\\\r\n  backstop_us=7\u200b+predict;rows>=32:poll # wide":     clean,
}

// refused maps text to what its error must say.
var refused = map[string]string{
	"":                           "empty",
	" '' ;\n":                    "empty",
	"spin":                       `"spin"`,
	"predict":                    "poll+predict",
	"poll flag":                  `"flag"`,
	"poll:park_us=1":             `"park_us"`,
	"bell:park_us=1":             `"park_us"`,
	"flag:":                      "park_us, backstop_us",
	"flag:park_us":               "park_us=100",
	"flag:park_us=":              "park_us needs a whole number",
	"flag:park_us=1,park-us=1":   "park_us is given twice",
	"flag:park_us=0":             "park_us: \"0\" is out of range",
	"flag:park_us=10001":         "1 to 10000",
	"flag:park_us=−5":            `"-5"`,
	"flag:park_us=1e3":           `"1e3"`,
	"flag:park_us=1,000":         `park_us: "1,000" is ambiguous`,
	"flag:park_us=1.000":         `park_us: "1.000" is ambiguous`,
	"flag:park_us=1\u202f000":    `park_us: "1 000" is ambiguous`,
	"flag:park_us=1.5":           "write a whole number",
	"flag:park_us=1.5 ms":        "write park_us=1500",
	"flag:park_us=1;window=2":    `separated by ","`,
	"bell:backstop_us=1000001":   "backstop_us",
	"auto:late_us=0":             "1 to 1000000",
	"auto:late_us=2ms":           "write late_us=2000",
	"auto:late=50":               "late_us, cpu",
	"auto:cpu":                   "cpu=0.05",
	"auto:cpu=5":                 "cpu=5%",
	"auto:cpu=0":                 "from 0.001 to 1",
	"auto:cpu=nan":               `found "nan"`,
	"auto:cpu=101%":              `found "101%"`,
	"poll:late_us=50":            "poll has no fields",
	"auto+predict":               "auto takes no predict",
	"block+predict":              "block takes no predict",
	"poll+":                      "expected predict",
	"poll+predict+predict":       "predict is given twice",
	"poll+predict:window=0":      "window",
	"poll+predict:window=17":     "window",
	"poll+predict:window=8us":    "window",
	"rows>=4:poll":               "starts at 0 rows",
	"poll;rows>4:poll":           "rows>=<n>:",
	"poll;rows>=4":               `needs ":"`,
	"poll;rows>=0:poll":          "band 2: rows>=0 must be above",
	"poll;rows>=1,024:poll":      `rows: "1,024" is ambiguous`,
	"poll;rows>=4294967296:poll": "rows",
	`"flag:park_us=5,`:           "not closed",
	"\xff\xfep\x00o\x00":         "UTF-8",

	"poll+predict:max_sleep_us=19":                             "min_sleep_us (20) is above max_sleep_us (19)",
	"poll+predict:margin_us=18446744073709552":                 "margin_us",
	"poll+predict:margin_us=99999999999999999999":              "margin_us",
	"poll;rows>=1:poll;rows>=2:poll;rows>=3:poll;rows>=4:poll": "at most 4 bands",
	strings.Repeat("x", 4096):                                  `x"…`,
	"poll" + strings.Repeat(" ", 4093):                         "limit is 4096",
}

func TestTextAsTypedGivesTheFullForm(t *testing.T) {
	for text, want := range accepted {
		p, err := plan.Parse(text)
		if assert.NoError(t, err, "%q", text) {
			assert.Equal(t, want, p.String(), "%q", text)
		}
	}
}

func TestRefusalNamesTheCause(t *testing.T) {
	for text, want := range refused {
		_, err := plan.Parse(text)
		assert.ErrorIs(t, err, gpuring.ErrPlan, "%q", text)
		assert.ErrorContains(t, err, want, "%q", text)
	}
	assert.Panics(t, func() { plan.MustParse("spin") })
}

func TestZeroValueIsAuto(t *testing.T) {
	require.True(t, plan.MustParse("auto") == plan.Plan{})
	require.Equal(t, []plan.Band{{Park: plan.Auto}}, plan.Plan{}.Bands())
}

func TestRowsChooseTheBand(t *testing.T) {
	p := plan.MustParse("poll;rows>=1:bell;rows>=32:flag;rows>=33:block")
	for rows, want := range map[int]int{-1: 0, 0: 0, 1: 1, 31: 1, 32: 2, 33: 3, math.MaxInt: 3} {
		i, b := p.Band(rows)
		require.Equal(t, want, i)
		require.Equal(t, p.Bands()[want], b)
	}
	require.Zero(t, allocs.Warm(100, func() { p.Band(32) }))
}

func TestFlagsAndJSONCarryAPlan(t *testing.T) {
	var p, back plan.Plan
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.TextVar(&p, "plan", plan.Plan{}, "")
	require.NoError(t, flags.Parse([]string{"-plan", clean}))
	data, err := json.Marshal(p)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &back))
	require.ErrorIs(t, json.Unmarshal([]byte(`"poll;spin"`), &back), gpuring.ErrPlan)
	require.Equal(t, clean, back.String())
}

func TestAnyPlanParsesToItsFieldsAndRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tokens []string
		var want []plan.Band
		field := func(before, name string, least, most int) time.Duration {
			n := rapid.IntRange(least, most).Draw(t, name)
			tokens = append(tokens, before, name, "=", fmt.Sprint(n))
			return time.Duration(n)
		}
		for i := range rapid.IntRange(1, 4).Draw(t, "bands") {
			b := plan.Band{Park: plan.Park(rapid.IntRange(0, int(plan.Block)).Draw(t, "park"))}
			if i > 0 {
				b.MinRows = int(field(";", "rows>", want[i-1].MinRows+1, i<<20))
				tokens = append(tokens, ":")
			}
			tokens = append(tokens, b.Park.String())
			switch b.Park {
			case plan.Flag:
				b.ParkFor, b.Backstop = field(":", "park_us", 1, 1e4)*us, field(",", "backstop_us", 1, 1e6)*us
			case plan.Bell:
				b.Backstop = field(":", "backstop_us", 1, 1e6) * us
			}
			if b.Park != plan.Auto && b.Park != plan.Block && rapid.Bool().Draw(t, "predict") {
				tokens = append(tokens, "+", "predict")
				b.Predict.Margin = field(":", "margin_us", 0, 1e15) * us
				b.Predict.MinSleep = field(",", "min_sleep_us", 0, 1e15) * us
				b.Predict.MaxSleep = field(",", "max_sleep_us", int(b.Predict.MinSleep/us), 1e15) * us
				b.Predict.Window = int(field(",", "window", 1, 16))
			}
			want = append(want, b)
		}
		gap := rapid.SampledFrom([]string{"", " ", "\t", "\r\n  ", "\u00a0", "\u3000"}).Draw(t, "gap")
		p, err := plan.Parse(strings.ToUpper(strings.Join(tokens, gap)))
		require.NoError(t, err)
		require.Equal(t, want, p.Bands())
		require.Equal(t, strings.Join(tokens, ""), p.String())
		require.True(t, plan.MustParse(p.String()) == p)
	})
}

func FuzzParse(f *testing.F) {
	for _, texts := range []map[string]string{accepted, refused} {
		for text := range texts {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		p, err := plan.Parse(text)
		if err != nil {
			require.ErrorIs(t, err, gpuring.ErrPlan)
			require.Less(t, len(err.Error()), 600)
			require.NotContains(t, err.Error(), "\n")
			return
		}
		require.True(t, plan.MustParse(p.String()) == p)
	})
}
