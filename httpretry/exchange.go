package httpretry

import (
	"cmp"
	"crypto/sha256"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/retrybudget/retrybudget/internal/wire"
	"github.com/retrybudget/retrybudget/internal/wire/match"
)

// An exchange is an HTTP request and its response's headers, as an engine.Exchange.
type exchange struct {
	request *http.Request
	out     http.Header
	name    string
}

// nameOf returns a name for r that holds nothing of its URL.
func nameOf(r *http.Request) string {
	path := ""
	// A ServeMux's pattern may begin with a method and a host.
	if i := strings.IndexByte(r.Pattern, '/'); i >= 0 {
		path = r.Pattern[i:]
	}
	return match.KnownVerb(r.Method) + " " + cmp.Or(path, "/*")
}

func (e exchange) Method() string              { return e.name }
func (e exchange) Stream() bool                { return false }
func (e exchange) Header(name string) []string { return e.request.Header[canonical(name)] }

func (e exchange) RetrySignals() (retry, byEnvoy bool) { return wire.ReadRetrySignals(e.Header) }

// Fingerprint leaves out the body, which only the handler may read. A derived key covers the body of its own call,
// unless that is forwarded unread. Then it is for the backend to notice a key that comes again with another body.
func (e exchange) Fingerprint() ([]byte, error) {
	sum := sha256.Sum256([]byte(e.request.URL.RequestURI()))
	return sum[:], nil
}

func (e exchange) SetTrailer(name, value string) { e.out.Set(canonical(name), value) }

func (e exchange) HandlerPushback(now time.Time) wire.Pushback {
	return wire.FromMetadata(signalsIn(e.out), now)
}

// SendPushback replaces the handler's own pushback with the stricter of that and p. A reverse proxy's is a copy of
// what its backend said.
func (e exchange) SendPushback(p wire.Pushback) {
	own := e.HandlerPushback(time.Now())
	all := p.Merge(own)
	longerHint := p.Hinted && (!own.Hinted || p.Hint > own.Hint)
	if longerHint {
		e.SetTrailer(wire.RetryAfter, wholeSeconds(p.Hint))
	}
	switch {
	case p.Stop || p.Spent > 0:
		e.out.Del(wire.Stalled)
		e.out.Del(wire.Spent)
		e.SetTrailer(wire.PushbackMs, wire.DoNotRetry)
		if !all.Stop {
			e.SetTrailer(wire.Spent, strconv.Itoa(all.Spent))
		}
	case longerHint && e.out.Get(wire.PushbackMs) != wire.DoNotRetry && !own.Stop:
		e.SetTrailer(wire.PushbackMs, wire.FormatHint(p.Hint))
	}
}
