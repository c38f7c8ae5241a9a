package recipes_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

func banner(ctx context.Context, client testsvc.TestServiceClient) (string, error) {
	reply, err := client.Get(policy.Optional(ctx), &testsvc.GetRequest{Id: "banner"}, interceptor.Total(300*time.Millisecond))
	if _, gaveUp := errors.AsType[*policy.Error](err); gaveUp {
		return "Welcome!", nil
	}
	return reply.GetValue(), err
}

func within(t *testing.T, opts ...interceptor.Option) *interceptor.Client {
	retry, err := interceptor.New(policy.Within(5*time.Second), opts...)
	require.NoError(t, err)
	return retry
}

func TestTheFallbackStandsInOnlyForAFailingDependency(t *testing.T) {
	for name, c := range map[string]struct {
		fault    retrytest.Fault
		deadline time.Duration
		value    string
		code     codes.Code
	}{
		"it answers":         {retrytest.Pass(), time.Second, "fresh", codes.OK},
		"it is down":         {retrytest.Fail(codes.Unavailable), time.Second, "Welcome!", codes.OK},
		"it hangs":           {retrytest.Hang(), time.Second, "Welcome!", codes.OK},
		"it says stop":       {retrytest.PushBack(-1), time.Second, "Welcome!", codes.OK},
		"the request is bad": {retrytest.Fail(codes.InvalidArgument), time.Second, "", codes.InvalidArgument},
		"our time runs out":  {retrytest.Hang(), 100 * time.Millisecond, "Welcome!", codes.OK},
	} {
		synctest.Test(t, func(t *testing.T) {
			var faults retrytest.Injector
			faults.Always(get, c.fault)
			ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
			defer cancel()
			began := time.Now()
			value, err := banner(ctx, connect(t, within(t), fresh, faults.ServerOptions()...))
			assert.Equal(t, c.value, value, name)
			assert.Equal(t, c.code, status.Code(err), name)
			assert.LessOrEqual(t, time.Since(began), 300*time.Millisecond, name)
		})
	}
}

func TestAHandlerThatFellBackCanStillBeRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var faults retrytest.Injector
		faults.Always(get, retrytest.Fail(codes.Unavailable))
		banners := connect(t, within(t), fresh, faults.ServerOptions()...)
		signals, err := interceptor.NewServer()
		require.NoError(t, err)
		front := connect(t, within(t), func(ctx context.Context) (string, error) {
			value, err := banner(ctx, banners)
			if !retrytest.IsRetry(ctx) {
				return "", status.Error(codes.Unavailable, "something else failed")
			}
			return value, err
		}, signals.ServerOptions()...)

		reply, err := front.Get(t.Context(), &testsvc.GetRequest{})
		require.NoError(t, err)
		assert.Equal(t, "Welcome!", reply.GetValue())
	})
}
