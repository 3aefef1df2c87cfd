package plan

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/gpuring/gpuring/internal/typed"
)

// noise matches a comment, or the backslash of a continued line.
var noise = regexp.MustCompile(`#[^\r\n]*|\\ *[\r\n]`)

var signs = strings.NewReplacer("≥", ">=", "≧", ">=", "⩾", ">=", "\t", " ")

// scan splits text into words and single signs, in one spelling.
func scan(text string) ([]string, error) {
	if !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		return nil, errors.New("the text is not UTF-8, or holds a NUL; save it as UTF-8")
	}
	text = signs.Replace(strings.ToLower(typed.Clean(text)))
	text, err := unquote(noise.ReplaceAllString(text, " "))
	if err != nil {
		return nil, err
	}

	var tokens []string
	for text = strings.TrimSpace(text); text != ""; text = strings.TrimSpace(text) {
		n := len(text) - len(strings.TrimLeftFunc(text, inWord))
		if n == 0 {
			_, n = utf8.DecodeRuneInString(text)
		}
		tokens, text = append(tokens, text[:n]), text[n:]
	}
	return tokens, nil
}

// inWord takes in more than any valid word has, so that an error can show
// "-5" or "1.5ms" whole.
func inWord(r rune) bool {
	return unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("_-.'", r)
}

// unquote removes surrounding quotes and trailing separators. A lone quote is
// refused, since it suggests that a shell has cut the rest off.
func unquote(text string) (string, error) {
	for {
		text = strings.TrimRight(strings.TrimSpace(text), ";, \r\n")
		if text == "" || !strings.ContainsRune("\"'`", rune(text[0])) {
			return text, nil
		}
		inner, closed := strings.CutSuffix(text[1:], text[:1])
		if !closed {
			return "", fmt.Errorf("the opening quote (%c) is not closed at the end; is part of the text missing?", text[0])
		}
		text = inner
	}
}

// show quotes a token for an error, briefly.
func show(token string) string {
	const most = 40
	switch {
	case token == "":
		return "the end of the text"
	case utf8.RuneCountInString(token) > most:
		return fmt.Sprintf("%.*q…", most, token)
	}
	return fmt.Sprintf("%q", token)
}
