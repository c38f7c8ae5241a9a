package main

import (
	"context"
	"strings"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/selector"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	"github.com/retrybudget/retrybudget/idempotency"
	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/failover"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/shop"
)

// When a server dies, its keys stay locked until their lease ends, and a retry waits for that on another replica.
// So each budget must outlast the lease and then the work. With the default lease of 10 s, the retry would give up
// first, and leave a paid order unconfirmed.
const (
	lease       = 2 * time.Second
	stepBudget  = 5 * time.Second  // The checkout waits this long for each step.
	orderBudget = 10 * time.Second // The front end waits this long for the checkout.
)

// keyedMethods are the writes whose servers we know to deduplicate, because they all use serverOptions.
var keyedMethods = []string{
	shop.CheckoutService_PlaceOrder_FullMethodName,
	shop.PaymentService_Charge_FullMethodName,
	shop.PaymentService_Refund_FullMethodName,
	shop.ShippingService_Ship_FullMethodName,
}

// newRetry returns the retry client for one dependency.
//
// GetPrice needs no rule, since its proto marks it as a read. A method that nobody has described is Confirmed, which
// never repeats a write. But until a Confirmed method has had an answer, its failure forbids a rerun of the handler.
func newRetry(total time.Duration) (*interceptor.Client, error) {
	budgets := []policy.Budget{policy.Within(total)}
	for _, method := range keyedMethods {
		rule := policy.Within(total)
		rule.Method, rule.Safety = method, policy.Keyed
		budgets = append(budgets, rule)
	}
	set, err := policy.NewSet(budgets...)
	if err != nil {
		return nil, err
	}
	return interceptor.New(set)
}

// serverOptions sets up each of the gRPC servers. OneTenant will do because only our own services call them.
func serverOptions(store idempotency.Store) ([]grpc.ServerOption, error) {
	signals, err := interceptor.NewServer()
	if err != nil {
		return nil, err
	}
	everyWrite := selector.MatchFunc(func(context.Context, interceptors.CallMeta) bool { return true })
	once, err := idempotency.UnaryServerInterceptor(store, idempotency.OneTenant,
		idempotency.WithLease(lease),
		idempotency.WithRequiredKey(everyWrite),
		// This is safe because each effect of our handlers is a keyed call, or commits with its record.
		idempotency.WithRerunOn(codes.Internal, codes.Unknown, codes.Canceled, codes.Unimplemented, codes.DataLoss))
	if err != nil {
		return nil, err
	}
	return signals.ServerOptions(grpc.ChainUnaryInterceptor(once)), nil
}

// dial connects to one dependency, given its replicas' addresses with commas between them.
func dial(addresses string, total time.Duration) (*grpc.ClientConn, error) {
	retry, err := newRetry(total)
	if err != nil {
		return nil, err
	}
	// A real program would dial a name that resolves to every replica, such as "dns:///payments:443".
	var replicas resolver.State
	for address := range strings.SplitSeq(addresses, ",") {
		replicas.Addresses = append(replicas.Addresses, resolver.Address{Addr: address})
	}
	list := manual.NewBuilderWithScheme("replicas")
	list.InitialState(replicas)

	options := []grpc.DialOption{
		grpc.WithResolvers(list),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		// By default, grpc-go can take two minutes to notice that a replica is back. Without MinConnectTimeout,
		// each dial would get only as long as its back-off.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: total,
		}),
	}
	// Failover needs a shared store. With a memory store, a write that it has steered forbids a rerun.
	if len(replicas.Addresses) > 1 {
		options = append(options, failover.DialOption())
	}
	return grpc.NewClient("replicas:///", retry.DialOptions(options...)...)
}
