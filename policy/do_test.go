package policy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func httpError(code int, retryAfter ...string) error {
	return policy.HTTPError(&http.Response{StatusCode: code, Header: http.Header{"Retry-After": retryAfter}})
}

func TestClassification(t *testing.T) {
	plain := errors.New("no such order")
	retryable := []error{
		errDown, status.Error(codes.ResourceExhausted, "busy"), status.Error(codes.DeadlineExceeded, ""),
		&net.OpError{Op: "read", Err: os.NewSyscallError("read", syscall.ECONNRESET)}, syscall.ECONNREFUSED,
		os.ErrDeadlineExceeded, context.DeadlineExceeded, io.ErrUnexpectedEOF, &net.DNSError{IsTemporary: true},
		httpError(408), httpError(429), httpError(500), httpError(503),
		policy.Temporary(plain), policy.RetryAfter(plain, time.Second), policy.Temporary(policy.Permanent(plain)),
	}
	final := []error{
		plain, io.EOF, context.Canceled, &net.DNSError{IsNotFound: true}, httpError(400), httpError(404),
		status.Error(codes.ResourceExhausted, "grpc: received message larger than max (5 vs. 4)"), policy.Permanent(errDown),
	}
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		if code != codes.Unavailable && code != codes.ResourceExhausted && code != codes.DeadlineExceeded {
			final = append(final, status.Error(code, ""))
		}
	}
	for want, errs := range map[bool][]error{true: retryable, false: final} {
		for _, err := range errs {
			assert.Equal(t, want, web().Retryable(err), "%v", err)
			assert.Equal(t, want, web().Retryable(fmt.Errorf("wrapped: %w", err)), "wrapped %v", err)
		}
	}
	assert.False(t, web().Retryable(nil))
	assert.NoError(t, httpError(304))
}

func TestRetryableNeedsAHintIfTheBudgetDoes(t *testing.T) {
	b := web(func(b *policy.Budget) { b.ExhaustedNeedsHint = true })
	busy := status.New(codes.ResourceExhausted, "busy")
	hinted, err := busy.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Second)})
	require.NoError(t, err)
	assert.False(t, b.Retryable(busy.Err()))
	assert.True(t, b.Retryable(hinted.Err()))
	assert.True(t, b.Retryable(policy.Temporary(busy.Err())))
	assert.True(t, b.Retryable(errDown))
}

func TestMarksKeepTheError(t *testing.T) {
	for _, mark := range []func(error) error{policy.Permanent, policy.Temporary, func(err error) error { return policy.RetryAfter(err, 1) }} {
		assert.NoError(t, mark(nil))
		assert.ErrorIs(t, mark(errDown), errDown)
		assert.EqualError(t, mark(errDown), errDown.Error())
		assert.Equal(t, "down", status.Convert(mark(errDown)).Message())
	}
}

// runs calls Do with a function that gives err, and returns when each run began.
func runs(ctx context.Context, b policy.Budget, err error) (began []time.Duration, _ error) {
	start := time.Now()
	err = policy.Do(ctx, b, func(context.Context) error {
		began = append(began, time.Since(start))
		return err
	})
	return began, err
}

func TestDo(t *testing.T) {
	bubble := func(name string, test func(t *testing.T)) {
		t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
	}
	bubble("an error that is not retryable comes back untouched", func(t *testing.T) {
		notFound := httpError(404)
		began, err := runs(t.Context(), web(), notFound)
		assert.Len(t, began, 1)
		assert.Same(t, notFound, err)
	})
	bubble("nothing sleeps after the last attempt", func(t *testing.T) {
		start := time.Now()
		began, err := runs(t.Context(), web(), io.ErrUnexpectedEOF)
		require.Len(t, began, 3)
		assert.Equal(t, began[2], time.Since(start))
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
		assert.EqualError(t, err, "escalate (attempts_used) after 3 attempts: unexpected EOF")
	})
	for name, err := range map[string]error{"HTTP": httpError(429, "2"), "marked": policy.RetryAfter(io.EOF, 2*time.Second)} {
		bubble("a hint is obeyed: "+name, func(t *testing.T) {
			began, _ := runs(t.Context(), web(), fmt.Errorf("fetching: %w", err))
			require.Len(t, began, 3)
			assert.InDelta(t, 2200*time.Millisecond, began[1], float64(200*time.Millisecond))
		})
	}
	bubble("a hint that cannot fit is handed back", func(t *testing.T) {
		began, err := runs(t.Context(), web(), httpError(503, "3600"))
		assert.Len(t, began, 1)
		e, ok := errors.AsType[*policy.Error](err)
		require.True(t, ok)
		assert.Equal(t, time.Hour, e.RetryAfter)
	})
	bubble("a hung attempt is cut off", func(t *testing.T) {
		start, hung := time.Now(), false
		assert.NoError(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			if hung = !hung; hung {
				<-ctx.Done()
				return errors.New("driver: query interrupted")
			}
			return nil
		}))
		assert.InDelta(t, 1600*time.Millisecond, time.Since(start), float64(30*time.Millisecond))
	})
	bubble("cancelling ends a wait at once, and starts nothing", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		start := time.Now()
		time.AfterFunc(time.Millisecond, cancel)
		_, err := runs(ctx, web(), errDown)
		assert.Equal(t, time.Millisecond, time.Since(start))
		assert.ErrorIs(t, err, context.Canceled)
		assert.ErrorIs(t, err, errDown)

		began, err := runs(ctx, web(), nil)
		assert.Empty(t, began)
		assert.ErrorIs(t, err, context.Canceled)
	})
	bubble("the cause of a cancellation is kept", func(t *testing.T) {
		shutdown := errors.New("shutting down")
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Millisecond, func() { cancel(shutdown) })
		_, waiting := runs(ctx, web(), errDown)
		assert.Equal(t, codes.Canceled, status.Code(waiting))
		_, before := runs(ctx, web(), nil)
		ctx, cancel = context.WithCancelCause(t.Context())
		running := policy.Do(ctx, web(), func(context.Context) error { cancel(shutdown); return errDown })
		for _, err := range []error{waiting, before, running} {
			assert.ErrorIs(t, err, shutdown)
			assert.ErrorContains(t, err, shutdown.Error())
		}
		assert.ErrorIs(t, before, context.Canceled)

		ctx, stop := context.WithTimeoutCause(t.Context(), 0, shutdown)
		defer stop()
		_, late := runs(ctx, web(), nil)
		assert.ErrorIs(t, late, shutdown)
		assert.ErrorIs(t, late, context.DeadlineExceeded)
	})
	bubble("an unsafe function runs once", func(t *testing.T) {
		for _, s := range []policy.Safety{policy.Unsafe, policy.Confirmed} {
			began, err := runs(t.Context(), web(wiring.Safety(s)), errDown)
			assert.Len(t, began, 1)
			assert.ErrorContains(t, err, "stop (unsafe)")
		}
	})
	bubble("nested loops are one layer", func(t *testing.T) {
		innermost := 0
		err := policy.Do(t.Context(), policy.ScheduledJob(), func(ctx context.Context) error {
			began, err := runs(ctx, web(), errDown)
			innermost += len(began)
			return policy.Temporary(errors.New("rebuilt: " + err.Error()))
		})
		assert.Equal(t, 3, innermost)
		assert.ErrorContains(t, err, "stop (retry_below)")
	})
	bubble("bad input runs nothing", func(t *testing.T) {
		never := func(context.Context) error { t.Error("it ran"); return nil }
		assert.ErrorContains(t, policy.Do(t.Context(), policy.Budget{}, never), "MaxAttempts")
		assert.ErrorContains(t, policy.Do(t.Context(), web(), never, policy.WithKey("", "k")), "scope is empty")
		assert.ErrorContains(t, policy.Do(t.Context(), web(), never, policy.WithKey("s", "")), "1 to 255 characters")
		assert.ErrorContains(t, policy.Do(t.Context(), web(), never, nil), "DoOption is nil")
	})
}

// The errors that net/http really returns are wrapped in ways that no table would guess.
func TestDoOverRealHTTP(t *testing.T) {
	fetch := func(url string) (attempts int, err error) {
		client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
		b := policy.Budget{Total: time.Minute, AttemptTimeout: 20 * time.Second, MaxAttempts: 4}
		err = policy.Do(t.Context(), b, func(ctx context.Context) error {
			attempts++
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
			require.NoError(t, err)
			resp, err := client.Do(req)
			if err != nil {
				return err
			}
			_, err = io.ReadAll(resp.Body)
			return errors.Join(err, resp.Body.Close(), policy.HTTPError(resp))
		})
		return attempts, err
	}

	var arrivals atomic.Int32
	flaky := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		switch arrivals.Add(1) {
		case 1:
			panic(http.ErrAbortHandler)
		case 2:
			w.Header().Set("Content-Length", "100") // and no body
		case 3:
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	attempts, err := fetch(flaky.URL)
	assert.NoError(t, err)
	assert.Equal(t, 4, attempts)

	flaky.Close()
	attempts, err = fetch(flaky.URL)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.Equal(t, 4, attempts)

	untrusted := httptest.NewUnstartedServer(http.NotFoundHandler())
	untrusted.Config.ErrorLog = log.New(io.Discard, "", 0)
	untrusted.StartTLS()
	defer untrusted.Close()
	attempts, err = fetch(untrusted.URL)
	assert.ErrorContains(t, err, "certificate")
	assert.Equal(t, 1, attempts)
}
