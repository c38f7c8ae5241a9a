package interceptor

import (
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/retrybudget/retrybudget/internal/engine"
	"github.com/retrybudget/retrybudget/policy"
)

// A Client retries the calls to one dependency, over any number of connections, from one allowance.
// Make one for each dependency and keep it. It is safe for concurrent use, and needs no closing.
type Client struct {
	engine engine.Client
	conns  connections
	// replayBytes is what all streams keep for their retries.
	replayBytes atomic.Int64
}

// New returns a Client for a [policy.Budget], a [*policy.Set] or a [*policy.Retrier]. An error names the
// setting that is wrong. A rule that matches no method of its service is one, if the program has that
// service's descriptor.
//
// A Client that is built on a Retrier shares its policy and its allowance, so an Update of either reaches
// both. It starts with the Retrier's logger, observers and hooks. opts apply to the Client's own calls: an
// observer is added, and a logger or a hook replaces the Retrier's.
//
// For any other policy New reads the environment variable RETRYBUDGET_MAX_ATTEMPTS, the operator's ceiling on attempts.
func New(p policy.Policy, opts ...Option) (*Client, error) {
	var cfg config
	for _, o := range opts {
		if o == nil {
			return nil, errors.New("an Option is nil")
		}
		o.apply(&cfg)
	}
	plain, err := policy.NewRetrier(p, cfg.forRetrier...)
	if err != nil {
		return nil, err
	}
	retrier, err := policy.NewRetrier(plain, policy.WithMethodCheck(), policy.WithLogger(slog.New(fieldsHandler{plain.Logger})))
	if err != nil {
		return nil, err
	}
	return &Client{engine: engine.Client{Retrier: retrier, Outer: cfg.outer}}, nil
}

// Update replaces the policy at once. Calls in flight keep the old one, but for RetriesOff, and the allowance
// stays as full as it was. After an error the old policy is still in force.
func (c *Client) Update(p policy.Policy) error { return c.engine.Retrier.Update(p) }

// DialOptions returns opts with the Client installed around them, for grpc.NewClient.
//
// Interceptors chained in opts run once for each attempt; those in options placed before the result,
// and any from grpc.WithUnaryInterceptor or grpc.WithStreamInterceptor, run once for each call.
// grpc-go's own retry is turned off, and a retry interceptor in opts is kept from re-sending.
//
// While the policy has Observe, both keep working. grpc-go's retry cannot be switched on a live connection, so it stays
// as it was when DialOptions was called. If it is on when the policy is enforced, its attempts count against the budget.
func (c *Client) DialOptions(opts ...grpc.DialOption) []grpc.DialOption {
	ownRetry := grpc.WithDisableRetry()
	if c.engine.Observing() {
		ownRetry = grpc.WithStatsHandler(attemptCounter{c})
	}
	return slices.Concat(
		[]grpc.DialOption{grpc.WithChainUnaryInterceptor(c.unary), grpc.WithChainStreamInterceptor(c.stream)},
		opts,
		[]grpc.DialOption{
			grpc.WithChainUnaryInterceptor(guardUnary), grpc.WithChainStreamInterceptor(guardStream), ownRetry,
		},
	)
}

// UnaryClientInterceptor is for a chain built by hand. Add grpc.WithDisableRetry: unlike
// [Client.DialOptions], it can count another layer's retries but cannot prevent them.
func (c *Client) UnaryClientInterceptor() grpc.UnaryClientInterceptor { return c.unary }

// StreamClientInterceptor is [Client.UnaryClientInterceptor] for streams.
func (c *Client) StreamClientInterceptor() grpc.StreamClientInterceptor { return c.stream }
