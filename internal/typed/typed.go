// Package typed reads names and numbers as people type them. All of it rests on Clean.
package typed

import (
	"strings"
	"time"
	"unicode"
)

// Clean turns what editors and keyboards make of a character back into it: plain
// width, spaces, dashes and quotes, "u" for the micro sign, and no invisible marks.
// Case, tabs and line breaks stay.
func Clean(text string) string { return strings.Map(clean, text) }

func clean(r rune) rune {
	if '！' <= r && r <= '～' {
		r += '!' - '！'
	}
	switch {
	case ' ' <= r && r <= '~', r == '\t', r == '\n', r == '\r':
		return r
	case unicode.IsSpace(r):
		return ' '
	case unicode.In(r, unicode.Cf, unicode.Variation_Selector):
		return -1
	case unicode.Is(unicode.Dash, r):
		return '-'
	case strings.ContainsRune("‘’‚‛‹›", r):
		return '\''
	case unicode.Is(unicode.Quotation_Mark, r):
		return '"'
	case strings.ContainsRune("µμΜ", r): // the micro sign, and mu in both cases
		return 'u'
	case r == '、':
		return ','
	}
	return r
}

// Plain is Clean without the spaces and quotes around the text.
func Plain(text string) string { return strings.Trim(Clean(text), " \t\r\n\"'") }

// Word returns the letters and digits of clean text, in lower case. So quotes, spaces,
// dashes and underscores make no difference.
func Word(text string) string { return strings.ReplaceAll(Quantity(text), ".", "") }

// Quantity is Word that keeps decimal points, so 1.5ms is not 15ms.
func Quantity(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) || r == '.' {
			return unicode.ToLower(r)
		}
		return -1
	}, Clean(text))
}

// Duration reads a time such as "500ms" or "2.5 S". It refuses a minus sign and a
// comma, which can be read in two ways.
func Duration(text string) (d time.Duration, ok bool) {
	if strings.ContainsAny(Clean(text), "-,") {
		return 0, false
	}
	d, err := time.ParseDuration(units.Replace(Quantity(text)))
	return d, err == nil
}

var units = strings.NewReplacer(
	"seconds", "s", "second", "s", "secs", "s", "sec", "s", "minutes", "m", "minute", "m", "mins", "m", "min", "m", "hours", "h", "hour", "h")
