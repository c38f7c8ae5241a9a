package match

import (
	"net/url"
	"path"
	"strings"
)

// This file turns a request's path into the form that rules are matched against.

// CleanPath resolves dots and doubled slashes, and keeps a trailing slash.
// A server takes /public/../charges for /charges, so such a path must not borrow the Safety of /public.
func CleanPath(urlPath string) string {
	if !strings.Contains(urlPath, "/.") && !strings.Contains(urlPath, "//") && strings.HasPrefix(urlPath, "/") {
		return urlPath
	}
	clean := path.Clean("/" + urlPath)
	if strings.HasSuffix(urlPath, "/") && clean != "/" {
		clean += "/"
	}
	return clean
}

var slashHider = strings.NewReplacer("%2F", "%00", "%2f", "%00")

// hideEscapedSlashes returns the decoded path with a NUL for each slash that was escaped. No pattern can hold a NUL,
// so as in http.ServeMux, "a%2Fb" is one segment that only a wildcard matches.
func hideEscapedSlashes(decoded, escaped string) string {
	if !strings.Contains(escaped, "%2F") && !strings.Contains(escaped, "%2f") {
		return decoded
	}
	hidden, err := url.PathUnescape(slashHider.Replace(escaped))
	if err != nil {
		return decoded
	}
	return CleanPath(hidden)
}
