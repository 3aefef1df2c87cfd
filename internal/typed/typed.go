// Package typed reads names and numbers as people type them.
package typed

import (
	"strings"
	"unicode"
)

// Word returns the letters and digits of text, in lower case and plain width.
// So quotes, spaces, dashes, underscores and invisible marks make no difference.
func Word(text string) string {
	return strings.Map(func(r rune) rune {
		r = narrow(r)
		if r == 'µ' || unicode.ToLower(r) == 'μ' {
			return 'u'
		}
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, text)
}

// narrow turns a full-width character into the ASCII one.
func narrow(r rune) rune {
	if r >= '！' && r <= '～' {
		return r + '!' - '！'
	}
	return r
}
