package integration_test

import (
	"context"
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
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// writingGateway returns a gateway whose Charge makes one write of the given Safety, and the bank behind it.
func writingGateway(t *testing.T, s policy.Safety, write retrytest.Fault) (front, bank *fixture) {
	bank = start(t, web(safety(s)))
	bank.Always(rig.Charge, write)
	front = setup{server: signals(t)}.start(t, web())
	front.service.OnCharge = onCharge(func(ctx context.Context) error { return charge(ctx, bank) })
	return front, bank
}

func TestAGatewaysCallsMayUseItsCallersWholeDeadline(t *testing.T) {
	for _, s := range []policy.Safety{policy.Idempotent, policy.Keyed, policy.Confirmed, policy.Unsafe} {
		for _, takes := range []time.Duration{110 * ms, 199 * ms} {
			bubble(t, "one "+string(s)+" write of "+takes.String(), func(t *testing.T) {
				front, _ := writingGateway(t, s, slow(takes))
				for range 20 {
					assert.NoError(t, charge(within(t, 200*ms), front))
				}
			})
		}
	}
	bubble(t, "a read after a write", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Unsafe, retrytest.Pass())
		bank.Always(rig.Get, slow(150*ms))
		front.service.OnCharge = onCharge(func(ctx context.Context) error {
			assert.NoError(t, charge(ctx, bank))
			return get(ctx, bank)
		})
		assert.NoError(t, charge(within(t, 200*ms), front))
	})
	bubble(t, "an Unsafe Do", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Idempotent, slow(150*ms))
		front.service.OnCharge = onCharge(func(ctx context.Context) error {
			return policy.Do(ctx, web(safety(policy.Unsafe)), func(ctx context.Context) error { return charge(ctx, bank) })
		})
		assert.NoError(t, charge(within(t, 200*ms), front))
	})
}

func TestACallerThatTimesOutHasHeardOfAnUnrepeatableWrite(t *testing.T) {
	bubble(t, "that is still running", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Unsafe, retrytest.RunThenHang())
		require.Error(t, charge(t.Context(), front))
		assert.Len(t, bank.Arrivals(rig.Charge), 1)
	})
	for name, before := range map[string]time.Duration{"after which the handler hung": 0, "that began in the reserve": 1490 * ms} {
		bubble(t, name, func(t *testing.T) {
			front, bank := writingGateway(t, policy.Unsafe, retrytest.Pass())
			front.service.OnCharge = onCharge(func(ctx context.Context) error {
				time.Sleep(before)
				assert.NoError(t, charge(ctx, bank))
				return hang(ctx)
			})
			require.Error(t, charge(t.Context(), front))
			assert.Len(t, bank.Arrivals(rig.Charge), 1)
		})
	}
	bubble(t, "behind a second gateway that derives its keys", func(t *testing.T) {
		middle, bank := writingGateway(t, policy.Unsafe, retrytest.Pass())
		front := setup{server: signals(t, interceptor.WithScope(idempotency.OneTenant))}.start(t, web())
		front.service.OnCharge = onCharge(func(ctx context.Context) error { return charge(ctx, middle) })
		bank.Always(rig.Charge, retrytest.RunThenHang())
		require.Error(t, charge(t.Context(), front))
		assert.Len(t, bank.Arrivals(rig.Charge), 1)
	})
	bubble(t, "behind a second gateway that has seen a method which is called a read make one", func(t *testing.T) {
		middle, bank := writingGateway(t, policy.Unsafe, retrytest.Pass())
		middle.service.OnGet = onGet(func(ctx context.Context) error { return charge(ctx, bank) })
		front := setup{server: signals(t)}.start(t, web())
		front.service.OnGet = onGet(func(ctx context.Context) error { return get(ctx, middle) })
		require.NoError(t, get(t.Context(), front))
		bank.Always(rig.Charge, retrytest.RunThenHang())
		require.Error(t, get(t.Context(), front))
		assert.Len(t, front.Arrivals(rig.Get), 2)
	})
	bubble(t, "in a stream that a Do opened", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Unsafe, retrytest.RunThenHang())
		front.service.OnWatch = onWatch(func(s watchServer) error { return charge(s.Context(), bank) })
		require.Error(t, policy.Do(t.Context(), web(), func(ctx context.Context) error {
			_, err := watch(ctx, front, 1)
			return err
		}))
		assert.Len(t, bank.Arrivals(rig.Charge), 1)
	})
}

func TestAHandlerKeepsItsHeadersAfterAnEarlyStop(t *testing.T) {
	before, after := metadata.Pairs("set-cookie", "a"), metadata.Pairs("set-cookie", "b", "etag-bin", "\x00")
	check := func(t *testing.T, header, trailer metadata.MD) {
		assert.Equal(t, []string{"a", "b"}, header["set-cookie"])
		assert.Equal(t, []string{"\x00"}, header["etag-bin"])
		assert.Empty(t, trailer["set-cookie"])
	}
	for name, set := range map[string]func(context.Context, metadata.MD) error{"SetHeader": grpc.SetHeader, "SendHeader": grpc.SendHeader} {
		bubble(t, "from "+name, func(t *testing.T) {
			front, bank := writingGateway(t, policy.Unsafe, slow(110*ms))
			front.service.OnCharge = onCharge(func(ctx context.Context) error {
				assert.NoError(t, grpc.SetHeader(ctx, before))
				assert.NoError(t, charge(ctx, bank))
				return set(ctx, after)
			})
			var header, trailer metadata.MD
			require.NoError(t, charge(within(t, 200*ms), front, grpc.Header(&header), grpc.Trailer(&trailer)))
			check(t, header, trailer)
		})
	}
	bubble(t, "in a stream", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Unsafe, slow(110*ms))
		front.service.OnWatch = onWatch(func(s watchServer) error {
			assert.NoError(t, s.SetHeader(before))
			assert.NoError(t, charge(s.Context(), bank))
			assert.NoError(t, s.SendHeader(after))
			return s.Send(new(testsvc.WatchResponse))
		})
		var header, trailer metadata.MD
		_, err := watch(within(t, 200*ms), front, 1, grpc.Header(&header), grpc.Trailer(&trailer))
		require.NoError(t, err)
		check(t, header, trailer)
	})
}

func TestAHandlerThatEndsBeforeTheReserveSendsNoEarlyStop(t *testing.T) {
	bubble(t, "its failure is trailers only", func(t *testing.T) {
		front, _ := writingGateway(t, policy.Unsafe, unavailable)
		var header metadata.MD
		require.Error(t, charge(t.Context(), front, grpc.Header(&header)))
		time.Sleep(time.Minute)
		assert.Empty(t, header)
	})
}

func TestAStreamsOwnMethodsShowItsLateHeaders(t *testing.T) {
	for name, askEarly := range map[string]bool{"asked only at the end": false, "asked before too": true} {
		bubble(t, name, func(t *testing.T) {
			front, bank := writingGateway(t, policy.Unsafe, slow(110*ms))
			front.service.OnWatch = onWatch(func(s watchServer) error {
				assert.NoError(t, charge(s.Context(), bank))
				assert.NoError(t, s.SetHeader(metadata.Pairs("id", "7", "content-type", "application/grpc")))
				return s.Send(new(testsvc.WatchResponse))
			})
			stream, err := front.Watch(within(t, 200*ms), new(testsvc.WatchRequest))
			require.NoError(t, err)
			if askEarly {
				_, err = stream.Header()
				require.NoError(t, err)
			}
			_, err = drain(stream.Recv)
			require.NoError(t, err)
			header, err := stream.Header()
			require.NoError(t, err)
			assert.Equal(t, metadata.Pairs("id", "7", "content-type", "application/grpc"), header)
			assert.Equal(t, metadata.Pairs("idempotency-rerun", "never"), stream.Trailer())
		})
	}
}

func TestAHeaderThatIsSetJustAsTheEarlyStopGoesOutIsKept(t *testing.T) {
	bubble(t, "by a handler that looked up its stream a moment before", func(t *testing.T) {
		front, bank := writingGateway(t, policy.Unsafe, retrytest.Pass())
		front.service.OnCharge = onCharge(func(ctx context.Context) error {
			assert.NoError(t, charge(ctx, bank))
			time.Sleep(100*ms - time.Microsecond)
			stream := grpc.ServerTransportStreamFromContext(ctx)
			time.Sleep(2 * time.Microsecond)
			return stream.SetHeader(metadata.Pairs("id", "7"))
		})
		var header metadata.MD
		require.NoError(t, charge(within(t, 200*ms), front, grpc.Header(&header)))
		assert.Equal(t, []string{"7"}, header["id"])
	})
}
