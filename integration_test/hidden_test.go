package integration_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/underrace"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// asRetryAbove marks the calls under ctx as made for someone's retry.
func asRetryAbove(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "retry-upstream", "1")
}

// thrice is a retry loop as people write one.
func thrice(f func() error) (err error) {
	for range 3 {
		if err = f(); err == nil {
			break
		}
		time.Sleep(10 * ms)
	}
	return err
}

// relay starts a service whose Get runs handle, and the service beneath it, whose Get and Charge are down.
func relay(t *testing.T, server []grpc.ServerOption, handle func(context.Context, *fixture) error) (top, bottom *fixture) {
	t.Helper()
	patient := web(func(b *policy.Budget) { b.AttemptTimeout, b.Total = time.Minute, time.Hour })
	top, bottom = setup{server: server}.start(t, patient), start(t, web(func(b *policy.Budget) { b.Allowance.Disabled = true }))
	bottom.Always(rig.Get, unavailable)
	bottom.Always(rig.Charge, unavailable)
	top.service.OnGet = onGet(func(ctx context.Context) error { return handle(ctx, bottom) })
	return top, bottom
}

func getOnce(ctx context.Context, f *fixture) error { return get(ctx, f) }

func getInALoop(ctx context.Context, f *fixture) error {
	return thrice(func() error { return get(ctx, f) })
}

func TestAServerThatLacksNewServer(t *testing.T) {
	bubble(t, "is reported, and its calls beneath a retry get one attempt", func(t *testing.T) {
		top, bottom := relay(t, nil, getOnce)
		require.Error(t, get(t.Context(), top))
		assert.Equal(t, [][]string{nil, nil, nil, {"1"}, {"1"}}, headerOf(bottom.Arrivals(rig.Get), "retry-upstream"))
		assert.Equal(t, []string{"missing-server"}, bottom.layers)
		assert.Empty(t, top.layers)
	})
	bubble(t, "is reported along with a loop in its handler", func(t *testing.T) {
		top, bottom := relay(t, nil, getInALoop)
		require.Error(t, get(t.Context(), top))
		assert.Len(t, bottom.Arrivals(rig.Get), 5+3+3)
		assert.Equal(t, []string{"missing-server", "handler-loop"}, bottom.layers)
	})
	bubble(t, "gets one attempt beneath a retry with a Do around the call", func(t *testing.T) {
		top, bottom := relay(t, nil, func(ctx context.Context, f *fixture) error {
			return policy.Do(ctx, web(), func(ctx context.Context) error { return get(ctx, f) })
		})
		require.Error(t, get(t.Context(), top))
		assert.Len(t, bottom.Arrivals(rig.Get), 5)
	})
	bubble(t, "is reported behind a deduplicator", func(t *testing.T) {
		top, bottom := relay(t, wiring.Deduplicating(t, idempotency.NewMemoryStore()), getOnce)
		top.service.OnCharge = onCharge(func(ctx context.Context) error { return getInALoop(ctx, bottom) })
		require.Error(t, charge(t.Context(), top))
		assert.Len(t, bottom.Arrivals(rig.Get), 5+3+3)
		assert.Equal(t, []string{"missing-server", "handler-loop"}, bottom.layers)
	})
	bubble(t, "work that outlives the request has its retries", func(t *testing.T) {
		later := make(chan context.Context, 1)
		top, bottom := relay(t, nil, func(ctx context.Context, _ *fixture) error {
			later <- context.WithoutCancel(ctx)
			return nil
		})
		require.NoError(t, get(asRetryAbove(t.Context()), top))
		time.Sleep(time.Second)
		require.Error(t, getInALoop(<-later, bottom))
		assert.Len(t, bottom.Arrivals(rig.Get), 9)
		assert.NotContains(t, bottom.layers, "handler-loop")
	})
	bubble(t, "a stream that was opened on a retry has them after a first answer", func(t *testing.T) {
		top, bottom := relay(t, nil, getOnce)
		top.service.OnWatch = func(_ *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
			assert.Error(t, get(stream.Context(), bottom))
			bottom.Script(rig.Get, retrytest.Pass())
			assert.NoError(t, get(stream.Context(), bottom))
			return get(stream.Context(), bottom)
		}
		_, err := watch(asRetryAbove(t.Context()), top, 1)
		require.Error(t, err)
		assert.Len(t, bottom.Arrivals(rig.Get), 1+1+3)
		assert.Equal(t, []string{"missing-server"}, bottom.layers)
	})
	bubble(t, "a server that has NewServer is not reported", func(t *testing.T) {
		top, bottom := relay(t, append(signals(t), wiring.Deduplicating(t, idempotency.NewMemoryStore())...), getOnce)
		top.service.OnCharge = onCharge(func(ctx context.Context) error { return get(ctx, bottom) })
		require.Error(t, get(t.Context(), top))
		require.Error(t, charge(t.Context(), top))
		assert.Empty(t, bottom.layers)
	})
}

// withAndWithoutNewServer runs a test both ways, since a request's calls are remembered in different places.
func withAndWithoutNewServer(t *testing.T, name string, test func(*testing.T, []grpc.ServerOption)) {
	t.Helper()
	bubble(t, name, func(t *testing.T) { test(t, signals(t)) })
	bubble(t, name+", without NewServer", func(t *testing.T) { test(t, nil) })
}

func getOf(ctx context.Context, f *fixture, id int) error {
	_, err := f.Get(ctx, &testsvc.GetRequest{Id: strconv.Itoa(id)})
	return err
}

func TestAHandlersOwnLoop(t *testing.T) {
	for name, loop := range map[string]func(context.Context, *fixture) error{
		"around a call": getInALoop,
		"with a key of its own": func(ctx context.Context, f *fixture) error {
			return thrice(func() error { return get(ctx, f, idempotency.Key("order-7")) })
		},
		"around a Do": func(ctx context.Context, f *fixture) error {
			return thrice(func() error {
				return policy.Do(ctx, web(), func(ctx context.Context) error { return get(ctx, f) })
			})
		},
		"with a timeout for each try": func(ctx context.Context, f *fixture) error {
			return thrice(func() error {
				ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
				defer cancel()
				return get(ctx, f)
			})
		},
	} {
		withAndWithoutNewServer(t, name, func(t *testing.T, server []grpc.ServerOption) {
			top, bottom := relay(t, server, loop)
			for range 2 {
				require.Error(t, get(t.Context(), top, interceptor.NoRetry()))
			}
			once := [][]string{nil, nil, nil, {"1"}, {"1"}}
			assert.Equal(t, append(once, once...), headerOf(bottom.Arrivals(rig.Get), "retry-upstream"), "each request starts afresh")
			assert.Contains(t, bottom.layers, "handler-loop")
		})
	}
	bubble(t, "keeps its own keys", func(t *testing.T) {
		top, bottom := relay(t, signals(t), func(ctx context.Context, f *fixture) error {
			return thrice(func() error { return charge(ctx, f) })
		})
		require.Error(t, get(t.Context(), top))
		keys := keysOf(bottom.Arrivals(rig.Charge))
		assert.Len(t, keys, 5)
		assert.Equal(t, 3, distinct(keys))
	})
	bubble(t, "over more calls than are remembered", func(t *testing.T) {
		top, bottom := relay(t, signals(t), func(ctx context.Context, f *fixture) error {
			for id := range 40 {
				assert.Error(t, thrice(func() error { return getOf(ctx, f, id) }))
			}
			return nil
		})
		require.NoError(t, get(t.Context(), top))
		assert.Len(t, bottom.Arrivals(rig.Get), 40*5)
	})
	bubble(t, "has its retries back after a success", func(t *testing.T) {
		top, bottom := relay(t, signals(t), func(ctx context.Context, f *fixture) error {
			assert.NoError(t, getInALoop(ctx, f))
			return get(ctx, f)
		})
		bottom.Script(rig.Get, unavailable, unavailable, unavailable, retrytest.Pass())
		require.Error(t, get(t.Context(), top))
		assert.Len(t, bottom.Arrivals(rig.Get), 3+1+3)
	})
}

type user string

func (u user) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"user": string(u)}, nil
}

func (user) RequireTransportSecurity() bool { return false }

func TestWhatIsNoLoop(t *testing.T) {
	poll := func(ctx context.Context, f *fixture) error {
		f.Script(rig.Get, retrytest.Pass())
		for range 5 {
			_ = get(ctx, f) // A poller just asks again.
			time.Sleep(100 * ms)
		}
		return nil
	}
	for name, c := range map[string]struct {
		handle   func(context.Context, *fixture) error
		arrivals int
	}{
		"a poller that meets an outage": {poll, 1 + 3 + 1 + 1 + 1},
		"many different calls": {func(ctx context.Context, f *fixture) error {
			for id := range 100 {
				assert.Error(t, getOf(ctx, f, id))
			}
			return nil
		}, 300},
		"one call for each tenant": {func(ctx context.Context, f *fixture) error {
			for id := range 3 {
				assert.Error(t, get(metadata.AppendToOutgoingContext(ctx, "tenant", strconv.Itoa(id)), f))
			}
			return nil
		}, 9},
		"equal writes that the caller tells apart": {func(ctx context.Context, f *fixture) error {
			for _, name := range []string{"first", "second"} {
				for _, opt := range []grpc.CallOption{idempotency.Key(name), idempotency.Step(name), idempotency.FreshKey()} {
					assert.Error(t, get(ctx, f, opt))
				}
				assert.Error(t, get(metadata.AppendToOutgoingContext(ctx, "idempotency-key", name), f))
			}
			return nil
		}, 8 * 3},
		"one call for each credential": {func(ctx context.Context, f *fixture) error {
			assert.Error(t, errors.Join(get(ctx, f, grpc.PerRPCCredentials(user("a"))), get(ctx, f, grpc.PerRPCCredentials(user("b")))))
			return nil
		}, 6},
		"two optional lookups": {func(ctx context.Context, f *fixture) error {
			assert.Error(t, errors.Join(get(policy.Optional(ctx), f), get(policy.Optional(ctx), f)))
			return nil
		}, 6},
		"a loop that is left the retries": {func(ctx context.Context, f *fixture) error {
			assert.Error(t, thrice(func() error { return get(ctx, f, interceptor.NoRetry()) }))
			return nil
		}, 3},
		"the runs of a Do": {func(ctx context.Context, f *fixture) error {
			assert.Error(t, policy.Do(ctx, web(), func(ctx context.Context) error {
				_ = get(policy.Optional(ctx), f) // The work can do without it.
				return errDown
			}))
			return nil
		}, 5},
	} {
		withAndWithoutNewServer(t, name, func(t *testing.T, server []grpc.ServerOption) {
			top, bottom := relay(t, server, c.handle)
			require.NoError(t, get(t.Context(), top))
			assert.Len(t, bottom.Arrivals(rig.Get), c.arrivals)
			assert.NotContains(t, bottom.layers, "handler-loop")
		})
	}
	withAndWithoutNewServer(t, "a fallback to another connection", func(t *testing.T, server []grpc.ServerOption) {
		top, bottom := relay(t, server, getOnce)
		other := bottom.server.Client(t, bottom.retry.DialOptions()...)
		top.service.OnGet = onGet(func(ctx context.Context) error { return errors.Join(get(ctx, bottom), get(ctx, other)) })
		require.Error(t, get(t.Context(), top, interceptor.NoRetry()))
		assert.Len(t, bottom.Arrivals(rig.Get), 6)
		assert.NotContains(t, bottom.layers, "handler-loop")
	})
	withAndWithoutNewServer(t, "a stream's poller", func(t *testing.T, server []grpc.ServerOption) {
		top, bottom := relay(t, server, getOnce)
		top.service.OnWatch = func(_ *testsvc.WatchRequest, stream testsvc.TestService_WatchServer) error {
			assert.Error(t, getInALoop(stream.Context(), bottom))
			return nil
		}
		_, err := watch(t.Context(), top, 0)
		require.NoError(t, err)
		assert.Len(t, bottom.Arrivals(rig.Get), 9)
		assert.NotContains(t, bottom.layers, "handler-loop")
	})
	withAndWithoutNewServer(t, "a thousand pollers at once", func(t *testing.T, server []grpc.ServerOption) {
		top, bottom := relay(t, server, func(ctx context.Context, f *fixture) error {
			for range 3 {
				_ = get(ctx, f, interceptor.MaxAttempts(2)) // A poller just asks again.
				time.Sleep(time.Second)
			}
			return nil
		})
		bottom.Always(rig.Get, retrytest.Pass())
		time.AfterFunc(2100*ms, func() { bottom.Always(rig.Get, unavailable) })
		pollers := underrace.Shrink(1000, 100)
		inParallel(pollers, func(i int) {
			time.Sleep(time.Duration(i) * 2 * time.Second / time.Duration(pollers))
			assert.NoError(t, get(t.Context(), top))
		})
		assert.NotContains(t, bottom.layers, "handler-loop")
	})
	bubble(t, "a poller in the background", func(t *testing.T) {
		_, bottom := relay(t, nil, getOnce)
		require.Error(t, getInALoop(t.Context(), bottom))
		assert.Len(t, bottom.Arrivals(rig.Get), 9)
		assert.Empty(t, bottom.layers)
	})
}

func TestOtherLayersRetrySignals(t *testing.T) {
	for _, c := range []struct {
		name, value string
		arrivals    int
	}{
		{"x-retry-attempty", "1", 1},
		{"x-envoy-attempt-count", "2", 1},
		{"x-envoy-attempt-count", "1", 3},
		{"x-envoy-attempt-count", "-2", 3},
		{"x-envoy-attempt-count", "99999999999999999999", 3},
	} {
		withAndWithoutNewServer(t, c.name+" "+c.value, func(t *testing.T, server []grpc.ServerOption) {
			top, bottom := relay(t, server, getOnce)
			require.Error(t, get(metadata.AppendToOutgoingContext(t.Context(), c.name, c.value), top.server.Client(t)))
			assert.Len(t, bottom.Arrivals(rig.Get), c.arrivals)
		})
	}
}
