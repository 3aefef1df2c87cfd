// Package plan says how a wait is spent: a park, an optional sleep to the
// predicted end before it, and bands that choose between such settings by the
// rows of a batch.
//
// A plan is written as text:
//
//	<park>[:k=v,…][+predict[:k=v,…]]
//
// followed by up to three more bands ";rows>=<n>:<plan>" with rising edges.
//
//	part     field         default  range
//	auto     late_us       none     1–1000000
//	         cpu           none     0.001–1
//	flag     park_us       100      1–10000
//	         backstop_us   1000     1–1000000
//	bell     backstop_us   50000    1–1000000
//	predict  margin_us     150
//	         min_sleep_us  20       at most max_sleep_us
//	         max_sleep_us  50000
//	         window        8        1–16
//
// The fields of auto are objectives: see Band. The parks poll and block have no
// fields, and auto and block take no predict. Text written for the Rust crate
// gpu-async-reactor means the same here.
//
// The package is pure, and any goroutine may call it.
package plan

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Park is how the end of the work is noticed.
type Park int

// The parks.
const (
	Auto  Park = iota // sleeps, queries the event, and in long waits uses a bell, all from what it measures
	Poll              // queries the event without pause
	Flag              // watches a word that the stream writes
	Bell              // sleeps until a host callback writes an eventfd
	Block             // the vendor's blocking wait, on the caller's thread
)

var parkNames = [...]string{Auto: "auto", Poll: "poll", Flag: "flag", Bell: "bell", Block: "block"}

// String returns the park's name in plan text.
func (p Park) String() string {
	if p < 0 || int(p) >= len(parkNames) {
		return fmt.Sprintf("Park(%d)", int(p))
	}
	return parkNames[p]
}

// Predict is the sleep before a park. A Window of 0 means that there is none.
// Its durations may be as long as a time.Duration can be, to the microsecond.
type Predict struct {
	Margin   time.Duration // wake this long before the predicted end
	MinSleep time.Duration // a shorter sleep is skipped
	MaxSleep time.Duration // a longer sleep is cut to this
	Window   int           // the prediction is the least of this many samples
}

// Band is how batches of at least MinRows rows wait, up to the next band.
// Fields that its park does not have are 0.
type Band struct {
	MinRows  int
	Park     Park
	ParkFor  time.Duration // the longest that Flag watches its word in one go
	Backstop time.Duration // the time between event queries of Flag and Bell
	Predict  Predict

	// The objectives of Auto, or 0. Where both cannot hold, Late wins.
	Late time.Duration // 99 in 100 waits see the end of their work within this
	CPU  float64       // waiting takes at most this share of a core
}

// maxBands is the most bands that a plan can have.
const maxBands = 4

// Plan is a valid plan. The zero value is "auto". Two plans are == when their
// printed forms are.
type Plan struct {
	bands [maxBands]Band
	last  int // index of the last band in use
}

// Bands returns a copy of the bands, by rising MinRows. The first starts at 0.
func (p Plan) Bands() []Band { return slices.Clone(p.bands[:p.last+1]) }

// Band returns the band for a batch of that many rows, and its index in Bands.
// Negative rows count as 0. It does not allocate.
func (p Plan) Band(rows int) (index int, b Band) {
	for index < p.last && rows >= p.bands[index+1].MinRows {
		index++
	}
	return index, p.bands[index]
}

// String states every field, in a form that parses back to p.
func (p Plan) String() string {
	var text strings.Builder
	for i, b := range p.bands[:p.last+1] {
		if i > 0 {
			fmt.Fprintf(&text, ";rows>=%d:", b.MinRows)
		}
		text.WriteString(b.Park.String())
		switch b.Park {
		case Auto:
			separator := ":"
			if b.Late > 0 {
				fmt.Fprintf(&text, ":late_us=%d", b.Late.Microseconds())
				separator = ","
			}
			if b.CPU > 0 {
				fmt.Fprintf(&text, "%scpu=%g", separator, b.CPU)
			}
		case Flag:
			fmt.Fprintf(&text, ":park_us=%d,backstop_us=%d", b.ParkFor.Microseconds(), b.Backstop.Microseconds())
		case Bell:
			fmt.Fprintf(&text, ":backstop_us=%d", b.Backstop.Microseconds())
		}
		if d := b.Predict; d.Window > 0 {
			fmt.Fprintf(&text, "+predict:margin_us=%d,min_sleep_us=%d,max_sleep_us=%d,window=%d",
				d.Margin.Microseconds(), d.MinSleep.Microseconds(), d.MaxSleep.Microseconds(), d.Window)
		}
	}
	return text.String()
}

// MarshalText returns the text of String, and never fails.
func (p Plan) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText sets p as Parse does. On an error p is unchanged.
func (p *Plan) UnmarshalText(text []byte) error {
	if err := checkLength(len(text)); err != nil {
		return err
	}
	parsed, err := Parse(string(text))
	if err == nil {
		*p = parsed
	}
	return err
}
