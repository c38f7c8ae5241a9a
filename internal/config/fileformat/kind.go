package fileformat

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"

	"github.com/retrybudget/retrybudget/internal/config/document"
)

// A kind is how values of one type are read from the file and shown again.
type kind[T any] struct {
	read func(document.Value) (T, bool)
	show func(T) any
}

func plain[T any](read func(document.Value) (T, bool)) kind[T] {
	return kind[T]{read, func(value T) any { return value }}
}

// positive is for settings whose zero means "the default" in Go. A 0 in a file would not mean that.
func positive[T int | float64](read func(document.Value) (T, bool)) kind[T] {
	return plain(func(v document.Value) (T, bool) {
		n, ok := read(v)
		if ok && n <= 0 {
			v.Errorf("%s must be more than 0; leave it out to get the default", v.Name)
		}
		return n, ok && n > 0
	})
}

func oneOf[T ~string](choices ...T) kind[T] {
	names := make([]string, len(choices))
	for i, c := range choices {
		names[i] = string(c)
	}
	return plain(func(v document.Value) (T, bool) {
		text, ok := v.Text()
		if i := slices.IndexFunc(names, func(name string) bool { return document.Fold(name) == document.Fold(text) }); i >= 0 {
			return choices[i], true
		} else if ok {
			v.Errorf("unknown %s %q; %s", v.Name, text, document.Suggest(text, names))
		}
		return "", false
	})
}

// readNames reads a list of choices, or one alone. what says what they are, for messages.
func readNames[T ~string](v document.Value, what string, choices []T) (names []T) {
	items := []document.Value{v}
	if v.IsList() {
		items, _ = v.Items()
	}
	for _, item := range items {
		item.Name = what
		if name, ok := oneOf(choices...).read(item); ok {
			names = append(names, name)
		}
	}
	return names
}

// MaxMilliseconds is the most that a time.Duration holds.
const MaxMilliseconds = math.MaxInt64 / int64(time.Millisecond)

var milliseconds = kind[time.Duration]{readMilliseconds, func(d time.Duration) any { return InMilliseconds(d) }}

// Milliseconds is a time as the tool shows it. A file holds whole milliseconds, but a time that a preset derives
// from them may have a fraction. A whole one is written with no point, in text and in JSON.
type Milliseconds float64

// InMilliseconds returns d to the microsecond.
func InMilliseconds(d time.Duration) Milliseconds { return Milliseconds(d.Microseconds()) / 1000 }

// Duration is the inverse of InMilliseconds.
func (ms Milliseconds) Duration() time.Duration {
	whole, fraction := math.Modf(float64(ms))
	return time.Duration(whole)*time.Millisecond + time.Duration(math.Round(fraction*1000))*time.Microsecond
}

// String never uses an exponent, as fmt does for a large float.
func (ms Milliseconds) String() string { return strconv.FormatFloat(float64(ms), 'f', -1, 64) }

func readMilliseconds(v document.Value) (time.Duration, bool) {
	text, ok := v.Text()
	if !ok {
		return 0, false
	}
	ms, whole := document.ParseInt(text)
	switch {
	case whole && (ms < 0 || ms > MaxMilliseconds):
		v.Errorf("%s must be 0 to %d, not %d", v.Name, MaxMilliseconds, ms)
	case whole:
		return time.Duration(ms) * time.Millisecond, true
	default:
		mend := "such as 1500"
		if d, err := time.ParseDuration(strings.ReplaceAll(text, " ", "")); err == nil && d >= time.Millisecond {
			mend = "so write " + strconv.FormatInt(d.Milliseconds(), 10)
		}
		v.Errorf("%s is %q, but takes whole milliseconds in plain digits, %s", v.Name, text, mend)
	}
	return 0, false
}

var codeList = kind[[]codes.Code]{readErrorCodes, func(list []codes.Code) any { return CodeNames(list) }}

func readErrorCodes(v document.Value) ([]codes.Code, bool) {
	list, ok := ReadCodes(v)
	if slices.Contains(list, codes.OK) {
		v.Errorf("%s holds OK, which is no failure; remove it", v.Name)
		return nil, false
	}
	return list, ok
}

// ReadCodes reads a list of status codes, or one alone, by name or number. The list is never nil,
// which in a Budget would mean the defaults.
func ReadCodes(v document.Value) ([]codes.Code, bool) {
	items, ok := []document.Value{v}, true
	if v.IsList() {
		items, ok = v.Items()
	}
	list := []codes.Code{}
	for _, item := range items {
		text, read := item.Text()
		c, known := codesByName[document.Fold(text)]
		known = known && !strings.HasPrefix(text, "-") // Fold drops a minus sign
		if _, _, isHTTP := parseStatuses(text); isHTTP {
			item.Errorf("%s is an HTTP status, not a gRPC code; list it in retryStatuses", text)
		} else if read && !known {
			item.Errorf("unknown status code %q; %s", text, document.Suggest(text, errorCodeNames))
		}
		if ok = ok && known; known && !slices.Contains(list, c) {
			list = append(list, c)
		}
	}
	return list, ok
}

// CodeNames returns the codes as the gRPC specification spells them.
func CodeNames(list []codes.Code) []string {
	names := make([]string, len(list))
	for i, c := range list {
		names[i] = rpccode.Code(c).String()
	}
	return names
}

var codesByName, errorCodeNames = func() (map[string]codes.Code, []string) {
	byName := make(map[string]codes.Code)
	var all []codes.Code
	for c := codes.OK; c <= codes.Unauthenticated; c++ {
		all = append(all, c)
		// Go has one L in Canceled, and the specification two.
		byName[document.Fold(c.String())], byName[document.Fold(rpccode.Code(c).String())] = c, c
		byName[strconv.Itoa(int(c))] = c
	}
	return byName, CodeNames(all[1:])
}()
