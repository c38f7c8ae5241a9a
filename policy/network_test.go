package policy_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/retrybudget/retrybudget/policy"
)

// An sdkError is shaped like the AWS SDK's, which has a status even if no response came.
type sdkError struct {
	status int
	cause  error
}

func (e sdkError) Error() string       { return fmt.Sprintf("StatusCode: %d, %v", e.status, e.cause) }
func (e sdkError) Unwrap() error       { return e.cause }
func (e sdkError) HTTPStatusCode() int { return e.status }

func TestAnSDKErrorWithNoErrorStatusIsJudgedByItsCause(t *testing.T) {
	assert.True(t, web().Retryable(sdkError{0, syscall.ECONNRESET}))
	assert.True(t, web().Retryable(sdkError{200, syscall.ECONNRESET}), "the body broke off")
	assert.False(t, web().Retryable(sdkError{0, errors.New("no credentials")}))
	assert.False(t, web().Retryable(sdkError{403, syscall.ECONNRESET}))
}

func TestWindowsNetworkErrorsAreRetryable(t *testing.T) {
	for name, errno := range map[string]syscall.Errno{
		"WSAECONNRESET": 10054, "WSAECONNREFUSED": 10061, "WSAECONNABORTED": 10053, "WSAEHOSTUNREACH": 10065, "ERROR_CONNECTION_REFUSED": 1225,
	} {
		assert.True(t, web().Retryable(&net.OpError{Op: "read", Err: os.NewSyscallError("wsarecv", errno)}), name)
	}
	assert.False(t, web().Retryable(&net.OpError{Op: "dial", Err: syscall.Errno(10013)}), "WSAEACCES")
}

func TestAStatusThatNoRetryCanMendIsNotRetryable(t *testing.T) {
	for _, code := range []int{501, 505, 506, 508, 510, 511} {
		assert.False(t, web().Retryable(httpError(code)), code)
	}
	for _, code := range []int{500, 502, 503, 504, 507, 522, 529} {
		assert.True(t, web().Retryable(httpError(code)), code)
	}
}

func TestDoRetriesAnHTTP2StreamThatBreaks(t *testing.T) {
	for name, breakIt := range map[string]func(*httptest.Server, net.Conn){
		"a reset": func(*httptest.Server, net.Conn) { panic(http.ErrAbortHandler) },
		"GOAWAY and then a close": func(_ *httptest.Server, conn net.Conn) {
			// The frame says that stream 1, which is this request, was received.
			_, _ = conn.Write([]byte{0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0})
			_ = conn.Close()
		},
	} {
		t.Run(name, func(t *testing.T) {
			type connKey struct{}
			var arrivals atomic.Int32
			server := httptest.NewUnstartedServer(nil)
			server.Config.ConnContext = func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) }
			server.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if arrivals.Add(1) == 1 {
					// An informational answer shows that the server's own first frames have been written.
					w.WriteHeader(http.StatusEarlyHints)
					breakIt(server, r.Context().Value(connKey{}).(net.Conn))
				}
			})
			server.EnableHTTP2 = true
			server.StartTLS()
			defer server.Close()

			var errs []error
			require.NoError(t, policy.Do(t.Context(), web(func(b *policy.Budget) { b.BaseDelay = time.Millisecond }), func(ctx context.Context) error {
				req, err := http.NewRequestWithContext(ctx, http.MethodGet, server.URL, nil)
				require.NoError(t, err)
				resp, err := server.Client().Do(req)
				if err != nil {
					errs = append(errs, err)
					return err
				}
				return resp.Body.Close()
			}))
			require.Len(t, errs, 1)
			assert.Regexp(t, "stream error|GOAWAY", errs[0])
		})
	}
}
