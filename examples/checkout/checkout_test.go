package main

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/proto/shop"
)

const (
	getPrice = shop.CatalogService_GetPrice_FullMethodName
	charge   = shop.PaymentService_Charge_FullMethodName
	refund   = shop.PaymentService_Refund_FullMethodName
	ship     = shop.ShippingService_Ship_FullMethodName
)

// Each step fails in each way, for longer than the retries last. The same order is then submitted again.
func TestAnOrderIsFinishedOnceAfterAnyStepFails(t *testing.T) {
	faults := map[string]retrytest.Fault{
		"is down":              retrytest.Fail(codes.Unavailable),
		"fails as Internal":    retrytest.Fail(codes.Internal),
		"is cancelled":         retrytest.Fail(codes.Canceled),
		"meets an old replica": retrytest.Fail(codes.Unimplemented),
		"loses its reply":      retrytest.LoseReply(),
		"runs and hangs":       retrytest.RunThenHang(),
	}
	for _, step := range []string{getPrice, charge, ship} {
		for name, fault := range faults {
			t.Run(step+" "+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := startShop(t)
					order := &shop.PlaceOrderRequest{OrderId: "7", Item: "kettle", Address: "1 Main Street"}

					s.faults.Always(step, fault)
					_, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
					require.Error(t, err)

					s.faults.Always(step, retrytest.Pass())
					reply, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
					require.NoError(t, err)
					require.Equal(t, []entryKind{charged, shipped}, s.effects())
					assert.Equal(t, reply.Cents, s.ledger.entries[0].cents)

					var trailer metadata.MD
					_, err = s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"), grpc.Trailer(&trailer))
					require.NoError(t, err)
					assert.True(t, retrytest.Replayed(trailer))
				})
			})
		}
	}
}

func TestAnOrderThatCannotBeShippedIsRefundedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := startShop(t)
		order := &shop.PlaceOrderRequest{OrderId: "7", Item: "kettle", Address: "Atlantis"}

		s.faults.Always(refund, retrytest.LoseReply())
		_, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
		require.Error(t, err)

		s.faults.Always(refund, retrytest.Pass())
		reply, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
		require.NoError(t, err)
		assert.Contains(t, reply.Refusal, "refunded")
		require.Equal(t, []entryKind{charged, refunded}, s.effects())
		assert.Equal(t, s.ledger.entries[0].cents, s.ledger.entries[1].cents)
	})
}

// The injector's refusal is not stored. Nor is a proxy's, or that of a server which dies while its store is away.
func TestARefundedOrderIsNotShippedIfTheRefusalIsForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := startShop(t)
		order := &shop.PlaceOrderRequest{OrderId: "7", Item: "kettle", Address: "1 Main Street"}
		s.faults.Script(ship, retrytest.Fail(codes.FailedPrecondition))
		s.faults.Always(refund, retrytest.LoseReply())
		_, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
		require.Error(t, err)

		s.faults.Always(refund, retrytest.Pass())
		reply, err := s.client.PlaceOrder(t.Context(), order, idempotency.Key("7"))
		require.NoError(t, err)
		assert.Contains(t, reply.Refusal, "refunded")
		assert.Equal(t, []entryKind{charged, refunded}, s.effects())
	})
}

// A step's server may store its handler's error. Whatever the code, the order must end: finished, or refused and undone.
func TestNoErrorOfAStepsHandlerLeavesAnOrderStuck(t *testing.T) {
	for step, ifRefused := range map[string][]entryKind{charge: nil, ship: {charged, refunded}} {
		for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
			t.Run(step+" "+code.String(), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s := startShop(t)
					s.handlerFaults.Script(step, retrytest.Fail(code))
					reply, err := s.client.PlaceOrder(t.Context(), &shop.PlaceOrderRequest{OrderId: "7", Item: "kettle"})
					require.NoError(t, err)
					want := []entryKind{charged, shipped}
					if reply.Refusal != "" {
						want = ifRefused
					}
					assert.Equal(t, want, s.effects())
				})
			})
		}
	}
}

// A testShop is the real services with their real settings, in memory. Its faults strike the checkout's steps.
type testShop struct {
	client shop.CheckoutServiceClient
	// faults strike in front of the deduplicator, as the network does, and handlerFaults behind it.
	faults, handlerFaults retrytest.Injector
	ledger                memoryLedger
}

func startShop(t *testing.T) *testShop {
	s := new(testShop)
	steps := grpc.NewServer(slices.Concat(s.faults.ServerOptions(), durableOptions(t), s.handlerFaults.ServerOptions())...)
	shop.RegisterCatalogServiceServer(steps, new(catalog))
	shop.RegisterPaymentServiceServer(steps, payments{ledger: &s.ledger})
	shop.RegisterShippingServiceServer(steps, shipping{ledger: &s.ledger})

	top := grpc.NewServer(durableOptions(t)...)
	shop.RegisterCheckoutServiceServer(top, checkout{
		catalog:  shop.NewCatalogServiceClient(connect(t, steps, stepBudget)),
		payments: shop.NewPaymentServiceClient(connect(t, steps, stepBudget)),
		shipping: shop.NewShippingServiceClient(connect(t, steps, stepBudget)),
	})
	s.client = shop.NewCheckoutServiceClient(connect(t, top, orderBudget))
	return s
}

func (s *testShop) effects() (kinds []entryKind) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	for _, e := range s.ledger.entries {
		kinds = append(kinds, e.kind)
	}
	return kinds
}

func durableOptions(t *testing.T) []grpc.ServerOption {
	options, err := serverOptions(retrytest.NewDurableStore())
	require.NoError(t, err)
	return options
}

func connect(t *testing.T, server *grpc.Server, total time.Duration) *grpc.ClientConn {
	retry, err := newRetry(total)
	require.NoError(t, err)
	return retrytest.Connect(t, server, retry.DialOptions()...)
}
