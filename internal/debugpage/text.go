package debugpage

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/retrybudget/retrybudget/internal/wire/descriptor"
)

// This file makes text from the network fit to keep and to show. Markup is left to html/template.

// The most bytes that are shown of a name, and of an error.
const (
	maxName  = descriptor.MaxName
	maxError = 8192
)

// clip returns as much of a name as is worth keeping. That is one byte more than is shown, so that printable can
// tell that the name was cut. The result shares the name's memory, so clone it before keeping it.
func clip(name string) string { return name[:min(len(name), maxName+1)] }

// printable cuts a name short and spells out, as Go would, whatever is invisible or not UTF-8. Otherwise a name
// could reverse the text around it, or send commands to the terminal of someone who reads the JSON.
func printable(name string) string { return escape(shorten(name, maxName)) }

// printableLines is printable for an error, which keeps its line breaks.
func printableLines(text string) string {
	lines := strings.Split(shorten(text, maxError), "\n")
	for i, line := range lines {
		lines[i] = escape(line)
	}
	return strings.Join(lines, "\n")
}

func shorten(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	// Step back to the start of a character, or a valid name would seem to end in invalid bytes.
	end := limit
	for end > limit-utf8.UTFMax+1 && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end] + "…"
}

func escape(text string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, text[0])
		case strconv.IsPrint(r):
			out.WriteRune(r)
		default:
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
		text = text[size:]
	}
	return out.String()
}
