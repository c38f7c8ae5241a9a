package httpretry_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/httpretry"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

func always(v httpretry.Verdict) httpretry.Option {
	return httpretry.WithResponseCheck(func(resp *http.Response) httpretry.Verdict {
		if resp.Header.Get("Judge") == "" {
			return httpretry.Verdict{}
		}
		return v
	})
}

func TestVerdicts(t *testing.T) {
	for name, c := range map[string]struct {
		verdict  httpretry.Verdict
		request  string
		status   int
		headers  []string
		arrivals int
		wait     time.Duration
	}{
		"none leaves it to the status":      {httpretry.Verdict{}, "GET /", 503, nil, 2, 0},
		"a 403 is retried":                  {httpretry.Retry(), "GET /", 403, nil, 2, 0},
		"a 200 is retried":                  {httpretry.Retry(), "GET /", 200, nil, 2, 0},
		"a wait is kept":                    {httpretry.RetryAfter(2 * time.Second), "GET /", 403, nil, 2, 2 * time.Second},
		"a wait that is too long ends it":   {httpretry.RetryAfter(time.Hour), "GET /", 403, nil, 1, 0},
		"Retry does not override Safety":    {httpretry.Retry(), "POST /", 503, nil, 1, 0},
		"Retry does not override a stop":    {httpretry.Retry(), "GET /", 503, []string{"Grpc-Retry-Pushback-Ms", "-1"}, 1, 0},
		"Retry overrides a vendor's header": {httpretry.Retry(), "GET /", 503, []string{"X-Should-Retry", "false"}, 2, 0},
		"a 503 is not retried":              {httpretry.DoNotRetry(), "GET /", 503, nil, 1, 0},
		"a 200 stays a success":             {httpretry.DoNotRetry(), "GET /", 200, nil, 1, 0},
		"an unprocessed POST is retried":    {httpretry.Unprocessed(0), "POST /", 429, []string{"Retry-After", "1"}, 2, time.Second},
		"unless its server reports a write": {httpretry.Unprocessed(0), "POST /", 429, []string{"Idempotency-Rerun", "never"}, 1, 0},
	} {
		rig.Bubble(t, name, func(t *testing.T) {
			s := &script{handlers: only(answer(c.status, "first", append(c.headers, "Judge", "1")...), ok)}
			got := dial(t, web(), s, always(c.verdict)).send(t.Context(), c.request, order())
			require.NoError(t, got.err)
			arrivals := s.arrived()
			require.Len(t, arrivals, c.arrivals)
			assert.Equal(t, []string{"first", "done"}[c.arrivals-1], got.body)
			assert.GreaterOrEqual(t, arrivals[c.arrivals-1].at.Sub(arrivals[0].at), c.wait)
		})
	}
}

func TestAnUnprocessedRequest(t *testing.T) {
	refuse := answer(429, "", "Judge", "1")
	rig.Bubble(t, "pays for its retries", func(t *testing.T) {
		s := &script{handlers: only(refuse)}
		c := dial(t, web(), s, always(httpretry.Unprocessed(0)))
		for range 2000 {
			go c.send(t.Context(), "POST /", order())
			time.Sleep(5 * ms)
		}
		time.Sleep(time.Minute)
		assert.Less(t, len(s.arrived()), 2200)
	})
	rig.Bubble(t, "does not excuse the attempt after it", func(t *testing.T) {
		s := &script{handlers: only(refuse, hang)}
		gaveUp(t, dial(t, web(), s, always(httpretry.Unprocessed(0))).send(t.Context(), "POST /", order()).err, policy.ReasonUnsafe)
		assert.Len(t, s.arrived(), 2)
	})
	rig.Bubble(t, "leaves no write behind in a Do", func(t *testing.T) {
		s := &script{handlers: only(refuse, ok)}
		c := dial(t, web(attempts(1)), s, always(httpretry.Unprocessed(0)))
		assert.NoError(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			return policy.HTTPError(&http.Response{StatusCode: c.send(ctx, "POST /", order()).status})
		}))
	})
}

func TestTheCallerGetsTheBodyThatACheckHasRead(t *testing.T) {
	for _, size := range []int{0, 10, 64 << 10, 300 << 10} {
		for _, wanted := range []int64{0, 5, 1 << 20} {
			for _, status := range []int{200, 503} {
				rig.Bubble(t, fmt.Sprint(wanted, " of ", size, " bytes of a ", status), func(t *testing.T) {
					text := strings.Repeat("0123456789", size)[:size]
					check := func(resp *http.Response) httpretry.Verdict {
						start, err := io.ReadAll(io.LimitReader(resp.Body, wanted))
						assert.NoError(t, err)
						assert.Equal(t, text[:min(size, int(wanted), 64<<10)], string(start))
						assert.NoError(t, resp.Body.Close())
						return httpretry.Verdict{}
					}
					c := dial(t, web(), answer(status, text), httpretry.WithResponseCheck(check))
					// The response is also read ahead during a wait, which no retry then follows.
					defer time.AfterFunc(10*ms, func() { assert.NoError(t, c.transport.Update(web(func(b *policy.Budget) { b.RetriesOff = true }))) }).Stop()
					got := c.send(t.Context(), "GET /", nil)
					require.NoError(t, got.err)
					assert.Equal(t, text, got.body)
				})
			}
		}
	}
	rig.Bubble(t, "a body that stalls under the check times the attempt out", func(t *testing.T) {
		readAll := func(resp *http.Response) httpretry.Verdict { _, _ = io.ReadAll(resp.Body); return httpretry.Verdict{} }
		c := dial(t, web(), &script{handlers: only(halfAnswer(hang), ok)}, httpretry.WithResponseCheck(readAll))
		assert.Equal(t, "done", c.send(t.Context(), "GET /", nil).body)
		assert.Equal(t, []policy.Reason{policy.ReasonTimeout, policy.ReasonOK}, c.reasons())
	})
}

func TestWhichHeadersAThirdPartyGets(t *testing.T) {
	const previous, key, timeout = "Grpc-Previous-Rpc-Attempts", "Idempotency-Key", "Retry-Timeout-Ms"
	for name, c := range map[string]struct {
		budget        policy.Budget
		request       string
		headers       []string
		with, without []string
	}{
		"a retried GET":         {within(), "GET /", nil, []string{previous, timeout}, nil},
		"a Confirmed POST":      {within(), "POST /", nil, []string{key, timeout}, nil},
		"its caller's key":      {within(), "POST /", []string{key, "k"}, []string{key, timeout}, []string{key}},
		"a retried, Keyed POST": {within(keyed), "POST /", nil, []string{previous, key, timeout}, []string{key}},
	} {
		rig.Bubble(t, name, func(t *testing.T) {
			added := func(opts ...httpretry.Option) []string {
				s := &script{handlers: only(down)}
				dial(t, c.budget, s, opts...).send(t.Context(), c.request, order(), c.headers...)
				last := s.arrived()[len(s.arrived())-1].header
				for _, usual := range []string{"User-Agent", "Accept-Encoding", "Content-Length"} {
					last.Del(usual)
				}
				return slices.Sorted(maps.Keys(last))
			}
			assert.Equal(t, c.with, added())
			assert.Equal(t, c.without, added(httpretry.WithoutRetryHeaders()))
		})
	}
}
