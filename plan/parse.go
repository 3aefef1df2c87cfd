package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuring/gpuring"
	"github.com/gpuring/gpuring/internal/errs"
	"github.com/gpuring/gpuring/internal/typed"
)

const (
	maxTextBytes = 4096
	million      = 1_000_000

	// The two limits are those of gpu-async-reactor, whose text must parse.
	maxMicros = math.MaxUint64 / 1000
	maxRows   = min(math.MaxUint32, math.MaxInt)
)

// field is one k=v of the text.
type field struct {
	name                string
	preset, least, most uint64
}

func (f field) example() string {
	if f == cpuField {
		return "0.05"
	}
	return strconv.FormatUint(cmp.Or(f.preset, 50), 10)
}

var (
	parkFields = [len(parkNames)][]field{
		Auto: {{"late_us", 0, 1, 1_000_000}, cpuField},
		Flag: {{"park_us", 100, 1, 10_000}, {"backstop_us", 1000, 1, 1_000_000}},
		Bell: {{"backstop_us", 50_000, 1, 1_000_000}},
	}
	predictFields = []field{
		{"margin_us", 150, 0, maxMicros},
		{"min_sleep_us", 20, 0, maxMicros},
		{"max_sleep_us", 50_000, 0, maxMicros},
		{"window", 8, 1, 16},
	}
	rowsField = field{"rows", 0, 0, maxRows}
	cpuField  = field{"cpu", 0, million / 1000, million} // in millionths of a core
)

// Parse reads plan text of at most 4096 bytes.
//
// It takes text as people type it: in any case, with spaces and line breaks
// between tokens, surrounding quotes, trailing separators, # comments,
// typographic or full-width signs, "park-us" for "park_us", and 1_000 or 1000us
// for 1000. A duration too long for a time.Duration, which is 292 years, but not
// for 64 bits of nanoseconds, is read as the longest that fits.
//
// Empty text, an unknown or repeated field, a value out of range and a number
// that can be read in two ways, such as 1,000, give an error that names the
// cause and has the code gpuring.ErrPlan.
func Parse(text string) (Plan, error) {
	if err := checkLength(len(text)); err != nil {
		return Plan{}, err
	}
	tokens, err := scan(text)
	if err != nil {
		return Plan{}, errs.New(gpuring.ErrPlan, "plan: %w", err)
	}
	if len(tokens) == 0 {
		return Plan{}, errs.New(gpuring.ErrPlan, `plan: the text is empty; write "auto" for the default`)
	}

	var plan Plan
	p := parser{tokens}
	for i := 0; p.peek(0) != ""; i++ {
		if err := p.band(&plan, i); err != nil {
			if i > 0 {
				return Plan{}, errs.New(gpuring.ErrPlan, "plan: band %d: %w", i+1, err)
			}
			return Plan{}, errs.New(gpuring.ErrPlan, "plan: %w", err)
		}
	}
	return plan, nil
}

// MustParse is Parse for text in a program's source. It panics on an error.
func MustParse(text string) Plan {
	p, err := Parse(text)
	if err != nil {
		panic(err)
	}
	return p
}

func checkLength(bytes int) error {
	if bytes > maxTextBytes {
		return errs.New(gpuring.ErrPlan, "plan: the text has %d bytes, and the limit is %d", bytes, maxTextBytes)
	}
	return nil
}

// parser holds the tokens that are still to be read.
type parser struct{ tokens []string }

// peek returns the token that is ahead places on, or "" past the end.
func (p *parser) peek(ahead int) string {
	if ahead >= len(p.tokens) {
		return ""
	}
	return p.tokens[ahead]
}

func (p *parser) take() string {
	token := p.peek(0)
	if token != "" {
		p.tokens = p.tokens[1:]
	}
	return token
}

// skip takes the next token if it is the given one.
func (p *parser) skip(token string) bool { return p.peek(0) == token && p.take() != "" }

// band reads band i into plan, with the separator after it.
func (p *parser) band(plan *Plan, i int) (err error) {
	if i == maxBands {
		return fmt.Errorf("a plan has at most %d bands", maxBands)
	}
	plan.last = i
	b := &plan.bands[i]
	if i > 0 || p.peek(0) == "rows" {
		if b.MinRows, err = p.edge(); err != nil {
			return err
		}
		if i == 0 && b.MinRows > 0 {
			return fmt.Errorf(`the first band starts at 0 rows; put a plan before rows>=%d, such as "auto;"`, b.MinRows)
		}
		if i > 0 && b.MinRows <= plan.bands[i-1].MinRows {
			return fmt.Errorf("rows>=%d must be above the edge before it, %d", b.MinRows, plan.bands[i-1].MinRows)
		}
	}
	if err := p.park(b); err != nil {
		return err
	}
	for p.skip("+") {
		if err := p.predict(b); err != nil {
			return err
		}
	}
	// The word "rows" shows where a band starts, so a line break will do for ";".
	if next := p.peek(0); next != "" && next != ";" && next != "rows" {
		return fmt.Errorf(`unexpected %s; the form is <park>[:k=v,…][+predict[:k=v,…]][;rows>=<n>:<plan>]`, show(next))
	}
	for p.peek(0) == ";" {
		p.take()
	}
	return nil
}

// edge reads "rows>=<n>:".
func (p *parser) edge() (int, error) {
	for _, want := range []string{"rows", ">", "="} {
		if !p.skip(want) {
			return 0, fmt.Errorf(`a band starts with "rows>=<n>:", and fields are separated by ","; found %s`, show(p.peek(0)))
		}
	}
	rows, err := p.number(rowsField)
	if err == nil && !p.skip(":") {
		err = fmt.Errorf(`rows>=%d needs ":" and a plan after it; found %s`, rows, show(p.peek(0)))
	}
	return int(rows), err
}

func (p *parser) park(b *Band) error {
	name := p.take()
	i := slices.Index(parkNames[:], name)
	switch {
	case name == "predict":
		return errors.New(`predict needs a park before it, as in "poll+predict"`)
	case i < 0:
		return fmt.Errorf("expected a park (%s); found %s", strings.Join(parkNames[:], ", "), show(name))
	}
	values, err := p.fields(name, parkFields[i])
	if err != nil {
		return err
	}
	switch b.Park = Park(i); b.Park {
	case Auto:
		b.Late, b.CPU = micros(values[0]), float64(values[1])/million
	case Flag:
		b.ParkFor, b.Backstop = micros(values[0]), micros(values[1])
	case Bell:
		b.Backstop = micros(values[0])
	}
	return nil
}

func (p *parser) predict(b *Band) error {
	switch name := p.take(); {
	case name != "predict":
		return fmt.Errorf(`expected predict after "+"; found %s`, show(name))
	case b.Predict.Window > 0:
		return errors.New("predict is given twice")
	case b.Park == Auto || b.Park == Block:
		return fmt.Errorf("%s takes no predict; use it with poll, flag or bell", b.Park)
	}
	values, err := p.fields("predict", predictFields)
	if err != nil {
		return err
	}
	margin, least, most, window := values[0], values[1], values[2], values[3]
	if least > most {
		return fmt.Errorf("min_sleep_us (%d) is above max_sleep_us (%d)", least, most)
	}
	b.Predict = Predict{micros(margin), micros(least), micros(most), int(window)}
	return nil
}

// fields reads an optional ":k=v,…", and returns a value for each known field.
func (p *parser) fields(part string, known []field) ([]uint64, error) {
	values, names, given := make([]uint64, len(known)), make([]string, len(known)), make([]bool, len(known))
	for i, f := range known {
		values[i], names[i] = f.preset, f.name
	}
	for more := p.skip(":"); more; more = !slices.Contains([]string{"", "+", ";", "rows", "predict"}, p.peek(0)) {
		key := p.take()
		i := slices.IndexFunc(names, func(name string) bool { return typed.Word(name) == typed.Word(key) })
		switch {
		case len(known) == 0:
			return nil, fmt.Errorf(`%s has no fields; found ":" and %s`, part, show(key))
		case i < 0:
			return nil, fmt.Errorf("expected a field of %s (%s); found %s", part, strings.Join(names, ", "), show(key))
		case given[i]:
			return nil, fmt.Errorf("%s is given twice", names[i])
		case !p.skip("="):
			return nil, fmt.Errorf(`%s needs "=" and a value, as in %[1]s=%s`, names[i], known[i].example())
		}
		read := p.number
		if known[i] == cpuField {
			read = p.share
		}
		value, err := read(known[i])
		if err != nil {
			return nil, err
		}
		values[i], given[i] = value, true
		p.skip(",")
	}
	p.skip(",")
	return values, nil
}

var (
	// Three zeros after a point are left out: 1.000 is a thousand in much of the world.
	wholeNumber = regexp.MustCompile(`^([0-9]+(?:_[0-9]+)*)(?:\.00?)?$`)
	withUnit    = regexp.MustCompile(`^[0-9_.]+(?:ns|us|ms|s|m|h)$`)
)

// number reads the value of f.
func (p *parser) number(f field) (uint64, error) {
	p.skip("+")
	text := p.take()
	if strings.HasSuffix(f.name, "_us") {
		if slices.Contains([]string{"ns", "us", "ms", "s"}, p.peek(0)) {
			text += p.take()
		}
		if withUnit.MatchString(text) {
			text = strings.TrimSuffix(text, "us")
		}
		if d, err := time.ParseDuration(text); err == nil && d > 0 && d%time.Microsecond == 0 {
			return 0, fmt.Errorf("%s is in microseconds; for %s write %[1]s=%[3]d", f.name, show(text), d.Microseconds())
		}
	}
	if startsWithDigit(text) {
		if p.peek(0) == "," && startsWithDigit(p.peek(1)) {
			text += p.take() + p.take()
		} else if startsWithDigit(p.peek(0)) {
			text += " " + p.take()
		}
	}

	match := wholeNumber.FindStringSubmatch(text)
	switch {
	case match == nil && startsWithDigit(text) && strings.ContainsAny(text, ",.' "):
		return 0, fmt.Errorf("%s: %s is ambiguous or not whole; write a whole number with no separator but _, such as 1000 or 1_000",
			f.name, show(text))
	case match == nil:
		return 0, fmt.Errorf("%s needs a whole number from %d to %d, in digits; found %s", f.name, f.least, f.most, show(text))
	}
	value, err := strconv.ParseUint(strings.ReplaceAll(match[1], "_", ""), 10, 64)
	if err != nil || value < f.least || value > f.most {
		return 0, fmt.Errorf("%s: %s is out of range; write %d to %d", f.name, show(text), f.least, f.most)
	}
	return value, nil
}

// share reads a share of a core, as 0.05, 0,05 or 5%, and returns it in millionths.
func (p *parser) share(f field) (uint64, error) {
	p.skip("+")
	text := p.take()
	if p.peek(0) == "," && startsWithDigit(p.peek(1)) {
		text += p.take() + p.take()
	}
	value, err := strconv.ParseFloat(strings.Replace(text, ",", ".", 1), 64)
	if p.skip("%") {
		text, value = text+"%", value/100
	}
	if value = math.Round(value * million); err == nil && float64(f.least) <= value && value <= float64(f.most) {
		return uint64(value), nil
	}
	return 0, fmt.Errorf("%s needs a share of one core from 0.001 to 1, as in %[1]s=0.05 or %[1]s=5%%; found %s", f.name, show(text))
}

func startsWithDigit(token string) bool { return token != "" && '0' <= token[0] && token[0] <= '9' }

func micros(us uint64) time.Duration {
	return time.Duration(min(us, math.MaxInt64/1000)) * time.Microsecond
}
