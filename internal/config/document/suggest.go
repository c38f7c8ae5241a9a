package document

import (
	"fmt"
	"strings"
	"unicode"
)

// maxListed is how many choices a message lists.
const maxListed = 30

// Fold makes "Web Request", "web_request" and "WebRequest" equal.
func Fold(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || r == '-' || unicode.IsSpace(r) {
			return -1
		}
		return unicode.ToLower(r)
	}, text)
}

// Suggest returns the mend for a name that is not among the choices: the nearest, or else the list.
func Suggest(name string, choices []string) string {
	if nearest, ok := Nearest(name, choices); ok {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "use one of: " + list(choices)
}

// SuggestAndList is Suggest for choices that a file defines. No manual lists those, so the message always does.
func SuggestAndList(name string, choices []string) string {
	if nearest, ok := Nearest(name, choices); ok {
		return fmt.Sprintf("did you mean %q? The choices are: %s", nearest, list(choices))
	}
	return Suggest(name, choices)
}

func list(choices []string) string {
	if len(choices) > maxListed {
		return fmt.Sprintf("%s and %d more", strings.Join(choices[:maxListed], ", "), len(choices)-maxListed)
	}
	return strings.Join(choices, ", ")
}

// Nearest returns the choice that name is most likely a slip for.
func Nearest(name string, choices []string) (nearest string, ok bool) {
	name = Fold(name)
	best := min(len(name)/3, 3) + 1
	for _, choice := range choices {
		if folded := Fold(choice); max(len(folded)-len(name), len(name)-len(folded)) < best {
			if d := distance(name, folded); d < best {
				nearest, best, ok = choice, d, true
			}
		}
	}
	return nearest, ok
}

// distance is the Levenshtein distance in bytes.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
