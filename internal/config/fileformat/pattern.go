package fileformat

import (
	"fmt"
	"strings"

	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// Pattern returns a method or a pattern as a Budget needs it, with its leading slash.
func Pattern(text string) (string, error) {
	if words := strings.Fields(text); len(words) == 2 && !strings.ContainsAny(words[0], "/.") {
		return httpPattern(words[0], words[1])
	}
	pattern := text
	if text != "*" {
		pattern = "/" + strings.TrimPrefix(text, "/")
	}
	if match.Valid(pattern) {
		return pattern, nil
	}
	mend := "write /pkg.Service/Method, or the start of one and then *"
	if whole := strings.TrimSuffix(pattern, "/") + "/*"; match.Valid(whole) {
		mend = "write /pkg.Service/Method, or /pkg.Service/* for a whole service"
	}
	if match.Valid(match.AnyVerb + " " + pattern) {
		mend += "; for HTTP, put a method or ANY before the path"
	}
	return "", fmt.Errorf("malformed method %q; %s", text, mend)
}
