package typed

import (
	"strings"
	"time"
	"unicode"
)

// Duration reads a time such as "500ms" or "2.5 S". It refuses a sign and a comma,
// which can be read in two ways.
func Duration(text string) (d time.Duration, ok bool) {
	if strings.ContainsFunc(text, func(r rune) bool { return unicode.Is(unicode.Dash, r) || r == ',' || r == '，' }) {
		return 0, false
	}
	d, err := time.ParseDuration(units.Replace(Quantity(text)))
	return d, err == nil
}

// Quantity is Word that keeps decimal points, so 1.5ms is not 15ms.
func Quantity(text string) string {
	parts := strings.Split(strings.ReplaceAll(text, "．", "."), ".")
	for i, part := range parts {
		parts[i] = Word(part)
	}
	return strings.Join(parts, ".")
}

var units = strings.NewReplacer(
	"seconds", "s", "second", "s", "secs", "s", "sec", "s", "minutes", "m", "minute", "m", "mins", "m", "min", "m", "hours", "h", "hour", "h")

// Plain returns text in plain width, without the spaces, quotes and invisible marks around it.
func Plain(text string) string {
	return strings.TrimFunc(strings.Map(narrow, text), func(r rune) bool {
		return unicode.In(r, unicode.White_Space, unicode.Quotation_Mark, unicode.Cf)
	})
}
