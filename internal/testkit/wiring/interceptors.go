// Package wiring builds the library's budgets, interceptors and stores for tests. It is apart from rig
// so that rig imports none of the library, and the tests inside any package can use rig without a cycle.
package wiring

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/internal/testkit/scenario"
	"github.com/retrybudget/retrybudget/policy"
)

// NewClient returns a Client, and fails the test if the policy or an option is refused.
func NewClient(t testing.TB, p policy.Policy, opts ...interceptor.Option) *interceptor.Client {
	t.Helper()
	c, err := interceptor.New(p, opts...)
	require.NoError(t, err)
	return c
}

// NewServer returns a Server, and fails the test if an option is refused.
func NewServer(t testing.TB, opts ...interceptor.ServerOption) *interceptor.Server {
	t.Helper()
	s, err := interceptor.NewServer(opts...)
	require.NoError(t, err)
	return s
}

// Signals returns the options that install a new Server, which tells callers when to stop retrying.
func Signals(t testing.TB, opts ...interceptor.ServerOption) []grpc.ServerOption {
	t.Helper()
	return NewServer(t, opts...).ServerOptions()
}

// Stack gives each client of a scenario its own Client, with the budget b and the dial options.
// If withServer is true, it also gives each server its own Server.
func Stack(t testing.TB, b policy.Budget, withServer bool, dial ...grpc.DialOption) scenario.Stack {
	return scenario.Stack{
		Dial: func() []grpc.DialOption { return NewClient(t, b).DialOptions(dial...) },
		Server: func() []grpc.ServerOption {
			if !withServer {
				return nil
			}
			return Signals(t)
		},
	}
}
