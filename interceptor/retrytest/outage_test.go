package retrytest_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
)

func TestAssertAttemptsWhileDown(t *testing.T) {
	type call = func(context.Context) error
	for name, c := range map[string]struct {
		handler func(ctx context.Context, dependency call) error
		want    string
	}{
		"one layer":         {func(ctx context.Context, dependency call) error { return dependency(ctx) }, "^$"},
		"a dropped context": {func(_ context.Context, dependency call) error { return dependency(context.Background()) }, "9 of " + rig.Get},
		"a loop": {func(ctx context.Context, dependency call) error {
			_ = dependency(ctx)
			return dependency(ctx)
		}, "caused 4 attempts, over the bound of 3"},
		"a retry that outlives the request": {func(ctx context.Context, dependency call) error {
			time.AfterFunc(time.Second, func() { _ = dependency(context.Background()) })
			return dependency(ctx)
		}, "over the bound of 3"},
		"no call at all": {func(context.Context, call) error { return nil }, "no attempt reached"},
	} {
		rig.Bubble(t, name, func(t *testing.T) {
			var (
				faults retrytest.Injector
				got    complaints
			)
			retrying := func(server *rig.Server) call {
				client := server.Client(t, wiring.NewClient(t, policy.Within(5*time.Second)).DialOptions()...)
				return func(ctx context.Context) error { return rig.CallGet(ctx, client) }
			}
			dependency := retrying(rig.Serve(t, new(rig.Service), faults.ServerOptions()...))
			handler := rig.OnGet(func(ctx context.Context) error { return c.handler(ctx, dependency) })
			service := retrying(rig.Serve(t, &rig.Service{OnGet: handler}, wiring.Signals(t)...))

			passed := faults.AssertAttemptsWhileDown(&got, 3, func() { _ = service(t.Context()) })
			assert.Regexp(t, c.want, strings.Join(got, ""))
			assert.Equal(t, got == nil, passed)
			assert.NoError(t, dependency(t.Context()), "the dependency is back")
		})
	}
}
