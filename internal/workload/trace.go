package workload

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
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
	// MaxKinds is the most kinds of step in a trace. Later ones share the last.
	MaxKinds = 256

	maxSteps  = 1_000_000
	maxLength = time.Minute
	maxMicros = 1e12

	// A call that followed no launch, and returned within this, had nothing to wait for.
	emptyCall = 10 * us
	// A longer pause before a launch is a program with nothing to do, and is cut to this.
	maxPause = 5 * ms
)

// The columns of a trace.
const (
	at = iota
	waited
	call
	on
	launches
	sinceFirstLaunch
	work
)

var columns = []string{"at_us", "waited_us", "call", "on", "launches", "since_first_launch_us", "work"}

// ReadTrace reads the waits of a program, one a line, under a line that names the
// columns. An error has the code gpuring.ErrInvalid, and names the line.
func ReadTrace(in io.Reader) ([]Step, error) {
	var t trace
	lines, n := bufio.NewScanner(in), 1
	lines.Split(scanLines)
	for ; lines.Scan(); n++ {
		if err := t.read(lines.Text()); err != nil {
			return nil, errs.New(gpuring.ErrInvalid, "line %d: %w", n, err)
		}
	}
	if err := lines.Err(); err != nil {
		return nil, errs.New(gpuring.ErrInvalid, "line %d: %w", n, err)
	}
	if !slices.ContainsFunc(t.steps, func(s Step) bool { return s.Length > 0 }) {
		return nil, errs.New(gpuring.ErrInvalid, "line %d: the trace ends with no wait for any work", n)
	}
	return t.steps, nil
}

// scanLines is bufio.ScanLines, for which a lone CR ends a line too.
func scanLines(data []byte, atEOF bool) (int, []byte, error) {
	if i := bytes.IndexAny(data, "\r\n"); i >= 0 && i+1 < len(data) && data[i] == '\r' && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}

var failedCell = regexp.MustCompile(`^#(N/A|[A-Z/0]+[!?])\t`) // a spreadsheet's error, which is no comment

type trace struct {
	places       []int // of the columns in a line
	width        int
	steps        []Step
	kinds        map[string]int
	began, ended time.Duration // the last wait
}

// split returns no fields for a blank line or a comment.
func (t *trace) split(line string) []string {
	line = typed.Clean(line)
	fields := strings.Fields(line)
	if len(fields) == 0 || fields[0][0] == '#' && !failedCell.MatchString(line) {
		return nil
	}
	if len(fields) != t.width && strings.Count(line, "\t") == t.width-1 { // a cell is empty, or has a space
		fields = strings.Split(line, "\t")
	}
	for i, field := range fields {
		fields[i] = typed.Plain(field)
	}
	return fields
}

func (t *trace) read(line string) error {
	fields := t.split(line)
	switch {
	case len(fields) == 0:
		return nil
	case t.places == nil:
		return t.header(fields)
	case len(fields) != t.width:
		return fmt.Errorf("there are %d fields, and the header has %d", len(fields), t.width)
	case len(t.steps) == maxSteps:
		return fmt.Errorf("a trace has at most %d waits", maxSteps)
	}
	var values [work]time.Duration
	for _, column := range []int{at, waited, launches, sinceFirstLaunch} {
		text := fields[t.places[column]]
		v, err := strconv.ParseFloat(text, 64)
		if err != nil || !(0 <= v && v <= maxMicros) {
			return fmt.Errorf("%s needs a number from 0 to %g; found %.40q", columns[column], maxMicros, text)
		}
		values[column] = time.Duration(v * float64(us))
	}
	if text := fields[t.places[call]]; !slices.Contains([]string{"stream", "event", "context", "copy"}, typed.Word(text)) {
		return fmt.Errorf("call needs to be stream, event, context or copy; found %.40q", text)
	}
	if values[at] < t.began {
		return errors.New("at_us is less than on the line before")
	}

	var s Step
	if values[launches] > 0 {
		s.During = values[sinceFirstLaunch]
	}
	if values[launches] > 0 || values[waited] > emptyCall {
		s.Length = max(s.During+values[waited], us)
	}
	if s.Length > maxLength {
		return fmt.Errorf("the work lasts %v, and the most is %v", s.Length, maxLength)
	}
	if len(t.steps) > 0 {
		s.Before = min(max(values[at]-s.During-t.ended, 0), maxPause)
	}
	name := fields[t.places[work]]
	if _, known := t.kinds[name]; !known {
		t.kinds[name] = min(len(t.kinds), MaxKinds-1)
	}
	s.Kind = t.kinds[name]
	t.steps, t.began, t.ended = append(t.steps, s), values[at], values[at]+values[waited]
	return nil
}

func (t *trace) header(fields []string) error {
	t.width, t.kinds = len(fields), map[string]int{}
	for _, name := range columns {
		place := slices.IndexFunc(fields, func(field string) bool { return typed.Word(field) == typed.Word(name) })
		if place < 0 {
			return fmt.Errorf("the header has no column %s; it needs %s, with tabs between", name, strings.Join(columns, ", "))
		}
		t.places = append(t.places, place)
	}
	return nil
}
