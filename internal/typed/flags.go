package typed

import (
	"flag"
	"regexp"
	"time"
)

// ParseFlags is f.Parse, with numbers and durations read as people type them:
// 010 is ten, and quotes, surrounding spaces and width make no difference.
func ParseFlags(f *flag.FlagSet, args []string) error {
	f.VisitAll(func(one *flag.Flag) {
		if getter, ok := one.Value.(flag.Getter); ok {
			switch getter.Get().(type) {
			case int, int64, uint, uint64, float64, time.Duration:
				one.Value = number{one.Value}
			}
		}
	})
	// Help names each flag's type, and so must see the values that were declared.
	usage := f.Usage
	restore := func() {
		f.Usage = usage
		f.VisitAll(func(one *flag.Flag) {
			if n, ok := one.Value.(number); ok {
				one.Value = n.Value
			}
		})
	}
	defer restore()
	f.Usage = func() { restore(); usage() }
	return f.Parse(args)
}

type number struct{ flag.Value }

// Package flag would take these zeros to mean octal. 0x and 0o keep their meaning.
var leadingZeros = regexp.MustCompile(`^([+-]?)0[0_]*(\d)`)

func (n number) Set(text string) error {
	return n.Value.Set(leadingZeros.ReplaceAllString(Plain(text), "$1$2"))
}
