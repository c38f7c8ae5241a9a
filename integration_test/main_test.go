// Package integration_test runs real clients against real servers, mostly over bufconn on a virtual clock.
package integration_test

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retrybudget/retrybudget/interceptor"
	"github.com/retrybudget/retrybudget/interceptor/retrytest"
	"github.com/retrybudget/retrybudget/internal/testkit/rig"
	"github.com/retrybudget/retrybudget/internal/testkit/wiring"
	"github.com/retrybudget/retrybudget/policy"
	"github.com/retrybudget/retrybudget/proto/testsvc"
)

// The tests use these so often that they get short names.
var (
	bubble     = rig.Bubble
	within     = rig.Within
	asRetry    = rig.AsRetry
	newClient  = wiring.NewClient
	signals    = wiring.Signals
	web        = wiring.Web
	safety     = wiring.Safety
	distinct   = rig.Distinct
	inParallel = rig.InParallel
	fail       = rig.Fail
	onGet      = rig.OnGet
)

func TestMain(m *testing.M) {
	rig.CollectLessOften()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const ms = time.Millisecond

var (
	unavailable = retrytest.Fail(codes.Unavailable)
	errDown     = status.Error(codes.Unavailable, "the database is down")
)

// seeded runs a property on cases that are the same every time.
func seeded(t *testing.T, cases int, property func(t *testing.T, r *rand.Rand)) {
	t.Helper()
	for seed := range cases {
		bubble(t, strconv.Itoa(seed), func(t *testing.T) { property(t, rand.New(rand.NewPCG(uint64(seed), 1))) })
	}
}

func between(r *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(r.Int64N(int64((most-least)/ms)+1))*ms
}

// A journal keeps what an observer is told.
type journal struct {
	mu              sync.Mutex
	attempts, calls []policy.Record
	layers          []string
}

func (j *journal) observer() policy.Observer {
	locked := func(f func()) { j.mu.Lock(); defer j.mu.Unlock(); f() }
	return policy.Observer{
		OnAttempt:     func(_ context.Context, r policy.Record) { locked(func() { j.attempts = append(j.attempts, r) }) },
		OnCall:        func(_ context.Context, r policy.Record) { locked(func() { j.calls = append(j.calls, r) }) },
		OnSecondLayer: func(_ context.Context, l policy.SecondLayer) { locked(func() { j.layers = append(j.layers, l.Name) }) },
	}
}

func (j *journal) records() []policy.Record {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.attempts)
}

// reasons returns the records as "decision/reason".
func (j *journal) reasons() []string {
	var reasons []string
	for _, r := range j.records() {
		reasons = append(reasons, string(r.Decision)+"/"+string(r.Reason))
	}
	return reasons
}

// A fixture is one client and one server with an injector. Its service may be changed until the first call.
type fixture struct {
	testsvc.TestServiceClient
	retrytest.Injector
	journal
	service rig.Service
	server  *rig.Server
	retry   *interceptor.Client
	conn    *grpc.ClientConn
}

type setup struct {
	options []interceptor.Option
	dial    []grpc.DialOption
	server  []grpc.ServerOption
}

func start(t *testing.T, p policy.Policy) *fixture { return setup{}.start(t, p) }

func (s setup) start(t *testing.T, p policy.Policy) *fixture {
	t.Helper()
	f := new(fixture)
	f.retry = newClient(t, p, append(s.options, interceptor.WithObserver(f.observer()))...)
	f.server = rig.Serve(t, &f.service, f.ServerOptions(s.server...)...)
	f.conn = f.server.Dial(t, f.retry.DialOptions(s.dial...)...)
	f.TestServiceClient = testsvc.NewTestServiceClient(f.conn)
	return f
}

func get(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
	_, err := c.Get(ctx, &testsvc.GetRequest{Id: "7"}, opts...)
	return err
}

func charge(ctx context.Context, c testsvc.TestServiceClient, opts ...grpc.CallOption) error {
	_, err := c.Charge(ctx, &testsvc.ChargeRequest{Account: "a", AmountCents: 100}, opts...)
	return err
}

func onCharge(f func(context.Context) error) func(context.Context, *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
	return func(ctx context.Context, _ *testsvc.ChargeRequest) (*testsvc.ChargeResponse, error) {
		return new(testsvc.ChargeResponse), f(ctx)
	}
}

// inTurn calls the next function each time, and the last from then on.
func inTurn[T any](fs ...func(T) error) func(T) error {
	var (
		mu sync.Mutex
		n  int
	)
	return func(arg T) error {
		mu.Lock()
		f := fs[min(n, len(fs)-1)]
		n++
		mu.Unlock()
		return f(arg)
	}
}

func hang(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

func gaveUp(t *testing.T, err error, decision policy.Decision, reason policy.Reason) policy.Error {
	t.Helper()
	var e *policy.Error
	require.ErrorAs(t, err, &e)
	require.Equal(t, string(decision)+"/"+string(reason), string(e.Decision)+"/"+string(e.Reason), "%v", err)
	return *e
}

func keysOf(arrivals []retrytest.Arrival) []string {
	var keys []string
	for _, a := range arrivals {
		keys = append(keys, a.Key)
	}
	return keys
}

func headerOf(arrivals []retrytest.Arrival, name string) [][]string {
	var values [][]string
	for _, a := range arrivals {
		values = append(values, a.Metadata[name])
	}
	return values
}
