package httpretry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/policy"
)

// These tests are about what real APIs and proxies do.

// chargeFor answers 409 to a key whose first request is still running, as Stripe does.
func chargeFor(takes time.Duration) http.HandlerFunc {
	var started, finished atomic.Bool
	return func(w http.ResponseWriter, r *http.Request) {
		if !started.Swap(true) {
			time.Sleep(takes)
			finished.Store(true)
		}
		if !finished.Load() {
			answer(409, "in progress")(w, r)
			return
		}
		ok(w, r)
	}
}

func TestAConflictWithAnEarlierAttempt(t *testing.T) {
	rig.Bubble(t, "is asked about again", func(t *testing.T) {
		c, s := overPipes(t, web(keyed), chargeFor(3*time.Second))
		assert.Equal(t, "done", c.send(t.Context(), "POST /pay", order()).body)
		assert.Len(t, s.arrived(), 3)
	})
	rig.Bubble(t, "is never passed off as a refusal", func(t *testing.T) {
		c, _ := overPipes(t, web(keyed), chargeFor(time.Minute))
		err := c.send(t.Context(), "POST /pay", order()).err
		gaveUp(t, err, policy.ReasonAttemptsUsed)
		assert.ErrorContains(t, err, "may still be running")
		time.Sleep(time.Minute)
	})
	rig.Bubble(t, "is not forgotten when a later attempt is refused", func(t *testing.T) {
		c, _ := overPipes(t, web(keyed), abort, answer(409, ""), answer(429, ""))
		assert.ErrorContains(t, c.send(t.Context(), "POST /pay", order()).err, "may still be running")
	})
	rig.Bubble(t, "is settled by a final answer", func(t *testing.T) {
		c, _ := overPipes(t, web(keyed), abort, answer(409, ""), answer(402, ""))
		assert.Equal(t, 402, c.send(t.Context(), "POST /pay", order()).status)
	})
	rig.Bubble(t, "may follow a proxy's timeout", func(t *testing.T) {
		c, _ := overPipes(t, web(keyed), answer(504, ""), answer(409, ""), ok)
		assert.Equal(t, "done", c.send(t.Context(), "POST /pay", order()).body)
	})
	for name, handlers := range map[string][]http.HandlerFunc{
		"to a first attempt":   {answer(409, "")},
		"after a refusal":      {answer(429, ""), answer(409, "")},
		"that is a replay":     {hang, answer(409, "", "Idempotent-Replayed", "true")},
		"that is called final": {hang, answer(409, "", "Stripe-Should-Retry", "false")},
	} {
		rig.Bubble(t, "is not a 409 "+name, func(t *testing.T) {
			c, s := overPipes(t, web(keyed), handlers...)
			assert.Equal(t, 409, c.send(t.Context(), "POST /pay", order()).status)
			assert.Len(t, s.arrived(), len(handlers))
		})
	}
}

func TestVendorsHeaders(t *testing.T) {
	for _, name := range []string{"Stripe-Should-Retry", "X-Should-Retry"} {
		for _, c := range []struct {
			request, says    string
			status, arrivals int
		}{
			{"GET /", "true", 400, 3}, {"GET /", "false", 503, 1}, {"GET /", "perhaps", 503, 3},
			{"GET /", "true", 200, 1}, {"POST /", "true", 503, 1},
		} {
			rig.Bubble(t, fmt.Sprint(name, c), func(t *testing.T) {
				client, s := overPipes(t, web(), answer(c.status, "", name, c.says))
				assert.Equal(t, c.status, client.send(t.Context(), c.request, nil).status)
				assert.Len(t, s.arrived(), c.arrivals)
			})
		}
	}
	for _, headers := range [][]string{
		{"Retry-After", "1.5"}, {"Retry-After-Ms", "1500"}, {"Retry-After-Ms", "1500.0", "Retry-After", "60"}, {"Retry-After-Ms", "NaN", "Retry-After", "1.5"},
	} {
		rig.Bubble(t, fmt.Sprint(headers), func(t *testing.T) {
			c, s := overPipes(t, web(), answer(429, "", headers...), ok)
			require.Equal(t, "done", c.send(t.Context(), "GET /", nil).body)
			assert.GreaterOrEqual(t, s.arrived()[1].at.Sub(s.arrived()[0].at), 1500*ms)
		})
	}
}

func TestAForwardProxyThatCannotConnect(t *testing.T) {
	for status, tries := range map[int]int{502: 3, 503: 3, 504: 3, 403: 1, 407: 1} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			s := &script{handlers: []http.HandlerFunc{answer(status, "")}}
			proxy := httptest.NewServer(s)
			defer proxy.Close()
			address, err := url.Parse(proxy.URL)
			require.NoError(t, err)
			c := newClient(t, web(quick), &http.Transport{Proxy: http.ProxyURL(address)}, "https://api.test")
			assert.ErrorContains(t, c.send(t.Context(), "POST /", order()).err, http.StatusText(status))
			assert.Len(t, s.arrived(), tries)
		})
	}
}

func TestIdleTimeoutEndsABodyThatStalls(t *testing.T) {
	budget := web(func(b *policy.Budget) { b.IdleTimeout = 10 * time.Second })
	trickle := func(w http.ResponseWriter, r *http.Request) {
		for range 3 {
			_, _ = io.WriteString(w, "part ")
			w.(http.Flusher).Flush()
			time.Sleep(9 * time.Second)
		}
		select {
		case <-r.Context().Done():
		case <-time.After(time.Hour):
		}
	}
	rig.Bubble(t, "each wait is timed by itself", func(t *testing.T) {
		c, _ := overPipes(t, budget, trickle)
		start := time.Now()
		got := c.send(t.Context(), "GET /", nil)
		assert.Equal(t, "part part part ", got.body)
		assert.ErrorIs(t, got.err, context.DeadlineExceeded)
		assert.True(t, os.IsTimeout(got.err))
		assert.Equal(t, 28*time.Second, time.Since(start))
	})
	rig.Bubble(t, "a slow reader is no stall", func(t *testing.T) {
		c, _ := overPipes(t, budget, answer(200, strings.Repeat("x", 100_000)))
		resp, err := c.Get(c.url)
		require.NoError(t, err)
		_, err = resp.Body.Read(make([]byte, 1))
		require.NoError(t, err)
		time.Sleep(time.Minute)
		_, err = io.Copy(io.Discard, resp.Body)
		assert.NoError(t, errors.Join(err, resp.Body.Close()))
	})
}

func TestADeadHostDoesNotPauseAnother(t *testing.T) {
	for _, hosts := range [][]string{{"dead.test", "well.test"}, {"well.test", "dead.test"}} {
		rig.Bubble(t, hosts[0]+" is called first", func(t *testing.T) {
			var atDead, failed atomic.Int32
			base := rig.ServeHTTP(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Host == "dead.test" {
					atDead.Add(1)
					down(w, r)
				}
			}))
			c := newClient(t, web(func(b *policy.Budget) { b.MaxPause = 300 * ms }), base, "http://")
			c.send(t.Context(), "GET "+hosts[0], nil)
			var calls sync.WaitGroup
			for i := range 4000 {
				calls.Go(func() { c.send(t.Context(), "GET dead.test", nil) })
				if i%800 == 799 {
					calls.Go(func() {
						if start := time.Now(); c.send(t.Context(), "GET well.test", nil).status != 200 || time.Since(start) > 0 {
							failed.Add(1)
						}
					})
				}
				time.Sleep(5 * ms)
			}
			calls.Wait()
			assert.Zero(t, failed.Load(), "calls to the healthy host that failed or were held")
			assert.Less(t, atDead.Load(), int32(1000), "calls to the dead host still pause")
		})
	}
}

func TestEndpointsTeachNothingAboutEachOther(t *testing.T) {
	unrepeatable := answer(200, "", "Idempotency-Rerun", "never")
	for _, c := range []struct {
		taught, others, lost string
		arrivals             int
	}{
		{"/pay", "/other", "/pay", 1}, {"/pay", "", "/other", 3}, {"/v1/pay", "", "/v2/pay", 3}, {"/orders/7/pay", "/other", "/orders/8/pay", 1},
	} {
		rig.Bubble(t, fmt.Sprint(c), func(t *testing.T) {
			var losing atomic.Bool
			client, s := overPipes(t, web(keyed), func(w http.ResponseWriter, r *http.Request) {
				if losing.Load() {
					hang(w, r)
				} else if r.URL.Path == c.taught {
					unrepeatable(w, r)
				}
			})
			client.send(t.Context(), "POST "+c.taught, order())
			for i := 0; c.others != "" && i < 100; i++ {
				client.send(t.Context(), "POST "+c.others, order())
			}
			losing.Store(true)
			before := len(s.arrived())
			require.Error(t, client.send(t.Context(), "POST "+c.lost, order()).err)
			assert.Len(t, s.arrived(), before+c.arrivals)
		})
	}
}

func TestABaseTransportMayCallAnotherDependencyAtTheSamePath(t *testing.T) {
	rig.Bubble(t, "that call keeps its policy", func(t *testing.T) {
		base := rig.ServeHTTP(t, &script{handlers: []http.HandlerFunc{down, ok}})
		other := newClient(t, web(), base, "http://auth.test")
		c := newClient(t, web(), roundTripper(func(r *http.Request) (*http.Response, error) {
			assert.Equal(t, "done", other.send(r.Context(), "GET /graphql", nil).body)
			return base.RoundTrip(r)
		}), "http://api.test")
		assert.Equal(t, "done", c.send(t.Context(), "GET /graphql", nil).body)
		assert.Empty(t, c.layers)
	})
	rig.Bubble(t, "but one that only chooses a host is still a second layer", func(t *testing.T) {
		inner, s := overPipes(t, web(), down)
		c := newClient(t, web(), roundTripper(func(r *http.Request) (*http.Response, error) {
			r = r.Clone(r.Context())
			r.URL.Host = "replica.test"
			return inner.transport.RoundTrip(r)
		}), "http://api.test")
		c.send(t.Context(), "GET /", nil)
		assert.Len(t, s.arrived(), 3)
	})
}

func TestTheCauseOfTheCallersDeadlineIsKept(t *testing.T) {
	rig.Bubble(t, "in each of 300 calls", func(t *testing.T) {
		cause := errors.New("the page is due")
		for range 300 {
			c, _ := overPipes(t, within(), hang)
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, cause)
			err := c.send(ctx, "GET /", nil).err
			cancel()
			require.ErrorIs(t, err, cause)
			require.NotContains(t, err.Error(), "attempt's timeout")
		}
	})
}

func TestOurOwnTimeoutIsANetError(t *testing.T) {
	rig.Bubble(t, "for a caller of RoundTrip", func(t *testing.T) {
		c, _ := overPipes(t, web(), hang)
		_, err := c.transport.RoundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, c.url, nil)) //nolint:bodyclose // there is no response
		timeout, is := err.(net.Error)                                                                           //nolint:errorlint // many callers ask in this way
		assert.True(t, is && timeout.Timeout())
	})
}
